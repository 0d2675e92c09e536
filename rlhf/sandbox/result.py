"""What a program did. A crash or a limit is a result too; only a broken sandbox raises."""

from dataclasses import dataclass
from typing import Literal

Limit = Literal["time", "output"]


@dataclass(frozen=True)
class Result:
    """The output of a program in the sandbox, and how it ended."""

    stdout: str
    stderr: str
    status: int | None  # negative for a signal; None if a limit stopped it
    stopped_by: Limit | None = None

    @classmethod
    def of(cls, stdout: bytes, stderr: bytes, status: int | None, max_bytes: int) -> "Result":
        """Decodes the output. No status means that time ran out. The streams share `max_bytes`."""
        flooded = len(stdout) + len(stderr) > max_bytes
        stdout = stdout[:max_bytes]
        texts = stdout.decode(errors="replace"), stderr[: max_bytes - len(stdout)].decode(errors="replace")
        if flooded:
            return cls(*texts, None, "output")
        return cls(*texts, status, "time" if status is None else None)
