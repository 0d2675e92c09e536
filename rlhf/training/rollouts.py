"""The controller's side of generation: a step's episodes, the evaluations, and new weights."""

from dataclasses import dataclass, replace

from rlhf.agents.runner import EpisodeRunner
from rlhf.cluster.router import Router
from rlhf.cluster.transfer import Transfer
from rlhf.cluster.turns import Turns
from rlhf.data.prompts import Prompt
from rlhf.episode import Episode
from rlhf.training.workloads import Workload

# Keeps the random streams apart.
_TRAINING, _EVALUATION, _SELECTION = 1, 2, 4


@dataclass(frozen=True)
class Rollouts:
    router: Router
    runner: EpisodeRunner
    transfer: Transfer
    turns: Turns
    seed: int

    async def for_training(
        self, workload: Workload, prompts: dict[int, Prompt], step: int, greedy_baseline: bool
    ) -> list[Episode]:
        return await self._run(workload, prompts, (self.seed, _TRAINING, step), greedy_baseline)

    async def for_evaluation(self, workload: Workload) -> list[Episode]:
        """Every evaluation makes the same random draws, so only the policy can change its score."""
        prompts = dict(enumerate(workload.prompts.prompts))
        return await self._run(workload, prompts, (self.seed, _EVALUATION, 0), greedy_baseline=False)

    async def for_selection(
        self, workload: Workload, prompts: dict[int, Prompt], samples: int
    ) -> list[Episode]:
        workload = replace(workload, samples_per_prompt=samples)
        return await self._run(workload, prompts, (self.seed, _SELECTION, 0), greedy_baseline=False)

    async def use_weights(self, version: int) -> None:
        self.runner.scorer.step = version
        await self.turns.to_generate()
        await self.transfer.send(version)

    async def abort(self) -> None:
        await self.router.abort()

    async def _run(
        self, workload: Workload, prompts: dict[int, Prompt], seed: tuple[int, ...], greedy_baseline: bool
    ) -> list[Episode]:
        episodes = await self.runner.run(
            prompts, workload.samples_per_prompt, workload.sampling, seed, greedy_baseline
        )
        # What is cached changes the rounding, and a resumed run starts with nothing cached.
        await self.router.clear_caches()
        return episodes
