"""Tells which encoding a recipe or a data file was saved in."""

import chardet

# Unicode, and the code pages that Windows and Excel save in. Rarer ones would win short files by chance.
_CANDIDATES = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp874", "cp932", "gb18030", "cp949", "big5", *(f"cp{page}" for page in range(1250, 1259))),
)


def detect_encoding(data: bytes) -> str:
    """The likeliest encoding. It is UTF-8 if none fits, so that the reader can name the bad line."""
    found = chardet.detect(
        data,
        max_bytes=len(data) + 1,
        compat_names=False,
        include_encodings=_CANDIDATES,
        no_match_encoding="utf-8",
    )
    return found["encoding"] or "utf-8"


def is_unicode(encoding: str) -> bool:
    """Whether the encoding is ASCII or one of the UTF family."""
    return encoding.lower().startswith(("utf", "ascii"))
