"""Data sets in the forms of the `datasets` library: saved to disk, on the hub, or a copy of a repository."""

import json
from collections.abc import Callable, Collection
from pathlib import Path

from rlhf.data.rows import Rows
from rlhf.errors import InputError, describe, suggest
from rlhf.recipe.data import EvalSet, ReadSettings


def is_saved(folder: Path) -> bool:
    """Whether `save_to_disk` of the `datasets` library wrote this folder."""
    return (folder / "state.json").is_file() or (folder / "dataset_dict.json").is_file()


def saved_files(folder: Path, settings: ReadSettings, notes: list[str]) -> list[Path]:
    """The Arrow files that `save_to_disk` wrote. Others beside them are caches of `map`."""
    has_splits = (folder / "dataset_dict.json").is_file()
    if settings.subset or (settings.split and not has_splits):
        part = "subset" if settings.subset else "split"
        raise InputError(f"{folder} was saved without {part}s. Remove '{part}'.")
    try:
        if has_splits:
            splits = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
            folder /= choose_split(splits, folder.name, settings, notes)
        state = json.loads((folder / "state.json").read_bytes())
        return [folder / each["filename"] for each in state["_data_files"]]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder} is not a whole data set ({describe(error)}). Save it again.") from None


def read_repository(
    name: str, settings: ReadSettings, notes: list[str], read_files: Callable[[list[Path]], Rows]
) -> Rows:
    """`name@folder` takes one folder of a repository, as in OpenRLHF."""
    from rlhf.data.readers.arrow_rows import BATCH_ROWS, rows_of

    try:
        import datasets
    except ImportError:
        raise InputError(
            f"'{name}' is no data file here. To read it as a hub data set: pip install 'rlhf[datasets]'."
        ) from None
    repository, _, folder = (name, "", "") if Path(name).is_dir() else name.partition("@")
    try:
        builder = datasets.load_dataset_builder(repository, settings.subset, data_dir=folder or None)
        is_text = builder.name in ("csv", "json")
        # Without a card to say how its files are read, `datasets` only sorts them into splits.
        is_plain = is_text and Path(name).is_dir() and not Path(name, "README.md").exists()
        if not is_plain:
            builder.download_and_prepare()
        splits = builder.config.data_files if is_plain else builder.as_dataset()
    except Exception as error:  # the hub client and each file format have errors of their own
        raise InputError(
            f"Cannot load the data set '{name}'. Check its name, its 'subset' and your access; "
            f"for files, give a path or a glob. {describe(error.__cause__ or error)}"
        ) from None
    split = choose_split([*map(str, splits)], Path(name).name, settings, notes)
    if is_plain:
        yield from read_files([Path(file) for file in splits[split]])
        return
    if is_text:
        notes.append(f"{Path(name).name}: `datasets` typed the values; give the files' path to keep 007 text")
    yield from rows_of(splits[split].with_format("arrow").iter(BATCH_ROWS), f"{Path(name).name} {split}")


def choose_split(
    splits: Collection[str], name: str, settings: ReadSettings, notes: list[str], kind: str = "split"
) -> str:
    """Picks the split that the recipe names, or else the usual one for training or for evaluation."""
    if settings.split:
        if settings.split not in splits:
            raise InputError(f"{name} has no {kind} '{settings.split}'. {suggest(settings.split, splits)}")
        return settings.split
    usual = ("test", "validation") if isinstance(settings, EvalSet) else ("train",)
    found = [split for split in usual if split in splits] or (list(splits) if len(splits) == 1 else [])
    if not found:
        raise InputError(f"{name} has the {kind}s {', '.join(splits)}. Choose one with 'split'.")
    notes.append(f"{name}: took the {kind} '{found[0]}' out of {', '.join(splits)}")
    return found[0]
