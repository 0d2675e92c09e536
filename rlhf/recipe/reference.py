"""Writes the tables of recipes.md, and the JSON Schema beside it: `python -m rlhf.recipe.reference docs`."""

import argparse
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from rlhf.recipe.json_schema import SCHEMA_FILE, json_schema_text
from rlhf.recipe.presets import PRESETS
from rlhf.recipe.renamed import RENAMED
from rlhf.recipe.schema import Recipe
from rlhf.recipe.section import Section

_PAGE = "recipes.md"
_MARKER = "<!-- `make reference` writes the rest of this page from the docstrings in rlhf/recipe/. -->\n"
_OLD_NAMES = "\n### Old names\n\nThese keep working.\n\n| Old | Now |\n| --- | --- |\n"
_TABLE_HEAD = "| Key | Default | Meaning |\n| --- | --- | --- |\n"


def recipe_keys(section: type[Section] = Recipe, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Depth first, as in `model`, `model.path`, `rewards.weight` and `eval.sets.NAME.path`."""
    for name, field in section.model_fields.items():
        yield prefix + name, field
        if inner := _section_of(field):
            yield from recipe_keys(inner, _prefix_below(prefix + name, field))


def reference_files(docs: Path) -> dict[Path, str]:
    """What each generated file should hold."""
    opening = (docs / _PAGE).read_text(encoding="utf-8").partition(_MARKER)[0]
    return {docs / _PAGE: opening + _MARKER + _tables(), docs / SCHEMA_FILE: json_schema_text()}


def _tables() -> str:
    top_level = "\n## Top level\n\n" + _TABLE_HEAD
    chapters = ""
    listed_at: dict[type[Section], str] = {}
    for name, field in Recipe.model_fields.items():
        if section := _section_of(field):
            details = inspect.cleandoc(section.__doc__ or "").partition("\n\n")[2]
            introduction = "\n".join(filter(None, (field.description, details)))
            chapters += f"\n## `{name}`\n\n{introduction}\n\n{_TABLE_HEAD}"
            chapters += "".join(_rows(section, f"{name}.", listed_at))
        else:
            top_level += f"| `{name}` | {_default(name, field)} | {_meaning(field)} |\n"
    renamed = [f"| `{h}.{old}` | `{h}.{new}` |\n" for h, keys in RENAMED.items() for old, new in keys.items()]
    return top_level + chapters + _OLD_NAMES + "".join(renamed)


def _rows(section: type[Section], prefix: str, listed_at: dict[type[Section], str]) -> Iterator[str]:
    """A section that serves in several places has its keys listed at the first."""
    for name, field in section.model_fields.items():
        key, inner, meaning = prefix + name, _section_of(field), _meaning(field)
        if inner in listed_at:
            meaning += f" Its keys are those of `{listed_at[inner]}`."
        yield f"| `{key.partition('.')[2]}` | {_default(key, field)} | {meaning} |\n"
        if inner and inner not in listed_at:
            listed_at[inner] = key
            yield from _rows(inner, _prefix_below(key, field), listed_at)


def _default(key: str, field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if isinstance(field.default, Section):
        return ""
    default = _spelled(_stated(field).get("default", field.default))
    heading, _, name = key.partition(".")
    varies = any(p.get(heading, {}).get(name, field.default) != field.default for p in PRESETS.values())
    return f"{default}, or the preset's" if varies else default


def _meaning(field: FieldInfo) -> str:
    meaning = " ".join((field.description or "").split()).replace("|", r"\|")
    literals = (part for part in _parts(field.annotation) if get_origin(part) is Literal)
    values = _stated(field).get("enum") or [value for literal in literals for value in get_args(literal)]
    choices = [f"`{value}`" for value in values]
    if all(choice in meaning for choice in choices):
        return meaning
    return f"{meaning} {'Any' if get_origin(field.annotation) is list else 'One'} of {', '.join(choices)}."


def _spelled(value: Any) -> str:
    """As one would write it in YAML."""
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, float):
        return f"{value:g}".replace("e-0", "e-")
    return f"[{', '.join(map(_spelled, value))}]" if isinstance(value, list) else str(value)


def _stated(field: FieldInfo) -> dict[str, Any]:
    """What a field tells the JSON Schema beyond its type."""
    return field.json_schema_extra if isinstance(field.json_schema_extra, dict) else {}


def _section_of(field: FieldInfo) -> type[Section] | None:
    classes = (p for p in _parts(field.annotation) if get_origin(p) is None and inspect.isclass(p))
    return next((each for each in classes if issubclass(each, Section)), None)


def _prefix_below(key: str, field: FieldInfo) -> str:
    return f"{key}.NAME." if get_origin(field.annotation) is dict else f"{key}."


def _parts(annotation: Any) -> Iterator[Any]:
    yield annotation
    for argument in get_args(annotation):
        yield from _parts(argument)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("docs", type=Path, help=f"the folder that holds {_PAGE}")
    for path, text in reference_files(parser.parse_args().docs).items():
        path.write_text(text, encoding="utf-8")
