"""The `json_schema` reward: 1 if the reply, bare or as one fenced block, is JSON that fits the schema."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from jsonschema import Draft202012Validator, SchemaError, ValidationError
from jsonschema.validators import validator_for
from referencing import Registry, Resource
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from rlhf.errors import InputError, describe

_FENCED = re.compile(r"```(?:json)?\s*?\n(.*)```", re.DOTALL | re.IGNORECASE)
_NAMES_ITS_DIALECT = {"type": "object", "properties": {"$schema": {"type": "string"}}}


def schema_rule(schema: dict[str, Any] | str, title: str) -> Callable[..., bool]:
    """Makes the reward function for a JSON Schema, given inline or as a file."""
    contents = _read(schema, title) if isinstance(schema, str) else schema
    nowhere: Registry[Any] = Registry()  # without a registry, jsonschema downloads what a $ref names
    try:
        Draft202012Validator(_NAMES_ITS_DIALECT).validate(contents)
        dialect = validator_for(contents, default=Draft202012Validator)
        dialect.check_schema(contents)
        root = Resource.from_contents(contents, default_specification=DRAFT202012)
        _follow_references(root, nowhere.resolver_with_root(root))
    except (SchemaError, ValidationError) as error:
        raise InputError(
            f"The reward '{title}' has a mistake in its schema at {error.json_path}: {error.message}. Fix it."
        ) from None
    except Unresolvable as error:
        raise InputError(
            f"The reward '{title}' has a $ref to '{error.ref}', which is not in its schema. "
            "Nothing is fetched, so copy that part into $defs."
        ) from None
    validator = dialect(contents, registry=nowhere)

    def score(response: str) -> bool:
        fenced = _FENCED.fullmatch(response.strip())
        try:
            value = json.loads(fenced[1] if fenced else response, parse_constant=_refuse)
        except (ValueError, RecursionError):  # also a number of thousands of digits
            return False
        try:
            return validator.is_valid(value)
        except (ArithmeticError, RecursionError):  # such as 1e999 under multipleOf
            return False

    return score


def _read(path: str, title: str) -> Any:
    try:
        return json.loads(Path(path).read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(
            f"The reward '{title}' cannot read its schema {path} ({describe(error)}). Name a JSON file."
        ) from None


def _follow_references(resource: Resource[Any], resolver: Any) -> None:
    for keyword in ("$ref", "$dynamicRef") if isinstance(resource.contents, dict) else ():
        if isinstance(reference := resource.contents.get(keyword), str):
            resolver.lookup(reference)
    for part in resource.subresources():
        _follow_references(part, resolver.in_subresource(part))


def _refuse(constant: str) -> NoReturn:
    """Python reads NaN and Infinity, which are not JSON."""
    raise json.JSONDecodeError("not JSON", constant, 0)
