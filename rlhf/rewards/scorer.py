"""Sums a recipe's rewards for an episode. A failure leaves it unscored; it is never a reward of 0."""

import asyncio
import math
import threading
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from rlhf.data.chat import Renderer
from rlhf.episode import Episode, Task, Tokens
from rlhf.errors import InputError, suggest
from rlhf.recipe.rewards import RewardSettings
from rlhf.rewards.functions import PROVIDED, RewardFailure, Signature, load_function
from rlhf.rewards.inline import InlineCaller
from rlhf.rewards.processes import ProcessCaller


@dataclass(frozen=True)
class Reward:
    settings: RewardSettings
    signature: Signature | None  # None for a model

    @classmethod
    def load(cls, settings: RewardSettings) -> "Reward":
        return cls(
            settings, None if settings.model else Signature.of(load_function(settings), settings.title)
        )

    def applies_to(self, task: Task) -> bool:
        return self.settings.sources is None or task.source in self.settings.sources


def check_rewards(
    rewards: list[Reward],
    task_sets: list[list[Task]],
    scored_by_agent: Callable[[Task], bool] = lambda _: False,
) -> None:
    """Refuses what would fail on every episode of some task."""
    sources = {task.source for tasks in task_sets for task in tasks}
    for reward in rewards:
        for source in set(reward.settings.sources or ()) - sources:
            label = reward.settings.title
            raise InputError(
                f"The reward '{label}' names the source '{source}', which no row has. "
                f"{suggest(source, sources)}"
            )
    for tasks in task_sets:
        for task in tasks:
            if not (scored_by_agent(task) or any(reward.applies_to(task) for reward in rewards)):
                raise InputError(f"No reward applies to {task.origin}. Add '{task.source}' to one's sources.")
        for reward in rewards:
            if reward.signature and (covered := [task for task in tasks if reward.applies_to(task)]):
                _check_arguments(reward.settings, reward.signature.required, covered)


def _check_arguments(settings: RewardSettings, required: tuple[str, ...], tasks: list[Task]) -> None:
    label = settings.title
    known = {*PROVIDED, *(column for task in tasks for column in task.row)}
    for name in required:
        if name not in known:
            raise InputError(
                f"The reward '{label}' takes '{name}', which is neither provided nor a column "
                f"(see {tasks[0].origin}). {suggest(name, known)}"
            )
    # A user's function may skip the rows without an answer, by returning None.
    lacking = [task for task in tasks if task.answer is None or task.answer in ("", [])]
    if "answer" in required and lacking and (settings.name or len(lacking) == len(tasks)):
        raise InputError(
            f"The reward '{label}' needs an answer, and {lacking[0].origin} has none. "
            "Add it, or name its column with data.answer_key."
        )


@dataclass(frozen=True)
class ModelCaller:
    encode: Callable[[Task, Episode], Tokens]  # raises RewardFailure
    scores: Callable[[list[Episode]], Awaitable[list[float]]]  # of their transcripts


class Scorer:
    """Functions score each episode as it ends. Models then score all together, in a repeatable batch."""

    def __init__(
        self,
        rewards: list[Reward],
        inline: bool,
        models: dict[str, ModelCaller],
        optional: bool = False,
        renderer: Renderer | None = None,
        steps: int = 0,
    ) -> None:
        """`inline` runs users' functions in this process. Built-in rules can hang where no alarm reaches.

        `optional` is for an algorithm that needs no rewards, in a recipe that has none.
        """
        self._optional, self._renderer, self._steps = optional, renderer, steps
        self.step = 0  # how many the run has finished
        inline = inline and threading.current_thread() is threading.main_thread()
        self._rewards, self._models = rewards, models
        self._callers = {
            each.settings.title: (InlineCaller if inline and each.settings.function else ProcessCaller)(
                each.settings
            )
            for each in rewards
            if each.signature
        }

    async def call_functions(self, episode: Episode, task: Task, raw_response: str) -> None:
        values = (episode.messages[-1]["content"], raw_response, task.prompt, task.answer, episode.finish)
        provided = dict(zip(PROVIDED, (*values, task.row, episode), strict=True))
        for reward in self._rewards:
            if reward.signature and reward.applies_to(task) and episode.error is None:
                title = reward.settings.title
                try:
                    value = await self._callers[title].call(reward.signature.arguments(task, provided))
                except RewardFailure as failure:
                    episode.error = f"the reward '{title}' {failure}"
                else:
                    episode.components |= {} if value is None else {title: value}

    async def finish(self, tasks: dict[Episode, Task]) -> None:
        """Leaves each episode with its `reward` and `components`, or with its `error`."""
        for reward in self._rewards:
            if reward.settings.model:
                open_tasks = {e: task for e, task in tasks.items() if reward.applies_to(task) and not e.error}
                await self._call_model(reward.settings.title, open_tasks)
        weights = {reward.settings.title: reward.settings.weight for reward in self._rewards}
        for episode in tasks:
            if episode.error is None and episode.components:
                episode.reward = sum(weights.get(name, 1) * each for name, each in episode.components.items())
            elif episode.error or not self._optional:
                episode.reward, episode.components = None, {}
                episode.error = episode.error or "every reward returned None"

    async def _call_model(self, title: str, tasks: dict[Episode, Task]) -> None:
        model, readings = self._models[title], {}
        for episode, task in tasks.items():
            try:
                transcript = model.encode(task, episode)
            except RewardFailure as failure:
                episode.error = f"the reward '{title}' {failure}"
            else:
                readings[episode] = Episode(
                    episode.task, episode.group, episode.sample, transcript=transcript
                )
        scores = await model.scores(list(readings.values())) if readings else []
        for episode, score in zip(readings, scores, strict=True):
            if math.isfinite(score):
                episode.components[title] = score
            else:
                episode.error = f"the reward '{title}' returned {score}"

    async def close(self) -> None:
        await asyncio.gather(*(caller.close() for caller in self._callers.values()))
