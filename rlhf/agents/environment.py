"""A Gym-style environment as an agent: `reset` gives the first observation, and `step` takes a reply."""

import asyncio
import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rlhf.agents.calling import OwnThread
from rlhf.agents.policy import Policy
from rlhf.agents.turn import LimitReached
from rlhf.episode import Message, Task
from rlhf.errors import InputError
from rlhf.images import is_image, with_inline_images
from rlhf.rewards.signature import Signature

_CLOSING_SECONDS = 30


@dataclass(frozen=True)
class EnvironmentAgent:
    """Plays an episode against a Gym-style environment, which it builds anew each time."""

    build: Callable[..., Any]
    options: dict[str, Any]

    def check(self, name: str) -> None:
        """Refuses a class that lacks the methods of an environment."""
        for method in ("reset", "step") if inspect.isclass(self.build) else ():
            if not callable(getattr(self.build, method, None)):
                raise InputError(f"The environment '{name}' has no method '{method}'. Define it.")

    async def __call__(self, task: Task, policy: Policy) -> None:
        """Neither building nor closing is cut short by a time limit or by Ctrl-C."""
        with OwnThread() as thread:
            building = asyncio.create_task(thread.call(self.build, **copy.deepcopy(self.options)))
            try:
                await _play(await asyncio.shield(building), thread, task, policy)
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


async def _play(environment: Any, thread: OwnThread, task: Task, policy: Policy) -> None:
    # All the episodes of a task get one seed, so that a group's rewards can be compared.
    seed = task.row["seed"] if task.row.get("seed") is not None else int(task.id, 16) % 2**31
    seed = int(seed) if isinstance(seed, str) and seed.isdecimal() else seed  # a CSV's cells are text
    provided = {"task": task, "seed": seed, "prompt": task.prompt, "answer": task.answer, "row": task.row}
    arguments = Signature.of(environment.reset, "reset").arguments(task, provided)
    first = await thread.call(environment.reset, **arguments)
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
