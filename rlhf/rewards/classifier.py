"""The role that runs any stock sequence classifier as a reward model."""

from collections.abc import Iterator
from functools import cache, cached_property, partial

import numpy as np
import torch
from peft import PeftModel
from transformers import AutoModelForSequenceClassification

from rlhf.device import to_device
from rlhf.episode import Episode, Tokens
from rlhf.errors import InputError
from rlhf.models.backend import Backend
from rlhf.models.loading import load_weights
from rlhf.models.role import RoleSpec
from rlhf.models.shards import count_weights
from rlhf.models.sizes import Sizes
from rlhf.models.source import Source, find_source
from rlhf.models.token_budget import GpuSharing, automatic_tokens
from rlhf.recipe.models import ModelSettings
from rlhf.tracking.usage import Meter, Usage

_LAST_LAYERS = ("score.weight", "classifier.weight", "classifier.out_proj.weight")


def adapter_label_count(source: Source) -> int:
    """The number of outputs of an adapter's head, or 0 if it was saved without one."""
    return next((len(w) for key, w in source.adapter_weights().items() if key.endswith(_LAST_LAYERS)), 0)


class Classifier:
    """Scores transcripts with a stock sequence classifier. A `token_budget` of None is chosen by memory."""

    def __init__(
        self,
        settings: ModelSettings,
        label_index: int | None,
        token_budget: int | None,
        backend: Backend,
        sharing: GpuSharing | None = None,
    ) -> None:
        self._label_index, self._stated_budget, self._backend = label_index, token_budget, backend
        self._spec = RoleSpec("classifier", settings.model_copy(update={"lora": None}), ("score",))
        self._sharing = sharing or GpuSharing()
        source = find_source(settings.path, settings.revision)
        options = {"num_labels": adapter_label_count(source)} if source.adapter else {}
        self._model, missing = load_weights(
            AutoModelForSequenceClassification, source.base, settings, backend.shard, **options
        )
        if source.adapter is not None:
            supplied = {key.removeprefix("base_model.model.") for key in source.adapter_weights()}
            missing = [name for name in missing if name not in supplied]
            self._apply_adapter(source)
        if missing:
            raise InputError(
                f"The reward model '{settings.path}' has no trained {missing[0]}, so its scores would be "
                "random. Name a sequence classifier, or the final/ of a reward_model run."
            )
        backend.start(self._model, {})
        self._meter = Meter(self._model.device)

    def _apply_adapter(self, source: Source) -> None:
        try:
            adapted = PeftModel.from_pretrained(
                self._model, source.own.path, revision=source.own.revision
            ).eval()
        except (ValueError, RuntimeError):
            raise source.misfit(source.base) from None
        # PEFT passes over layers that only one side has.
        layers = [
            {key.partition(".lora_")[0] for key in keys if ".lora_" in key}
            for keys in (source.adapter_weights(), adapted.state_dict())
        ]
        if layers[0] != layers[1]:
            raise source.misfit(source.base)

    @cached_property
    def token_budget(self) -> int:
        """The most tokens in a pass, padding included. It is chosen when the first is planned."""
        sizes, is_sharded = cache(partial(Sizes.of, self._spec.model, True)), self._backend.shard is not None
        return self._stated_budget or automatic_tokens(
            # Doubled for the attention's masks and scores, which the estimate does not count.
            lambda tokens: sizes().pass_bytes(2 * tokens, [self._spec], False, is_sharded, on_gpu=True),
            self._model.device,
            self._sharing,
            self._spec.name if self._backend.is_rank_zero else None,
        )

    def summary(self) -> str:
        """What this worker holds, in words."""
        model = self._model
        precision = str(model.dtype).removeprefix("torch.")
        return f"holds {count_weights(model):,} weights, on {model.device.type} in {precision}"

    def usage(self) -> Usage:
        """Its speed and memory since the last call."""
        return self._meter.report()

    @torch.no_grad()
    def scores(self, episodes: list[Episode]) -> list[float]:
        """Scores each episode's transcript. A score does not depend on the rest of the batch."""
        inputs = [episode.inputs[-1] for episode in episodes]
        found, batches = list[torch.Tensor](), list(self._batches(inputs))
        self._meter.start()
        for batch in batches + [[]] * (self._backend.agree_on_passes(len(batches)) - len(batches)):
            # A rank that has run out of work still makes a pass with the others.
            rows = [inputs[index] for index in batch] or [np.zeros(1, np.int32)]
            logits = self._backend.forward(partial(self._logits, rows)).float()
            if self._label_index is not None:
                independent = self._model.config.problem_type == "multi_label_classification"
                logits = logits.sigmoid() if independent else logits.softmax(-1)
            found.append(logits[: len(batch), self._label_index or 0])
        scores = np.empty(len(inputs))
        if batches:
            scores[np.concatenate(batches)] = torch.cat(found).cpu().numpy()
        self._meter.stop()
        torch.cuda.empty_cache()  # a generator may share the GPU
        return scores.tolist()

    def _batches(self, inputs: list[Tokens]) -> Iterator[list[int]]:
        batch: list[int] = []
        for index in sorted(range(len(inputs)), key=lambda index: len(inputs[index])):
            if batch and (len(batch) + 1) * len(inputs[index]) > self.token_budget:
                yield batch
                batch = []
            batch.append(index)
        if batch:
            yield batch

    def _logits(self, rows: list[Tokens]) -> torch.Tensor:
        config = self._model.config.get_text_config()
        own_padding: int | None = getattr(config, "pad_token_id", None)
        # A decoder reads its last token that is not padding, so any id that ends no row can stand in.
        spare = min(set(range(len(rows) + 1)) - {int(row[-1]) for row in rows})
        padding = spare if own_padding is None else own_padding
        lengths, device = np.array([len(row) for row in rows]), self._model.device
        width = lengths.max()
        padded = np.stack([np.pad(row, (0, width - len(row)), constant_values=padding) for row in rows])
        ids, mask = (to_device(a, device, torch.long) for a in (padded, np.arange(width) < lengths[:, None]))
        config.pad_token_id = padding
        try:
            return self._model(input_ids=ids, attention_mask=mask).logits
        finally:
            config.pad_token_id = own_padding
