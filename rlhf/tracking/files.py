"""Writes metrics.jsonl and episodes/ in a run's folder."""

import json
import math
from pathlib import Path
from typing import Any

from rlhf import storage
from rlhf.episode import Episode, by_group
from rlhf.tracking.metrics import Metrics


class RunLog:
    def __init__(self, folder: Path) -> None:
        self._metrics, self._episodes = folder / "metrics.jsonl", folder / "episodes"

    def read_metrics(self) -> list[Metrics]:
        if not self._metrics.exists():
            return []
        # What follows the last newline is nothing, or a line that a kill cut short.
        return [json.loads(line) for line in self._metrics.read_text().split("\n")[:-1] if line.strip()]

    def rewind(self, last_logged: int, last_trained: int) -> None:
        """Forgets the steps that a resume is about to do again."""
        kept = [line for line in self.read_metrics() if line["step"] <= last_logged]
        storage.write_whole(self._metrics, "".join(json.dumps(line) + "\n" for line in kept))
        for file in self._episodes.glob("step-*.jsonl"):
            number = file.stem.removeprefix("step-")
            if number.isdecimal() and int(number) > last_trained:
                file.unlink()

    def write_metrics(self, step: int, metrics: Metrics) -> None:
        # JSON has no NaN.
        line = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        storage.append(self._metrics, json.dumps({"step": step, **line}) + "\n")

    def write_episodes(self, step: int, episodes: list[Episode], limit: int) -> None:
        """A large step keeps its first groups, whole unless one group is over the limit."""
        if not limit:
            return
        groups = by_group(episodes)
        kept = [episode for group in groups[: max(1, limit // len(groups[0]))] for episode in group][:limit]
        storage.make_folder(self._episodes)
        with (self._episodes / f"step-{step:06d}.jsonl").open("w") as file:
            file.writelines(json.dumps(_record(episode), default=str) + "\n" for episode in kept)


def _record(episode: Episode) -> dict[str, Any]:
    return {
        "task": episode.task,
        "group": episode.group,
        "sample": episode.sample,
        "reward": episode.reward,
        "components": episode.components,
        "source": episode.source,
        "turn_rewards": [episode.turn_rewards.get(turn, 0.0) for turn in range(len(episode.turn_ends))],
        "error": episode.error,
        "finish": episode.finish,
        "advantage": None if episode.advantages is None else float(episode.advantages.mean()),
        "greedy_reward": episode.baseline.reward if episode.baseline else None,
        "messages": episode.messages,
        "sequences": [
            {
                "token_ids": sequence.token_ids.tolist(),
                "action_mask": sequence.action_mask.astype(int).tolist(),
                "logprobs": sequence.logprobs.tolist(),
                "versions": sequence.versions.tolist(),
            }
            for sequence in episode.sequences
        ],
    }
