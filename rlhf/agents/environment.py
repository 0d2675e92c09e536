"""An environment as an agent. After `reset`, `step` takes each reply, or else its methods are the tools."""

import asyncio
import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rlhf.agents.calling import OwnThread
from rlhf.agents.policy import Policy
from rlhf.agents.tools.loop import ToolAgent
from rlhf.agents.tools.methods import method_tools, toolbox_of, with_observation
from rlhf.agents.turn import LimitReached
from rlhf.episode import Message, Task
from rlhf.errors import InputError
from rlhf.images import is_image, with_inline_images
from rlhf.recipe.agent import AgentSettings
from rlhf.rewards.signature import Signature

_CLOSING_SECONDS = 30


@dataclass(frozen=True)
class EnvironmentAgent:
    """Plays an episode against an environment, which it builds anew each time."""

    build: Callable[..., Any]
    settings: AgentSettings
    with_tools: ToolAgent

    def check(self) -> None:
        """Refuses a class that lacks the methods of an environment."""
        kind: Any = self.build
        if not inspect.isclass(self.build):
            return
        name = self.settings.environment
        if not callable(getattr(kind, "reset", None)):
            raise InputError(f"The environment '{name}' has no method 'reset'. Define it.")
        if self.has_tools(kind) and not method_tools(kind):
            raise InputError(
                f"The environment '{name}' has no method 'step', and none to be a tool. Define one."
            )
        if not self.has_tools(kind) and self.settings.has_tools:
            raise InputError(
                f"The environment '{name}' takes each reply in 'step', so it can have no tools beside it."
            )

    def has_tools(self, kind: Any) -> bool:
        """Whether the methods of an environment of this class are tools."""
        return self.settings.methods_as_tools or not hasattr(kind, "step")

    async def _play(self, environment: Any, thread: OwnThread, task: Task, policy: Policy) -> float | None:
        provided = {
            "task": task,
            "seed": seed_of(task),
            "prompt": task.prompt,
            "answer": task.answer,
            "row": task.row,
        }
        signature = Signature.of(environment.reset, "The environment's 'reset'")
        first = await thread.call(environment.reset, **signature.arguments(task, provided))
        if not self.has_tools(environment):
            await _step_through(environment, first, thread, task, policy)
            return None
        toolbox = toolbox_of(environment, thread, policy, str(self.settings.environment))
        return await self.with_tools(task, policy, toolbox, with_observation(task.messages, first))

    async def __call__(self, task: Task, policy: Policy) -> float | None:
        """Plays one episode. A time limit or Ctrl-C cuts short neither building nor closing."""
        with OwnThread() as thread:
            building = asyncio.create_task(thread.call(self.build, **copy.deepcopy(self.settings.options)))
            try:
                return await self._play(await asyncio.shield(building), thread, task, policy)
            finally:
                policy.stop_clock()
                closing = asyncio.create_task(asyncio.wait_for(_close(building, thread), _CLOSING_SECONDS))
                try:
                    await asyncio.shield(closing)
                finally:
                    await asyncio.wait([closing])


async def _close(building: asyncio.Task[Any], thread: OwnThread) -> None:
    if hasattr(environment := await building, "close"):
        with OwnThread() as spare:  # for when a step hangs
            await (spare if thread.is_busy else thread).call(environment.close)


def seed_of(task: Task) -> Any:
    """The seed that all the episodes of a task share, so that a group's rewards can be compared."""
    seed = task.row["seed"] if task.row.get("seed") is not None else int(task.id, 16) % 2**31
    return int(seed) if isinstance(seed, str) and seed.isdecimal() else seed  # a CSV's cells are text


async def _step_through(environment: Any, first: Any, thread: OwnThread, task: Task, policy: Policy) -> None:
    first = first[0] if isinstance(first, tuple) else first  # Gymnasium adds an info
    messages = task.messages if first is None else _messages(first)
    while True:
        turn = await policy.chat(messages)
        observation, reward, ended, cut, info = _unpack(await thread.call(environment.step, turn.content))
        policy.reward(0.0 if reward is None else reward)
        policy.outcome.counts["malformed" if info.get("malformed") else "tool_turns"] += 1
        if ended:
            return
        if cut:
            policy.outcome.limit = "turns"
            raise LimitReached("turns")
        messages += [turn.message, *_messages(observation)]


def _unpack(result: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
    match result:
        case (observation, reward, done):
            return observation, reward, done, False, {}
        case (observation, reward, done, dict() | None as info):
            return observation, reward, done, False, info or {}
        case (observation, reward, terminated, truncated, dict() | None as info):
            return observation, reward, terminated, truncated, info or {}
    raise ValueError(f"step should return (observation, reward, done), not {result!r:.80}")


def _messages(observation: Any) -> list[Message]:
    if isinstance(observation, str):
        return [{"role": "user", "content": observation}]
    parts = observation if isinstance(observation, list) else [observation]
    if any(map(is_image, parts)):
        return [with_inline_images({"role": "user", "content": parts})]
    if isinstance(observation, list):
        return list(map(with_inline_images, observation))
    raise ValueError(
        f"an observation should be text, an image, or a list of those or of messages, not {observation!r:.80}"
    )
