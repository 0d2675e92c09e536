"""Starts the roles' workers, and holds their handles. Callers need not know which share a worker or a GPU."""

import asyncio
from collections import ChainMap
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from itertools import starmap
from pathlib import Path
from typing import TypeVar

from rlhf.cluster.colocation import ColocationScheduler
from rlhf.cluster.faults import RestartBudget, WorkerLost
from rlhf.cluster.group import Runtime, WorkerGroup
from rlhf.cluster.local import LocalRuntime
from rlhf.cluster.supervisor import WorkerSupervisor
from rlhf.concurrency import task_group
from rlhf.errors import RunError
from rlhf.generation.generator import Generator, generator_beside, generator_on_learner, load_generator
from rlhf.learning.backends import make_backend
from rlhf.learning.learner import Learner
from rlhf.models.token_budget import GpuSharing
from rlhf.planning.device_placement import GENERATOR, DevicePlacement
from rlhf.planning.plan import Plan
from rlhf.planning.role_table import reward_role
from rlhf.recipe.cluster import LearnerSettings
from rlhf.recipe.models import ModelSettings
from rlhf.rewards.classifier import Classifier
from rlhf.rewards.scorer import ModelCaller
from rlhf.tracking.metrics import Metrics
from rlhf.tracking.usage import usage_metrics
from rlhf.training.remote_role import RemoteClassifier, RemoteRole

_CLOSING_SECONDS = 30
_USAGE_SECONDS = 5
_EPISODES_PER_SCORER = 8
Answer = TypeVar("Answer")
Worker = TypeVar("Worker")


@dataclass(frozen=True)
class Roles:
    """All the roles and generators of a run, once their workers have started."""

    by_name: dict[str, RemoteRole]  # the first is the one that the run is for
    classifiers: dict[str, RemoteClassifier]
    generators: list[WorkerSupervisor[Generator]]
    colocation: ColocationScheduler  # of their pool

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
        """How to call each reward model, by its title."""
        scorers: dict[str, RemoteRole | RemoteClassifier] = {**self.by_name, **self.classifiers}
        callers = {}
        for each in plan.reward_models:
            is_reference = (name := reward_role(each)) == plan.assignment.reward_on_reference
            scores = self.by_name[name].scores_and_reference if is_reference else scorers[name].scores
            callers[each.settings.title] = ModelCaller(each.encode, scores, is_reference)
        return callers

    def scoring_batch(self, plan: Plan) -> int | None:
        """How many episodes are scored together. None is all, for models that share the generators' GPUs."""
        roles: dict[str, RemoteRole | RemoteClassifier] = {**self.by_name, **self.classifiers}
        models = [roles[reward_role(each)] for each in plan.reward_models]
        if any(each.colocation.generators for each in models):
            return None
        return max((_EPISODES_PER_SCORER * len(each.workers.members) for each in models), default=1)

    async def describe(self) -> list[str]:
        """A line on what each worker group holds."""
        summaries = {name: str(await each.call(Learner.summary)) for each, name in self.learners.items()}
        for name, classifier in self.classifiers.items():
            summaries[name] = await classifier.workers.call(Classifier.summary)
        return [f"{name:<10} {summary}" for name, summary in summaries.items()]

    async def generators_usage(self) -> Metrics:
        """Speed and memory since the last call. A busy generator answers only between two of its passes."""
        answers = await _ask_all([each.worker for each in self.generators], Generator.usage)
        return usage_metrics(GENERATOR, answers) if answers else {}

    async def usage(self) -> Metrics:
        """Speed and memory of the learners and reward models, where all their workers answer in time."""

        async def of_learners(workers: WorkerGroup[Learner]) -> Metrics:
            ranks = await _ask_all(workers.members, Learner.usage)
            by_role = {role: [rank[role] for rank in ranks] for role in (ranks[0] if ranks else ())}
            return dict(ChainMap(*starmap(usage_metrics, by_role.items())))

        async def of_classifier(name: str, classifier: RemoteClassifier) -> Metrics:
            answers = await _ask_all(classifier.workers.members, Classifier.usage)
            return usage_metrics(name, answers) if answers else {}

        found = await asyncio.gather(
            *starmap(of_classifier, self.classifiers.items()), *map(of_learners, self.learners)
        )
        return dict(sorted(ChainMap(*found).items()))

    async def starting_points(self) -> dict[str, str]:
        """A fingerprint of each role's starting weights, on which all its workers must agree."""
        found: dict[str, str] = {}
        for workers, name in self.learners.items():
            first, *others = await asyncio.gather(*(w.call(Learner.starting_points) for w in workers.members))
            if any(other != first for other in others):
                raise RunError(
                    f"The workers of the {name} loaded different weights. Give every node the same files."
                )
            found |= first
        return found

    async def save_state(self, folder: Path) -> bool:
        """Saves every learner. Returns True if some are still writing, so `finish_saving` must follow."""
        return any([await self.by_name[name].save_state(folder) for name in self.learners.values()])

    async def finish_saving(self) -> None:
        """Waits for every rank, so that none is still writing when a failed save is cleared away."""
        calls = (one.call(Learner.finish_saving) for workers in self.learners for one in workers.members)
        for result in await asyncio.gather(*calls, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result

    async def load_state(self, folder: Path) -> None:
        """Restores every learner from a checkpoint."""
        new = [name for name in [*self.by_name][1:] if not any(folder.glob(f"{name}.*safetensors"))]
        await asyncio.gather(*(workers.call(Learner.load_state, folder, new) for workers in self.learners))


async def start_roles(
    plan: Plan, runtime: Runtime, restart_budget: RestartBudget, stack: AsyncExitStack
) -> Roles:
    """Starts the learners, reward models and generators, and returns the handles on them."""
    recipe, assignment, placement = plan.recipe, plan.assignment, plan.placement
    temperature = 1.0 if recipe.algorithm.is_offline else recipe.rollout.temperature
    by_pool = {resources.pool: ColocationScheduler() for resources in placement.resources.values()}
    schedulers = {name: by_pool[resources.pool] for name, resources in placement.resources.items()}
    colocation = schedulers.get(GENERATOR, ColocationScheduler())
    main = assignment.main.name
    learners: dict[str, asyncio.Task[WorkerGroup[Learner]]] = {}
    classifiers: dict[str, asyncio.Task[WorkerGroup[Classifier]]] = {}
    sharing = {
        name: _gpu_sharing(placement, name, isinstance(runtime, LocalRuntime)) for name in placement.resources
    }

    async def start_generators() -> WorkerGroup[Generator]:
        if plan.sync.form == "in_place" and not placement.has_gpus(GENERATOR):
            return await (await learners[main]).attach(generator_beside, plan.engine_spec)
        return await runtime.start(
            GENERATOR, placement.resources[GENERATOR], load_generator, plan.engine_spec
        )

    async with task_group() as starting:
        supervised = starting.create_task(
            _supervised(start_generators, plan, restart_budget, stack, colocation)
        )
        if placement.engine == "vllm" and placement.is_colocated:
            await supervised  # vLLM measures the free memory, so it starts before the learners
            await colocation.to_learn()
        for name, specs in assignment.backbones.items():
            arguments = specs, recipe.train, temperature, recipe.seed, placement.zero.get(name)
            learners[name] = starting.create_task(
                runtime.start(
                    name,
                    placement.resources[name],
                    Learner,
                    *arguments,
                    sharing[name],
                    placement.resources[name].sequence_parallel,
                )
            )
        for each in assignment.classifiers:
            name = reward_role(each)
            settings = each.model, each.label_index, recipe.train.microbatch_tokens, placement.zero.get(name)
            classifiers[name] = starting.create_task(
                runtime.start(name, placement.resources[name], _load_classifier, *settings, sharing[name])
            )

    colocation.learners = [
        task.result() for name, task in learners.items() if placement.shares_generators_pool(name)
    ]
    roles = {
        spec.name: RemoteRole(
            learners[name].result(), spec, schedulers[name], placement.resources[name].sequence_parallel
        )
        for name, specs in assignment.backbones.items()
        for spec in specs
    }
    generators = supervised.result()
    if plan.generates and not generators:
        attached = await roles[main].workers.attach(generator_on_learner, plan.engine_spec)
        generators = [WorkerSupervisor(attached)]
        colocation = schedulers[main]
        colocation.generators = generators  # so that its KV cache is freed before an update
    scorers = {name: RemoteClassifier(task.result(), schedulers[name]) for name, task in classifiers.items()}
    return Roles(roles, scorers, generators, colocation)


async def _ask_all(workers: Sequence[WorkerGroup[Worker]], ask: Callable[[Worker], Answer]) -> list[Answer]:
    """Every worker's answer, or none if any is lost or late. The calls that the run needs handle that."""
    with suppress(WorkerLost, TimeoutError):
        async with asyncio.timeout(_USAGE_SECONDS):
            return await asyncio.gather(*(each.call(ask) for each in workers))
    return []


def _gpu_sharing(placement: DevicePlacement, group: str, in_one_process: bool) -> GpuSharing:
    resources = placement.resources[group]
    in_pool = {name for name, each in placement.resources.items() if each.pool == resources.pool}
    neighbours = in_pool - {group, GENERATOR}
    return GpuSharing(resources.overlaps, other_learners=bool(neighbours) and not in_one_process)


def supervise(
    workers: WorkerGroup[Worker], restart_budget: RestartBudget | None, stack: AsyncExitStack
) -> list[WorkerSupervisor[Worker]]:
    """Gives each worker of a group a supervisor that restarts it."""
    supervisors = [WorkerSupervisor(each, restart_budget) for each in workers.members]
    for each in supervisors:
        stack.callback(each.close)
    return supervisors


async def _supervised(
    start_generators: Callable[[], Awaitable[WorkerGroup[Generator]]],
    plan: Plan,
    restart_budget: RestartBudget,
    stack: AsyncExitStack,
    colocation: ColocationScheduler,
) -> list[WorkerSupervisor[Generator]]:
    if GENERATOR not in plan.placement.resources:
        return []
    workers = await start_generators()
    # Colocated vLLM measures free memory at start-up, so it cannot restart alone.
    goes_first = plan.placement.engine == "vllm" and plan.placement.is_colocated
    generators = supervise(workers, None if goes_first else restart_budget, stack)
    stack.push_async_callback(_close, generators)
    colocation.generators = generators if plan.placement.alternates else []
    return generators


async def _close(generators: list[WorkerSupervisor[Generator]]) -> None:
    """vLLM has processes and files of its own. A generator that is dead or stuck is killed soon after."""
    closing = asyncio.gather(*(g.worker.call(Generator.close) for g in generators), return_exceptions=True)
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
