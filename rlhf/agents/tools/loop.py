"""The agent that offers tools, and runs the policy's calls until it answers without one."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

from rlhf.agents.policy import Policy
from rlhf.agents.turn import LimitReached, Schema
from rlhf.concurrency import all_of
from rlhf.episode import Message, Task
from rlhf.errors import InputError
from rlhf.images import with_inline_images


class Tool(Protocol):
    """What the policy can call."""

    name: str
    schema: Schema

    async def call(self, arguments: dict[str, Any], task: Task, seconds: float) -> tuple[Any, str | None]:
        """Returns what the model is told, and the name of the counter for its mistake, if it made one."""


@dataclass(frozen=True)
class Toolbox:
    """Tools that share a state for one episode."""

    tools: list[Tool]
    score: Callable[[], Awaitable[float | None]] | None = None  # of that state, once the policy has finished


OpenToolbox = Callable[[Task, Policy], AbstractAsyncContextManager[Toolbox]]


@dataclass(frozen=True)
class ToolAgent:
    """The tool-calling loop. A turn's calls run at once, or in order if some tools have a state."""

    tools: list[Tool]
    timeout_seconds: float
    toolboxes: list[OpenToolbox] = field(default_factory=list)

    def __post_init__(self) -> None:
        _by_name(self.tools)

    async def __call__(
        self, task: Task, policy: Policy, own: Toolbox | None = None, messages: list[Message] | None = None
    ) -> float | None:
        """An environment adds its `own` tools, and may give other `messages` than the task's."""
        async with AsyncExitStack() as stack:
            boxes = [await stack.enter_async_context(each(task, policy)) for each in self.toolboxes]
            boxes += [own] if own else []
            tools = _by_name([*self.tools, *(tool for box in boxes for tool in box.tools)])
            with suppress(LimitReached):  # the state that the policy reached still counts
                await self._converse(messages or task.messages, tools, bool(boxes), task, policy)
            policy.stop_clock()
            scores = [score for box in boxes if box.score and (score := await box.score()) is not None]
        return sum(scores) if scores else None

    async def _converse(
        self, messages: list[Message], tools: dict[str, Tool], in_order: bool, task: Task, policy: Policy
    ) -> None:
        async def answer(call: dict[str, Any]) -> Message:
            tool = tools[call["function"]["name"]]
            content, mistake = await tool.call(call["function"]["arguments"], task, self.timeout_seconds)
            if mistake:
                policy.outcome.counts[mistake] += 1
            message = {"role": "tool", "tool_call_id": call["id"], "name": tool.name, "content": content}
            return with_inline_images(message)

        schemas = [tool.schema for tool in tools.values()]
        while (turn := await policy.chat(messages, schemas)).tool_calls or turn.problems:
            calls = turn.tool_calls
            answers = [await answer(each) for each in calls] if in_order else await all_of(map(answer, calls))
            messages += [turn.message, *answers]
            # Some templates refuse a tool message without its call, and others two user turns in a row.
            feedback = "\n".join(f"Error: {problem}" for problem in turn.problems)
            if feedback and answers:
                messages[-1]["content"] += f"\n{feedback}"
            elif feedback:
                messages.append({"role": "user", "content": feedback})


def _by_name(tools: list[Tool]) -> dict[str, Tool]:
    named: dict[str, Tool] = {}
    for tool in tools:
        if named.setdefault(tool.name, tool) is not tool:
            raise InputError(f"Two tools are named '{tool.name}'. Rename or remove one.")
    return named
