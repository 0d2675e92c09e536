"""The controller's hold on its roles. Past this file, nothing knows which of them share a worker or a GPU."""

import asyncio
from collections import ChainMap
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from itertools import starmap
from pathlib import Path
from typing import TypeVar

from rlhf.cluster.colocation import Turns
from rlhf.cluster.faults import Allowance, WorkerLost
from rlhf.cluster.group import Runtime, WorkerGroup
from rlhf.cluster.local import LocalRuntime
from rlhf.cluster.supervisor import Keeper
from rlhf.concurrency import first_error
from rlhf.episode import Episode
from rlhf.errors import RunError
from rlhf.generation.generator import Generator, generator_on_learner, load_generator
from rlhf.learning.backends import make_backend
from rlhf.learning.learner import Learner
from rlhf.models.token_budget import GpuSharing
from rlhf.planning.device_placement import GENERATOR, Layout
from rlhf.planning.plan import Plan
from rlhf.planning.role_assignment import reward_role
from rlhf.recipe.cluster import LearnerSettings
from rlhf.recipe.models import ModelSettings
from rlhf.rewards.classifier import Classifier
from rlhf.rewards.scorer import ModelCaller
from rlhf.tracking.metrics import Metrics
from rlhf.tracking.usage import Usage, usage_metrics
from rlhf.training.remote_role import RemoteClassifier, RemoteRole

_CLOSING_SECONDS = 30
_USAGE_SECONDS = 5
_EPISODES_PER_SCORER = 8
Answer = TypeVar("Answer")
Worker = TypeVar("Worker")


@dataclass(frozen=True)
class Roles:
    by_name: dict[str, RemoteRole]  # the first is the one that the run is for
    classifiers: dict[str, RemoteClassifier]
    generators: list[Keeper[Generator]]
    turns: Turns  # of their pool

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

    def scoring_batch(self, plan: Plan) -> int | None:
        """How many episodes are scored together. None is all, for models that wait for their turn."""
        roles: dict[str, RemoteRole | RemoteClassifier] = {**self.by_name, **self.classifiers}
        models = [roles[reward_role(each)] for each in plan.reward_models]
        if any(each.turns.generators for each in models):
            return None
        return max((_EPISODES_PER_SCORER * len(each.workers.members) for each in models), default=1)

    async def describe(self) -> list[str]:
        summaries = {
            name: str(await workers.call(Learner.summary)) for workers, name in self.learners.items()
        }
        summaries |= {
            name: await each.workers.call(Classifier.summary) for name, each in self.classifiers.items()
        }
        return [f"{name:<10} {summary}" for name, summary in summaries.items()]

    async def usage(self) -> Metrics:
        """Speed and memory since the last call, from the roles whose workers all answer in time."""

        async def of_learners(workers: WorkerGroup[Learner]) -> Metrics:
            ranks = await _ask_all(workers.members, Learner.usage)
            by_role = {role: [rank[role] for rank in ranks] for role in (ranks[0] if ranks else ())}
            return dict(ChainMap(*starmap(usage_metrics, by_role.items())))

        async def of_one_role(
            name: str, workers: Sequence[WorkerGroup[Worker]], ask: Callable[[Worker], Usage]
        ) -> Metrics:
            answers = await _ask_all(workers, ask)
            return usage_metrics(name, answers) if answers else {}

        found = await asyncio.gather(
            of_one_role(GENERATOR, [each.worker for each in self.generators], Generator.usage),
            *(
                of_one_role(name, each.workers.members, Classifier.usage)
                for name, each in self.classifiers.items()
            ),
            *map(of_learners, self.learners),
        )
        return dict(sorted(ChainMap(*found).items()))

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
        """One group after the other, so that none is still writing when a failed save is cleared away."""
        for name in self.learners.values():
            await self.by_name[name].save_state(folder)

    async def load_state(self, folder: Path) -> None:
        await asyncio.gather(*(workers.call(Learner.load_state, folder) for workers in self.learners))


async def start_roles(plan: Plan, runtime: Runtime, allowance: Allowance, stack: AsyncExitStack) -> Roles:
    recipe, placement, layout = plan.recipe, plan.placement, plan.layout
    temperature = 1.0 if recipe.algorithm.is_offline else recipe.rollout.temperature
    backbones = {
        specs[0].name: specs for specs in (placement.shared, *([each] for each in placement.separate))
    }
    by_pool = {seats.pool: Turns() for seats in layout.seats.values()}
    turns_of = {name: by_pool[seats.pool] for name, seats in layout.seats.items()}
    turns, learners, classifiers = turns_of.get(GENERATOR, Turns()), {}, {}
    sharing = {name: _gpu_sharing(layout, name, isinstance(runtime, LocalRuntime)) for name in layout.seats}
    with first_error():
        async with asyncio.TaskGroup() as starting:
            own = starting.create_task(_start_generators(plan, runtime, allowance, stack, turns))
            if layout.engine == "vllm" and layout.is_colocated:
                await own  # it measures the memory that is free, so it goes first
                await turns.to_learn()
            for name, specs in backbones.items():
                arguments = specs, recipe.train, temperature, recipe.seed, layout.zero.get(name)
                learners[name] = starting.create_task(
                    runtime.start(name, layout.seats[name], Learner, *arguments, sharing[name])
                )
            for each in placement.classifiers:
                name = reward_role(each)
                settings = each.model, each.label_index, recipe.train.microbatch_tokens, layout.zero.get(name)
                classifiers[name] = starting.create_task(
                    runtime.start(name, layout.seats[name], _load_classifier, *settings, sharing[name])
                )

    turns.learners = [task.result() for name, task in learners.items() if layout.shares_generators_pool(name)]
    roles = {
        spec.name: RemoteRole(learners[name].result(), spec, turns_of[name])
        for name, specs in backbones.items()
        for spec in specs
    }
    generators, main = own.result(), placement.main.name
    if plan.generates and not generators:
        generators = [Keeper(await roles[main].workers.attach(generator_on_learner, plan.engine_spec))]
        turns = turns_of[main]
        turns.generators = generators  # so that its KV cache is freed before an update
    scorers = {name: RemoteClassifier(task.result(), turns_of[name]) for name, task in classifiers.items()}
    return Roles(roles, scorers, generators, turns)


async def _ask_all(workers: Sequence[WorkerGroup[Worker]], ask: Callable[[Worker], Answer]) -> list[Answer]:
    """Empty if any is lost or late. Dealing with that is left to the calls that the run depends on."""
    with suppress(WorkerLost, TimeoutError):
        async with asyncio.timeout(_USAGE_SECONDS):
            return await asyncio.gather(*(each.call(ask) for each in workers))
    return []


def _gpu_sharing(layout: Layout, group: str, in_one_process: bool) -> GpuSharing:
    seats = layout.seats[group]
    neighbours = {name for name, each in layout.seats.items() if each.pool == seats.pool} - {group, GENERATOR}
    return GpuSharing(seats.overlaps, other_learners=bool(neighbours) and not in_one_process)


def keep(
    workers: WorkerGroup[Worker], allowance: Allowance | None, stack: AsyncExitStack
) -> list[Keeper[Worker]]:
    keepers = [Keeper(each, allowance) for each in workers.members]
    for each in keepers:
        stack.callback(each.close)
    return keepers


async def _start_generators(
    plan: Plan, runtime: Runtime, allowance: Allowance, stack: AsyncExitStack, turns: Turns
) -> list[Keeper[Generator]]:
    if GENERATOR not in plan.layout.seats:
        return []
    workers = await runtime.start(GENERATOR, plan.layout.seats[GENERATOR], load_generator, plan.engine_spec)
    # Such a one must start before the learners, so its loss restarts them too.
    goes_first = plan.layout.engine == "vllm" and plan.layout.is_colocated
    generators = keep(workers, None if goes_first else allowance, stack)
    stack.push_async_callback(_close, generators)
    turns.generators = generators if plan.layout.takes_turns else []
    return generators


async def _close(generators: list[Keeper[Generator]]) -> None:
    """vLLM has processes and files of its own. A generator that is dead or stuck is killed soon after."""
    closing = asyncio.gather(
        *(each.worker.call(Generator.close) for each in generators), return_exceptions=True
    )
    with suppress(TimeoutError):
        await asyncio.wait_for(closing, _CLOSING_SECONDS)


def _load_classifier(
    model: ModelSettings,
    label_index: int | None,
    token_budget: int | None,
    zero: LearnerSettings | None,
    sharing: GpuSharing,
) -> Classifier:
    return Classifier(model, label_index, token_budget, make_backend(zero), sharing)
