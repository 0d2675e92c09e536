"""What one worker of each learner group holds while the run generates, and while it learns."""

import math
from dataclasses import dataclass

from rlhf.data.examples import EncodedRow, ExampleSet
from rlhf.learning.zero.config import BUCKET_VALUES
from rlhf.models.role import RoleSpec
from rlhf.models.sizes import Sizes, value_bytes
from rlhf.models.token_budget import CPU_TOKENS, GpuSharing, tokens_that_fit
from rlhf.planning.device_placement import DevicePlacement
from rlhf.planning.role_assignment import RoleAssignment
from rlhf.planning.role_table import reward_role
from rlhf.planning.workloads import Workload
from rlhf.recipe.cluster import LearnerSettings
from rlhf.recipe.rollout import RolloutSettings
from rlhf.recipe.train import TrainSettings

GIB = 2**30
CONTEXT_BYTES = 1.0 * GIB  # of each process on a GPU, with its libraries


@dataclass(frozen=True)
class Part:
    """One thing that a worker holds, and its size in each phase of a step."""

    group: str
    name: str
    generating: float  # bytes on one device
    learning: float
    fix: str  # the setting that shrinks it
    passing: bool = False  # held only while its own group runs, and groups run one after the other
    on_host: float = 0  # bytes that leave a GPU for the host's memory, for some or all of the time
    if_local: tuple[float, float] | None = None  # in each phase, if it is less with --local on a CPU


@dataclass(frozen=True)
class Tokens:
    """How many tokens the learners get, if every reply is as long as it may be."""

    longest: int  # episode
    in_step: int  # with each prompt counted once

    @classmethod
    def of(cls, rollout: RolloutSettings, training: Workload | ExampleSet) -> "Tokens":
        """Estimates the tokens of an episode and of a step from the training data."""
        if isinstance(training, Workload):
            prompts = [len(prompt.token_ids) for prompt in training.prompts.sample]
            longest = min(
                training.prompts.longest + rollout.max_new_tokens, rollout.max_episode_tokens or math.inf
            )
            groups = [length + rollout.samples_per_prompt * rollout.max_new_tokens for length in prompts]
        else:
            groups, longest = list(map(_row_tokens, training.sample)), max(map(_row_tokens, training.encoded))
        return cls(int(longest), rollout.prompts_per_step * sum(groups) // len(groups))

    def in_pass(self, budget: int, workers: int, sequence_parallel: int = 1) -> int:
        """The tokens in one worker's largest pass."""
        return max(min(budget, self.in_step // workers), math.ceil(self.longest / sequence_parallel))


def _row_tokens(row: EncodedRow) -> int:
    return sum(len(each.inputs[0]) for each in row.episodes)


@dataclass(frozen=True)
class LearnerMemory:
    """Estimates the memory of one group, whose roles share a backbone."""

    specs: list[RoleSpec]
    sizes: Sizes
    placement: DevicePlacement
    train: TrainSettings
    tokens: Tokens

    @classmethod
    def of_groups(
        cls,
        assignment: RoleAssignment,
        placement: DevicePlacement,
        train: TrainSettings,
        tokens: Tokens,
    ) -> list["LearnerMemory"]:
        """The group of the role that the run is for comes first."""
        backbones = assignment.backbones.values()
        groups = [(specs, Sizes.of(specs[0].model)) for specs in backbones]
        for reward in assignment.classifiers:
            spec = RoleSpec(reward_role(reward), reward.model.model_copy(update={"lora": None}), ("score",))
            groups.append(([spec], Sizes.of(spec.model, is_classifier=True)))
        return [cls(specs, sizes, placement, train, tokens) for specs, sizes in groups]

    @property
    def group(self) -> str:
        return self.specs[0].name

    @property
    def trained(self) -> int:
        """The count of values that its optimisers change."""
        trainings = sum(spec.training is not None for spec in self.specs)
        return self.sizes.weights if self._is_whole else self.sizes.adapter * trainings

    def held(self, on_gpu: bool) -> list[Part]:
        """What stays between passes."""
        specs, sizes, placement, group, zero = self.specs, self.sizes, self.placement, self.group, self._zero
        first, trained, is_whole = specs[0], self.trained, self._is_whole
        each, workers = value_bytes(first.model, on_gpu), placement.resources[group].workers
        stage, section = zero.zero_stage or 0, f"cluster.{placement.sections[group]}"

        base = sizes.weight_bytes(first.model, on_gpu) / ((zero.base_shards or workers) if stage == 3 else 1)
        adapters = 0 if is_whole else sum(bool(spec.training) or spec.model != first.model for spec in specs)
        moved = base if zero.offload_parameters and on_gpu else 0
        weights = base - moved + 4 * sizes.adapter * adapters
        fix = section + (".offload_parameters: true, or more workers" if stage == 3 else ".zero_stage: 3")
        if workers == 1 and not is_whole:
            fix = f"model.quantization: 4bit, or more {section}.workers with zero_stage: 3"
        parts = [Part(group, "weights", weights, weights, fix, on_host=moved)]

        if trained:
            gradients, moments = 4 * trained / (workers if stage >= 2 else 1), 8 * trained / workers
            masters = 4 * trained / workers if (is_whole and each == 2) or stage in (1, 2) else 0
            awake = resting = total = gradients + masters + moments
            if on_gpu and zero.offload_optimizer:
                awake = resting = gradients if stage == 1 else 0
            elif (
                on_gpu
                and placement.alternates
                and placement.shares_generators_pool(group)
                and not (stage == 1 and is_whole and each == 2)
            ):
                resting -= moments
            first_step = "" if stage else "zero_stage: 2 with "
            fix = f"{section}.{first_step}offload_optimizer: true, or a smaller lora"
            parts.append(Part(group, "optimiser", resting, awake, fix, on_host=total - resting))
        return parts

    def tokens_in_pass(self, free_gpu_bytes: float | None) -> int:
        """With the budget that the learner would choose for that much free memory, or on a CPU."""
        resources, budget = self.placement.resources[self.group], self.train.microbatch_tokens
        if budget is None and free_gpu_bytes is not None:
            sharing = GpuSharing(generator_overlaps=resources.overlaps)
            budget = tokens_that_fit(lambda count: self._pass_bytes(count, True), free_gpu_bytes, sharing)
        return self.tokens.in_pass(budget or CPU_TOKENS, resources.workers, resources.sequence_parallel)

    def passing(self, free_gpu_bytes: float | None) -> Part:
        """What a pass adds. With no free memory, that is the least with which the group can learn."""
        count, train = self.tokens_in_pass(free_gpu_bytes), self.train
        size = self._pass_bytes(count, on_gpu=free_gpu_bytes is not None)
        size += 2 * 4 * min(BUCKET_VALUES, self.trained) if self._zero.zero_stage else 0
        fix = f"shorter episodes, or a higher cluster.{self.placement.sections[self.group]}.sequence_parallel"
        if count > math.ceil(self.tokens.longest / self.placement.resources[self.group].sequence_parallel):
            fix = "a lower train.microbatch_tokens"
        if self.trained and not train.activation_checkpointing:
            fix = "train.activation_checkpointing: true"
        return Part(self.group, "activations", 0, size, fix, passing=True)

    def _pass_bytes(self, count: int, on_gpu: bool) -> float:
        is_sharded = self._zero.zero_stage == 3
        return self.sizes.pass_bytes(
            count, self.specs, self.train.activation_checkpointing, is_sharded, on_gpu
        )

    @property
    def _zero(self) -> LearnerSettings:
        return self.placement.zero.get(self.group, LearnerSettings())

    @property
    def _is_whole(self) -> bool:
        return self.specs[0].training is not None and self.specs[0].model.lora is None
