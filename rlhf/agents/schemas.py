"""Checks a value against a JSON schema, and finds the nearest one that fits."""

import json
import math
from typing import Any

from jsonschema import Draft202012Validator, SchemaError
from referencing import Registry
from referencing.exceptions import Unresolvable

_MAX_DEPTH, _MAX_SIZE = 32, 1000
UNUSABLE = (Unresolvable, RecursionError, LookupError, TypeError, AttributeError)


class JsonSchema:
    """A JSON schema that values are checked against and fitted to. Raises ValueError if it is invalid."""

    def __init__(self, root: dict[str, Any]) -> None:
        try:
            Draft202012Validator.check_schema(root)
        except SchemaError as error:
            raise ValueError(f"the JSON schema is not valid: {error.message:.200}") from None
        self._root = root
        self._validator = Draft202012Validator(root, registry=Registry())  # so no address is fetched

    def accepts(self, value: Any, part: Any = None) -> bool:
        """Whether the value fits that part of the schema, or else all of it."""
        return self._validator.evolve(schema=self._root if part is None else part).is_valid(value)

    def fit(self, value: Any, part: Any = None, depth: int = 0) -> Any:
        """Keeps what fits, and puts the plainest value that the schema allows in the place of the rest."""
        part = self._root if part is None else part
        if self.accepts(value, part) or not isinstance(part, dict) or depth > _MAX_DEPTH:
            return value
        if "$ref" in part:
            target = self._root
            for key in part["$ref"].split("/")[1:]:
                target = target[key]
            return self.fit(value, target, depth + 1)
        if stated := [part[key] for key in ("const", "default") if key in part] + part.get("enum", []):
            return stated[0]
        if options := part.get("anyOf") or part.get("oneOf") or part.get("allOf"):
            return self.fit(value, options[0], depth + 1)
        kind = part.get("type", "object")
        match kind[0] if isinstance(kind, list) else kind:
            case "object":
                given, known = value if isinstance(value, dict) else {}, part.get("properties", {})
                keys = dict.fromkeys([*(key for key in given if key in known), *part.get("required", ())])
                return {key: self.fit(given.get(key), known.get(key, True), depth + 1) for key in keys}
            case "array":
                items = (value if isinstance(value, list) else [])[: part.get("maxItems")]
                items += [None] * min(part.get("minItems", 0) - len(items), _MAX_SIZE)
                return [self.fit(each, part.get("items", True), depth + 1) for each in items]
            case "string":
                text = value if isinstance(value, str) else "" if value is None else json.dumps(value)
                return text[: part.get("maxLength")].ljust(min(part.get("minLength", 0), _MAX_SIZE))
            case "integer" | "number":
                low: Any = part.get("minimum", part.get("exclusiveMinimum", -1))
                high: Any = part.get("maximum", part.get("exclusiveMaximum", 1))
                near = [0, low, high, math.floor(low) + 1, math.ceil(high) - 1, (low + high) / 2]
                return next((each for each in near if self.accepts(each, part)), 0)
        return False if self.accepts(False, part) else None
