"""Lists what is public in the `rlhf` that is imported: names, signatures, flags and recipe keys."""

import argparse
import dataclasses
import inspect
import json

import pydantic

import rlhf
from rlhf.cli.arguments import make_parser
from rlhf.recipe.json_schema import json_schema_text

# Of these classes only the members that the manual names are public, and no constructor is.
NAMED_MEMBERS = {
    "Method": "guide after_scoring learn_from after_advantages after_step evaluate files restore"
    " is_part_of_model",
    "Step": "number settings random metrics",
    "MethodContext": "settings tasks count_tokens write play",
    "Replies": "logprobs log_ratios lengths mean_logprobs",
    "Run": "metrics curve episodes checkpoints recipe path",
    "Experience": "advice advised",
}


def surface():
    """One line for each thing that a program, a command or a recipe may rely on."""
    return sorted({*_names(), *_flags(), *recipe_keys(json.loads(json_schema_text()), "")})


def _names():
    for name in rlhf.__all__:
        value = getattr(rlhf, name)
        yield f"name rlhf.{name}"
        if inspect.isfunction(value):
            yield from _parameters(f"rlhf.{name}", value)
        elif issubclass(value, BaseException):
            yield from (f"base rlhf.{name} {each.__name__}" for each in value.__mro__[1:])
        elif value is getattr(rlhf, "Recipe", None):
            yield from (f"name rlhf.{name}.{key}" for key in value.model_fields)
        elif issubclass(value, pydantic.BaseModel):
            keys = json.loads(json_schema_text())["properties"]["algorithm"]["anyOf"][0]["properties"]
            yield from (f"name rlhf.{name}.{key}" for key in keys if hasattr(value(name="grpo"), key))
        elif name in NAMED_MEMBERS:
            named = {f"rlhf.{name}.{member}" for member in NAMED_MEMBERS[name].split()}
            lines = _members(f"rlhf.{name}", value)
            yield from (line for line in lines if line.split()[1].partition("(")[0] in named)
        else:
            yield from _members(f"rlhf.{name}", value)


def _members(name, kind):
    if dataclasses.is_dataclass(kind):
        yield from (f"name {name}.{field.name}" for field in dataclasses.fields(kind))
        yield from _parameters(name, kind)
    for member, value in inspect.getmembers(kind):
        if not member.startswith("_") and member not in getattr(kind, "__dataclass_fields__", ()):
            yield f"name {name}.{member}"
            if inspect.isroutine(value):
                yield from _parameters(f"{name}.{member}", value)


def _parameters(name, function):
    if inspect.iscoroutinefunction(function):
        yield f"async {name}"
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        yield f"keyword {name}({each.name})"
        if each.kind < each.KEYWORD_ONLY:
            yield f"position {name}({each.name}) {place}"
        yield (
            f"required {name}({each.name})" if each.default is each.empty else f"optional {name}({each.name})"
        )


def _flags():
    (commands,) = (each for each in make_parser()._actions if isinstance(each, argparse._SubParsersAction))
    for command, parser in commands.choices.items():
        for action in parser._actions:
            places = [each for each in parser._actions if not each.option_strings]
            for flag in action.option_strings or [f"#{places.index(action) + 1}"]:
                yield f"flag {command} {flag} {'alone' if action.nargs == 0 else 'with a value'}"
                yield from (f"choice {command} {flag} {choice}" for choice in action.choices or ())
                is_required = action.required and action.nargs not in ("*", "?")
                yield f"{'required' if is_required else 'optional'} {command} {flag}"


def recipe_keys(schema, key):
    for other in schema.get("anyOf", ()):
        yield from recipe_keys(other, key)
    if choices := schema.get("enum", [schema["const"]] if "const" in schema else []):
        yield from (f"choice {key} {choice}" for choice in choices)
    elif key and "type" in schema:
        kinds = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
        yield from (f"key {key} {kind}" for kind in kinds)
    for name, inner in schema.get("properties", {}).items():
        yield from recipe_keys(inner, f"{key}.{name}".lstrip("."))
    for inner in (
        schema.get("items"),
        schema.get("additionalProperties"),
        *schema.get("patternProperties", {}).values(),
    ):
        if isinstance(inner, dict):
            yield from recipe_keys(inner, f"{key}.*")
