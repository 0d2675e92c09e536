"""A model's README.md, with the recipe that trained it and its results. It is written to be published."""

import json
import re
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlhf import storage
from rlhf.masking import masked
from rlhf.models.record import read_record
from rlhf.recipe.loading import validate_saved
from rlhf.recipe.presets import with_preset
from rlhf.recipe.schema import Recipe
from rlhf.recipe.secrets import places, without_secrets
from rlhf.recipe.stored import read_stored
from rlhf.recipe.yaml_text import dump_yaml
from rlhf.tracking.files import RunLog
from rlhf.tracking.metrics import ANY_OFFLINE_OBJECTIVE

CARD_FILE = "README.md"
_RESULT = re.compile(
    rf"(eval/[^/]+/)?(reward(/mean)?|teacher_logprob|distill/kl|{ANY_OFFLINE_OBJECTIVE}/(loss|accuracy))"
)
_PRIVATE = ("tracking", "output_dir", "cluster")
_CHECKSUM_LINE = b"<!-- written by rlhf, %08x -->\n"


def write_card(folder: Path, run: Path, step: int, remark: str = "") -> None:
    """Describes the model in `folder`, which is that step of that run. An edited card stays as it is."""
    if (stored := read_stored(run)) is None:
        return
    recipe = validate_saved(stored, run)
    _record_system_prompt(folder, recipe)
    if (file := folder / CARD_FILE).exists() and not is_unedited(file):
        return
    values = {key: each for key, each in _departures(recipe).items() if key not in _PRIVATE}
    text = dump_yaml(_publishable(values))
    is_adapter = (folder / "adapter_config.json").exists()
    facts: dict[str, Any] = {
        "library_name": "peft" if is_adapter else "transformers",
        "tags": ["rlhf", recipe.algorithm.name],
    }
    facts |= {} if recipe.model.path.startswith("/") else {"base_model": recipe.model.path}
    fence = "`" * max([3, *(len(each) + 1 for each in re.findall("`+", text))])
    paragraphs = [
        f"---\n{dump_yaml(facts)}---",
        f"# {'An adapter' if is_adapter else 'A model'} trained with `{recipe.algorithm.name}`",
        f"It was trained with rlhf for {step} steps, from the model that the recipe names. {remark}".strip(),
        *_results(run, step),
        "## Recipe",
        "Most defaults are left out, and paths are cut to their last part.",
        f"{fence}yaml\n{text}{fence}\n\n",
    ]
    card = masked("\n\n".join(paragraphs)).encode()
    storage.write_whole(folder / CARD_FILE, card + _CHECKSUM_LINE % zlib.crc32(card))


def is_unedited(card: Path) -> bool:
    """Whether the file is a card just as `write_card` left it."""
    text, length = card.read_bytes(), len(_CHECKSUM_LINE % 0)
    return text[-length:] == _CHECKSUM_LINE % zlib.crc32(text[:-length])


def _record_system_prompt(folder: Path, recipe: Recipe) -> None:
    """Puts the system prompt into the model's record, so `rlhf chat` finds it wherever the model goes."""
    if record := read_record(folder):
        states = (json.loads(file.read_bytes()) for file in folder.glob("guide.inspo.state.json"))
        texts = filter(None, [recipe.data.system_prompt, *(each.get("instruction") for each in states)])
        replace(record, system_prompt="\n\n".join(texts) or None).write(folder)


def _departures(recipe: Recipe) -> dict[str, Any]:
    """The settings that differ from the defaults, and all those that the preset sets."""
    values, whole = recipe.model_dump(mode="json", exclude_defaults=True), recipe.model_dump(mode="json")
    implied = with_preset(
        {"algorithm": {"name": recipe.algorithm.name}, "model": {"lora": whole["model"]["lora"]}}
    )
    for section in (each for each in ("algorithm", "rollout", "train", "critic") if whole[each]):
        values[section] = values.get(section, {}) | {
            key: whole[section][key] for key in implied.get(section, ())
        }
    if recipe.train.data_epochs:
        values["train"].pop("steps", None)
    return values


def _publishable(values: dict[str, Any]) -> dict[str, Any]:
    for place in places(values := without_secrets(values, if_in_doubt=True)):
        if (
            isinstance(place.value, str)
            and re.match(r"/\S+/|\w+://", place.value)
            and place.path[-1] != "regex"
        ):
            place.put("URL" if "://" in place.value else Path(place.value.removesuffix("/final")).name)
    return values


def _results(run: Path, step: int) -> list[str]:
    """Each result when it was first measured, and when it was last measured up to that step."""
    found: dict[str, list[str]] = {}
    for line in (each for each in RunLog(run).read_metrics() if each["step"] <= step):
        for name in (each for each in line if _RESULT.fullmatch(each) and line[each] is not None):
            found[name] = [*found.get(name, [])[:1], f"{line[name]:.3f} at step {line['step']}"]
    rows = [f"| `{name}` | {values[0]} | {values[-1]} |" for name, values in sorted(found.items())]
    return (
        ["## Results", "\n".join(["| Metric | First | Last |", "| --- | --- | --- |", *rows])] if rows else []
    )
