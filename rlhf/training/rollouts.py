"""The controller's side of generation: a step's episodes, the evaluations, and new weights."""

from dataclasses import dataclass

from rlhf.agents.runner import EpisodeRunner
from rlhf.cluster.generator_client import GeneratorClient
from rlhf.cluster.group import WorkerGroup
from rlhf.data.prompts import Prompt
from rlhf.episode import Episode
from rlhf.generation.generator import Generator
from rlhf.learning.learner import Learner
from rlhf.models.weights import Weights
from rlhf.training.roles import RemoteRole
from rlhf.training.workloads import Workload

# Keeps the random streams of training and evaluation apart.
_TRAINING, _EVALUATION = 1, 2


@dataclass(frozen=True)
class Rollouts:
    generator: WorkerGroup[Generator]
    client: GeneratorClient
    runner: EpisodeRunner
    policy: RemoteRole | None  # None in one-copy mode, where no weights move
    seed: int

    async def for_training(
        self, workload: Workload, prompts: dict[int, Prompt], step: int, greedy_baseline: bool
    ) -> list[Episode]:
        return await self._run(workload, prompts, (self.seed, _TRAINING, step), greedy_baseline)

    async def for_evaluation(self, workload: Workload) -> list[Episode]:
        """Every evaluation makes the same random draws, so only the policy can change its score."""
        prompts = dict(enumerate(workload.prompts.prompts))
        return await self._run(workload, prompts, (self.seed, _EVALUATION, 0), greedy_baseline=False)

    async def use_weights(self, version: int) -> None:
        if self.policy is None:
            await self.generator.call(Generator.load_weights, Weights.of({}, version))
        else:
            weights = self.policy.workers.hold(Learner.weights, self.policy.spec.name, version)
            await self.generator.receive(Generator.load_weights, weights)

    async def abort(self) -> None:
        await self.client.abort()

    async def _run(
        self, workload: Workload, prompts: dict[int, Prompt], seed: tuple[int, ...], greedy_baseline: bool
    ) -> list[Episode]:
        episodes = await self.runner.run(
            prompts, workload.samples_per_prompt, workload.sampling, seed, greedy_baseline
        )
        # What is cached changes the rounding, and a resumed run starts with nothing cached.
        await self.generator.call(Generator.clear_cache)
        return episodes
