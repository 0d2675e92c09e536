"""Tells which encoding a recipe or a data file was saved in."""

import codecs
import re
from collections.abc import Iterable

# UTF-32's mark starts with UTF-16's, so it is tried first.
_OPENINGS = {
    rb"\xff\xfe\0\0|\0\0\xfe\xff": "utf-32",
    rb"\xff\xfe|\xfe\xff": "utf-16",
    rb"\xef\xbb\xbf": "utf-8-sig",
    rb"[^\0]\0[^\0]\0": "utf-16-le",
    rb"\0[^\0]\0[^\0]": "utf-16-be",
}
_CODE_PAGES = ["cp874", "cp932", "gb18030", "cp949", "cp950", *(f"cp{page}" for page in range(1250, 1259))]
# Read as cp1252, other scripts give runs of accented letters, unused bytes, or signs inside words.
_NOT_WESTERN = re.compile(
    rb"[\xa1-\xff]{3}|[\x80-\xff]{4}|[\x81\x8d\x8f\x90\x9d]|[\x82\x83\xa3\xa5\xaf\xb3\xb9][a-zA-Z]{2}"
    rb"|[a-z][\xb9\xbe\xbf][a-z]"
)
_LEAST_COHERENCE = 0.2  # how well the letters' frequencies must fit some language


def find_encoding(chunks: Iterable[bytes], code_page: str | None = None) -> str | None:
    """None if the text is in a code page, none is stated, and the bytes do not tell which."""
    decoder, has_utf8 = codecs.getincrementaldecoder("utf-8")(), False
    for index, chunk in enumerate(chunks):
        for opening, name in _OPENINGS.items() if index == 0 else ():
            if re.match(opening, chunk):
                return name
        try:
            has_utf8 |= not decoder.decode(chunk).isascii()
        except UnicodeDecodeError:
            lines = [line for line in chunk.splitlines() if not line.isascii()]
            # UTF-8 with a few stray bytes is broken, and a code page would garble the rest of it.
            if has_utf8 or 5 * sum("\ufffd" not in line.decode(errors="replace") for line in lines) > len(
                lines
            ):
                return "utf-8"
            return code_page or _guess_code_page(b"\n".join(lines))
    return "utf-8"


def _guess_code_page(sample: bytes) -> str | None:
    from charset_normalizer import from_bytes

    # Statistics often take a few Western accents for Baltic or Czech ones, so they only get the rest.
    if 10 * len(_NOT_WESTERN.findall(sample)) <= sample.count(b"\n"):
        return "cp1252"
    words = b" ".join(word for word in re.split(rb'[\s",;]', sample) if not word.isascii())
    best = from_bytes(words, cp_isolation=_CODE_PAGES).best()
    return best.encoding if best and best.coherence >= _LEAST_COHERENCE else None
