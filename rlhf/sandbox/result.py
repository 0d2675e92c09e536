"""What a program did. A crash or a limit is a result too; only a broken sandbox raises."""

from dataclasses import dataclass
from typing import Literal

Limit = Literal["time", "output"]


@dataclass(frozen=True)
class Result:
    stdout: str
    stderr: str
    status: int | None  # negative for a signal; None if a limit stopped it
    stopped_by: Limit | None = None

    @classmethod
    def of(cls, stdout: bytes, stderr: bytes, status: int | None, most_bytes: int) -> "Result":
        """No status means that time ran out. The streams share `most_bytes`."""
        flooded = len(stdout) + len(stderr) > most_bytes
        stdout = stdout[:most_bytes]
        texts = stdout.decode(errors="replace"), stderr[: most_bytes - len(stdout)].decode(errors="replace")
        if flooded:
            return cls(*texts, None, "output")
        return cls(*texts, status, "time" if status is None else None)
