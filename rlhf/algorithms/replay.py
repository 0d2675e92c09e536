"""Replay rules: what enters the buffer, and how it comes back into a step."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.random import Generator

from rlhf.algorithms.buffer import Entry, ReplayBuffer, remembered
from rlhf.algorithms.filters import mixed_groups, with_enough_advantage
from rlhf.episode import Episode, by_group

SUCCESS = 0.1  # a reward above this counts as a success
_FAILED_MEAN, _FAILED_SPREAD = 0.2, 0.05  # a group has failed if its rewards' mean and deviation are lower
_BASELINE_GROUPS = 10240  # SPEAR's baseline is the median of this many recent group means
_FULL = 1.5  # SPEAR replays once it has this many times the episodes that it draws


@dataclass
class Replay:
    """The rule that replays nothing. The others override one of its two hooks. Its fields are internal."""

    buffer: ReplayBuffer
    group_means: list[float] = field(default_factory=list, init=False)

    def before_advantages(self, fresh: list[Episode], step: int, random: Generator) -> list[Episode]:
        """The episodes whose advantages are estimated together."""
        return fresh

    def after_advantages(
        self, fresh: list[Episode], score: Callable[[Episode], float], step: int, random: Generator
    ) -> list[Episode]:
        """Episodes with advantages of their own, for a second loss."""
        return []

    def keep(self, episodes: list[Episode], step: int, priority: float = 1.0) -> None:
        """Adds them to the buffer as one entry."""
        self.buffer.add([Entry(list(map(remembered, episodes)), step, priority)])

    def draw(self, count: int, random: Generator) -> list[Episode]:
        """The episodes of up to that many entries, which stay in the buffer."""
        return [each for entry in self.buffer.draw(self.buffer.entries, count, random) for each in entry]


class Groups(Replay):
    """Earlier groups join the batch whole. The mismatch correction weighs them against their sampler."""

    def before_advantages(self, fresh: list[Episode], step: int, random: Generator) -> list[Episode]:
        count = math.ceil(self.buffer.settings.replay_share * len(by_group(fresh)))
        earlier = self.draw(count, random)
        self.buffer.add(
            [Entry(list(map(remembered, each)), step, _rewards(each).std()) for each in mixed_groups(fresh)]
        )
        return fresh + earlier


class Rescue(Replay):
    """ARPO: a group that failed throughout gets a remembered success in place of its first member."""

    def before_advantages(self, fresh: list[Episode], step: int, random: Generator) -> list[Episode]:
        groups = by_group(fresh)
        for group in groups:
            if _rewards(group).mean() < _FAILED_MEAN and _rewards(group).std() < _FAILED_SPREAD:
                first = group[0]
                for (success,) in self.buffer.draw(self.buffer.of_task(first.task), 1, random):
                    group[0] = replace(success, group=first.group, sample=first.sample, uncorrected=True)
        rewards = zip(fresh, _rewards(fresh), strict=True)
        self.buffer.add([Entry([remembered(e)], step, value) for e, value in rewards if value > SUCCESS])
        return [episode for group in groups for episode in group]


class Imitate(Replay):
    """SPEAR: episodes that beat their group are kept, and trained on once more if they still beat the run."""

    def after_advantages(
        self, fresh: list[Episode], score: Callable[[Episode], float], step: int, random: Generator
    ) -> list[Episode]:
        means = [float(np.mean([score(each) for each in group])) for group in by_group(fresh)]
        self.group_means = (self.group_means + means)[-_BASELINE_GROUPS:]
        new = []
        for episode in with_enough_advantage(fresh, 0):
            if (lead := float(np.array(episode.advantages).mean())) > 0 and episode.counts.get("tool_turns"):
                kept = replace(remembered(episode), reward=score(episode), old_logprobs=episode.old_logprobs)
                new.append(Entry([kept], step, lead))
        self.buffer.add(new)
        baseline = float(np.median(self.group_means)) if self.group_means else 0.0
        ahead = [entry for entry in self.buffer.entries if _rewards(entry.episodes)[0] > baseline]
        count = self.buffer.settings.replay_episodes or max(len(fresh) // 4, 1)
        if len(ahead) <= _FULL * count:
            return []
        drawn = [each for (each,) in self.buffer.draw(ahead, count, random)]
        self.buffer.entries = []
        for episode, reward in zip(drawn, _rewards(drawn), strict=True):
            episode.advantages = np.full(episode.action_count, reward - baseline, np.float32)
        return drawn


class TurnReplay(Replay):
    """Keeps every episode, for a critic that draws turns from the buffer."""

    def before_advantages(self, fresh: list[Episode], step: int, random: Generator) -> list[Episode]:
        self.buffer.add([Entry([remembered(each)], step, 1.0) for each in fresh])
        return fresh


RULES: dict[str | None, type[Replay]] = {
    None: Replay,
    "groups": Groups,
    "rescue": Rescue,
    "imitate": Imitate,
    "turns": TurnReplay,
}


def _rewards(episodes: list[Episode]) -> np.ndarray:
    return np.array([episode.reward for episode in episodes], float)
