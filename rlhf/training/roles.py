"""The controller's hold on its roles. Past this file, nothing knows which of them share a worker or a GPU."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from rlhf.cluster.group import Runtime, WorkerGroup
from rlhf.cluster.turns import Turns
from rlhf.episode import Episode
from rlhf.errors import RunError
from rlhf.generation.generator import Generator, generator_on_learner, load_generator
from rlhf.learning.backends import make_backend
from rlhf.learning.learner import Learner
from rlhf.recipe.cluster import LearnerSettings
from rlhf.recipe.models import ModelSettings
from rlhf.rewards.classifier import Classifier
from rlhf.rewards.scorer import ModelCaller
from rlhf.training.layout import GENERATOR
from rlhf.training.placement import reward_role
from rlhf.training.plan import Plan
from rlhf.training.remote_role import RemoteClassifier, RemoteRole

_CLOSING_SECONDS = 30


@dataclass(frozen=True)
class Roles:
    by_name: dict[str, RemoteRole]  # the first is the one that the run is for
    classifiers: dict[str, RemoteClassifier]
    generator: WorkerGroup[Generator] | None
    turns: Turns

    @property
    def main(self) -> RemoteRole:
        return next(iter(self.by_name.values()))

    @property
    def learners(self) -> dict[WorkerGroup[Learner], str]:
        """Each with the name of its first role."""
        learners: dict[WorkerGroup[Learner], str] = {}
        for name, role in self.by_name.items():
            learners.setdefault(role.workers, name)
        return learners

    def reward_callers(self, plan: Plan) -> dict[str, ModelCaller]:
        scores: dict[str, Callable[[list[Episode]], Awaitable[list[float]]]] = {
            **{name: role.scores for name, role in self.by_name.items()},
            **{name: classifier.scores for name, classifier in self.classifiers.items()},
        }
        return {
            each.settings.title: ModelCaller(each.encode, scores[reward_role(each)])
            for each in plan.reward_models
        }

    async def describe(self) -> list[str]:
        summaries = {
            name: str(await workers.call(Learner.summary)) for workers, name in self.learners.items()
        }
        summaries |= {
            name: await each.workers.call(Classifier.summary) for name, each in self.classifiers.items()
        }
        return [f"{name:<10} {summary}" for name, summary in summaries.items()]

    async def starting_points(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for workers, name in self.learners.items():
            first, *others = await asyncio.gather(
                *(each.call(Learner.starting_points) for each in workers.members)
            )
            if any(other != first for other in others):
                raise RunError(
                    f"The workers of the {name} loaded different weights. Give every node the same files."
                )
            found |= first
        return found

    async def save_state(self, folder: Path) -> None:
        await self.turns.to_learn()
        await asyncio.gather(*(workers.call(Learner.save_state, folder) for workers in self.learners))

    async def load_state(self, folder: Path) -> None:
        await asyncio.gather(*(workers.call(Learner.load_state, folder) for workers in self.learners))


async def start_roles(plan: Plan, runtime: Runtime, stack: AsyncExitStack) -> Roles:
    recipe, placement, layout = plan.recipe, plan.placement, plan.layout
    temperature = 1.0 if recipe.algorithm.is_offline else recipe.rollout.temperature
    backbones = {
        specs[0].name: specs for specs in (placement.shared, *([each] for each in placement.separate))
    }
    turns, learners, classifiers = Turns(), {}, {}
    try:
        async with asyncio.TaskGroup() as starting:
            own = starting.create_task(_start_generator(plan, runtime, stack, turns))
            if layout.engine == "vllm" and layout.is_colocated:
                await own  # it measures the memory that is free, so it goes first
                await turns.to_learn()
            for name, specs in backbones.items():
                arguments = specs, recipe.train, temperature, recipe.seed, layout.zero.get(name)
                learners[name] = starting.create_task(
                    runtime.start(name, layout.seats[name], Learner, *arguments)
                )
            for each in placement.classifiers:
                name = reward_role(each)
                settings = each.model, each.label_index, recipe.train.microbatch_tokens, layout.zero.get(name)
                classifiers[name] = starting.create_task(
                    runtime.start(name, layout.seats[name], _load_classifier, *settings)
                )
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None

    def turns_of(group: str) -> Turns:
        return turns if layout.shares_generators_pool(group) else Turns()

    turns.learners = [task.result() for name, task in learners.items() if layout.shares_generators_pool(name)]
    roles = {
        spec.name: RemoteRole(learners[name].result(), spec, turns_of(name))
        for name, specs in backbones.items()
        for spec in specs
    }
    generator, main = own.result(), placement.main.name
    if plan.generates and generator is None:
        generator = await roles[main].workers.attach(generator_on_learner, main, recipe.rollout)
    scorers = {name: RemoteClassifier(task.result(), turns_of(name)) for name, task in classifiers.items()}
    return Roles(roles, scorers, generator, turns)


async def _start_generator(
    plan: Plan, runtime: Runtime, stack: AsyncExitStack, turns: Turns
) -> WorkerGroup[Generator] | None:
    if GENERATOR not in plan.layout.seats:
        return None
    generator = await runtime.start(GENERATOR, plan.layout.seats[GENERATOR], load_generator, plan.engine_spec)
    stack.push_async_callback(_close, generator)
    turns.generator = generator if plan.layout.is_colocated else None
    return generator


async def _close(generator: WorkerGroup[Generator]) -> None:
    """vLLM has processes and files of its own. A generator that is dead or stuck is killed soon after."""
    with suppress(RunError, TimeoutError):
        await asyncio.wait_for(generator.call(Generator.close), _CLOSING_SECONDS)


def _load_classifier(
    model: ModelSettings, label_index: int | None, token_budget: int, zero: LearnerSettings | None
) -> Classifier:
    return Classifier(model, label_index, token_budget, make_backend(zero))
