"""The one primitive: an agent is `async def agent(task, policy)`, and `policy` is this client.

It lives beside the agent, perhaps in another process, and deals in messages. The tokens are kept by a
`Recorder` in the controller, which `ask` reaches.
"""

import asyncio
import copy
import math
import re
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from typing import Any

from rlhf.agents.turn import Ask, LimitReached, Occasion, Question, Schema, Turn, tools_for
from rlhf.episode import Finish, Message
from rlhf.images import with_inline_images


@dataclass
class Outcome:
    """What the agent's side knows of an episode."""

    turn_rewards: dict[int, float] = field(default_factory=dict)
    final_reward: float | None = None
    counts: Counter[str] = field(default_factory=Counter)
    artifacts: dict[str, Any] = field(default_factory=dict)  # for the rewards
    limit: Finish | None = None
    error: str | None = None
    reply_failed: bool = False  # the reply may have caused the error, since it is no known outage
    was_lost: bool = False  # its worker died, so it may be played again


class Policy:
    """An agent's client for the model that is being trained."""

    def __init__(
        self, ask: Ask, clock: asyncio.Timeout | None = None, occasion: Occasion | None = None
    ) -> None:
        self._ask = ask
        self._clock = clock
        occasion = occasion or Occasion()
        self.step = occasion.step  # how many steps the run has finished
        self.sample = occasion.sample  # the episode's position in its group
        self.is_evaluation = occasion.is_evaluation
        self._last_turns: dict[str | None, int] = {}  # by role, and under None the latest of all
        self._sent: list[Message] = []
        self._waiting, self._paused_at = 0, 0.0
        self._deadline: float | None = None
        self.outcome, self.at_limit = Outcome(), asyncio.Event()

    async def chat(
        self,
        messages: Sequence[Message],
        tools: Sequence[Schema] = (),
        *,
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
        tool_choice: str = "auto",
        json_schema: dict[str, Any] | None = None,
        role: str | None = None,
        train: bool = True,
    ) -> Turn:
        """Samples the next assistant turn. The recipe decides how; `max_tokens` can only shorten it.

        `tool_choice` is "auto", "none", "required" or a tool's name. A `role` has a baseline of its own.
        Raises ValueError for messages that cannot be rendered, and LimitReached if the episode is over.
        """
        given, known = [*map(with_inline_images, messages)], len(self._sent)
        known = known if given[:known] == self._sent else 0
        self._sent = self._sent[:known] + copy.deepcopy(given[known:])
        stops = (stop,) if isinstance(stop, str) else tuple(stop)
        offered, must_call = tools_for(tool_choice, list(tools))
        return await self._answer(
            Question(self._sent, offered, max_tokens, stops, must_call, json_schema, role, train)
        )

    async def _answer(self, question: Question) -> Turn:
        """Samples the turn for `chat` or the endpoint. The question's messages must not change afterwards."""
        if question.role is not None and not re.fullmatch(r"[\w.-]+", str(question.role)):
            raise ValueError(f"a role should be a name of letters and digits, not {question.role!r:.60}")
        with self._clock_paused():
            answer = await self._ask(question)
        if not isinstance(answer, Turn):
            self.outcome.limit = answer
            self.at_limit.set()
            raise LimitReached(answer)
        if question.train:
            self._last_turns |= {None: answer.index, question.role: answer.index}
            malformed = len(answer.problems) or answer.was_repaired
            self.outcome.counts.update(tool_turns=bool(answer.tool_calls), malformed=int(malformed))
            self.outcome.counts.update(["repaired", f"repaired/{question.role or ''}"] * answer.was_repaired)
        return answer

    def reward(self, value: float, turn: Turn | None = None, *, role: str | None = None) -> None:
        """Adds to the reward of that turn, or else of the role's latest, or else of the latest."""
        index = self._last_turns.get(role) if turn is None else turn.index
        if index is None:
            raise ValueError(
                "there is no turn to reward yet" if role is None else f"'{role}' has had no turn"
            )
        if index < 0:
            raise ValueError("a call with train=False cannot be rewarded")
        self.outcome.turn_rewards[index] = self.outcome.turn_rewards.get(index, 0.0) + checked_reward(value)

    @asynccontextmanager
    async def endpoint(self) -> AsyncIterator[tuple[str, str]]:
        """The base URL and the key of an API like OpenAI's and Anthropic's, for this episode alone."""
        from rlhf.agents.api.endpoint import serving

        async with serving(self._answer) as address:
            yield address

    @contextmanager
    def _clock_paused(self) -> Iterator[None]:
        """Pauses the time limit for the body, so that a busy generator does not use up an episode's time."""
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
        """Stops the episode's time limit, so that what the agent does from here on is not timed."""
        if self._clock is not None and not self._clock.expired():
            self._clock.reschedule(None)
        self._clock = None


def record_result(policy: Policy, result: Any) -> None:
    """Records what an agent returned: nothing, the episode's reward, or a reward for each role."""
    if not isinstance(result, dict):
        policy.outcome.final_reward = None if result is None else checked_reward(result)
        return
    if not (played := result.keys() & policy._last_turns.keys()):
        raise ValueError(f"a reward should be a number, or one for each role that played, not {result!r:.60}")
    for role in sorted(played):
        policy.reward(result[role], role=role)


def checked_reward(value: Any) -> float:
    """An agent's reward as a float. Raises ValueError unless it is a finite number."""
    if isinstance(value, str | bytes) or not hasattr(value, "__float__") or not math.isfinite(float(value)):
        raise ValueError(f"a reward should be a finite number, not {value!r:.60}")
    return float(value)
