"""Turns a text into a vector of length 1, with a sentence-transformers model in stock transformers."""

import json
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModel, AutoTokenizer

from rlhf.episode import Floats
from rlhf.errors import InputError, describe
from rlhf.models.source import Location

_MAX_TOKENS = 512
_CACHED_TEXTS = 4096


def describe_embedder(path: str) -> Any:
    """Reads the embedder's configuration, without loading its weights."""
    try:
        return AutoConfig.from_pretrained(path)
    except (OSError, ValueError) as error:
        raise InputError(
            f"The embedder '{path}' cannot be loaded ({describe(error):.200}). Name another as "
            "experience.embedder, or as `embedder` of read_experience."
        ) from None


class Embedder:
    """Embeds texts one at a time, so that a vector does not depend on the rest of a batch."""

    def __init__(self, path: str) -> None:
        config = describe_embedder(path)
        self.path = path
        self.width = int(config.hidden_size)
        self.model = AutoModel.from_pretrained(path, dtype=torch.float32).eval()
        self._tokenizer = AutoTokenizer.from_pretrained(path)
        self._length = min(
            _MAX_TOKENS,
            self._tokenizer.model_max_length,
            getattr(config, "max_position_embeddings", _MAX_TOKENS),
        )
        pooling = Location(path, "main").find("1_Pooling/config.json")
        self._uses_cls_token = bool(
            pooling and json.loads(Path(pooling).read_bytes()).get("pooling_mode_cls_token")
        )
        self.embed = lru_cache(_CACHED_TEXTS)(self._embed)

    def pooled(self, text: str, model: Any) -> torch.Tensor:
        """One vector for the text, from this model or a trained copy of it."""
        clean = text.encode(errors="replace").decode() or " "
        inputs = self._tokenizer(clean, truncation=True, max_length=self._length, return_tensors="pt")
        hidden = model(**inputs).last_hidden_state[0]
        return torch.nn.functional.normalize(hidden[0] if self._uses_cls_token else hidden.mean(0), dim=0)

    @torch.no_grad()
    def _embed(self, text: str) -> Floats:
        return np.asarray(self.pooled(text, self.model), np.float32)
