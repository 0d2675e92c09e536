"""The engine's batch for models that the token tree does not fit, on their stock attention and cache.

A recurrent state cannot be padded or stitched together. So samples with one context form a cohort:
the context is computed once, its cache is copied into a row for each, and the rows advance together.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel

from rlhf.device import to_device
from rlhf.generation.native.sampling import Drawn, draw_next_tokens
from rlhf.generation.sample import Sample
from rlhf.models.attention.decoder import States
from rlhf.models.backbone import Backbone


class RowBatch:
    """The running samples of a model that cannot use the token tree."""

    def __init__(self, backbone: Backbone, max_running: int) -> None:
        self._backbone, self._cache_tokens, self._max_running = backbone, 0, max_running
        self._waiting: dict[Sample, None] = {}
        self._cohorts: list[_Cohort] = []

    def add(self, sample: Sample) -> None:
        self._backbone.refuse_in_rows(bool(sample.media))
        if sample.urgent:
            self._waiting = {sample: None, **self._waiting}
        self._waiting[sample] = None

    def remove(self, sample: Sample) -> None:
        self._waiting.pop(sample, None)
        for cohort in self._cohorts:
            cohort.rows.pop(sample, None)
        self._cohorts = [cohort for cohort in self._cohorts if cohort.rows]

    def resize_cache(self, tokens: int) -> None:
        self._waiting = dict.fromkeys([*self._running(), *self._waiting])
        self._cohorts, self._cache_tokens = [], tokens

    def advance(self) -> list[Drawn]:
        self._admit()
        hidden = torch.cat([cohort.advance(self._backbone.model) for cohort in self._cohorts])
        return draw_next_tokens(self._backbone.head, self._running(), States(hidden, np.arange(len(hidden))))

    def _running(self) -> list[Sample]:
        return [sample for cohort in self._cohorts for sample in cohort.rows]

    def _admit(self) -> None:
        """Room for a sample's longest possible length is set aside, so none has to step back."""
        running = self._running()
        room = self._cache_tokens - sum(sample.longest for sample in running)
        newcomers: dict[tuple[int, ...], list[Sample]] = {}
        for sample in list(self._waiting)[: self._max_running - len(running)]:
            room -= sample.longest
            if room < 0:
                break
            del self._waiting[sample]
            newcomers.setdefault(tuple(sample.identities), []).append(sample)
        self._cohorts += map(_Cohort, newcomers.values())


class _Cohort:
    def __init__(self, samples: list[Sample]) -> None:
        self.rows = dict.fromkeys(samples, 0)  # each sample's row in the cache
        self._cache: dict[str, Any] = {}  # under the name that this architecture gives its cache
        self._computed = 0

    def advance(self, model: PreTrainedModel) -> Tensor:
        samples = list(self.rows)
        if self._computed:
            for cache in self._cache.values():
                cache.reorder_cache(to_device(list(self.rows.values()), model.device))
            self.rows = {sample: row for row, sample in enumerate(samples)}
        # A model that returns no cache is given its whole rows again.
        start = self._computed if self._cache else 0
        inputs = [sample.tokens[start:] for sample in (samples if self._computed else samples[:1])]
        output = model.base_model(input_ids=to_device(inputs, model.device), use_cache=True, **self._cache)
        self._cache = {name: value for name, value in output.items() if isinstance(value, Cache)}
        self._computed = len(samples[0].tokens)
        return output.last_hidden_state[to_device(list(self.rows.values()), model.device), -1]
