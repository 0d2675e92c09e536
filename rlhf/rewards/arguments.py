"""Special arguments of reward functions: text that also reads as a chat, and values that are built late."""

import pickle
from types import SimpleNamespace
from typing import Any, SupportsIndex

import numpy as np

from rlhf.episode import Media, Tokens
from rlhf.images import decode_image
from rlhf.user_code import load_named


class TextOrChat(str):
    """Text that also reads as a chat of one message: `text[0]["content"] == text`.

    TRL gives text for a prompt that is text, and messages for one that is messages. Its users turn a column
    of questions into messages in their script. Here that is the template's job, so the file does not tell
    which form the function expects.
    """

    role = "assistant"

    def __getitem__(self, key: SupportsIndex | slice) -> str:
        if not isinstance(key, int) or key not in (0, -1):
            return super().__getitem__(key)
        end = _CharacterOrMessage(self[:1] if key == 0 else self[-1:])
        end.message = {"role": self.role, "content": str(self)}
        return end


class PromptOrChat(TextOrChat):
    """A prompt's text that also reads as a chat of one user message."""

    role = "user"


class _CharacterOrMessage(str):
    message: dict[str, str]

    def __getitem__(self, key: SupportsIndex | slice | str) -> str:
        return self.message[key] if isinstance(key, str) else super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self.message.get(key, default)


class BecomesList:
    """Pickled or copied, it is a list of ints. So the reward's process builds that, not the controller."""

    def __init__(self, token_ids: Tokens) -> None:
        self._token_ids = token_ids

    def __reduce__(self) -> tuple[Any, ...]:
        return np.ndarray.tolist, (self._token_ids,)


class BecomesImage:
    """Pickled or copied, it is a PIL image. So the reward's process decodes that, not the controller."""

    def __init__(self, media: Media) -> None:
        self._media = media

    def __reduce__(self) -> tuple[Any, ...]:
        return decode_image, (self._media,)


class BecomesEnvironment:
    """Pickled or copied, it is an agent's environment as its episode left it."""

    def __init__(self, reference: str, kind: bytes, attributes: dict[str, bytes]) -> None:
        self._parts = reference, kind, attributes

    def __reduce__(self) -> tuple[Any, ...]:
        return _environment, self._parts


def _environment(reference: str, kind: bytes, attributes: dict[str, bytes]) -> Any:
    load_named(reference, "environment")  # its classes have to be there to be unpickled
    environment = object.__new__(pickle.loads(kind)) if kind else SimpleNamespace()
    getattr(environment, "__dict__", {}).update(
        {name: pickle.loads(each) for name, each in attributes.items()}
    )
    return environment
