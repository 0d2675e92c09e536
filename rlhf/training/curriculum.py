"""The prompt for each group of a run. A group's id is its place in that endless order."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from rlhf.algorithms.replay import SUCCESS
from rlhf.data.order import take_mixed
from rlhf.data.prompts import Prompt
from rlhf.errors import Unhealthy
from rlhf.planning.workloads import Workload
from rlhf.tracking.health import unscored_because
from rlhf.tracking.metrics import Metrics
from rlhf.training.rollouts import Rollouts

_STEPS_AT_ONCE = 4  # of prompts, while tasks are selected
_SELECTED = "selected_tasks.json"


@dataclass
class Curriculum:
    """The order in which a run takes its prompts."""

    workload: Workload
    prompts_per_step: int
    shuffle_seed: int | None
    selection_samples: int = 0
    selected: frozenset[str] | None = None  # the ids of the tasks to train on, once they have been chosen

    def prompt(self, group: int) -> Prompt:
        """The prompt of that group."""
        return take_mixed(self._parts, group, 1, self.shuffle_seed)[group]

    @property
    def metrics(self) -> Metrics:
        return {} if self.selected is None else {"rollout/selected_tasks": len(self.selected)}

    async def select(self, rollouts: Rollouts) -> None:
        """Keeps the tasks that the starting policy solves at least once, if that is asked for."""
        if not self.selection_samples or self.selected is not None:
            return
        prompts = self.workload.prompts.prompts
        solved: set[str] = set()
        failure = ""
        for start in range(0, len(prompts), size := _STEPS_AT_ONCE * self.prompts_per_step):
            some = dict(enumerate(prompts[start : start + size], start))
            episodes = await rollouts.for_selection(self.workload, some, self.selection_samples)
            solved |= {each.task for each in episodes if (each.reward or 0) > SUCCESS}
            failure = failure or unscored_because(episodes)
        if not solved:
            raise Unhealthy(
                f"The starting policy solved none of {len(prompts)} tasks in {self.selection_samples} tries "
                f"each.{failure} Start from a stronger model, or set algorithm.select_tasks=0."
            )
        self.selected = frozenset(solved)

    def save(self, folder: Path) -> None:
        """Writes the selected tasks into a checkpoint."""
        if self.selected is not None:
            (folder / _SELECTED).write_text(json.dumps(sorted(self.selected)))

    def load(self, folder: Path) -> None:
        """Restores what `save` wrote. A fork with other tasks selects among them again."""
        if self.selection_samples and (folder / _SELECTED).exists():
            selected = frozenset(json.loads((folder / _SELECTED).read_text()))
            self.selected = selected if selected <= {each.id for each in self.workload.tasks} else None

    @cached_property
    def _parts(self) -> list[tuple[float, list[Prompt]]]:
        parts, selected = self.workload.prompts.weighted_parts, self.selected
        if selected is None:
            return parts
        kept = [(weight, [each for each in prompts if each.task.id in selected]) for weight, prompts in parts]
        return [(weight, prompts) for weight, prompts in kept if prompts]
