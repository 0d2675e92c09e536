"""Sums a recipe's rewards for an episode. A failure leaves it unscored; it is never a reward of 0."""

import asyncio
import threading
from dataclasses import dataclass

from rlhf.episode import Episode, Task
from rlhf.errors import InputError, suggest
from rlhf.recipe.schema import RewardSettings
from rlhf.rewards.functions import PROVIDED, RewardFailure, Signature, load_function
from rlhf.rewards.inline import InlineCaller
from rlhf.rewards.processes import ProcessCaller


@dataclass(frozen=True)
class Reward:
    settings: RewardSettings
    signature: Signature

    @classmethod
    def load(cls, settings: RewardSettings) -> "Reward":
        return cls(settings, Signature.of(load_function(settings), settings.label))

    def applies_to(self, task: Task) -> bool:
        return self.settings.sources is None or task.source in self.settings.sources


def check_rewards(rewards: list[Reward], task_sets: list[list[Task]]) -> None:
    """Refuses what would fail on every episode of some task."""
    sources = {task.source for tasks in task_sets for task in tasks}
    for reward in rewards:
        for source in set(reward.settings.sources or ()) - sources:
            label = reward.settings.label
            raise InputError(
                f"The reward '{label}' names the source '{source}', which no row has. "
                f"{suggest(source, sources)}"
            )
    for tasks in task_sets:
        for task in tasks:
            if not any(reward.applies_to(task) for reward in rewards):
                raise InputError(f"No reward applies to {task.origin}. Add '{task.source}' to one's sources.")
        for reward in rewards:
            if covered := [task for task in tasks if reward.applies_to(task)]:
                _check_arguments(reward, covered)


def _check_arguments(reward: Reward, tasks: list[Task]) -> None:
    label, required = reward.settings.label, reward.signature.required
    known = {*PROVIDED, *(column for task in tasks for column in task.row)}
    for name in required:
        if name not in known:
            raise InputError(
                f"The reward '{label}' takes '{name}', which is neither provided nor a column "
                f"(see {tasks[0].origin}). {suggest(name, known)}"
            )
    # A user's function may skip the rows without an answer, by returning None.
    lacking = [task for task in tasks if task.answer is None or task.answer in ("", [])]
    if "answer" in required and lacking and (reward.settings.name or len(lacking) == len(tasks)):
        raise InputError(
            f"The reward '{label}' needs an answer, and {lacking[0].origin} has none. "
            "Add it, or name its column with data.answer_key."
        )


class Scorer:
    def __init__(self, rewards: list[Reward], inline: bool) -> None:
        """`inline` runs users' functions in this process. Built-in rules can hang where no alarm reaches."""
        inline = inline and threading.current_thread() is threading.main_thread()
        self._callers = [
            (
                reward,
                (InlineCaller if inline and reward.settings.function else ProcessCaller)(reward.settings),
            )
            for reward in rewards
        ]

    async def score(self, episode: Episode, task: Task, raw_response: str) -> None:
        """Sets the episode's `reward` and `components`, or its `error`."""
        values = (episode.messages[-1]["content"], raw_response, task.prompt, task.answer, episode.finish)
        provided = dict(zip(PROVIDED, (*values, task.row, episode), strict=True))
        total, components = 0.0, {}
        for reward, caller in self._callers:
            if not reward.applies_to(task):
                continue
            try:
                value = await caller.call(reward.signature.arguments(task, provided))
            except RewardFailure as failure:
                episode.error = f"the reward '{reward.settings.label}' {failure}"
                return
            if value is not None:
                components[reward.settings.label] = value
                total += reward.settings.weight * value
        if components:
            episode.reward, episode.components = total, components
        else:
            episode.error = "every reward returned None"

    async def close(self) -> None:
        await asyncio.gather(*(caller.close() for _, caller in self._callers))
