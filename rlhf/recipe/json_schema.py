"""A JSON Schema for recipes as people write them, so that editors complete and check them."""

import json
import re
from functools import reduce
from typing import Any

from rlhf.recipe.paths import SHORTHANDS
from rlhf.recipe.renamed import RENAMED
from rlhf.recipe.schema import Recipe
from rlhf.recipe.yaml_text import EXPONENT

SCHEMA_FILE = "recipe.schema.json"
_LINK = re.compile(r"\[([^\]]+)\]\([^)]+\)")
_EXTENDS = {
    "type": "string",
    "description": "The recipe that this one starts from. Sections merge key by key; a list replaces a list.",
}


def json_schema() -> dict[str, Any]:
    """Checks names, types and ranges. Missing keys and combinations are left to the loader."""
    validated = Recipe.model_json_schema()
    recipe = _as_written(validated, (), validated.pop("$defs"))
    keys = {"extends": _EXTENDS} | recipe.pop("properties")
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",  # the draft that editors know best
        "title": "rlhf recipe",
        **recipe,
        # The loader passes over a heading with nothing under it.
        "properties": {key: _or(node, {"type": "null"}) for key, node in keys.items()},
    }


def json_schema_text() -> str:
    """The JSON Schema of recipes, as it is written to a file."""
    return json.dumps(json_schema(), indent=1) + "\n"


def _as_written(node: dict[str, Any], path: tuple[str, ...], sections: dict[str, Any]) -> dict[str, Any]:
    """Sections are written out in place, since a shorthand belongs to a place and not to a model."""
    if "$ref" in node:
        node = sections[node["$ref"].rpartition("/")[2]] | node
    # Nothing is required of one file: it may extend another, or be extended.
    node = {word: value for word, value in node.items() if word not in ("$ref", "title", "required")}
    if "description" in node:
        node["description"] = _LINK.sub(r"\1", " ".join(node["description"].split()))
    if node.get("type") == "number":  # YAML 1.1 reads 1e-6 as text
        node |= {"type": ["number", "string"], "pattern": EXPONENT.pattern}
    if "items" in node:
        node["items"] = _as_written(node["items"], (*path, "*"), sections)
    if "anyOf" in node:
        node["anyOf"] = [_as_written(choice, path, sections) for choice in node["anyOf"]]
    if isinstance(values := node.get("additionalProperties"), dict):
        node["additionalProperties"] = _as_written(values, (*path, "*"), sections)
    if named := node.get("patternProperties"):
        node["patternProperties"] = {name: _as_written(named[name], (*path, "*"), sections) for name in named}
        node["additionalProperties"] = False
    if keys := node.get("properties"):
        node["properties"] = {key: _as_written(keys[key], (*path, key), sections) for key in keys}
        for old, new in RENAMED.get(".".join(path), {}).items():
            node["properties"][old] = node["properties"][new] | {"description": f"The old name of {new}."}
        if short_for := SHORTHANDS.get(".".join(path)):
            inner = node["properties"][short_for]
            node = reduce(_or, (e for e in inner.get("anyOf", [inner]) if e["type"] != "null"), node)
    if isinstance(node.get("default"), dict):  # an editor would paste in every key of the section
        del node["default"]
    return node


def _or(node: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    notes = {word: node[word] for word in ("description", "default") if word in node}
    choices = node.get("anyOf", [{word: node[word] for word in node if word not in notes}])
    return notes | {"anyOf": choices if other in choices else [*choices, other]}
