"""From final hidden states to logits and log-probabilities, never for the whole batch at once."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from rlhf.models.fast_paths import agrees, noise, with_gradients
from rlhf.models.products import product

CHUNK_LOGITS = {"cpu": 2**23, "cuda": 2**27}
_Read = Callable[[Callable[[Tensor], Tensor], Tensor, Tensor], Tensor]  # of logits, hidden and targets


class LanguageHead:
    """The output layer, and whatever the architecture does to the logits after it."""

    def __init__(self, model: PreTrainedModel, vocabulary_size: int, fast_paths: bool) -> None:
        config = model.config.get_text_config()

        def setting(*names: str) -> float | None:
            return next((getattr(config, name) for name in names if getattr(config, name, None)), None)

        self._model = model
        self.vocabulary_size = vocabulary_size
        self.scale = (setting("logit_scale", "lm_head_multiplier") or 1) / (setting("logits_scaling") or 1)
        self.softcap = setting("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
        self._is_fused = fast_paths and not self.softcap and _fused_is_exact(model.device, model.dtype)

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
        projection = self.projection
        if torch.is_grad_enabled() and any(parameter.requires_grad for parameter in projection.parameters()):
            return self._in_chunks(_recomputed(_plain), hidden, targets, temperature)
        if self._is_fused and type(projection) is nn.Linear and projection.bias is None:

            def fused(_: object, hidden: Tensor, targets: Tensor) -> Tensor:
                return _fused(
                    projection.weight[: self.vocabulary_size], self.scale / temperature, hidden, targets
                )

            return self._in_chunks(fused, hidden, targets, temperature)
        if not torch.is_grad_enabled():
            return self._in_chunks(_plain, hidden, targets, temperature)
        return self._in_chunks(_differentiated_at_once, hidden, targets, temperature)

    def statistics(self, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
        """As `logprobs`, but returns [rows, 3]: beside each, the entropy and the largest probability."""
        return self._in_chunks(_recomputed(_statistics), hidden, targets, temperature)

    def _in_chunks(self, read: _Read, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
        """One call of the module for all chunks: ZeRO-3 gathers per call, and ranks differ in chunks."""
        rows = max(1, CHUNK_LOGITS[hidden.device.type] // self.vocabulary_size)
        count = max(1, math.ceil(len(hidden) / rows))
        module, project = self.projection, self.projection.forward
        logits = partial(self._logits, project, temperature=temperature)

        def all_chunks(hidden: Tensor) -> Tensor:
            chunks = zip(hidden.tensor_split(count), targets.tensor_split(count), strict=True)
            return torch.cat([read(logits, *chunk) for chunk in chunks])

        module.forward = all_chunks
        try:
            # ZeRO-3 waits for the input's gradient before it takes the module's own.
            return module(hidden.requires_grad_(torch.is_grad_enabled()))
        finally:
            module.forward = project


def _plain(logits: Callable[[Tensor], Tensor], hidden: Tensor, targets: Tensor) -> Tensor:
    return logits(hidden).log_softmax(-1).gather(-1, targets[:, None])[:, 0]


def _statistics(logits: Callable[[Tensor], Tensor], hidden: Tensor, targets: Tensor) -> Tensor:
    logprobs = logits(hidden).log_softmax(-1)
    chosen, probabilities = logprobs.gather(-1, targets[:, None])[:, 0], logprobs.exp()
    return torch.stack([chosen, -(probabilities * logprobs).sum(-1), probabilities.detach().amax(-1)], dim=1)


def _differentiated_at_once(logits: Callable[[Tensor], Tensor], hidden: Tensor, targets: Tensor) -> Tensor:
    """A row's result depends on that row alone, so under a frozen head only its slope is kept."""
    leaf = hidden.detach().requires_grad_()
    logprobs = _plain(logits, leaf, targets)
    (slope,) = torch.autograd.grad(logprobs.sum(), leaf)
    return _with_slope(logprobs.detach(), hidden, slope)


def _fused(weight: Tensor, factor: float, hidden: Tensor, targets: Tensor) -> Tensor:
    """The logits become the probabilities, and then their own gradient, in one buffer."""
    with torch.no_grad():
        logits, chosen = product(hidden, weight).float().contiguous(), targets[:, None]
        logits = logits if factor == 1 else logits.mul_(factor)
        # Measured from the likeliest token, whose probability cannot underflow.
        behind = logits.gather(1, chosen)[:, 0] - logits.amax(1)
        probabilities = torch.softmax(logits, 1, out=logits)
        logprobs = behind + probabilities.amax(1).log()
    if not hidden.requires_grad:
        return logprobs
    excess = probabilities.scatter_add_(1, chosen, probabilities.new_full(chosen.shape, -1))
    return _with_slope(logprobs, hidden, -factor * product(excess.to(weight.dtype), weight.T))


def _fused_is_exact(device: torch.device, dtype: torch.dtype) -> bool:
    """On a made-up weight, since a sharded model's own cannot be read."""
    like, targets = torch.empty(0, device=device, dtype=dtype), torch.arange(4, device=device)
    weight, hidden = noise(like, 64, 16), noise(like, 4, 16, seed=2)
    plain = partial(_plain, lambda rows: 0.7 * (rows @ weight.T).float(), targets=targets)
    fused = partial(_fused, weight, 0.7, targets=targets)
    return agrees(
        "the fused log-probability",
        partial(with_gradients, fused, hidden),
        partial(with_gradients, plain, hidden),
        dtype,
    )


def _with_slope(logprobs: Tensor, hidden: Tensor, slope: Tensor) -> Tensor:
    return logprobs + ((hidden - hidden.detach()) * slope).sum(-1)  # adds 0, with that gradient


def _recomputed(read: _Read) -> _Read:
    return partial(checkpoint, read, use_reentrant=False)
