"""Plays episodes on agent workers. Their questions come back here, where the tokens are recorded."""

import asyncio
import itertools
from contextlib import suppress

from rlhf.agents.policy import Ask, Outcome, Question
from rlhf.agents.worker import AgentWorker, Answer
from rlhf.cluster.group import WorkerGroup
from rlhf.episode import Task
from rlhf.errors import RunError, describe


class RemoteAgents:
    def __init__(self, workers: WorkerGroup[AgentWorker]) -> None:
        self._open, self._keys = dict.fromkeys(workers.members, 0), itertools.count()
        self._homes: dict[str, WorkerGroup[AgentWorker]] = {}

    async def play(self, agent: int, task: Task, ask: Ask) -> Outcome:
        # A group stays in one process, since a seed's task may depend on that process's string hashes.
        worker = self._homes.setdefault(task.id, min(self._open, key=self._open.__getitem__))
        key = next(self._keys)

        async def relay(number: int, question: Question) -> None:
            answer: Answer
            try:
                answer = await ask(question)
            except Exception as error:  # it fails this episode alone, as it would in the controller
                answer = error if type(error) is ValueError else ValueError(describe(error))
            await worker.call(AgentWorker.answer, key, number, answer)

        self._open[worker] += 1
        try:
            await worker.call(AgentWorker.start, key, agent, task)
            async with asyncio.TaskGroup() as relays:
                while not isinstance(event := await worker.call(AgentWorker.next_event, key), Outcome):
                    relays.create_task(relay(*event))
            return event
        except asyncio.CancelledError:
            with suppress(RunError):
                await worker.call(AgentWorker.cancel, key)
            raise
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        finally:
            self._open[worker] -= 1
            if not any(self._open.values()):
                self._homes.clear()
