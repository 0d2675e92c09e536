"""Writes whole weights as stock transformers does, also from shards that must never be whole at once."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import safetensors.torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from rlhf.models.shards import is_sharded
from rlhf.models.weights import into_buckets, whole_copies

FILE_BYTES = 2**31


def as_saved(model: PreTrainedModel, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Named and cut as in the model's files, where experts, for one, are not fused."""
    return revert_weight_conversion(model, weights)


def persistent_buffers(model: PreTrainedModel) -> dict[str, Tensor]:
    """What the model's files hold beside its parameters. To vLLM, a router's bias is a weight."""
    saved = model.state_dict(keep_vars=True)
    return {name: each for name, each in model.named_buffers() if name in saved}


def save_whole(model: PreTrainedModel, extra: dict[str, Tensor], folder: Path | None) -> None:
    """Ranks without a `folder` only lend their shards."""
    if not any(map(is_sharded, model.parameters())):
        if folder is not None:
            model.save_pretrained(folder, state_dict=model.state_dict() | extra)
        return
    # A tied weight is saved once, under its first name.
    tied = dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters())
    weights = {name: each for name, each in model.state_dict(keep_vars=True).items() if name not in tied}
    weights |= extra
    buckets, files, size = into_buckets(weights, FILE_BYTES), dict[str, str](), 0
    for number, names in enumerate(buckets, 1):
        tensors = whole_copies({name: weights[name] for name in names}, keep=folder is not None)
        if folder is not None:
            shard = f"-{number:05d}-of-{len(buckets):05d}" if buckets[1:] else ""
            file = f"model{shard}.safetensors"
            tensors = {name: each.contiguous() for name, each in as_saved(model, tensors).items()}
            safetensors.torch.save_file(tensors, folder / file, {"format": "pt"})
            files |= dict.fromkeys(tensors, file)
            size += sum(each.nbytes for each in tensors.values())
    if folder is not None:
        model.config.save_pretrained(folder)
        model.generation_config.save_pretrained(folder)
        if buckets[1:]:
            index = {"metadata": {"total_size": size}, "weight_map": files}
            (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


@contextmanager
def with_system_errors(folder: Path) -> Iterator[None]:
    """safetensors and tokenizers report a full disk only in the text of an error of their own."""
    try:
        yield
    except Exception as error:
        if found := re.search(r"\(os error (\d+)\)", str(error)):
            raise OSError(int(found[1]), os.strerror(int(found[1])), str(folder)) from None
        raise
