"""Reads and writes metrics.jsonl, episodes/ and evaluations/ in a run's folder."""

import json
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlhf import storage
from rlhf.errors import InputError
from rlhf.masking import masked
from rlhf.tracking.metrics import Metrics


def whole_lines(file: Path) -> Iterator[bytes]:
    """Yields a file's complete lines. The last may still be being written, or a kill cut it short."""
    with file.open("rb") as stream:
        yield from (line for line in stream if line.endswith(b"\n"))


def json_lines(file: Path, key: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each whole line's object, which must have that key, with its place in the file."""
    for number, line in enumerate(whole_lines(file), 1):
        values = None
        with suppress(ValueError, RecursionError):
            values = json.loads(line)
        if isinstance(values, dict) and isinstance(values.get(key), int | list):
            yield f"{file.name} line {number}", values
        elif line.strip():
            raise InputError(f"{file} line {number} is not a JSON object with '{key}'. Remove it.")


class RunLog:
    """The metrics and episode files in a run's folder."""

    def __init__(self, folder: Path) -> None:
        self._metrics, self.episodes = folder / "metrics.jsonl", folder / "episodes"
        self.evaluations = folder / "evaluations"

    def read_metrics(self) -> Iterator[Metrics]:
        """Yields the lines of `metrics.jsonl`."""
        if self._metrics.exists():
            yield from (line for _, line in json_lines(self._metrics, "step"))

    def episode_files(self, evaluation: str | None = None) -> dict[int, Path]:
        """The episode files of training, or of that evaluation set, by step and in order."""
        files = {
            file.stem.removeprefix("step-"): file for file in self._folder(evaluation).glob("step-*.jsonl")
        }
        return dict(sorted((int(number), file) for number, file in files.items() if number.isdecimal()))

    def evaluation_sets(self) -> list[str]:
        """The names of the sets whose episodes have been saved."""
        return sorted({file.parent.name for file in self.evaluations.glob("*/step-*.jsonl")})

    def rewind(self, last_logged: int, last_trained: int) -> None:
        """Forgets the steps that a resume is about to do again."""
        kept = [line for line in self.read_metrics() if line["step"] <= last_logged]
        storage.write_whole(self._metrics, "".join(json.dumps(line) + "\n" for line in kept))
        for name, last in ({None: last_trained} | dict.fromkeys(self.evaluation_sets(), last_logged)).items():
            for step, file in self.episode_files(name).items():
                if step > last:
                    file.unlink()

    def write_metrics(self, step: int, metrics: Metrics) -> None:
        """Appends a step's line to `metrics.jsonl`."""
        # JSON has no NaN.
        line = {masked(name): value if math.isfinite(value) else None for name, value in metrics.items()}
        storage.append(self._metrics, json.dumps({"step": step, **line}) + "\n")

    def write_episodes(self, step: int, lines: Iterable[str], evaluation: str | None = None) -> None:
        """Writes a step's file in `episodes/`, or in the folder of that evaluation set."""
        storage.make_folder(folder := self._folder(evaluation))
        storage.write_whole(folder / f"step-{step:06d}.jsonl", "".join(lines))

    def _folder(self, evaluation: str | None) -> Path:
        return self.episodes if evaluation is None else self.evaluations / evaluation
