"""From final hidden states to logits and log-probabilities, never for the whole batch at once."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

CHUNK_LOGITS = {"cpu": 2**23, "cuda": 2**27}
_Read = Callable[[Callable[[Tensor], Tensor], Tensor, Tensor], Tensor]  # of logits, hidden and targets


class LanguageHead:
    """The output layer, and whatever the architecture does to the logits after it."""

    def __init__(self, model: PreTrainedModel, vocabulary_size: int) -> None:
        config = model.config.get_text_config()

        def setting(*names: str) -> float | None:
            return next((getattr(config, name) for name in names if getattr(config, name, None)), None)

        self._model = model
        self.vocabulary_size = vocabulary_size
        self.scale = (setting("logit_scale", "lm_head_multiplier") or 1) / (setting("logits_scaling") or 1)
        self.softcap = setting("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")

    @property
    def projection(self) -> nn.Module:
        return self._model.get_output_embeddings()  # looked up each time, since an adapter may wrap it

    def logits(self, hidden: Tensor, temperature: float = 1.0) -> Tensor:
        """hidden: [rows, width]. Returns [rows, vocabulary_size] in fp32."""
        return self._logits(self.projection, hidden, temperature)

    def _logits(self, project: Callable[[Tensor], Tensor], hidden: Tensor, temperature: float) -> Tensor:
        logits = project(hidden).float()
        if logits.shape[1] > self.vocabulary_size:
            logits = logits[:, : self.vocabulary_size]
        factor = self.scale / temperature
        if self.softcap is not None:
            logits, factor = torch.tanh(logits * (self.scale / self.softcap)), self.softcap / temperature
        return logits if factor == 1 else logits * factor

    def logprobs(self, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
        """hidden: [rows, width]; targets: [rows]. No chunk's logits are kept for the backward pass."""
        if not torch.is_grad_enabled():
            return self._in_chunks(_plain, hidden, targets, temperature)
        if any(parameter.requires_grad for parameter in self.projection.parameters()):
            return self._in_chunks(_recomputed(_plain), hidden, targets, temperature)
        return self._in_chunks(_differentiated_at_once, hidden, targets, temperature)

    def logprobs_and_entropies(self, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
        """As `logprobs`, but returns [rows, 2]."""
        return self._in_chunks(_recomputed(_with_entropies), hidden, targets, temperature)

    def _in_chunks(self, read: _Read, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
        """One call of the module for all chunks: ZeRO-3 gathers per call, and ranks differ in chunks."""
        rows = max(1, CHUNK_LOGITS[hidden.device.type] // self.vocabulary_size)
        module, project = self.projection, self.projection.forward
        logits = partial(self._logits, project, temperature=temperature)

        def all_chunks(hidden: Tensor) -> Tensor:
            chunks = zip(hidden.split(rows), targets.split(rows), strict=True)
            return torch.cat([read(logits, *chunk) for chunk in chunks])

        module.forward = all_chunks
        try:
            # ZeRO-3 waits for the input's gradient before it takes the module's own.
            return module(hidden.requires_grad_(torch.is_grad_enabled()))
        finally:
            module.forward = project


def _plain(logits: Callable[[Tensor], Tensor], hidden: Tensor, targets: Tensor) -> Tensor:
    return logits(hidden).log_softmax(-1).gather(-1, targets[:, None])[:, 0]


def _with_entropies(logits: Callable[[Tensor], Tensor], hidden: Tensor, targets: Tensor) -> Tensor:
    logprobs = logits(hidden).log_softmax(-1)
    entropies = -(logprobs.exp() * logprobs).sum(-1, keepdim=True)
    return torch.cat([logprobs.gather(-1, targets[:, None]), entropies], dim=1)


def _differentiated_at_once(logits: Callable[[Tensor], Tensor], hidden: Tensor, targets: Tensor) -> Tensor:
    """A row's result depends on that row alone, so under a frozen head only its slope is kept."""
    leaf = hidden.detach().requires_grad_()
    logprobs = _plain(logits, leaf, targets)
    (slope,) = torch.autograd.grad(logprobs.sum(), leaf)
    return logprobs.detach() + ((hidden - hidden.detach()) * slope).sum(-1)  # adds 0, with that gradient


def _recomputed(read: _Read) -> _Read:
    return partial(checkpoint, read, use_reentrant=False)
