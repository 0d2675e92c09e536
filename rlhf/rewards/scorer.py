"""Sums a recipe's rewards for an episode. A failure of ours is never a reward of 0."""

import asyncio
import math
import threading
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from rlhf.data.chat import Renderer
from rlhf.episode import Episode, MediaSpan, Task, Tokens, by_group
from rlhf.given import Given
from rlhf.recipe.rewards import RewardSettings
from rlhf.rewards.attempt import Attempt, RunInfo
from rlhf.rewards.binding import Binding
from rlhf.rewards.blame import Floors
from rlhf.rewards.call import Score
from rlhf.rewards.failures import Exhausted, ReplyFailure, RewardFailure, with_retries
from rlhf.rewards.inline import InlineCaller
from rlhf.rewards.processes import ProcessCaller
from rlhf.rewards.reward import Reward, check_rewards
from rlhf.rewards.servers import ServerCaller
from rlhf.tracking.timing import BusyTimes

__all__ = ["ModelCaller", "Reward", "Scorer", "check_rewards"]

_NO_VALUE = "every reward returned None"


@dataclass(frozen=True)
class ModelCaller:
    """How the scorer reaches a reward model's workers."""

    encode: Callable[[Task, Episode], tuple[Tokens, list[MediaSpan]]]  # raises RewardFailure
    scores: Callable[[list[Episode]], Awaitable[list[float]]]  # of their transcripts
    is_reference: bool = False  # it is given the sampled tokens too, and sets their `reference_logprobs`


class Scorer:
    """Calls the rewards. Most score each episode as it ends, and those that take a batch wait for `finish`.

    What a reward reports beside its value is kept in `components` as TITLE/NAME, and is not summed.
    """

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
        self._optional, self._run = optional, RunInfo(renderer, steps)
        self.step = 0  # how many steps the run has finished
        self.times = BusyTimes()
        self._rewards, self._models, self._floors = rewards, models, Floors()
        self._weights = {each.settings.title: each.settings.weight for each in rewards}
        self._callers = {r.settings.title: _caller(r, inline) for r in rewards if r.binding}

    async def call_functions(self, episode: Episode, task: Task, raw_response: str) -> None:
        """Calls the rewards that score one episode at a time."""
        await self._call_each([Attempt(episode, task, self._run, raw_response)], takes_group=False)

    async def finish(self, tasks: dict[Episode, Task]) -> None:
        """Takes whole groups. Leaves each episode with its `reward` and `components`, or with its `error`."""
        if any(each.binding and each.binding.convention.unit == "group" for each in self._rewards):
            groups = [
                [Attempt(each, tasks[each], self._run) for each in sorted(group, key=lambda e: e.sample)]
                for group in by_group(list(tasks))
            ]
            await asyncio.gather(*(self._call_each(group, takes_group=True) for group in groups))
        for reward in self._rewards:
            if reward.settings.model:
                open_tasks = {e: task for e, task in tasks.items() if reward.applies_to(task) and not e.error}
                await self._call_model(reward.settings.title, open_tasks)
        for episode in tasks:
            episode.artifacts = {}
            parts = [self._weights.get(k, 1) * n for k, n in episode.components.items() if "/" not in k]
            if episode.error is None and parts:
                episode.reward = sum(parts)
            elif episode.error or not self._optional:
                episode.reward, episode.components = None, {}
                episode.error = episode.error or _NO_VALUE
        scored = {episode.group for episode in tasks if episode.reward is not None}
        for episode in tasks:  # where other replies to the task have a value, the task is not the cause
            episode.reply_failed |= episode.error == _NO_VALUE and episode.group in scored
        self._floors.apply(list(tasks))

    async def _call_each(self, attempts: list[Attempt], takes_group: bool) -> None:
        """In the recipe's order, so that neither a sum's rounding nor a failure's cause depends on timing."""
        step = self.step
        for reward in self._rewards:
            if reward.binding and (reward.binding.convention.unit == "group") == takes_group:
                wanted = [e for e in attempts if reward.applies_to(e.task) and e.episode.error is None]
                if wanted:
                    await self._call(reward.settings, reward.binding, wanted, step)

    async def _call(
        self, settings: RewardSettings, binding: Binding, attempts: list[Attempt], step: int
    ) -> None:
        title = settings.title
        try:
            call = binding.call(attempts, step)
            with self.times.busy("time/reward", f"time/reward/{title}"):
                scores = await with_retries(lambda: self._callers[title].call(call))
        except RewardFailure as failure:
            scores = [_after_failure(failure, settings, binding)] * len(attempts)
        for attempt, score in zip(attempts, scores, strict=True):
            episode = attempt.episode
            if score.failure is not None:
                episode.error = f"the reward '{title}' {score.failure}"
                episode.reply_failed = not score.is_ours
            elif score.value is not None:
                episode.components[title] = score.value
            episode.components |= {f"{title}/{name}": value for name, value in score.extras.items()}
            if score.lines is not None:
                episode.line_scores = score.lines

    async def _call_model(self, title: str, tasks: dict[Episode, Task]) -> None:
        model = self._models[title]
        readings: dict[Episode, Episode] = {}
        for episode, task in tasks.items():
            try:
                transcript, media = model.encode(task, episode)
            except RewardFailure as failure:
                episode.error = f"the reward '{title}' {failure}"
                episode.reply_failed = isinstance(failure, ReplyFailure)
            else:
                reading = readings[episode] = Episode(episode.task, episode.group, episode.sample)
                reading.transcript, reading.transcript_media = transcript, media
                reading.sequences = episode.sequences if model.is_reference else []
        with self.times.busy("time/reward", f"time/reward/{title}"):
            scores = await model.scores(list(readings.values())) if readings else []
        for episode, score in zip(readings, scores, strict=True):
            if model.is_reference:
                episode.reference_logprobs = readings[episode].reference_logprobs
            if math.isfinite(score):
                episode.components[title] = score
            else:
                episode.error = f"the reward '{title}' returned {score}"

    async def close(self) -> None:
        """Ends the rewards' processes and connections."""
        await asyncio.gather(*(caller.close() for caller in self._callers.values()))


def _after_failure(failure: RewardFailure, settings: RewardSettings, binding: Binding) -> Score:
    if isinstance(failure, Exhausted) and settings.is_plain_rule:
        return Score(0.0 if settings.weight >= 0 else 1.0)  # the worse of its two values
    hint = ". If it is written for verl, TRL or OpenRLHF, set 'written_for'" * binding.is_a_guess
    return Score(failure=f"{failure}{hint}", is_ours=not isinstance(failure, ReplyFailure))


def _caller(reward: Reward, inline: bool) -> InlineCaller | ProcessCaller | ServerCaller:
    if (settings := reward.settings).url:
        return ServerCaller(settings)
    # A function that was given in Python may keep state that its caller reads, or hold a model.
    stays_here = settings.workers is None if isinstance(settings.code, Given) else inline
    if (
        settings.code
        and reward.function
        and stays_here
        and threading.current_thread() is threading.main_thread()
    ):
        return InlineCaller(settings, reward.function)
    if isinstance(settings.code, Given):
        settings.code.pickled()  # or it would fail at its first call
    return ProcessCaller(settings)
