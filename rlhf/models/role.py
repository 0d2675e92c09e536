"""One role's view of a backbone: its adapter if it has one, and its scalar head if it has one."""

import shutil
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from rlhf.algorithms.objective import Forward, Head
from rlhf.device import to_device
from rlhf.episode import Episode, Output
from rlhf.errors import InputError
from rlhf.models.adapters import tower_names
from rlhf.models.attention.decoder import States
from rlhf.models.attention.tree import Indices
from rlhf.models.backbone import Backbone
from rlhf.models.experts import ROUTES
from rlhf.models.flops import PassShape, TrainingFlops
from rlhf.models.moving_average import MovingAverage
from rlhf.models.record import RECORD_FILE, Record
from rlhf.models.saving import persistent_buffers, save_whole
from rlhf.models.shards import full_shape, gathered
from rlhf.models.source import Source, find_source
from rlhf.models.weights import fingerprint
from rlhf.recipe.models import ModelSettings
from rlhf.recipe.requirements import POLICY
from rlhf.recipe.train import TrainSettings
from rlhf.storage import checksums

HEAD = "score.weight"
_OF_TOKENS: tuple[Output, ...] = ("logprobs", "entropies", "top_probabilities")
_OF_HEAD: tuple[Output, ...] = ("head", "head_after", "values", "score")
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_WIDE_HEAD_SPREAD = 0.01  # its outputs must not all start alike


@dataclass(frozen=True)
class RoleSpec:
    """All that is needed to build a role, such as the policy or the critic."""

    name: str
    model: ModelSettings  # where it starts
    outputs: tuple[Output, ...]
    training: TrainSettings | None = None  # None for a frozen role
    head_from: ModelSettings | None = None  # if the scalar head starts elsewhere than the rest
    head: Head = field(default_factory=Head)
    top_k: int | None = None  # for the output `top_tokens`
    decay: float = 1.0  # below 1, a frozen role follows the policy as a moving average

    @property
    def predicts_tokens(self) -> bool:
        return "logprobs" in self.outputs


class Role:
    """Runs one role's passes on a backbone that others may share."""

    last_pass: PassShape  # what `forward` computed last

    def __init__(self, backbone: Backbone, spec: RoleSpec, seed: int) -> None:
        self.backbone, self.spec = backbone, spec
        source, lora = find_source(spec.model.path, spec.model.revision), spec.model.lora
        self._adapter = backbone.load_adapter(source) if source.adapter else None
        loaded = list(backbone.adapters.parameters(self._adapter).values()) if self._adapter else []
        if self._adapter is not None and lora is None:
            backbone.adapters.merge(self._adapter)
            self._adapter = None
        elif self._adapter is None and lora is not None and (spec.training or spec.decay < 1):
            self._adapter = backbone.adapters.create(lora, seed)

        self.average = self._moving_average() if spec.decay < 1 else None

        self.trainable: dict[str, nn.Parameter] = {}  # what the optimiser changes
        if spec.training and self._adapter is not None:
            self.trainable = backbone.adapters.train(self._adapter)
        elif spec.training:
            (backbone.model if spec.predicts_tokens else backbone.model.base_model).requires_grad_(True)
            for weight in backbone.tower.weights if backbone.tower and not spec.model.train_tower else ():
                weight.requires_grad_(False)
            self.trainable = {name: w for name, w in backbone.model.named_parameters() if w.requires_grad}
        self.body: dict[str, Tensor] = dict(self.trainable)  # what a generator needs of this role
        if spec.training and self._adapter is None:
            self.body |= persistent_buffers(backbone.model)
        self.scalar_head = None if spec.outputs == ("logprobs",) else self._start_head(source, seed)
        loaded += [] if self.scalar_head is None else [self.scalar_head]
        self.start_fingerprint = "".join([*backbone.fingerprints.values(), fingerprint(loaded)])
        if spec.training and self.scalar_head is not None:
            self.trainable[HEAD] = self.scalar_head

    def _moving_average(self) -> MovingAverage:
        backbone, scales = self.backbone, dict[str, float]()
        weights: dict[str, Tensor] = {
            **dict(backbone.model.named_parameters()),
            **persistent_buffers(backbone.model),
        }
        if self._adapter is not None:
            self._adapter, scales = backbone.adapters.widened(self._adapter)
            weights = dict(backbone.adapters.parameters(self._adapter))
        frozen = tower_names(backbone.model)
        followed = {
            name: each for name, each in weights.items() if each.is_floating_point() and name not in frozen
        }
        return MovingAverage(followed, self.spec.decay, scales, backbone.device)

    def _start_head(self, source: Source, seed: int) -> nn.Parameter:
        if (width := self.spec.head.width) > 1:
            noise = torch.randn(width, self.backbone.width, generator=torch.Generator().manual_seed(seed))
            return nn.Parameter(self.spec.head.at_start(_WIDE_HEAD_SPREAD * noise).to(self.backbone.device))
        if origin := self.spec.head_from:
            source = find_source(origin.path, origin.revision)
        saved, shape = source.scalar_head(), (1, self.backbone.width)
        if saved is None and not self.spec.training:
            raise InputError(f"'{source.own.path}' has no trained {HEAD}, so its scores would be random.")
        if saved is not None and saved.shape != shape:
            raise InputError(
                f"The head of '{source.own.path}' was made for another base. Name one that fits."
            )
        start = torch.zeros(shape) if saved is None else saved.float()
        return nn.Parameter(start.to(self.backbone.device), requires_grad=self.spec.training is not None)

    @cached_property
    def flops(self) -> TrainingFlops:
        adapter = sum(full_shape(each).numel() for each in self.body.values()) if self._adapter else None
        return TrainingFlops.of(self.backbone.model, adapter)

    def activate(self) -> None:
        """Switches the backbone to this role's adapter."""
        self.backbone.adapters.activate(self._adapter)

    def forward(self, episodes: list[Episode], reads: frozenset[Output], temperature: float) -> Forward:
        """One pass. Finish its backward pass before any other role of this backbone runs."""
        self.activate()
        acting = [s for episode in episodes for s in episode.sequences if s.action_mask.any()]
        # An action's log-probability and its value are both read at the token before it.
        before = [(s.identities, np.flatnonzero(s.action_mask) - 1) for s in acting if reads - {"score"}]
        after = [(tokens, places + 1) for tokens, places in before if "head_after" in reads]
        scored = [each for each in episodes if each.transcript is not None and "score" in reads]
        wanted = before + after + [(e.inputs[-1], np.array([len(e.inputs[-1]) - 1])) for e in scored]
        media = [s.media for s in acting[: len(before)] + acting[: len(after)]]
        media += [each.transcript_media for each in scored]
        # The routes are the policy's, and say nothing of the reference or the critic.
        routes = [s.arrays.get(ROUTES) for s in acting[: len(before)] if self.spec.name == POLICY]
        sequences, positions = [tokens for tokens, _ in wanted], [places for _, places in wanted]
        states = self.backbone.states(sequences, positions, media, routes)
        ends = [sum(len(places) for _, places in before), len(states.rows) - len(scored)]
        before_actions = states.rows[: ends[0]]

        found, head_rows = dict[Output, Tensor](), 0
        if not reads.isdisjoint(_OF_TOKENS):
            targets = np.concatenate([sequence.token_ids[sequence.action_mask] for sequence in acting])
            at_actions = replace(states, rows=before_actions)
            found, head_rows = self._read_tokens(at_actions, targets, reads, temperature)
        if "top_tokens" in reads:
            top = partial(self.backbone.head.top_tokens, count=self.spec.top_k or 1, temperature=temperature)
            found["top_tokens"] = states.compute(before_actions, lambda hidden, _: top(hidden))
        if "listed_logprobs" in reads:
            found["listed_logprobs"] = self._read_listed(
                replace(states, rows=before_actions), episodes, temperature
            )
        if "distributions" in reads:
            logits = self.backbone.head.logits(states.select(before_actions), temperature)
            found["distributions"] = logits.log_softmax(-1)
        if "hidden" in reads:
            found["hidden"] = states.select(before_actions).float()
        if self.scalar_head is not None and not reads.isdisjoint(_OF_HEAD):
            outputs = states.hidden.float() @ self.scalar_head.float().T
            rows = replace(states, hidden=outputs).select(states.rows)
            found["head"], found["head_after"], scores = rows.tensor_split(ends)
            found |= {"values": self.spec.head.to_value(found["head"]), "score": scores[:, 0]}
        inputs = [tokens[: places[-1] + 1] for tokens, places in wanted]
        self.last_pass = PassShape.of(inputs, head_rows, self.backbone.uses_tree)
        return Forward(episodes, {name: found[name] for name in sorted(reads)})

    def _read_tokens(
        self, states: States, targets: np.ndarray, reads: frozenset[Output], temperature: float
    ) -> tuple[dict[Output, Tensor], int]:
        """Also returns how many rows the head has computed."""
        # Samples that begin alike ask for the same token after the same prefix.
        span = int(targets.max()) + 1
        pairs, repeats = np.unique(states.rows * span + targets, return_inverse=True)
        head, device = self.backbone.head, self.backbone.device
        read = head.logprobs if reads.isdisjoint(_OF_TOKENS[1:]) else head.statistics

        def at(hidden: Tensor, which: Indices) -> Tensor:
            return read(hidden, to_device(pairs[which] % span, device), temperature)

        found = states.compute(pairs // span, at).index_select(0, to_device(repeats, device))
        if found.ndim == 1:
            return {"logprobs": found}, len(pairs)
        return dict(zip(_OF_TOKENS, found.T, strict=True)), len(pairs)

    def _read_listed(self, states: States, episodes: list[Episode], temperature: float) -> Tensor:
        """Episodes that list no tokens may share the pass, for another loss."""
        width = max((e.listed_tokens.shape[1] for e in episodes if e.listed_tokens is not None), default=1)
        rows = [
            np.zeros((e.action_count, width)) if e.listed_tokens is None else e.listed_tokens
            for e in episodes
        ]
        listed, backbone = np.concatenate(rows).astype(np.int64), self.backbone

        def at(hidden: Tensor, which: Indices) -> Tensor:
            return backbone.head.listed_logprobs(
                hidden, to_device(listed[which], backbone.device), temperature
            )

        return states.compute(states.rows, at)

    def save(
        self, folder: Path | None, chat_template: str | bool, template_kwargs: dict[str, object]
    ) -> None:
        """The adapter or the whole model, with the tokenizer, as stock peft and transformers load them.

        `chat_template` says whether one was used, or is the text of one that replaces the model's own.
        Ranks without a `folder` only lend their shards.
        """
        backbone, spec = self.backbone, self.spec
        # A joint critic's head is of no use once training is over.
        outputs = [name for name in spec.outputs if name != "values" or not spec.predicts_tokens]
        head = self.scalar_head if outputs != ["logprobs"] else None
        if self._adapter is not None:
            with gathered(self.trainable.values()):
                if folder is not None:
                    backbone.adapters.save(self._adapter, folder, head, spec.predicts_tokens)
        else:
            self._save_whole(folder, head)
        if folder is None:
            return
        if isinstance(chat_template, str):
            backbone.description.tokenizer.chat_template = chat_template
        backbone.description.tokenizer.save_pretrained(folder)
        for name in _PROCESSOR_FILES if backbone.tower else ():
            if file := backbone.base.find(name):
                shutil.copyfile(file, folder / name)
        sums = checksums(folder.glob("*.safetensors"))
        record = Record(list(outputs), bool(chat_template), template_kwargs, backbone.fingerprints, sums)
        replace(record, processor_kwargs=backbone.description.processor_kwargs or None).write(folder)
        with suppress(OSError):  # safetensors lets only the owner read, and a cluster may run as another user
            for weights in folder.glob("*.safetensors"):
                shutil.copymode(folder / RECORD_FILE, weights)

    def _save_whole(self, folder: Path | None, head: Tensor | None) -> None:
        """With a head, the folder loads both as a language model and as a sequence classifier."""
        model = self.backbone.model
        if head is not None:
            model.config.num_labels = 1
            # A stock classifier skips padding ids at the end, and we trained on the very last token.
            if getattr(model.config, "pad_token_id", None) in self.backbone.description.stop_ids:
                model.config.pad_token_id = None
        save_whole(model, {} if head is None else {HEAD: head}, folder)
