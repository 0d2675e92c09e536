"""An agent made of plain typed functions: the model calls them until it answers without a call."""

import asyncio
import inspect
import json
import re
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, get_type_hints

from pydantic import ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_jsonable_python

from rlhf.agents.calling import OwnThread
from rlhf.agents.policy import Policy
from rlhf.agents.turn import Schema
from rlhf.concurrency import all_of
from rlhf.episode import Message, Task
from rlhf.errors import InputError, describe, is_outage
from rlhf.images import with_inline_images

_SECTION = re.compile(r"^(Args|Arguments|Parameters|Returns|Yields|Raises|Examples?|Notes?):$", re.MULTILINE)
_ARGUMENT = re.compile(r"(\w+)\s*(?:\(.*?\))?:(.*)")
_MAX_COMPLAINTS = 5


def tool_agent(
    functions: list[Callable[..., Any]], timeout_seconds: float
) -> Callable[[Task, Policy], Awaitable[None]]:
    """Makes an agent that offers these functions as tools, and runs the policy's calls of them."""
    tools: dict[str, Tool] = {}
    for tool in map(Tool, functions):
        if tools.setdefault(tool.name, tool) is not tool:
            raise InputError(f"Two tools are named '{tool.name}'. Rename or remove one.")
    schemas = [tool.schema for tool in tools.values()]

    async def answer(call: dict[str, Any], task: Task, policy: Policy) -> Message:
        tool = tools[call["function"]["name"]]
        content, mistake = await tool.call(call["function"]["arguments"], task, timeout_seconds)
        if mistake:
            policy.outcome.counts[mistake] += 1
        message = {"role": "tool", "tool_call_id": call["id"], "name": tool.name, "content": content}
        return with_inline_images(message)

    async def agent(task: Task, policy: Policy) -> None:
        messages = task.messages
        while (turn := await policy.chat(messages, schemas)).tool_calls or turn.problems:
            answers = await all_of(answer(call, task, policy) for call in turn.tool_calls)
            messages += [turn.message, *answers]
            # Some templates refuse a tool message without its call, and others two user turns in a row.
            feedback = "\n".join(f"Error: {problem}" for problem in turn.problems)
            if feedback and answers:
                messages[-1]["content"] += f"\n{feedback}"
            elif feedback:
                messages.append({"role": "user", "content": feedback})

    return agent


class Tool:
    """A user's function as a tool: its JSON schema, and the checking of the model's calls."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.name: str = getattr(function, "__name__", "")
        if not self.name.isidentifier() or not inspect.isroutine(function):
            raise InputError(f"A tool should be a function with a name, not {function!r:.80}. Use 'def'.")
        summary, descriptions = _read_docstring(inspect.getdoc(function) or "")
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
        """What the model is told, and the count that its mistake goes under, if it made one."""
        try:
            valid = self._arguments.model_validate(arguments)
        except ValidationError as error:
            return f"Error: bad arguments for {self.name}. {_complaints(error)}", "malformed"
        values = {
            name: task if name in self._given_task else getattr(valid, f"field_{name}")
            for name in self._parameters
        }
        ordered = [values.pop(name) for name, p in self._parameters.items() if p.kind is p.POSITIONAL_ONLY]
        clock = asyncio.timeout(None if getattr(self._function, "has_own_deadline", False) else seconds)
        try:
            async with clock:
                with OwnThread() as thread:
                    result = await thread.call(self._function, *ordered, **values)
        except (Exception, SystemExit) as error:
            if is_outage(error):
                raise
            late = f"{self.name} took more than {seconds:g} seconds."
            reason = late if clock.expired() else describe(error)
            return f"Error: {reason}", "tool_errors"
        parts = list(result) if isinstance(result, list | tuple) else [result]
        if any(
            hasattr(each, "getpixel") for each in parts
        ):  # only a PIL image, so no result names a file to read
            return [each if hasattr(each, "getpixel") else _as_text(each) for each in parts], None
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
