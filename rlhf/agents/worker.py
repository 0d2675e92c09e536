"""Runs agents in another process. Calls only go from the controller to a worker, so the controller polls.

controller                      worker
start(key, task)       ──>      the agent runs until it calls policy.chat
next_event(key)        <──      (0, question)
answer(key, 0, turn)   ──>      it goes on
next_event(key)        <──      the outcome
"""

import asyncio
import itertools
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from rlhf.agents.agent import Agent
from rlhf.agents.policy import Outcome
from rlhf.agents.turn import Occasion, Question, Turn
from rlhf.episode import Finish, Task
from rlhf.masking import remember
from rlhf.recipe.agent import AgentSettings

Answer = Turn | Finish | ValueError


@dataclass
class _Running:
    questions: asyncio.Queue[tuple[int, Question] | None] = field(default_factory=asyncio.Queue)
    answers: dict[int, asyncio.Future[Answer]] = field(default_factory=dict)
    numbers: "itertools.count[int]" = field(default_factory=itertools.count)
    play: asyncio.Task[Outcome] = field(init=False)

    async def ask(self, question: Question) -> Turn | Finish:
        number = next(self.numbers)
        self.answers[number] = asyncio.get_running_loop().create_future()
        self.questions.put_nowait((number, question))
        if isinstance(answer := await self.answers[number], ValueError):
            raise answer
        return answer


class AgentWorker:
    """The worker that runs agents in a process apart from the controller."""

    def __init__(self, agents: list[AgentSettings], secrets: Iterable[str] = ()) -> None:
        remember(secrets)
        self._agents = [Agent(each) for each in agents]
        self._running: dict[int, _Running] = {}

    def start(self, key: int, agent: int, task: Task, occasion: Occasion) -> None:
        """Begins to play an episode, which `key` names from then on."""
        running = self._running[key] = _Running()
        running.play = asyncio.create_task(self._agents[agent].play(task, running.ask, occasion))
        running.play.add_done_callback(lambda _: running.questions.put_nowait(None))

    async def next_event(self, key: int) -> tuple[int, Question] | Outcome:
        """Waits for the episode's next question, or for its outcome."""
        running = self._running[key]
        if (question := await running.questions.get()) is not None:
            return question
        self._running.pop(key, None)
        return Outcome(error="it was cancelled") if running.play.cancelled() else running.play.result()

    def answer(self, key: int, number: int, answer: Answer) -> None:
        """Hands the policy's answer to the agent that asked."""
        if key in self._running and not (waiting := self._running[key].answers.pop(number)).done():
            waiting.set_result(answer)

    async def cancel(self, key: int) -> None:
        """Returns once the agent has cleaned up."""
        if running := self._running.pop(key, None):
            running.play.cancel()
            with suppress(asyncio.CancelledError):
                await running.play
