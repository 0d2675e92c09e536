"""The controller's hold on its roles. Past this file, nothing knows which of them share a worker."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rlhf.algorithms.objective import Minibatch, Output
from rlhf.algorithms.schedules import learning_rate
from rlhf.cluster.group import Runtime, WorkerGroup
from rlhf.data.chat import Renderer
from rlhf.episode import Episode, Floats
from rlhf.generation.generator import Generator, generator_on_learner, load_generator
from rlhf.learning.learner import Learner, Update
from rlhf.models.role import RoleSpec
from rlhf.rewards.classifier import Classifier
from rlhf.rewards.scorer import ModelCaller
from rlhf.training.placement import reward_role
from rlhf.training.plan import Plan


@dataclass(frozen=True)
class RemoteRole:
    workers: WorkerGroup[Learner]
    spec: RoleSpec

    async def read(self, episodes: list[Episode], output: Output) -> list[Floats]:
        return await self.workers.call(Learner.read, self.spec.name, episodes, output) if episodes else []

    async def scores(self, episodes: list[Episode]) -> list[float]:
        return [float(score[0]) for score in await self.read(episodes, "score")]

    async def measure(self, minibatch: Minibatch) -> Update:
        return await self.workers.call(Learner.measure, self.spec.name, minibatch)

    async def update(self, minibatch: Minibatch, step: int) -> Update:
        return await self.workers.call(Learner.update, self.spec.name, minibatch, self.learning_rate(step))

    async def save_model(self, folder: Path, renderer: Renderer) -> None:
        templating = renderer.saved_template, renderer.template_kwargs
        await self.workers.call(Learner.save_model, self.spec.name, folder, *templating)

    def learning_rate(self, step: int) -> float:
        assert self.spec.training is not None
        return learning_rate(step, self.spec.training)


@dataclass(frozen=True)
class Roles:
    by_name: dict[str, RemoteRole]  # the first is the one that the run is for
    classifiers: dict[str, WorkerGroup[Classifier]]
    generator: WorkerGroup[Generator] | None

    @property
    def main(self) -> RemoteRole:
        return next(iter(self.by_name.values()))

    @property
    def _learners(self) -> dict[WorkerGroup[Learner], str]:
        """Each with the name of its first role."""
        learners: dict[WorkerGroup[Learner], str] = {}
        for name, role in self.by_name.items():
            learners.setdefault(role.workers, name)
        return learners

    def reward_callers(self, plan: Plan) -> dict[str, ModelCaller]:
        scores: dict[str, Callable[[list[Episode]], Awaitable[list[float]]]] = {
            **{name: role.scores for name, role in self.by_name.items()},
            **{name: partial(workers.call, Classifier.scores) for name, workers in self.classifiers.items()},
        }
        return {
            each.settings.title: ModelCaller(each.encode, scores[reward_role(each)])
            for each in plan.reward_models
        }

    async def describe(self) -> list[str]:
        summaries = {
            name: str(await workers.call(Learner.summary)) for workers, name in self._learners.items()
        }
        summaries |= {
            name: await workers.call(Classifier.summary) for name, workers in self.classifiers.items()
        }
        return [f"{name:<10} {summary}" for name, summary in summaries.items()]

    async def starting_points(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for workers in self._learners:
            found |= await workers.call(Learner.starting_points)
        return found

    async def save_state(self, folder: Path) -> None:
        for workers in self._learners:
            await workers.call(Learner.save_state, folder)

    async def load_state(self, folder: Path) -> None:
        for workers in self._learners:
            await workers.call(Learner.load_state, folder)


def count_workers(plan: Plan) -> int:
    own_generator = plan.generates and not plan.recipe.rollout.one_copy
    return 1 + own_generator + len(plan.placement.separate) + len(plan.placement.classifiers)


async def start_roles(plan: Plan, runtime: Runtime) -> Roles:
    recipe, placement, rollout = plan.recipe, plan.placement, plan.recipe.rollout
    temperature = 1.0 if recipe.algorithm.is_offline else rollout.temperature
    backbones = [placement.shared, *([spec] for spec in placement.separate)]
    try:
        async with asyncio.TaskGroup() as starting:
            learners = [
                starting.create_task(
                    runtime.start(specs[0].name, Learner, specs, recipe.train, temperature, recipe.seed)
                )
                for specs in backbones
            ]
            classifiers = {
                reward_role(each): starting.create_task(
                    runtime.start(
                        reward_role(each),
                        Classifier,
                        each.model,
                        each.label_index,
                        recipe.train.microbatch_tokens,
                    )
                )
                for each in placement.classifiers
            }
            generator = None
            if plan.generates and rollout.one_copy:
                generator = await (await learners[0]).attach(
                    generator_on_learner, placement.main.name, rollout
                )
            elif plan.generates:
                generator = await runtime.start("generator", load_generator, placement.main, rollout)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    roles = {
        spec.name: RemoteRole(task.result(), spec)
        for specs, task in zip(backbones, learners, strict=True)
        for spec in specs
    }
    return Roles(roles, {name: task.result() for name, task in classifiers.items()}, generator)
