"""A plain typed function as a tool."""

import asyncio
import copy
import inspect
import json
import re
from collections.abc import Callable
from typing import Annotated, Any, Self, get_type_hints

from pydantic import ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_jsonable_python

from rlhf.agents.calling import OwnThread
from rlhf.agents.turn import Schema
from rlhf.episode import Task
from rlhf.errors import InputError, describe, is_outage

_SECTION = re.compile(r"^(Args|Arguments|Parameters|Returns|Yields|Raises|Examples?|Notes?):$", re.MULTILINE)
_ARGUMENT = re.compile(r"(\w+)\s*(?:\(.*?\))?:(.*)")
_MAX_COMPLAINTS = 5


class FunctionTool:
    """A user's function as a tool: its JSON schema, and the checking of the model's calls."""

    def __init__(self, function: Callable[..., Any], has_own_deadline: bool = False, name: str = "") -> None:
        self._function, self._has_own_deadline = function, has_own_deadline
        self._thread: OwnThread | None = None
        self.name: str = name or getattr(function, "__name__", "")
        if not self.name.isidentifier() or not inspect.isroutine(function):
            raise InputError(f"A tool should be a function with a name, not {function!r:.80}. Use 'def'.")
        documented = getattr(function, "__self__", None) if name and not function.__doc__ else function
        summary, descriptions = _read_docstring(inspect.getdoc(documented) or "")
        self._parameters = inspect.signature(function).parameters
        try:
            hints = get_type_hints(function, include_extras=True)
            # Fields go by aliases, since pydantic keeps names such as `json` and `_id` for itself.
            fields: dict[str, Any] = {
                f"field_{name}": self._field(parameter, hints, descriptions.get(name))
                for name, parameter in self._parameters.items()
                if hints.get(name) is not Task
            }
            config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)
            self._arguments = create_model(self.name, __config__=config, **fields)
            parameters = self._arguments.model_json_schema(schema_generator=_WithoutTitles)
        except (NameError, PydanticUserError) as error:
            raise InputError(
                f"The types of the tool '{self.name}' have no JSON schema. Use str, int, float, bool, lists, "
                f"dicts, literals or models of them, defined at the top of the file. ({describe(error):.160})"
            ) from None
        self._given_task = {name for name in self._parameters if hints.get(name) is Task}
        del parameters["title"], parameters["additionalProperties"]
        self.schema: Schema = {
            "type": "function",
            "function": {"name": self.name, "description": summary, "parameters": parameters},
        }

    def bound(self, method: Callable[..., Any], thread: OwnThread | None = None) -> Self:
        """The same tool as a method of one object, whose plain methods all run on that thread."""
        tool = copy.copy(self)
        tool._function, tool._thread = method, thread
        return tool

    def _field(self, parameter: inspect.Parameter, hints: dict[str, Any], description: str | None) -> Any:
        where = f"The parameter '{parameter.name}' of the tool '{self.name}'"
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise InputError(f"{where} takes any number of values. Name each one, or take a list or a dict.")
        if parameter.name not in hints:
            raise InputError(f"{where} has no type. Annotate it, as in '{parameter.name}: str'.")
        given: dict[str, Any] = {"description": description} if description else {}
        hint = hints[parameter.name]
        if isinstance(parameter.default, FieldInfo):
            hint = Annotated[hint, parameter.default]
        elif parameter.default is not parameter.empty:
            given["default"] = parameter.default
        return hint, Field(alias=parameter.name, **given)

    async def call(self, arguments: dict[str, Any], task: Task, seconds: float) -> tuple[Any, str | None]:
        """Returns what the model is told, and the name of the counter for its mistake, if it made one."""
        try:
            valid = self._arguments.model_validate(arguments)
        except ValidationError as error:
            return f"Error: bad arguments for {self.name}. {_complaints(error)}", "malformed"
        values = {
            name: task if name in self._given_task else getattr(valid, f"field_{name}")
            for name in self._parameters
        }
        ordered = [values.pop(name) for name, p in self._parameters.items() if p.kind is p.POSITIONAL_ONLY]
        clock = asyncio.timeout(None if self._has_own_deadline else seconds)
        try:
            async with clock:
                with OwnThread() as spare:  # also for when an earlier call hangs
                    thread = spare if self._thread is None or self._thread.is_busy else self._thread
                    result = await thread.call(self._function, *ordered, **values)
        except (Exception, SystemExit) as error:
            if is_outage(error):
                raise
            late = f"{self.name} took more than {seconds:g} seconds."
            reason = late if clock.expired() else describe(error)
            return f"Error: {reason}", "tool_errors"
        parts = list(result) if isinstance(result, list | tuple) else [result]
        # TRL's tools return parts. Only a PIL image counts as one, so no result names a file to read.
        held = [e.get("image", e.get("text", e)) if isinstance(e, dict) and "type" in e else e for e in parts]
        if any(hasattr(each, "getpixel") for each in held):
            return [each if hasattr(each, "getpixel") else _as_text(each) for each in held], None
        return _as_text(result), None


class _WithoutTitles(GenerateJsonSchema):
    """A title repeats the name, and costs tokens in every prompt."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _read_docstring(docstring: str) -> tuple[str, dict[str, str]]:
    """The text before the first section, and what `Args:` says of each parameter."""
    summary, *sections = _SECTION.split(docstring)
    descriptions: dict[str, str] = {}
    for heading, body in zip(sections[::2], sections[1::2], strict=True):
        if heading in ("Args", "Arguments", "Parameters"):
            for entry in re.split(r"\n(?=\S)", inspect.cleandoc("\n" + body)):
                if match := _ARGUMENT.match(" ".join(entry.split())):
                    descriptions[match[1]] = match[2].strip()
    return summary.strip(), descriptions


def _complaints(error: ValidationError) -> str:
    first = error.errors()[:_MAX_COMPLAINTS]
    return " ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}." for each in first)


def _as_text(result: Any) -> str:
    if isinstance(result, str):
        return result
    try:
        return json.dumps(to_jsonable_python(result), ensure_ascii=False)
    except ValueError:
        return str(result)
