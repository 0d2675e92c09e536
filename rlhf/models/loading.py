"""Reads whole weights with stock transformers, and refuses any that would start out random."""

import sys
from contextlib import nullcontext
from importlib import import_module
from importlib.util import find_spec
from logging import getLogger
from typing import Any

import torch
from transformers import BitsAndBytesConfig, PreTrainedModel
from transformers.utils import logging

from rlhf.errors import InputError, describe
from rlhf.models.shards import Shard, gathered, sharding_on_arrival
from rlhf.models.source import Location
from rlhf.recipe.models import ModelSettings


def default_device() -> torch.device:
    """The GPU if this process has one, and otherwise the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def check_quantization(settings: ModelSettings) -> None:
    """Refuses quantization where bitsandbytes is not installed."""
    if settings.quantization and find_spec("bitsandbytes") is None:
        raise InputError(
            "model.quantization needs bitsandbytes. Install the extra: pip install 'rlhf[qlora]'"
        )


def _import_bitsandbytes() -> None:
    """peft would import it anyway, and on some CPUs it would then download a kernel that we never use."""
    if "bitsandbytes" in sys.modules or find_spec("bitsandbytes") is None:
        return
    getLogger("bitsandbytes.backends.cpu.ops").disabled = True
    modules: dict[str, Any] = sys.modules
    kernels, modules["kernels"] = modules.get("kernels"), None  # makes its import fail
    try:
        import_module("bitsandbytes")
    finally:
        del modules["kernels"]
        if kernels is not None:
            modules["kernels"] = kernels


def load_weights(
    auto_class: Any, location: Location, settings: ModelSettings, shard: Shard | None = None, **options: Any
) -> tuple[PreTrainedModel, list[str]]:
    """Returns the model, frozen and in eval mode, and the names of the weights that its files lack."""
    _import_bitsandbytes()
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape, and a tree has many
    device = default_device()
    automatic = torch.float32 if device.type == "cpu" else torch.bfloat16
    dtype = automatic if settings.dtype == "auto" else getattr(torch, settings.dtype)
    if settings.quantization:
        options["quantization_config"] = _quantization_config(settings.quantization, dtype)
    logging.disable_progress_bar()
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # the caller judges what is missing, and a second head is no surprise
    try:
        with sharding_on_arrival(shard) if shard else nullcontext():
            model, report = auto_class.from_pretrained(
                location.path,
                dtype=dtype,
                device_map="cpu" if shard else device,  # on a GPU it would reserve room for the whole
                output_loading_info=True,
                use_kernels=False,  # on a GPU it would replace layers with code that it fetches from the hub
                **location.options(settings.trust_remote_code),
                **options,
            )
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # the hub client and each file format have errors of their own
        cause = describe(error).splitlines()[0]
        raise InputError(f"Cannot load the weights of '{location.path}'. {cause}") from None
    finally:
        logging.set_verbosity(verbosity)
    for module in model.modules():
        # On such a CPU, bitsandbytes repacks a 4-bit layer in eval mode for a kernel without a gradient.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    model.requires_grad_(False)
    if shard:
        for name, weight in model.to(device).named_parameters():
            if name in report["missing_keys"]:  # it was sharded before it could be initialised
                with gathered([weight], modify=True):
                    weight.normal_(std=0.02)
    return model, sorted(report["missing_keys"])


def _quantization_config(bits: str, dtype: torch.dtype) -> BitsAndBytesConfig:
    if bits == "4bit":
        return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    # With a threshold, a token's result would depend on the outliers in the rest of its batch.
    return BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0.0)
