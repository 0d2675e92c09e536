"""Puts a LoRA adapter on a model."""

from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from rlhf.errors import InputError, suggest
from rlhf.recipe.schema import LoraSettings

_ROUTERS = {"gate", "router", "shared_expert_gate", "experts"}
# State-space mixers read these weights directly, so an adapter on them would never be called.
_READ_DIRECTLY = {"mixer.out_proj", "mamba.out_proj", "mixer.dt_proj", "mamba.dt_proj"}


def add_adapter(model: PreTrainedModel, settings: LoraSettings) -> PeftModel:
    """Changes `model` in place and freezes the rest of it. The adapter's weights are fp32."""
    config = LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha,
        target_modules=settings.target_modules or default_targets(model),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        task_type="CAUSAL_LM",
    )
    try:
        adapted = get_peft_model(model, config)
    except ValueError as error:
        raise InputError(f"model.lora.target_modules: {error}") from None
    assert isinstance(adapted, PeftModel)
    return adapted


def check_targets(model: PreTrainedModel, targets: list[str]) -> None:
    """PEFT passes over a name that matches nothing, as long as another one matches."""
    names = [name for name, _ in model.named_modules()]
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in names):
            advice = suggest(target, {name.rpartition(".")[2] for name in default_targets(model)})
            raise InputError(f"model.lora.target_modules: the model has no '{target}'. {advice}")


def default_targets(model: PreTrainedModel) -> list[str]:
    """The text decoder's linear layers, less the output head, the experts and their routers."""
    decoder = set(model.get_decoder().modules()) - {model.get_output_embeddings()}
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D)
        and module in decoder
        and not _ROUTERS & set(name.split("."))
        and ".".join(name.split(".")[-2:]) not in _READ_DIRECTLY
    ]
