"""Turns an image into what the text decoder is given for it, by the stock model's own code.

The stock model is run on the image alone, and stopped where it calls its decoder. What it passes there holds
the features, the positions (M-RoPE), any features for later layers, and whether the patches see each other.
"""

import copy
import threading
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlhf.data.image_tokens import ImageTokens
from rlhf.episode import Media
from rlhf.errors import InputError
from rlhf.images import decode_image
from rlhf.models.attention.interface import layer_kinds
from rlhf.models.attention.tree import Indices
from rlhf.models.shards import full_shape, gathered

CACHE_BYTES = 2**31  # of the host's memory, for each process
# Any other tensor would carry the image to the decoder in a way that the tree does not reproduce.
_KNOWN_INPUTS = {
    *("inputs_embeds", "position_ids", "attention_mask", "cache_position", "per_layer_inputs"),
    *("visual_pos_masks", "deepstack_visual_embeds"),
}


@dataclass(frozen=True)
class ImageFeatures:
    """What the decoder takes for one image, whose tokens run from its first patch to its last."""

    is_patch: NDArray[np.bool_]  # [tokens]; the others, such as line breaks, keep their own embeddings
    values: Tensor  # [1 + later layers, patches, width]: the embeddings, then what those layers add
    positions: Indices  # [1 or 3, tokens], counted from its first token's
    shift: int  # what it adds to the position of each later token, beyond that token's depth
    two_way_layers: frozenset[int]  # where its patches see later ones


class _Cache:
    """A frozen tower's features. A generator and a learner in one process share them."""

    def __init__(self) -> None:
        self._features: OrderedDict[tuple[str, str], ImageFeatures] = OrderedDict()
        self._bytes, self._lock = 0, threading.Lock()

    def get(self, key: tuple[str, str]) -> ImageFeatures | None:
        with self._lock:
            if key in self._features:
                self._features.move_to_end(key)
            return self._features.get(key)

    def put(self, key: tuple[str, str], features: ImageFeatures) -> None:
        with self._lock:
            self._bytes += 0 if key in self._features else features.values.nbytes
            self._features[key] = features
            while self._bytes > CACHE_BYTES:
                self._bytes -= self._features.popitem(last=False)[1].values.nbytes


_SHARED = _Cache()


class _Reached(Exception):
    """Carries the decoder's arguments out of the stock pass."""


class Tower:
    """A model's vision tower with its projector, which computes each image once."""

    def __init__(self, model: PreTrainedModel, tokens: ImageTokens, identity: str) -> None:
        """`identity` is equal for towers that give the same features."""
        self._model, self._tokens, self._identity = model, tokens, identity
        self._stock: Any = model.base_model
        self._shifts: dict[str, int] = {}
        self.obstacle: str | None = None  # why it cannot take images, with the fix

    @property
    def modules(self) -> list[nn.Module]:
        decoder = set(self._model.get_decoder().modules())
        return [each for each in self._model.base_model.modules() if each not in decoder]

    @property
    def weights(self) -> list[nn.Parameter]:
        return [weight for each in self.modules for weight in each.parameters(recurse=False)]

    @property
    def is_frozen(self) -> bool:
        """Whether its features are the same for every role, and in every step."""
        is_adapted = any(isinstance(each, LoraLayer) for each in self.modules)
        return not (is_adapted or any(each.requires_grad for each in self.weights))

    def leave_shards(self) -> None:
        """Under ZeRO-3 all ranks must run the same modules, and they have different images.

        So each rank gets a whole copy of the tower, in a model whose decoder takes no memory.
        """
        if not self.is_frozen:
            raise InputError(
                "ZeRO-3 cannot train a vision tower. Use zero_stage 2, or leave the tower frozen."
            )
        sharded, own, device = self._stock, set(self.weights), self._model.device
        with torch.device("meta"):
            self._stock = type(sharded)(copy.deepcopy(sharded.config)).eval()
        originals = {name.replace(".base_layer", ""): each for name, each in sharded.named_modules()}
        for name, module in self._stock.named_modules():
            for key, _ in list(module.named_buffers(recurse=False)):
                setattr(module, key, getattr(originals[name], key))
            for key, _ in list(module.named_parameters(recurse=False)):
                weight = getattr(originals[name], key)
                with gathered([weight] if weight in own else []):
                    zeros = torch.zeros((), dtype=weight.dtype, device=device).expand(full_shape(weight))
                    whole = weight.detach().clone() if weight in own else zeros
                setattr(module, key, nn.Parameter(whole, requires_grad=False))

    def shift(self, media: Media) -> int:
        """`ImageFeatures.shift`, which every later token needs long after the features were last used."""
        if media.hash not in self._shifts:
            self.features(media, {})
        return self._shifts[media.hash]

    def features(self, media: Media, current: dict[str, ImageFeatures]) -> ImageFeatures:
        """`current` keeps those of a tower that is trained, for as long as the caller knows them to hold."""
        if self.obstacle:
            raise InputError(f"'{self._model.name_or_path}' cannot be given images: {self.obstacle}.")
        if not self.is_frozen:
            found = current[media.hash] = current.get(media.hash) or self._compute(media)
        elif (cached := _SHARED.get((self._identity, media.hash))) is not None:
            found = cached
        else:
            with torch.inference_mode(False), torch.no_grad():  # a learner may use what an engine computed
                found = self._compute(media, to_host=True)
            _SHARED.put((self._identity, media.hash), found)
        self._shifts[media.hash] = found.shift
        return found

    def _compute(self, media: Media, to_host: bool = False) -> ImageFeatures:
        inputs = self._tokens.process(decode_image(media), followed_by=".")
        is_patch = inputs["input_ids"][0].numpy() == self._tokens.patch_id
        start, stop = (places := np.flatnonzero(is_patch))[0], places[-1] + 1
        given = self._decoder_arguments(inputs.to(self._model.device, dtype=self._model.dtype))
        if unknown := {name for name, each in given.items() if isinstance(each, Tensor)} - _KNOWN_INPUTS:
            raise InputError(
                f"This model gives images to its decoder as {min(unknown)}. Choose another model."
            )
        values = torch.stack(
            [given["inputs_embeds"][0, places], *(given.get("deepstack_visual_embeds") or ())]
        )
        positions = np.arange(len(is_patch))[None]
        if (stated := given.get("position_ids")) is not None:
            positions = stated.reshape(-1, len(is_patch))[-3:].cpu().numpy()
        masks, kinds = given.get("attention_mask"), layer_kinds(self._model.config.get_text_config())
        masks = [masks.get(kind) if isinstance(masks, dict) else masks for kind in kinds]
        if any(_sees(mask, stop - 1, stop) for mask in masks):
            raise InputError(
                "This model's prompts attend both ways beyond their images. Choose another model."
            )
        return ImageFeatures(
            is_patch[start:stop],
            values.cpu() if to_host else values,
            positions[:, start:stop] - positions[0, 0] - start,
            int(positions[0, stop] - positions[0, 0] - stop),
            frozenset(layer for layer, mask in enumerate(masks) if _sees(mask, start, start + 1)),
        )

    def _decoder_arguments(self, inputs: Any) -> dict[str, Any]:
        def stop(module: nn.Module, positional: Any, named: dict[str, Any]) -> None:
            raise _Reached(named)

        decoder = self._stock.get_decoder()
        ours = decoder.config._attn_implementation
        decoder.config._attn_implementation = "eager"  # for its masks
        try:
            with decoder.register_forward_pre_hook(stop, with_kwargs=True, prepend=True):
                self._stock.forward(**inputs, use_cache=False)
        except _Reached as reached:
            return reached.args[0]
        finally:
            decoder.config._attn_implementation = ours
        raise InputError("This model does not pass images to its text decoder. Choose another model.")


def _sees(mask: Tensor | None, query: int, key: int) -> bool:
    """Whether an eager mask lets that token attend to a later one."""
    return mask is not None and mask.ndim == 4 and bool(mask[0, 0, query, key] == 0)
