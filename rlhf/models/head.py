"""From final hidden states to logits and log-probabilities, never for the whole batch at once."""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig

CHUNK_LOGITS = {"cpu": 2**23, "cuda": 2**27}


class LanguageHead:
    """The output layer, and whatever the architecture does to the logits after it."""

    def __init__(self, projection: nn.Module, config: PreTrainedConfig, vocabulary_size: int) -> None:
        def setting(*names: str) -> float | None:
            return next((getattr(config, name) for name in names if getattr(config, name, None)), None)

        self.projection = projection
        self.vocabulary_size = vocabulary_size
        self.scale = (setting("logit_scale", "lm_head_multiplier") or 1) / (setting("logits_scaling") or 1)
        self.softcap = setting("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")

    def logits(self, hidden: Tensor, temperature: float = 1.0) -> Tensor:
        """hidden: [rows, width]. Returns [rows, vocabulary_size] in fp32."""
        logits = self.projection(hidden)[:, : self.vocabulary_size].float()
        factor = self.scale / temperature
        if self.softcap is not None:
            logits, factor = torch.tanh(logits * (self.scale / self.softcap)), self.softcap / temperature
        return logits if factor == 1 else logits * factor

    def logprobs(self, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
        """hidden: [rows, width]; targets: [rows]. Logits are made again for the backward pass, not kept."""
        rows = max(1, CHUNK_LOGITS[hidden.device.type] // self.vocabulary_size)
        chunks = zip(hidden.split(rows), targets.split(rows), strict=True)
        return torch.cat(
            [checkpoint(self._chunk_logprobs, *chunk, temperature, use_reentrant=False) for chunk in chunks]
        )

    def _chunk_logprobs(self, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
        return self.logits(hidden, temperature).log_softmax(-1).gather(-1, targets[:, None])[:, 0]
