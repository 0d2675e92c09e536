"""The text of each token, so that an episode can be shown without its tokenizer."""

import codecs
import re
from typing import TYPE_CHECKING

from rlhf.episode import Tokens

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_FALLBACK_BYTE = re.compile("<0x([0-9A-Fa-f]{2})>")
# Byte-level vocabularies spell a visible byte as itself, and the others as the characters from 256 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}))
}


class TokenTexts:
    """Decodes each id once in a run."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer
        self._pieces: dict[int, str | bytes] = {}  # bytes where a token holds part of a character

    def of(self, token_ids: Tokens) -> list[str]:
        """A character belongs to the token that completes it: a, C3, A9, b -> "a", "", "é", "b"."""
        ids = token_ids.tolist()
        if new := list({*ids}.difference(self._pieces)):
            self._learn(new)
        pieces = [self._pieces[each] for each in ids]
        decode = codecs.getincrementaldecoder("utf-8")(errors="replace").decode
        return [
            piece if isinstance(piece, str) else decode(piece, isinstance(following, str))
            for piece, following in zip(pieces, [*pieces, ""][1:], strict=True)
        ]

    def _learn(self, ids: list[int]) -> None:
        # SentencePiece drops the space before the first word, so each token is decoded after another.
        lead = self._tokenizer.encode("a", add_special_tokens=False)[-1:]
        opening, *texts = self._decode([lead, *([*lead, each] for each in ids)])
        for token_id, text in zip(ids, texts, strict=True):
            raw = self._bytes_of(token_id) if "\ufffd" in text else None
            self._pieces[token_id] = raw or text.removeprefix(opening)

    def _decode(self, rows: list[list[int]]) -> list[str]:
        if backend := getattr(self._tokenizer, "backend_tokenizer", None):  # several times as fast
            return backend.decode_batch(rows, skip_special_tokens=False)
        return self._tokenizer.batch_decode(rows, clean_up_tokenization_spaces=False)

    def _bytes_of(self, token_id: int) -> bytes | None:
        spelling = str(self._tokenizer.convert_ids_to_tokens(token_id))
        if match := _FALLBACK_BYTE.fullmatch(spelling):
            return bytes.fromhex(match[1])
        return bytes(_BYTE_OF[each] for each in spelling) if _BYTE_OF.keys() >= {*spelling} else None
