"""The worker that holds one backbone, and trains or reads the roles on it.

Each call serves one role from its forward pass to its optimiser step, so roles never mix.
In a group of several, each rank is called with its own share of the episodes.
"""

import dataclasses
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from pathlib import Path

import torch

from rlhf.algorithms.objective import Example, Forward, Minibatch
from rlhf.episode import Episode, Floats, Output
from rlhf.learning.backends import make_backend
from rlhf.learning.budget import TokenBudget, unless_out_of_memory
from rlhf.learning.loss_accumulator import LossAccumulator, Readings
from rlhf.learning.microbatches import dummy_episode, split_by_tokens
from rlhf.learning.optimizer import Offload
from rlhf.learning.saving import StateSaver
from rlhf.learning.state_files import state_file, state_reader, write_state
from rlhf.models.attention.sequence_parallel import SequenceParallel
from rlhf.models.attention.tree_attention import TreeAttention
from rlhf.models.backbone import Backbone
from rlhf.models.backend import Trained
from rlhf.models.flops import PassShape, rated_flops
from rlhf.models.head import count_twins
from rlhf.models.role import HEAD, Role, RoleSpec
from rlhf.models.saving import as_saved, with_system_errors
from rlhf.models.shards import count_weights, full_shape, gathered
from rlhf.models.sizes import Sizes
from rlhf.models.token_budget import GpuSharing, automatic_tokens
from rlhf.models.transfer.links import Link
from rlhf.models.transfer.sender import Sender
from rlhf.models.weights import Form, Weights, into_buckets, whole_copies
from rlhf.recipe.cluster import LearnerSettings
from rlhf.recipe.train import TrainSettings
from rlhf.storage import local_stand_in
from rlhf.torch_state import with_state, workers_state
from rlhf.tracking.usage import Meter, Usage

_Microbatch = tuple[list[Episode], frozenset[Output], float]  # with the outputs to read, and the temperature


@dataclass(frozen=True)
class Update:
    """What one optimiser update reports back to the controller."""

    metrics: dict[str, tuple[float, int]]  # "OBJECTIVE/NAME": a sum, and what to divide it by
    logprobs: list[Floats]  # of the mini-batch's episodes before this update, if it read any
    grad_norm: float = 0.0


@dataclass(frozen=True)
class Summary:
    """A learner's device, precision and counts of weights, for the start-up message."""

    device: str
    precision: str
    held_parameters: int
    trained_parameters: int
    plain_rows_reason: str | None

    @property
    def is_exact(self) -> bool:
        """False where activations are rounded to fewer bits than fp32 has."""
        return self.precision in ("float32", "float32 on 4bit weights")

    def __str__(self) -> str:
        reason = self.plain_rows_reason
        layout = f"as plain rows with no prefix sharing, because {reason}" if reason else "as a token tree"
        return (
            f"holds {self.held_parameters:,} weights and trains {self.trained_parameters:,}, "
            f"on {self.device} in {self.precision}, {layout}"
        )


class Learner:
    """The worker that runs forward passes and optimiser updates for the roles on one backbone."""

    def __init__(
        self,
        specs: list[RoleSpec],
        train: TrainSettings,
        temperature: float,
        seed: int,
        zero: LearnerSettings | None = None,
        sharing: GpuSharing | None = None,
        sequence_parallel: int = 1,
    ) -> None:
        """The first role's model is the backbone."""
        self._temperature, self._sharing = temperature, sharing or GpuSharing()
        self.budget = TokenBudget(lambda: self._tokens_in_pass(specs, train))
        self._torch_state = workers_state()
        self._backend = make_backend(zero)
        self.backbone = Backbone(specs[0].model, specs[0].predicts_tokens, self._backend.shard)
        self.roles = {spec.name: Role(self.backbone, spec, seed) for spec in specs}
        trained = {s.name: Trained(self.roles[s.name].trainable, s.training) for s in specs if s.training}
        self.backbone.adapters.activate(None)
        self.optimizers = self._backend.start(self.backbone.model, trained)
        if self._backend.shard:
            self.backbone.choose_attention()
        else:
            self.backbone.fuse_frozen_layers()
        self._parallel = SequenceParallel.of_neighbours(sequence_parallel) if sequence_parallel > 1 else None
        if self._parallel:
            self.backbone.split_passes(self._parallel)
        if train.activation_checkpointing and trained:
            self.backbone.checkpoint_activations()
        self._averages = {name: role.average for name, role in self.roles.items() if role.average}
        self._saver = StateSaver(self.optimizers, self._backend.rank)
        self._sender = Sender(self.backbone.device)
        self._meters = {name: Meter(self.backbone.device) for name in self.roles}
        self._shapes: list[PassShape] = []  # of the last update's passes
        self._loads: list[torch.Tensor] = []  # of their experts
        self._moments = Offload([each for each in self._backend.moments() if each.is_cuda])
        self._give_cache_back()

    def _give_cache_back(self) -> None:
        """Other learners on this GPU would otherwise each keep the memory of their largest pass."""
        if self._sharing.other_learners:
            torch.cuda.empty_cache()

    @contextmanager
    def _call(self, role: str, learns: bool = False) -> Iterator[Meter]:
        """Surrounds the passes of one call. An agent in this process may have changed torch's state."""
        (meter := self._meters[role]).start()
        try:
            state = with_state(self._torch_state | {"gradients": learns})
            with torch.inference_mode(False), state, torch.profiler.record_function(role):
                yield meter
        finally:
            meter.stop()
        self._give_cache_back()

    def _tokens_in_pass(self, specs: list[RoleSpec], train: TrainSettings) -> int:
        """The budget is for one rank. Those that share a pass have to cut the same micro-batches."""
        own, parallel = train.microbatch_tokens or self._automatic_tokens(specs, train), self._parallel
        return parallel.size * parallel.least(own, self.backbone.device) if parallel else own

    def _can_retry(self) -> bool:
        return self._parallel is None and self._backend.recover()

    def _automatic_tokens(self, specs: list[RoleSpec], train: TrainSettings) -> int:
        backbone, sizes = self.backbone, cache(partial(Sizes.of, specs[0].model))
        # The estimate is for FlexAttention. Other attention, and recurrent layers, keep more than it counts.
        way = backbone.tree_pass
        factor = 1 if way.attention is not TreeAttention and way.mixing is None else 2
        settings = specs, train.activation_checkpointing, self._backend.shard is not None
        return automatic_tokens(
            lambda tokens: sizes().pass_bytes(factor * tokens, *settings, on_gpu=True),
            backbone.device,
            self._sharing,
            specs[0].name if self._backend.is_rank_zero else None,
        )

    def summary(self) -> Summary:
        """What this learner holds, and how it computes."""
        backbone, roles = self.backbone, self.roles.values()
        heads = sum(backbone.width * role.spec.head.width for role in roles if role.scalar_head is not None)
        trained = sum(full_shape(weight).numel() for role in roles for weight in role.trainable.values())
        precision = str(backbone.model.dtype).removeprefix("torch.")
        precision += f" on {backbone.quantization} weights" if backbone.quantization else ""
        held = count_weights(backbone.model) + heads
        return Summary(backbone.device.type, precision, held, trained, backbone.plain_rows_reason)

    def count_twins(self, role: str, token_ids: list[int]) -> list[int]:
        """For each token, the others that the role cannot learn to tell it from."""
        layer, trained = self.backbone.model.get_output_embeddings(), self.roles[role].trainable.values()
        if not token_ids or {*map(id, layer.parameters())} & {*map(id, trained)}:
            return [0] * len(token_ids)
        return count_twins(layer.weight, self.backbone.description.vocabulary_size, token_ids)

    def usage(self) -> dict[str, Usage]:
        """By role, since the last report. Speed is that of the updates alone."""
        device, is_bf16 = self.backbone.device, self.backbone.model.dtype == torch.bfloat16
        rate = rated_flops(torch.cuda.get_device_name(device)) if device.type == "cuda" and is_bf16 else None
        return {name: meter.report(rate) for name, meter in self._meters.items()}

    def forward_only(self, role: str, episodes: list[Episode], output: Output) -> list[Floats]:
        """One output of the role for each episode, without a gradient."""
        return [found for (found,) in self.read_together(role, episodes, (output,))]

    def read_together(
        self, role: str, episodes: list[Episode], outputs: tuple[Output, ...]
    ) -> list[tuple[Floats, ...]]:
        """As `forward_only`, for several outputs of the same passes."""
        examples: list[Example] = [(episode,) for episode in episodes]
        with self._call(role):
            while True:
                with unless_out_of_memory():
                    readings = list(map(Readings, outputs))
                    for microbatch in self._microbatches(examples, frozenset(outputs), self._temperature):
                        forward = self._forward(role, *microbatch)
                        for each in readings:
                            each.add(forward)
                    return list(zip(*(each.of(episodes) for each in readings), strict=True))
                self.budget.halve(examples, self._can_retry())

    def measure(self, role: str, minibatch: Minibatch) -> Update:
        """The mini-batch's losses, with no gradient and no update."""
        with self._call(role):
            return self.accumulate_gradient(role, minibatch)

    def update(self, role: str, minibatch: Minibatch, learning_rate: float) -> Update:
        """Accumulates the mini-batch's gradient, and steps the role's optimiser."""
        self.wake()
        with self._call(role, learns=True) as meter:
            update = self.accumulate_gradient(role, minibatch)
            grad_norm = self.optimizers[role].step(learning_rate)
            if change := self.roles[role].spec.head.after_update:
                self.optimizers[role].rewrite(HEAD, change)
            flops = self.roles[role].flops
            tokens = sum(each.tokens for each in self._shapes)
            ranks = self._parallel.size if self._parallel else 1
            meter.count(tokens // ranks, sum(map(flops.in_pass, self._shapes)) / ranks)
        if self._loads:  # by layer, the busiest expert's load over the mean
            loads = torch.stack(self._loads).sum(0).float()
            update.metrics[f"{role}/expert_imbalance"] = float((loads.amax(1) / loads.mean(1)).mean()), 1
        return dataclasses.replace(update, grad_norm=grad_norm)

    def accumulate_gradient(self, role: str, minibatch: Minibatch) -> Update:
        """Runs the mini-batch as micro-batches, each with a backward pass if gradients are on."""
        while True:
            with unless_out_of_memory():
                losses, self._shapes, microbatches = LossAccumulator(minibatch), [], list[_Microbatch]()
                self._loads.clear()
                for is_written, temperature in ((False, self._temperature), (True, 1.0)):
                    if (part := minibatch.part(is_written)).objectives:
                        microbatches += self._microbatches(part.examples, part.reads, temperature)
                for each in microbatches:
                    # No variable holds the pass, so its graph is freed if memory runs out.
                    self._backend.backward(losses.add(self._forward(role, *each)), each is microbatches[-1])
                return Update(losses.metrics(self._backend.is_rank_zero), losses.logprobs())
            self.budget.halve(minibatch.examples, self._can_retry())

    def _microbatches(
        self, examples: list[Example], reads: frozenset[Output], temperature: float
    ) -> list[_Microbatch]:
        """As many on every rank, so some may be empty."""
        parts = split_by_tokens(examples, self.budget.tokens, self.backbone.uses_tree)
        parts += [[]] * (self._backend.agree_on_passes(len(parts)) - len(parts))
        return [([*chain(*each)], reads, temperature) for each in parts]

    def _forward(
        self, role: str, episodes: list[Episode], reads: frozenset[Output], temperature: float
    ) -> Forward:
        own, given = self.roles[role], episodes or [dummy_episode()]
        outputs = self._backend.forward(lambda: own.forward(given, reads, temperature).outputs)
        if episodes and torch.is_grad_enabled():
            self._shapes.append(own.last_pass)
            if self.backbone.routing and self.backbone.uses_tree:
                self._loads.append(self.backbone.routing.loads(own.last_pass.tokens))
        return Forward(given, outputs)

    def sleep(self) -> None:
        """Frees the GPU memory that only updates need. The weights stay."""
        self._moments.to_host()
        torch.cuda.empty_cache()

    def wake(self) -> None:
        """Brings offloaded optimiser state back to the device."""
        self._sender.free_shared()
        self._moments.to_device()

    def buckets(self, role: str, max_bytes: int) -> list[list[str]]:
        """The names of the weights that a generator needs."""
        return into_buckets(self.roles[role].body, max_bytes)

    def weights(
        self,
        role: str,
        version: int,
        buckets: list[list[str]],
        index: int,
        form: Form = "as_held",
        receivers: Collection[str] = (),
    ) -> Weights:
        """Sends one bucket to the `receivers`. With none, the first rank returns it. All ranks call this."""
        tensors = {name: self.roles[role].body[name] for name in buckets[index]}
        place = version, index, len(buckets)
        if form == "in_place" and self._backend.shard is None:
            return Weights.in_place(tensors, *place)
        if receivers:
            with gathered(tensors.values()):
                serves = self._sender.serves(receivers)
                manifest = self._sender.send(self._in_form(tensors, form), receivers) if serves else None
            self._give_cache_back()
            return Weights.sent(manifest, *place)
        tensors = self._in_form(whole_copies(tensors, keep=self._backend.is_rank_zero), form)
        self._give_cache_back()
        return Weights.of(tensors, *place)

    def _in_form(self, weights: dict[str, torch.Tensor], form: Form) -> dict[str, torch.Tensor]:
        model = self.backbone.model
        tensors = {
            n: e.detach().to(model.dtype) if form == "rounded" else e.detach() for n, e in weights.items()
        }
        return as_saved(model, tensors) if form == "as_saved" else tensors

    def invite(self, ranks: int, seconds: float, folder: str) -> Link:
        """Opens a broadcast group for one generator."""
        return self._sender.invite(ranks, seconds, folder)

    def offer_memory(self) -> dict[str, str]:
        """A probe for the generator on this GPU."""
        return self._sender.offer_memory()

    def drop_links(self, names: list[str]) -> None:
        """Stops sending to a generator that was lost."""
        self._sender.drop(names)

    async def follow(self, bucket: Weights) -> float:
        """Moves the role that is a moving average towards these weights of the policy's."""
        (average,) = self._averages.values()
        return average.follow(bucket.tensors())

    def starting_points(self) -> dict[str, str]:
        """A fingerprint of the weights that each role had when it was loaded."""
        return {name: role.start_fingerprint for name, role in self.roles.items()}

    def save_state(self, folder: Path) -> bool:
        """Saves each trained role's weights and optimiser state. True if `finish_saving` has to follow."""
        self.wake()
        in_background = self._saver.start(folder)
        for role, average in self._averages.items() if self._backend.is_rank_zero else ():
            write_state(state_file(folder, role, None), role, average.fragments)
        self._give_cache_back()
        return in_background

    async def finish_saving(self) -> None:
        """Waits for a save that goes on in the background."""
        await self._saver.finish()

    def load_state(self, folder: Path, new_roles: Collection[str] = ()) -> None:
        """Restores what `save_state` wrote. The roles that a fork has added stay as they are."""
        self.wake()
        for role, state in (self.optimizers | self._averages).items():
            if role not in new_roles:
                with state_reader(folder, role, self._backend.rank or 0) as read:
                    state.restore(read)
        self._give_cache_back()

    def save_model(
        self, role: str, folder: Path, chat_template: str | bool, template_kwargs: dict[str, object]
    ) -> None:
        """Writes a role's adapter or whole model, as stock libraries load it."""
        place = local_stand_in(folder) if self._backend.is_rank_zero else nullcontext()
        with with_system_errors(folder), place as destination:
            self.roles[role].save(destination, chat_template, template_kwargs)
