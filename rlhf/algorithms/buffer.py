"""The replay buffer. An entry is one episode or a whole group, with its sampler's log-probabilities."""

import dataclasses
from dataclasses import dataclass, field

import numpy as np

from rlhf.episode import Episode
from rlhf.recipe.algorithm import AlgorithmSettings

# Text, and what one step has worked out. Every other field of an episode is replayed with it.
FORGOTTEN = frozenset(
    {
        "messages",
        "answer",
        "teacher_logprobs",
        "listed_tokens",
        "components",
        "line_scores",
        "error",
        "baseline",
        "transcript",
        "margin",
        "uncorrected",
        "notes",
        "old_logprobs",
        "reference_logprobs",
        "values",
        "returns",
        "shaping",
        "advantages",
    }
)


@dataclass(frozen=True, eq=False)
class Entry:
    """One item of the replay buffer: an episode or a whole group."""

    episodes: list[Episode]
    step: int  # at which it was sampled
    priority: float  # above 0

    @property
    def task(self) -> str:
        return self.episodes[0].task

    @property
    def tokens(self) -> int:
        return sum(len(sequence) for episode in self.episodes for sequence in episode.sequences)


@dataclass
class ReplayBuffer:
    """Earlier episodes, bounded by their tokens, their age and their number for each task."""

    settings: AlgorithmSettings
    entries: list[Entry] = field(default_factory=list)  # oldest first

    def add(self, new: list[Entry]) -> None:
        """Adds entries, and drops the oldest beyond `replay_per_task` and `replay_tokens`."""
        kept: list[Entry] = []
        per_task: dict[str, int] = {}
        room = self.settings.replay_tokens
        for entry in reversed(self.entries + [each for each in new if each.tokens <= room]):
            per_task[entry.task] = per_task.get(entry.task, 0) + 1
            if per_task[entry.task] <= (self.settings.replay_per_task or np.inf):
                if (room := room - entry.tokens) < 0:
                    break
                kept.append(entry)
        self.entries = kept[::-1]

    def expire(self, step: int) -> None:
        """Drops the entries that are older than `replay_age`."""
        if (age := self.settings.replay_age) is not None:
            self.entries = [entry for entry in self.entries if step - entry.step <= age]

    def draw(self, among: list[Entry], count: int, random: np.random.Generator) -> list[list[Episode]]:
        """Up to `count` different entries, as copies that a step may annotate."""
        if not among:
            return []
        odds = np.array([entry.priority if self.settings.replay_prioritized else 1.0 for entry in among])
        chosen = random.choice(len(among), min(count, len(among)), replace=False, p=odds / odds.sum())
        return [[dataclasses.replace(each) for each in among[index].episodes] for index in sorted(chosen)]

    def of_task(self, task: str) -> list[Entry]:
        """The entries of one task."""
        return [entry for entry in self.entries if entry.task == task]


def remembered(episode: Episode) -> Episode:
    """A copy of the episode with only what is needed to train on it again."""
    kept = (each.name for each in dataclasses.fields(Episode) if each.name not in FORGOTTEN)
    return Episode(**{name: getattr(episode, name) for name in kept})
