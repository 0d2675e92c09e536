"""The tokens that stand for an image, as the model's own processor makes them.

A chat template writes one placeholder for each image, and the processor expands it by the image's size. In
rendered text, each expansion is bracketed together with its image's hash. So two texts are equal only if
their images are, and encoding can give each image's tokens an identity of their own.
"""

import re
import secrets
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rlhf.episode import Identities, MediaSpan, Message, Tokens, media_bits, split_identities
from rlhf.errors import InputError, describe
from rlhf.images import IMAGE_MARK, BadImage, images_in, read_image

if TYPE_CHECKING:
    from PIL.Image import Image

_KEY = secrets.token_hex(8)  # no text from data or from a model can imitate a bracket
_BRACKETED = re.compile(rf"\ue000{_KEY}(\w+):(.*?)\ue001", re.DOTALL)
_AS_TEXT = f"\ue002{_KEY}"  # while a template runs, this stands for a placeholder that is only text


class _Expansion(NamedTuple):
    text: str
    before: int  # tokens before its first patch
    length: int  # from its first patch to its last
    after: int


class ImageTokens:
    """A vision-language model's processor, which is loaded at the first image."""

    def __init__(self, load_processor: Callable[[], Any], patch_id: int) -> None:
        self._load_processor, self.patch_id = load_processor, patch_id
        self._by_size: dict[tuple[int, int], _Expansion] = {}

    @cached_property
    def processor(self) -> Any:
        return self._load_processor()

    @property
    def placeholder(self) -> str:
        return str(self.processor.image_token)

    def process(self, image: "Image", followed_by: str = "") -> Any:
        """The stock model's inputs for this image alone."""
        text = self.placeholder + followed_by
        try:
            return self.processor(
                text=[text], images=[[image]], add_special_tokens=False, return_tensors="pt"
            )
        except ValueError as error:
            size = f"{image.width} x {image.height}"
            raise BadImage(
                f"the processor refuses an image of {size} ({describe(error)}). Resize it"
            ) from None

    def as_parts(self, message: Message) -> Message:
        """The message as a template takes it, with its content as a list of parts."""
        text, images = message.get("content") or "", message.get("images") or ()
        pieces = text.split(IMAGE_MARK) if images else [text]
        if len(pieces) != len(images) + 1:
            raise BadImage(
                f"a message has {len(images)} images and {len(pieces) - 1} of {IMAGE_MARK}. Fix it"
            )
        parts: list[dict[str, str]] = []
        for index, piece in enumerate(pieces):
            parts += [{"type": "image"}] * bool(index)
            parts += [{"type": "text", "text": piece}] * bool(piece or not images)
        return {key: value for key, value in message.items() if key != "images"} | {"content": parts}

    def render(self, messages: list[Message], apply: Callable[[list[Message]], str], all_parts: bool) -> str:
        """Applies the template, and expands its placeholders. With `all_parts` it takes no plain content."""
        given = [self.as_parts(each) if all_parts or each.get("images") else each for each in messages]
        if not (images := images_in(messages)):
            return apply(given)
        first, *later = apply(_replaced(given, self.placeholder, _AS_TEXT)).split(self.placeholder)
        if len(later) != len(images):
            raise BadImage(
                f"the chat template shows {len(later)} of {len(images)} images. "
                "Put them in a user's message, or set data.chat_template to one that shows them"
            )
        for reference, text in zip(images, later, strict=True):
            media, size = read_image(reference)
            first += f"\ue000{_KEY}{media.hash}:{self._expansion(size).text}\ue001{text}"
        return first.replace(_AS_TEXT, self.placeholder)

    def identities(self, text: str, token_ids: Tokens) -> Identities:
        """Marks the tokens of each image in a rendered text, given the ids of `without_brackets(text)`."""
        first, *rest = _BRACKETED.split(text)
        if not rest:
            return token_ids
        patch = self.processor.tokenizer.convert_ids_to_tokens(self.patch_id)
        found = token_ids.astype(np.int64)
        places = np.flatnonzero(token_ids == self.patch_id)
        seen = 0  # patch tokens so far
        for before, image_hash, expansion in zip([first, *rest[2::3]], rest[::3], rest[1::3], strict=False):
            start = seen + before.count(patch)
            seen = start + expansion.count(patch)
            found[places[start] : places[seen - 1] + 1] += media_bits(image_hash)
        return found

    def spans(self, tokens: Identities, messages: list[Message]) -> list[MediaSpan]:
        """Where these messages' images lie in their tokens."""
        known = {media_bits(each[0].hash): each for each in map(read_image, images_in(messages))}
        _, bits = split_identities(tokens)
        spans: list[MediaSpan] = []
        for start in np.flatnonzero(bits).tolist():
            if not spans or start >= spans[-1].stop:
                if int(bits[start]) not in known:
                    raise InputError("An image file has changed since the run read it. Restore the file.")
                media, size = known[int(bits[start])]
                spans.append(MediaSpan(start, start + self._expansion(size).length, media))
        return spans

    def collapsed(
        self, tokens: list[int], spans: Sequence[MediaSpan], sizes: list[tuple[int, int]]
    ) -> list[int]:
        """The tokens with one placeholder for each image, as they were before the processor."""
        tokens = list(tokens)
        for span, size in zip(reversed(spans), reversed(sizes), strict=True):
            expansion = self._expansion(size)
            start, stop = span.start - expansion.before, span.stop + expansion.after
            # Its line breaks may have merged with those around it, so it is taken out as text.
            text = self._decode(tokens[start:stop]).replace(expansion.text, self.placeholder)
            tokens[start:stop] = self.processor.tokenizer.encode(text, add_special_tokens=False)
        return tokens

    def _expansion(self, size: tuple[int, int]) -> _Expansion:
        if size not in self._by_size:
            from PIL import Image

            ids = self.process(Image.new("RGB", size))["input_ids"][0].numpy()
            first, last = np.flatnonzero(ids == self.patch_id)[[0, -1]].tolist()
            self._by_size[size] = _Expansion(
                self._decode(ids.tolist()), first, last + 1 - first, len(ids) - last - 1
            )
        return self._by_size[size]

    def _decode(self, token_ids: list[int]) -> str:
        return str(self.processor.tokenizer.decode(token_ids, clean_up_tokenization_spaces=False))


def without_brackets(text: str) -> str:
    """A rendered text as the tokenizer should see it."""
    return _BRACKETED.sub(r"\2", text) if _KEY in text else text


def _replaced(value: Any, old: str, new: str) -> Any:
    if isinstance(value, dict):
        return {key: _replaced(each, old, new) for key, each in value.items()}
    if isinstance(value, list):
        return [_replaced(each, old, new) for each in value]
    return value.replace(old, new) if isinstance(value, str) else value
