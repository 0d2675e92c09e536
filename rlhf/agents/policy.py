"""The one primitive: an agent is `async def agent(task, policy)`, and `policy` is this client.

It lives beside the agent, perhaps in another process, and deals in messages. The tokens are kept by a
`Recorder` in the controller, which `ask` reaches.
"""

import asyncio
import copy
import math
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from typing import Any

from rlhf.agents.turn import Ask, LimitReached, Question, Schema, Turn
from rlhf.episode import Finish, Message
from rlhf.images import with_inline_images


@dataclass
class Outcome:
    """What the agent's side knows of an episode."""

    turn_rewards: dict[int, float] = field(default_factory=dict)
    final_reward: float | None = None
    counts: Counter[str] = field(default_factory=Counter)
    limit: Finish | None = None
    error: str | None = None
    reply_failed: bool = False  # the error is none that is known to be ours
    was_lost: bool = False  # with its worker, so it may be played again


class Policy:
    """An agent's client for the model that is being trained."""

    def __init__(self, ask: Ask, clock: asyncio.Timeout | None = None) -> None:
        self._ask, self._clock = ask, clock
        self._last_turn: int | None = None
        self._waiting, self._paused_at = 0, 0.0
        self._deadline: float | None = None
        self.outcome = Outcome()

    async def chat(
        self,
        messages: Sequence[Message],
        tools: Sequence[Schema] = (),
        *,
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
    ) -> Turn:
        """Samples the next assistant turn. The recipe decides how; `max_tokens` can only shorten it.

        Raises ValueError for messages that cannot be rendered, and LimitReached if the episode is over.
        """
        stops = (stop,) if isinstance(stop, str) else tuple(stop)
        question = Question(
            copy.deepcopy([*map(with_inline_images, messages)]), list(tools), max_tokens, stops
        )
        with self._clock_paused():
            answer = await self._ask(question)
        if not isinstance(answer, Turn):
            self.outcome.limit = answer
            raise LimitReached(answer)
        self._last_turn = answer.index
        self.outcome.counts.update(tool_turns=bool(answer.tool_calls), malformed=len(answer.problems))
        return answer

    def reward(self, value: float) -> None:
        """Adds to the reward of the latest turn."""
        if self._last_turn is None:
            raise ValueError("there is no turn to reward yet")
        rewards = self.outcome.turn_rewards
        rewards[self._last_turn] = rewards.get(self._last_turn, 0.0) + checked_reward(value)

    @asynccontextmanager
    async def endpoint(self) -> AsyncIterator[tuple[str, str]]:
        """The base URL and the key of an OpenAI-compatible API, for this episode alone."""
        from rlhf.agents.endpoint import serving

        async with serving(self.chat) as address:
            yield address

    @contextmanager
    def _clock_paused(self) -> Iterator[None]:
        """A busy generator must not use up an episode's time."""
        now, clock = asyncio.get_running_loop().time, self._clock
        if clock is not None and not self._waiting and not clock.expired():
            self._deadline, self._paused_at = clock.when(), now()
            clock.reschedule(None)
        self._waiting += 1
        try:
            yield
        finally:
            self._waiting -= 1
            if self._clock is not None and not self._waiting and self._deadline is not None:
                self._clock.reschedule(self._deadline + now() - self._paused_at)
                self._deadline = None

    def stop_clock(self) -> None:
        """What the agent does from here on is not timed."""
        if self._clock is not None and not self._clock.expired():
            self._clock.reschedule(None)
        self._clock = None


def checked_reward(value: Any) -> float:
    """An agent's reward as a float. Raises ValueError unless it is a finite number."""
    if isinstance(value, str | bytes) or not hasattr(value, "__float__") or not math.isfinite(float(value)):
        raise ValueError(f"a reward should be a finite number, not {value!r:.60}")
    return float(value)
