"""From final hidden states to logits and log-probabilities, never for the whole batch at once."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from rlhf.models.fast_paths import agrees, noise, with_gradients
from rlhf.models.kernels.fused_logprobs import LogitScale, aligned, fused_logprobs, with_slope
from rlhf.models.kernels.products import fp32_matmul
from rlhf.models.shards import gathered

CHUNK_LOGITS = {"cpu": 2**23, "cuda": 2**27}
_Project = Callable[[Tensor], Tensor]
_Read = Callable[[_Project, Tensor, Tensor], Tensor]  # of logits, hidden and targets
_NEAR = 0.02  # of a typical row's length
_CHUNK_ROWS = 8192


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
        self._is_fused = fast_paths and _fused_is_exact(model.device, model.dtype, self.softcap)

    @property
    def projection(self) -> nn.Module:
        return self._model.get_output_embeddings()  # looked up each time, since an adapter may wrap it

    def logits(self, hidden: Tensor, temperature: float = 1.0) -> Tensor:
        """hidden: [rows, width]. Returns [rows, vocabulary_size] in fp32."""
        return self._in_module(partial(self._logits, temperature=temperature), hidden)

    def padded_logits(self, hidden: Tensor) -> Tensor:
        """As `logits`, at the aligned width of the product. Ids that are no tokens have minus infinity."""
        logits = self._scaling(1.0).apply(self._in_module(lambda project, rows: project(rows), hidden))
        logits[:, self.vocabulary_size :].fill_(-torch.inf)
        return logits

    def logprobs(self, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
        """hidden: [rows, width]; targets: [rows]. No chunk's logits are kept for the backward pass."""
        projection = self.projection
        if torch.is_grad_enabled() and any(parameter.requires_grad for parameter in projection.parameters()):
            return self._in_chunks(_recomputed(_plain), hidden, targets, temperature)
        if self._is_fused and type(projection) is nn.Linear and projection.bias is None:

            def fused(_: object, hidden: Tensor, targets: Tensor) -> Tensor:
                scaling = self._scaling(temperature)
                return fused_logprobs(projection.weight, self.vocabulary_size, scaling, hidden, targets)

            return self._in_chunks(fused, hidden, targets, temperature)
        if not torch.is_grad_enabled():
            return self._in_chunks(_plain, hidden, targets, temperature)
        return self._in_chunks(_differentiated_at_once, hidden, targets, temperature)

    def listed_logprobs(self, hidden: Tensor, listed: Tensor, temperature: float) -> Tensor:
        """As `logprobs`, for several tokens at each row. `listed` and the result are [rows, count]."""
        return self._in_chunks(_recomputed(_listed), hidden, listed, temperature)

    def top_tokens(self, hidden: Tensor, count: int, temperature: float) -> Tensor:
        """Returns [rows, 2, count]: the likeliest ids, exact in fp32, and their log-probabilities."""

        def read(logits: _Project, hidden: Tensor, _: Tensor) -> Tensor:
            logprobs, ids = logits(hidden).log_softmax(-1).topk(min(count, self.vocabulary_size))
            return torch.stack([ids.float(), logprobs], dim=1)

        return self._in_chunks(read, hidden, hidden[:, :0], temperature)

    def statistics(self, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
        """As `logprobs`, but returns [rows, 3]: beside each, the entropy and the largest probability."""
        return self._in_chunks(_recomputed(_statistics), hidden, targets, temperature)

    def _scaling(self, temperature: float) -> LogitScale:
        return LogitScale(self.scale, self.softcap, temperature)

    def _logits(self, project: _Project, hidden: Tensor, temperature: float) -> Tensor:
        products = project(hidden)
        if products.shape[1] > self.vocabulary_size:
            products = products[:, : self.vocabulary_size]
        return self._scaling(temperature).apply(products)

    def _in_chunks(self, read: _Read, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
        rows = max(1, CHUNK_LOGITS[hidden.device.type] // self.vocabulary_size)
        count = max(1, math.ceil(len(hidden) / rows))

        def all_chunks(project: _Project, hidden: Tensor) -> Tensor:
            logits = partial(self._logits, project, temperature=temperature)
            # One split has one gradient. A slice for each chunk would fill a whole one each time.
            sizes = [len(each) for each in targets.tensor_split(count)]
            chunks = zip(hidden.split(sizes), targets.split(sizes), strict=True)
            return torch.cat([read(logits, *chunk) for chunk in chunks])

        # ZeRO-3 waits for the input's gradient before it takes the module's own.
        return self._in_module(all_chunks, hidden.requires_grad_(torch.is_grad_enabled()))

    def _in_module(self, work: Callable[[_Project, Tensor], Tensor], hidden: Tensor) -> Tensor:
        """Does `work` as one call of the module: ZeRO-3 gathers per call, and ranks differ in chunks."""
        module, forward = self.projection, self.projection.forward

        def project(rows: Tensor) -> Tensor:
            if not (self._is_fused and rows.is_cuda and type(module) is nn.Linear):
                return forward(rows).float()
            products = _Fp32Matmul.apply(rows, aligned(module.weight))
            spare = products.shape[1] - len(module.weight)
            return products if module.bias is None else products + pad(module.bias, (0, spare))

        module.forward = partial(work, project)
        try:
            return module(hidden)
        finally:
            module.forward = forward


class _Fp32Matmul(torch.autograd.Function):
    """Logits that were rounded to bf16 would be as far off as the whole body of the model makes them."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        return fp32_matmul(hidden, weight)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor, Tensor | None]:
        hidden, weight = ctx.saved_tensors
        grad = output_grad.to(weight.dtype)
        return grad @ weight, grad.T @ hidden if ctx.needs_input_grad[1] else None


def _plain(logits: _Project, hidden: Tensor, targets: Tensor) -> Tensor:
    return logits(hidden).log_softmax(-1).gather(-1, targets[:, None])[:, 0]


def _listed(logits: _Project, hidden: Tensor, listed: Tensor) -> Tensor:
    return logits(hidden).log_softmax(-1).gather(-1, listed)


def _statistics(logits: _Project, hidden: Tensor, targets: Tensor) -> Tensor:
    logprobs = logits(hidden).log_softmax(-1)
    chosen, probabilities = logprobs.gather(-1, targets[:, None])[:, 0], logprobs.exp()
    return torch.stack([chosen, -(probabilities * logprobs).sum(-1), probabilities.detach().amax(-1)], dim=1)


def _differentiated_at_once(logits: _Project, hidden: Tensor, targets: Tensor) -> Tensor:
    """A row's result depends on that row alone, so under a frozen head only its slope is kept."""
    leaf = hidden.detach().requires_grad_()
    logprobs = _plain(logits, leaf, targets)
    (slope,) = torch.autograd.grad(logprobs.sum(), leaf)
    return with_slope(logprobs.detach(), hidden, slope)


def _fused_is_exact(device: torch.device, dtype: torch.dtype, softcap: float | None) -> bool:
    """On a made-up weight, since a sharded model's own cannot be read."""
    like, targets = torch.empty(0, device=device, dtype=dtype), torch.arange(4, device=device)
    weight, hidden, scaling = noise(like, 64, 16), noise(like, 4, 16, seed=2), LogitScale(0.7, softcap, 0.9)
    plain = partial(_plain, lambda rows: scaling.apply(rows.float() @ weight[:61].float().T), targets=targets)
    fused = partial(fused_logprobs, weight, 61, scaling, targets=targets)
    fast, stock = (partial(with_gradients, each, hidden) for each in (fused, plain))
    return agrees("the fused log-probability", fast, stock, dtype)


def _recomputed(read: _Read) -> _Read:
    return partial(checkpoint, read, use_reentrant=False)


@torch.no_grad()
def count_twins(weight: Tensor, vocabulary_size: int, token_ids: list[int]) -> list[int]:
    """For each token, how many others have practically its row, and so always get its probability."""
    with gathered([weight]):
        own, chunks = weight[token_ids].float(), weight[:vocabulary_size].split(_CHUNK_ROWS)
        reach = _NEAR * chunks[0].float().norm(dim=1).median()
        near = [(torch.cdist(own, chunk.float()) <= reach).sum(1) for chunk in chunks]
    return (torch.stack(near).sum(0) - 1).clamp(min=0).tolist()
