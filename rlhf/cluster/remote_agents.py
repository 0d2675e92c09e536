"""Plays episodes on agent workers. Their questions come back here, where the tokens are recorded."""

import asyncio
import itertools
from collections import Counter
from contextlib import suppress

from rlhf.agents.policy import Outcome
from rlhf.agents.turn import Ask, Occasion, Question
from rlhf.agents.worker import AgentWorker, Answer
from rlhf.cluster.group import WorkerGroup
from rlhf.cluster.supervisor import Replaced, WorkerSupervisor
from rlhf.concurrency import task_group
from rlhf.episode import Task
from rlhf.errors import RunError, describe

_CLEANING_SECONDS = 30


class RemoteAgents:
    """Spreads episodes over the agent workers, and relays their requests to the policy."""

    def __init__(self, workers: list[WorkerSupervisor[AgentWorker]]) -> None:
        self._open, self._keys = dict.fromkeys(workers, 0), itertools.count()
        self._homes: dict[str, WorkerSupervisor[AgentWorker]] = {}
        self._playing = Counter[str]()

    async def play(self, agent: int, task: Task, ask: Ask, occasion: Occasion) -> Outcome:
        """Plays one episode on an agent worker, and answers its questions with `ask`."""
        # A group stays in one process, since a seed's task may depend on that process's string hashes.
        home = self._homes.setdefault(task.id, min(self._open, key=self._open.__getitem__))
        self._open[home] += 1
        self._playing[task.id] += 1
        try:
            async with home.supervised() as worker:
                return await self._play_on(worker, agent, task, ask, occasion)
        except Replaced as loss:
            return Outcome(error=f"its worker was lost. {loss}".removesuffix("."), was_lost=True)
        finally:
            self._open[home] -= 1
            self._playing[task.id] -= 1
            if not self._playing[task.id]:
                del self._playing[task.id], self._homes[task.id]

    async def _play_on(
        self, worker: WorkerGroup[AgentWorker], agent: int, task: Task, ask: Ask, occasion: Occasion
    ) -> Outcome:
        key = next(self._keys)

        async def relay(number: int, question: Question) -> None:
            answer: Answer
            try:
                answer = await ask(question)
            except Exception as error:  # it fails this episode alone, as it would in the controller
                answer = error if type(error) is ValueError else ValueError(describe(error))
            await worker.call(AgentWorker.answer, key, number, answer)

        try:
            await worker.call(AgentWorker.start, key, agent, task, occasion)
            async with task_group() as relays:
                while not isinstance(event := await worker.call(AgentWorker.next_event, key), Outcome):
                    relays.create_task(relay(*event))
            return event
        except asyncio.CancelledError:
            with suppress(RunError, TimeoutError):
                await asyncio.wait_for(worker.call(AgentWorker.cancel, key), _CLEANING_SECONDS)
            raise
