"""The replay buffer in a checkpoint: its arrays as safetensors, and the rest as JSON."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import safetensors.numpy

from rlhf.algorithms.buffer import PLAIN_FIELDS, Entry
from rlhf.algorithms.replay import Replay
from rlhf.episode import Episode, TokenSequence

_ARRAYS, _RECORD = "replay.safetensors", "replay.json"
_FIELDS = [each.name for each in dataclasses.fields(TokenSequence)]


def write_replay(replay: Replay, folder: Path) -> None:
    """Each array holds all the episodes' values, one after the other."""
    episodes = [episode for entry in replay.buffer.entries for episode in entry.episodes]
    sequences = [sequence for episode in episodes for sequence in episode.sequences]
    rows = {name: [getattr(sequence, name) for sequence in sequences] for name in _FIELDS}
    rows["old_logprobs"] = [each.old_logprobs for each in episodes if each.old_logprobs is not None]
    arrays = {name: np.concatenate(each) for name, each in rows.items() if each}
    (folder / _ARRAYS).write_bytes(safetensors.numpy.save(arrays))
    entries = [
        {"step": entry.step, "priority": entry.priority, "episodes": list(map(_describe, entry.episodes))}
        for entry in replay.buffer.entries
    ]
    (folder / _RECORD).write_text(json.dumps({"entries": entries, "group_means": replay.group_means}))


def _describe(episode: Episode) -> dict[str, object]:
    return {key: getattr(episode, key) for key in PLAIN_FIELDS} | {
        "turn_rewards": list(episode.turn_rewards.items()),
        "lengths": list(map(len, episode.sequences)),
        "has_old_logprobs": episode.old_logprobs is not None,
    }


def read_replay(replay: Replay, folder: Path) -> None:
    record = json.loads((folder / _RECORD).read_text())
    unread = safetensors.numpy.load((folder / _ARRAYS).read_bytes())

    def take(name: str, count: int) -> np.ndarray:
        taken, unread[name] = unread[name][:count].copy(), unread[name][count:]
        return taken

    replay.group_means, replay.buffer.entries = record["group_means"], []
    for entry in record["entries"]:
        episodes = []
        for saved in entry["episodes"]:
            episode = Episode(
                **{key: saved[key] for key in PLAIN_FIELDS}, turn_rewards=dict(saved["turn_rewards"])
            )
            episode.sequences = [TokenSequence(*(take(f, n) for f in _FIELDS)) for n in saved["lengths"]]
            if saved["has_old_logprobs"]:
                episode.old_logprobs = take("old_logprobs", episode.action_count)
            episodes.append(episode)
        replay.buffer.entries.append(Entry(episodes, entry["step"], entry["priority"]))
