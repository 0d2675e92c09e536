"""A run's folder as a program reads it. The run may be under way."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlhf import storage
from rlhf.errors import InputError, suggest
from rlhf.recipe.stored import read_stored
from rlhf.tracking.files import RunLog, json_lines


@dataclass(frozen=True)
class Run:
    """What a run has written. Each call reads the files again, and gives plain lists and dictionaries."""

    path: Path

    @property
    def recipe(self) -> dict[str, Any]:
        """The recipe that is stored with the run, or an empty dictionary if there is none."""
        return read_stored(self.path) or {}

    @property
    def checkpoints(self) -> dict[int, Path]:
        """The folders of the complete checkpoints, by step."""
        folders = (each.parent for each in self.path.glob("checkpoints/step-*/manifest.json"))
        numbered = {each.name.removeprefix("step-"): each for each in folders}
        return dict(sorted((int(number), each) for number, each in numbered.items() if number.isdecimal()))

    def metrics(self) -> list[dict[str, float]]:
        """A line for each step, with its number under `step`."""
        return list(RunLog(self.path).read_metrics())

    def curve(self, metric: str) -> dict[int, float]:
        """One metric, by the steps that have it."""
        if (lines := self.metrics()) and metric not in (known := {name for line in lines for name in line}):
            raise InputError(f"{self.path} has no metric '{metric}'. {suggest(metric, known)}")
        return {int(line["step"]): line[metric] for line in lines if line.get(metric) is not None}

    def episodes(self, step: int | None = None, *, evaluation: str | None = None) -> Iterator[dict[str, Any]]:
        """The saved episodes of training or of that evaluation set, each with its `step`. By default, all."""
        log = RunLog(self.path)
        if evaluation is not None and evaluation not in (names := log.evaluation_sets()):
            advice = suggest(evaluation, names) if names else "It has saved none."
            raise InputError(f"{self.path} has no evaluation '{evaluation}'. {advice}")
        files = log.episode_files(evaluation)
        if step is not None and step not in files:
            raise InputError(
                f"{self.path} has no such episodes of step {step}. It has those of {[*files]!r:.200}."
            )
        chosen = files if step is None else {step: files[step]}
        return ({"step": n, **line} for n, file in chosen.items() for _, line in json_lines(file, "group"))


def open_run(location: str | os.PathLike[str]) -> Run:
    """Opens a run by its folder, or by its `final/`."""
    path = storage.as_path(str(location))
    for folder in (path, path.parent) if path.name == "final" else (path,):
        if (folder / "metrics.jsonl").is_file():
            return Run(folder)
    raise InputError(f"{location} is not a run: it has no metrics.jsonl. Name the output_dir of one.")
