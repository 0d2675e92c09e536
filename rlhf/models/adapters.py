"""The LoRA adapters on one model. At most one is on at a time."""

import copy
import re
from pathlib import Path
from typing import Any, cast

import safetensors.torch
import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from peft.tuners.lora import LoraLayer, LoraModel
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from rlhf.errors import InputError, suggest
from rlhf.models.description import has_tower
from rlhf.models.experts import expert_weights
from rlhf.models.shards import full_shape, gathered, is_sharded
from rlhf.models.source import ADAPTER_WEIGHTS, Location, Source
from rlhf.recipe.models import LoraSettings

_ROUTERS = {"gate", "router", "shared_expert_gate", "experts"}
# State-space mixers read these weights directly, so an adapter on them would never be called.
_READ_DIRECTLY = {"mixer.out_proj", "mamba.out_proj", "mixer.dt_proj", "mamba.dt_proj"}
SCALAR_HEADS = ("score", "classifier")  # in `modules_to_save`; a role's own head is always trained and saved
_PREFIX = "base_model.model."
_HEAD_KEY = f"{_PREFIX}score.weight"


class Adapters:
    """A model's fp32 LoRA adapters. Adding one changes the model in place and freezes the rest of it."""

    def __init__(self, model: PreTrainedModel, base: Location, with_tower: bool = False) -> None:
        self._model, self._base = model, base
        self._default_targets = default_targets(model, with_tower)
        self._in_tower = {name.rpartition(".")[0] for name in tower_names(model)}
        self._allowed = [n for n, _ in model.named_modules() if with_tower or n not in self._in_tower]
        self._experts = expert_weights(model)
        self._transposed = any(isinstance(module, Conv1D) for module in model.modules())
        self._peft: PeftModel | None = None
        self._active: list[str] | None = None
        self._trained: list[nn.Parameter] = []
        self._whole: list[str] = []  # modules of the base that belong to its only adapter

    def create(self, settings: LoraSettings, seed: int) -> str:
        """A new adapter, which changes nothing until it is trained. Returns its name."""
        targets = settings.target_modules or self._default_targets
        if self._in_tower:  # a name such as q_proj may be found there too
            targets = [name for name in _named(self._model, targets) if name in self._allowed]
        if whole := self._claim(settings.modules_to_save):
            inside = tuple(f"{each}." for each in whole)
            targets = [name for name in _named(self._model, targets) if not f"{name}.".startswith(inside)]
        config = LoraConfig(r=settings.rank, lora_alpha=settings.alpha, target_modules=targets)
        config.target_parameters = list(self._experts) if settings.experts else None
        try:
            return self._add(config, seed)
        except ValueError as error:
            raise InputError(f"lora.target_modules: {error}") from None

    def load(self, source: Source) -> str:
        """A copy of a saved adapter. PEFT itself would pass over weights that do not fit."""
        assert source.adapter is not None
        check_plain(source)
        saved = {key: weight for key, weight in source.adapter_weights().items() if key != _HEAD_KEY}
        config = copy.deepcopy(source.adapter)
        if self._in_tower:  # it may have been saved for the text class, or under the names of the files
            saved = {self._in_this_class(key): weight for key, weight in saved.items()}
            adapted = {key.removeprefix(_PREFIX).partition(".lora_")[0] for key in saved if ".lora_" in key}
            config.target_modules = sorted(each for each in adapted if ".experts" not in each)
            config.exclude_modules = None
        self._claim(whole_modules(source))
        self._overwrite_whole(saved, source)
        try:
            name = self._add(config, seed=0)
        except ValueError:
            raise source.misfit(self._base) from None
        self._drop_copies_of_the_base(saved, source)
        shapes = [{key: w.shape for key, w in side.items()} for side in (saved, self._weights(name))]
        if shapes[0] != shapes[1]:
            raise source.misfit(self._base)
        set_peft_model_state_dict(self._peft, saved, adapter_name=name)
        return name

    @torch.no_grad()
    def widened(self, name: str) -> tuple[str, dict[str, float]]:
        """A twin with the same effect, twice the rank and a scale of 1. Also the scale of each layer."""
        assert self._peft is not None
        if others := [
            key
            for key in self.parameters(name)
            if not re.search(r"\.lora_[AB]\.weight$", key) or ".experts" in key
        ]:
            raise InputError(
                f"A moving reference follows only linear layers, unlike {others[0]}. "
                "Set algorithm.reference_decay=1."
            )
        layers = {
            key: e for key, e in self._model.named_modules() if isinstance(e, LoraLayer) and name in e.lora_A
        }
        rank = 2 * max(layer.r[name] for layer in layers.values())
        scales = {key: layer.scaling[name] for key, layer in layers.items()}
        twin = self._add(LoraConfig(r=rank, lora_alpha=rank, target_modules=list(layers)), seed=0)
        narrow, wide = self.parameters(name), self.parameters(twin)
        for layer, scale in scales.items():
            down, up = narrow[f"{layer}.lora_A.weight"], narrow[f"{layer}.lora_B.weight"]
            wide[f"{layer}.lora_A.weight"][: len(down)] = down
            wide[f"{layer}.lora_B.weight"][:, : len(down)] = scale * up
        return twin, scales

    def _claim(self, modules: list[str]) -> list[str]:
        """PEFT would train copies of them. No other role shares this backbone, so they change in place."""
        self._whole += (found := _named(self._model, modules))
        ends = self._model.get_input_embeddings(), self._model.get_output_embeddings()
        if any(self._model.get_submodule(name) in ends for name in found):
            self._untie("Set model.lora=null, or use a lower zero_stage.")
        if any(not each.is_floating_point() for each in self._whole_weights().values()):
            raise InputError(
                "lora.modules_to_save names quantized layers. Remove them, or model.quantization."
            )
        return found

    def _whole_weights(self) -> dict[str, nn.Parameter]:
        modules = {name: self._model.get_submodule(name) for name in self._whole}
        return {key: weight for name, each in modules.items() for key, weight in each.named_parameters(name)}

    @torch.no_grad()
    def _overwrite_whole(self, saved: dict[str, Tensor], source: Source) -> None:
        for key, weight in self._whole_weights().items():
            if (values := saved.pop(_PREFIX + key, None)) is None or values.shape != full_shape(weight):
                raise source.misfit(self._base)
            with gathered([weight], modify=True):
                weight.copy_(values)

    def _in_this_class(self, key: str) -> str:
        decoder = next(n for n, each in self._model.named_modules() if each is self._model.get_decoder())
        if found := re.fullmatch(rf"{_PREFIX}(?:language_model\.)?model\.((?:layers|embed_tokens)\..*)", key):
            return f"{_PREFIX}{decoder}.{found[1]}"
        return key

    def _drop_copies_of_the_base(self, saved: dict[str, Tensor], source: Source) -> None:
        """Beside an adapter on the embeddings or the head, PEFT saves their whole weights."""
        weights = self._model.named_parameters(remove_duplicate=False)
        own = {name.replace(".base_layer", ""): weight for name, weight in weights}
        for key in [key for key in saved if ".lora_" not in key]:
            weight = own.get(key.removeprefix(_PREFIX).replace(".base_layer", ""))
            if weight is None or full_shape(weight) != saved[key].shape:
                raise source.misfit(self._base)
            with gathered([weight]):  # either side may have been rounded to bf16
                if not torch.allclose(weight.float(), saved.pop(key).to(weight.device).float(), 2**-7, 1e-7):
                    raise InputError(
                        f"The adapter '{source.own.path}' holds other weights for {key} than "
                        f"'{self._base.path}'. Merge it with peft and name the result."
                    )

    def activate(self, name: str | None) -> None:
        """Not between a forward pass and its backward pass, which would get a wrong gradient in silence."""
        names = [] if name is None else [name]
        if names != self._active:
            for layer in self._model.modules():
                if isinstance(layer, LoraLayer):
                    layer.set_adapter(names)
            # PEFT has just frozen the others, which DeepSpeed would then no longer save or restore.
            for weight in self._trained:
                weight.requires_grad_(True)
            self._active = names

    def train(self, name: str) -> dict[str, nn.Parameter]:
        """Marks an adapter as trained, and returns its weights."""
        weights = self.parameters(name)
        self._trained += weights.values()
        for weight in self._whole_weights().values():
            weight.requires_grad_(True)
        return weights

    def parameters(self, name: str) -> dict[str, nn.Parameter]:
        """Keyed without the adapter's name, so that keys are the same wherever a role is placed."""
        named = self._model.named_parameters()
        own = {key.replace(f".{name}", ""): weight for key, weight in named if name in key.split(".")}
        return own | self._whole_weights()

    def merge(self, name: str) -> None:
        """Folds the model's only adapter into its weights, and removes it."""
        assert self._peft is not None
        ends = self._model.get_input_embeddings(), self._model.get_output_embeddings()
        if any(isinstance(each, LoraLayer) for each in ends):
            self._untie("Write the whole model with `rlhf export --merge`, and name that.")
        for layer in self._model.modules():
            if isinstance(layer, LoraLayer):
                with gathered(layer.get_base_layer().parameters(), modify=True):
                    layer.merge(safe_merge=True, adapter_names=[name])
        cast(LoraModel, self._peft.base_model).unload()
        self._peft = None

    def _untie(self, fix: str) -> None:
        """A change to a weight that the embeddings and the head share would change both."""
        ends: list[Any] = [self._model.get_input_embeddings(), self._model.get_output_embeddings()]
        first, last = (getattr(each, "base_layer", each) for each in ends)
        if first.weight is not last.weight:
            return
        if is_sharded(last.weight):
            raise InputError(f"Under ZeRO-3, tied embeddings cannot be changed apart from the head. {fix}")
        last.weight = nn.Parameter(last.weight.detach().clone(), requires_grad=False)
        for config in (self._model.config, self._model.config.get_text_config()):
            config.tie_word_embeddings = False
        self._model.all_tied_weights_keys = {}

    def save(self, name: str, folder: Path, head: Tensor | None, is_language_model: bool) -> None:
        """Writes an adapter in PEFT's format."""
        assert self._peft is not None
        config = cast(LoraConfig, copy.deepcopy(self._peft.peft_config[name]))
        config.base_model_name_or_path, config.inference_mode = self._base.path, True
        config.revision = None if self._base.revision == "main" else self._base.revision
        config.task_type = "CAUSAL_LM" if is_language_model else "SEQ_CLS"
        if self._in_tower and is_language_model:  # as a causal language model it would load without its tower
            own = type(self._model)
            config.task_type = None
            config.auto_mapping = {"base_model_class": own.__name__, "parent_library": own.__module__}
        config.modules_to_save = self._whole + ["score"] * (not is_language_model) or None
        config.save_pretrained(str(folder))
        weights = self._weights(name) | ({} if head is None else {_HEAD_KEY: head})
        weights |= {_PREFIX + key: weight for key, weight in self._whole_weights().items()}
        contiguous = {key: weight.detach().contiguous() for key, weight in weights.items()}
        safetensors.torch.save_file(contiguous, folder / ADAPTER_WEIGHTS, {"format": "pt"})

    def _weights(self, name: str) -> dict[str, Tensor]:
        return get_peft_model_state_dict(self._peft, adapter_name=name, save_embedding_layers=False)

    def _add(self, config: LoraConfig, seed: int) -> str:
        name = f"adapter{len(self._peft.peft_config) if self._peft else 0}"
        config.task_type, config.modules_to_save, config.inference_mode = "CAUSAL_LM", None, False
        config.auto_mapping = None
        config.base_model_name_or_path, config.init_lora_weights = None, True
        config.fan_in_fan_out = self._transposed
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            if self._peft is None:
                adapted = get_peft_model(self._model, config, adapter_name=name)
                assert isinstance(adapted, PeftModel)
                self._peft = adapted
            else:
                self._add_later(self._peft, name, config)
        self._model.eval()
        self._active = None
        return name

    def _add_later(self, peft: PeftModel, name: str, config: LoraConfig) -> None:
        """PEFT maps layer names to fused experts by model type, and takes an adapted layer for an expert.

        So the names are mapped on an empty, untouched twin, and the real model's type is hidden.
        """
        model_config: Any = self._model.config
        if any(len(full_shape(w)) == 3 and "experts" in key for key, w in self._model.named_parameters()):
            with torch.device("meta"):
                twin = get_peft_model(type(self._model)(copy.deepcopy(model_config)), config)
            config = cast(LoraConfig, twin.peft_config["default"])
        model_type, model_config.model_type = model_config.model_type, ""
        try:
            peft.add_adapter(name, config)
        finally:
            model_config.model_type = model_type


def whole_modules(source: Source, settings: LoraSettings | None = None) -> list[str]:
    """The `modules_to_save` of a saved adapter, or else of the new one that these settings describe."""
    config = source.adapter or settings
    return [each for each in (config and config.modules_to_save) or () if each not in SCALAR_HEADS]


def _named(model: nn.Module, endings: list[str]) -> list[str]:
    dotted = tuple(f".{each}" for each in endings)
    return [name for name, _ in model.named_modules() if f".{name}".endswith(dotted)]


def check_plain(source: Source) -> None:
    """Refuses adapters that change the base in other ways than by low-rank terms and whole modules."""
    config = source.adapter
    assert config is not None
    extras = {
        "ensure_weight_tying": whole_modules(source) and getattr(config, "ensure_weight_tying", False),
        "bias": config.bias != "none" or config.lora_bias,
        "init_lora_weights": config.init_lora_weights not in (True, False, "gaussian", "eva", "orthogonal"),
        "trainable_token_indices": config.trainable_token_indices,
        "layer_replication": config.layer_replication,
    }
    if used := [setting for setting, value in extras.items() if value]:
        raise InputError(
            f"The adapter '{source.own.path}' uses {used[0]}. Merge it with peft and name the result."
        )


def check_targets(model: PreTrainedModel, targets: list[str], key: str) -> None:
    """PEFT passes over a name that matches nothing, as long as another one matches."""
    for target in targets:
        if not _named(model, [target]):
            advice = suggest(target, {name.split(".")[-2] for name, _ in model.named_parameters()})
            raise InputError(f"{key}: the model has no '{target}'. {advice}")


def tower_names(model: PreTrainedModel) -> set[str]:
    """The names of the weights outside a vision model's text decoder and output head."""
    if not has_tower(model.config):
        return set()
    text = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
    return {name for name, weight in model.named_parameters() if weight not in text}


def default_targets(model: PreTrainedModel, with_tower: bool = False) -> list[str]:
    """The text decoder's linear layers, less the output head, the experts and their routers."""
    decoder = set((model if with_tower else model.get_decoder()).modules()) - {model.get_output_embeddings()}
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D)
        and module in decoder
        and not _ROUTERS & set(name.split("."))
        and ".".join(name.split(".")[-2:]) not in _READ_DIRECTLY
    ]
