"""How many workers each group has, in which pool, and on which back end or engine."""

import math
from dataclasses import dataclass, replace
from importlib.util import find_spec

import torch

from rlhf.cluster.group import THIS_MACHINE, ResourceSpec
from rlhf.errors import InputError
from rlhf.models.adapters import whole_modules
from rlhf.models.role import RoleSpec
from rlhf.models.source import find_source
from rlhf.models.traits import split_obstacle
from rlhf.planning.role_assignment import RoleAssignment
from rlhf.planning.role_table import ROLES, reward_role, section_of
from rlhf.recipe.cluster import ClusterSettings, LearnerSettings, PoolSettings
from rlhf.recipe.rollout import EngineName
from rlhf.recipe.schema import Recipe

GENERATOR = "generator"
_DEFAULT_STAGE = 2


@dataclass(frozen=True)
class DevicePlacement:
    """Which pool each worker group runs in, and with how many workers and devices."""

    cluster: ClusterSettings
    resources: dict[str, ResourceSpec]  # by the group's first role
    sections: dict[str, str]  # the part of `cluster` that sets each learner group
    zero: dict[str, LearnerSettings]  # of the groups on DeepSpeed
    engine: EngineName

    def shares_generators_pool(self, group: str) -> bool:
        """Whether that group is colocated with the generators."""
        return GENERATOR in self.resources and self.resources[group].pool == self.resources[GENERATOR].pool

    @property
    def is_colocated(self) -> bool:
        return any(self.shares_generators_pool(name) for name in self.resources if name != GENERATOR)

    @property
    def alternates(self) -> bool:
        return self.is_colocated and not self.resources[GENERATOR].overlaps

    @property
    def agent_resources(self) -> ResourceSpec | None:
        """None where agents run in the controller."""
        if (asked := self.cluster.agent) is None:
            return None
        return ResourceSpec(_pool_name(self.cluster, asked.pool), asked.workers, devices=0, is_async=True)

    def has_gpus(self, group: str) -> bool:
        """Whether that group's pool has GPUs."""
        return _has_gpus(self.cluster.pools.get(self.resources[group].pool))

    def __str__(self) -> str:
        def describe(name: str, resources: ResourceSpec) -> str:
            how = f"ZeRO-{self.zero[name].zero_stage}" if name in self.zero else "torch"
            how += f", {resources.sequence_parallel} to a sequence," * (resources.sequence_parallel > 1)
            if name == GENERATOR:
                how = self.engine + (f" over {resources.devices} devices" if resources.devices > 1 else "")
            where = "on this machine" if resources.pool == THIS_MACHINE else f"in the pool {resources.pool}"
            return f"{name} {resources.workers} x {how} {where}"

        return "; ".join(describe(name, resources) for name, resources in self.resources.items())


def place_devices(
    recipe: Recipe, assignment: RoleAssignment, generates: bool, local: bool
) -> DevicePlacement:
    """Gives each worker group its pool, its number of workers, and its back end or engine."""
    cluster, main = recipe.cluster or ClusterSettings(), assignment.main
    # Each group: the section that is its own, whether it trains, and whether ZeRO-3 can shard it.
    groups = {main.name: ("learner", True, not main.model.quantization)}
    for spec in assignment.separate:
        groups[spec.name] = (section_of(spec.name), spec.training is not None, not spec.model.quantization)
    for reward in assignment.classifiers:
        groups[reward_role(reward)] = ("reward", False, reward.description.source.adapter is None)
    for section in ROLES:
        if getattr(cluster, section) and all(section != own for own, *_ in groups.values()):
            raise InputError(
                f"cluster.{section}: no {section} is a model of its own in this recipe. Remove it."
            )

    resources, sections, zero = dict[str, ResourceSpec](), dict[str, str](), dict[str, LearnerSettings]()
    for name, (own, trains, shardable) in groups.items():
        section = sections[name] = own if getattr(cluster, own) else "learner"
        settings: LearnerSettings = getattr(cluster, section)
        pool = _pool_name(cluster, settings.pool)
        workers = _count(f"cluster.{section}.workers", settings.workers, 1, cluster.pools.get(pool))
        stage = settings.zero_stage or (_DEFAULT_STAGE if workers > 1 else None)
        if stage == 3 and not shardable:
            raise InputError(
                f"ZeRO-3 cannot shard the {name}, which is quantized or a classifier's adapter. "
                f"Give cluster.{own} a zero_stage of 2."
            )
        nodes = (cluster.pools[pool].nodes if cluster.pools else None) or 1
        if math.gcd(workers, neighbours := max(workers // nodes, 1)) % (settings.base_shards or 1):
            raise InputError(f"cluster.{section}.base_shards should divide a node's {neighbours} workers.")
        if stage == 3 or (stage and trains):  # below stage 3, a frozen model is a plain copy in each worker
            zero[name] = settings.model_copy(update={"zero_stage": stage})
        ranks = _sequence_parallel(settings, section, workers, assignment.backbones.get(name))
        resources[name] = ResourceSpec(
            pool, workers, collective=name in zero or ranks > 1, sequence_parallel=ranks
        )
    _check_base_shards(assignment, zero)

    engine: EngineName = "native"
    if generates and recipe.rollout.one_copy:
        is_sharded = zero.get(main.name, LearnerSettings()).zero_stage == 3
        if resources[main.name].sequence_parallel > 1:
            raise InputError("rollout.one_copy rules out sequence_parallel. Remove one of them.")
        if is_sharded or cluster.generator.model_dump(exclude_defaults=True):
            raise InputError(
                "rollout.one_copy rules out zero_stage 3 and cluster.generator. Remove one of them."
            )
    elif generates:
        generator, pool = cluster.generator, _pool_name(cluster, cluster.generator.pool)
        devices = generator.tensor_parallel
        replicas = _count("cluster.generator.replicas", generator.replicas, devices, cluster.pools.get(pool))
        resources[GENERATOR] = ResourceSpec(pool, replicas, devices, is_async=True)
        together = [name for name, each in resources.items() if each.pool == pool]
        if recipe.rollout.max_staleness and together[1:]:
            resources |= {name: replace(resources[name], overlaps=True) for name in together}
        engine = choose_engine(recipe, local)
        _check_engine(recipe, engine)
    return DevicePlacement(cluster, resources, sections, zero, engine)


def _pool_name(cluster: ClusterSettings, asked: str | None) -> str:
    return asked or cluster.learner.pool or next(iter(cluster.pools), THIS_MACHINE)


def _has_gpus(pool: PoolSettings | None) -> bool:
    return torch.cuda.is_available() if pool is None else pool.gpus > 0


def _count(key: str, asked: int | None, devices: int, pool: PoolSettings | None) -> int:
    """By default a group fills a pool of GPUs, and has one worker on each node of a pool of CPUs."""
    if pool is None or not pool.gpus:
        return asked or (pool and pool.nodes) or 1
    count = asked or max(pool.gpus // devices, 1)
    if count * devices > pool.gpus:
        raise InputError(
            f"{key}: {count} x {devices} GPUs is more than the pool's {pool.gpus}. "
            "Lower it, or enlarge the pool."
        )
    return count


def _sequence_parallel(
    settings: LearnerSettings, section: str, workers: int, specs: list[RoleSpec] | None
) -> int:
    """A stock classifier has no `specs`, and does not take this setting over from the learner."""
    key, ranks = f"cluster.{section}.sequence_parallel", settings.sequence_parallel
    if ranks == 1 or (specs is None and section == "learner"):
        return 1
    if specs is None:
        raise InputError(f"{key}: a stock classifier does not run on the token tree. Remove it.")
    if workers % ranks:
        raise InputError(f"{key} should divide the {workers} workers. Change either.")
    if why := split_obstacle(specs[0].model, ranks):
        raise InputError(
            f"{key}: '{specs[0].model.path}' cannot be split over {ranks} ranks, because {why}. Change it."
        )
    return ranks


def _check_base_shards(assignment: RoleAssignment, zero: dict[str, LearnerSettings]) -> None:
    for spec in (assignment.main, *assignment.separate):
        if spec.name in zero and zero[spec.name].base_shards and spec.training and spec.model.lora is None:
            raise InputError(f"base_shards is for frozen weights, and the {spec.name} trains all. Remove it.")


def choose_engine(recipe: Recipe, local: bool) -> EngineName:
    """The engine that samples, if the run samples at all."""
    if recipe.rollout.one_copy:
        return "native"
    if recipe.rollout.engine != "auto":
        return recipe.rollout.engine
    cluster, pool = recipe.cluster or ClusterSettings(), _generators_pool(recipe)
    installed = pool is not None or find_spec("vllm") is not None  # a pool's nodes are not ours to ask
    unsuited = (
        local or recipe.model.quantization or _has_whole_modules(recipe) or _has_fp32_adapter_on_gpus(recipe)
    )
    suits = _has_gpus(pool) and installed and not unsuited
    return "vllm" if suits or cluster.generator.tensor_parallel > 1 else "native"


def _generators_pool(recipe: Recipe) -> PoolSettings | None:
    cluster = recipe.cluster or ClusterSettings()
    return cluster.pools.get(_pool_name(cluster, cluster.generator.pool))


def _has_whole_modules(recipe: Recipe) -> bool:
    model = recipe.model
    return model.lora is not None and bool(whole_modules(find_source(model.path, model.revision), model.lora))


def _has_fp32_adapter_on_gpus(recipe: Recipe) -> bool:
    model = recipe.model
    return model.dtype == "float32" and model.lora is not None and _has_gpus(_generators_pool(recipe))


def _check_engine(recipe: Recipe, engine: str) -> None:
    if engine == "native" and recipe.cluster and recipe.cluster.generator.tensor_parallel > 1:
        raise InputError("cluster.generator.tensor_parallel needs vLLM. Remove it, or rollout.engine.")
    if engine == "vllm" and recipe.model.quantization:
        raise InputError("vLLM would not round weights as model.quantization does. Use the native engine.")
    if engine == "vllm" and _has_whole_modules(recipe):
        raise InputError(
            "vLLM's adapters have no modules_to_save. Use the native engine, or model.lora=null."
        )
    if engine == "vllm" and _has_fp32_adapter_on_gpus(recipe):
        raise InputError("On a GPU, vLLM runs adapters only in 16 bits. Remove model.dtype.")
    asked = [recipe.rollout.temperature, *(each.temperature for each in recipe.eval.sets.values())]
    if engine == "vllm" and not all(0.01 <= each <= 2 for each in asked if each):
        raise InputError("vLLM takes temperatures from 0.01 to 2. Change it, or use the native engine.")
