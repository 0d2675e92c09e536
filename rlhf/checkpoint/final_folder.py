"""Replaces a run's `final/` whole, and keeps what a user has put there."""

import dataclasses
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rlhf import storage
from rlhf.checkpoint.model_card import CARD_FILE, is_unedited
from rlhf.models.record import RECORD_FILE, DamagedModel, read_record

# Another release may cut whole weights into other files, and the old ones must not stay beside them.
_WHOLE_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def holds_step(final: Path, step: int) -> bool:
    """Whether `final/` has the model of that step. A damaged one does not, so it is written again."""
    try:
        if (record := read_record(final)) is None or record.step != step:
            return False
        record.verify(final)
    except DamagedModel:
        return False
    return True


@contextmanager
def new_final(final: Path, step: int, warn: Callable[[str], None]) -> Iterator[Path]:
    """Gives a folder for the model, which counts once its record has the step.

    On a disk, the earlier `final/` stays until then.
    """
    if storage.is_url(final):
        (final / RECORD_FILE).unlink(missing_ok=True)
        storage.make_folder(final)
        yield final
        _stamp(final, step)
        return
    final = final.resolve() if final.is_symlink() else final
    partial, replaced = (final.with_name(f"{final.name}.{state}") for state in ("partial", "replaced"))
    if replaced.exists():  # a kill came between the steps below
        if final.exists():
            _carry_over(replaced, final, warn)
        else:
            replaced.rename(final)
    storage.remove_folder(partial)
    storage.make_folder(partial)
    with storage.removed_if_unwritable(partial):
        yield partial
        storage.flush_to_disk(partial)
    _stamp(partial, step)
    if final.exists():
        final.rename(replaced)
    partial.rename(final)
    if replaced.exists():
        _carry_over(replaced, final, warn)


def _stamp(folder: Path, step: int) -> None:
    record = read_record(folder)
    assert record is not None
    dataclasses.replace(record, step=step).write(folder)


def _carry_over(old: Path, new: Path, warn: Callable[[str], None]) -> None:
    if (card := old / CARD_FILE).is_file() and not is_unedited(card):
        (new / CARD_FILE).unlink(missing_ok=True)
    is_whole = (new / "config.json").exists()
    kept = [
        each.rename(new / each.name).name
        for each in sorted(old.iterdir())
        if not (new / each.name).exists() and not (is_whole and _WHOLE_WEIGHTS.fullmatch(each.name))
    ]
    storage.remove_folder(old)
    if kept:
        warn(f"{new} has new weights. Your own files there were kept, and may be outdated: {', '.join(kept)}")
