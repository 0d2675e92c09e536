"""Images in messages, and their decoding.

A message's content is always text. An image is a `<image>` in that text, and an entry of the message's
`images`, in the same order. An entry is a file's path or a `data:` URL, so messages stay plain JSON.
"""

import base64
import binascii
import io
import warnings
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlhf.episode import Media, Message
from rlhf.errors import describe

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGE_MARK = "<image>"
MAX_PIXELS, MAX_BYTES = 64_000_000, 2**25
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # others would have Pillow start other programs
_THUMBNAIL = 256
_PARTS = ("image", "image_url", "input_image")
_HOLDERS = ("bytes", "image", "image_url", "url", "path", "base64", "value")


class BadImage(ValueError):
    """An image cannot be used. The message gives the cause and the fix."""


def is_image(value: Any) -> bool:
    """Whether this is a PIL image, or a message's part that stands for an image."""
    if isinstance(value, dict):
        return value.get("type") in _PARTS or (value.get("type") is None and value.get("image") is not None)
    return hasattr(value, "getpixel")


def as_reference(value: Any) -> str | None:
    """A path or a `data:` URL, from any usual form of an image. None for a part that only marks its place."""
    if isinstance(value, dict):
        key = next((each for each in _HOLDERS if value.get(each) is not None), None)
        return key and as_reference(f"data:;base64,{value[key]}" if key == "base64" else value[key])
    if hasattr(value, "getpixel"):
        _check_size(value)
        _in_rgb(value).save(file := io.BytesIO(), "PNG", compress_level=1)
        value = file.getvalue()
    if isinstance(value, bytes):
        return f"data:;base64,{base64.b64encode(value).decode()}"
    if not isinstance(value, str | Path):
        raise BadImage(f"{value!r:.60} is no image. Give a path, a file's bytes or a data: URL")
    if (text := str(value).strip().removeprefix("file://")).startswith("data:") or "://" not in text:
        return text
    raise BadImage(f"the image {text:.80} is an address, and none is fetched. Download it, and name the file")


def with_parts(parts: Iterable[Any]) -> Message:
    """The `content` and any `images` of a message that is made of these texts and images."""
    parts = list(parts)
    if not (images := [as_reference(each) for each in parts if not isinstance(each, str)]):
        return {"content": "".join(parts)}
    texts = [each.replace(IMAGE_MARK, "< image>") if isinstance(each, str) else IMAGE_MARK for each in parts]
    return {"content": "".join(texts), "images": images}


def with_inline_images(message: Any) -> Any:
    """An agent's message in our form. The files that its parts name are read now, since they may change."""
    parts = message.get("content") if isinstance(message, dict) else None
    if not isinstance(parts, list) and not is_image(parts):
        return message
    parts = parts if isinstance(parts, list) else [parts]
    if not all(isinstance(e, str) or is_image(e) or (isinstance(e, dict) and "text" in e) for e in parts):
        raise ValueError(
            f"a message's content should be text, or a list of texts and images, not {parts!r:.80}"
        )
    found = with_parts(e if isinstance(e, str) or is_image(e) else str(e["text"]) for e in parts)
    if "images" not in found:
        return message | found
    if None in found["images"]:
        raise BadImage(
            "a part of type 'image' holds no image. Give it one, as in {'type': 'image', 'image': ...}"
        )
    inline = [each if each.startswith("data:") else as_reference(_read(each)) for each in found["images"]]
    return message | found | {"images": inline}


def thumbnail(media: Media) -> str:
    """A small JPEG as a `data:` URL. It is encoded anew, so a page holds none of the original's bytes."""
    (image := decode_image(media)).thumbnail((_THUMBNAIL, _THUMBNAIL))
    image.save(file := io.BytesIO(), "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def images_in(messages: Iterable[Message]) -> list[str]:
    """All the images of a conversation, in order."""
    return [image for message in messages for image in message.get("images") or ()]


def without_images(messages: list[Message]) -> list[Message]:
    """The conversation for a reader that takes only text."""
    return [
        {key: value for key, value in each.items() if key != "images"}
        | ({"content": each["content"].replace(IMAGE_MARK, "")} if each.get("images") else {})
        for each in messages
    ]


def read_image(reference: str) -> tuple[Media, tuple[int, int]]:
    """An image's bytes, which are known to decode, and its width and height."""
    written = None
    if not reference.startswith("data:"):
        with suppress(OSError, ValueError):  # reading it gives the message
            written = (status := Path(reference).stat()).st_mtime_ns, status.st_size
    return _read_version(reference, written)


@lru_cache(maxsize=256)
def _read_version(reference: str, written: object) -> tuple[Media, tuple[int, int]]:
    media = Media(_read(reference))
    return media, decode_image(media, _name_of(reference)).size


def _name_of(reference: str) -> str:
    return "an image" if reference.startswith("data:") else f"the image {reference}"


def _read(reference: str) -> bytes:
    name = _name_of(reference)
    try:
        if reference.startswith("data:"):
            data = base64.b64decode(reference.partition(",")[2])
        else:
            with Path(reference).open("rb") as file:
                data = file.read(MAX_BYTES + 1)
    except (OSError, binascii.Error, ValueError) as error:
        cause = getattr(error, "strerror", None) or describe(error)
        raise BadImage(f"{name} cannot be read ({cause}). Correct it") from None
    if len(data) > MAX_BYTES:
        raise BadImage(f"{name} is over {MAX_BYTES // 2**20} MiB. Scale it down")
    return data


def decode_image(media: Media, name: str = "an image") -> "Image":
    """In RGB, on white where it is transparent, and upright as a viewer shows it."""
    try:
        from PIL import Image, ImageOps
    except ImportError:
        raise BadImage("images need an extra: pip install 'rlhf[vision]'") from None
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(media.data), formats=_FORMATS)
        _check_size(image, name)
        return _in_rgb(ImageOps.exif_transpose(image))
    except BadImage:
        raise
    except Image.DecompressionBombError:
        raise BadImage(f"{name} has over {MAX_PIXELS:,} pixels. Scale it down") from None
    except Exception:  # each format's decoder has errors of its own
        raise BadImage(f"{name} is broken, or is none of {', '.join(_FORMATS)}. Save it again") from None


def _check_size(image: "Image", name: str = "an image") -> None:
    if image.width * image.height > MAX_PIXELS:
        raise BadImage(f"{name} has over {MAX_PIXELS:,} pixels. Scale it down")


def _in_rgb(image: "Image") -> "Image":
    from PIL import Image

    if image.mode.startswith("I;16"):  # converting would clip it to white
        image = image.point(lambda value: value / 257)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
