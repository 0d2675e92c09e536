"""The replay buffer in a checkpoint: its arrays as safetensors, and the rest as JSON."""

import json
from itertools import islice
from pathlib import Path
from typing import Any

import safetensors.numpy

from rlhf.algorithms.buffer import FORGOTTEN, Entry
from rlhf.algorithms.replay import Replay
from rlhf.codec import Encoded, decode, encode
from rlhf.episode import Episode

_ARRAYS, _RECORD = "replay.safetensors", "replay.json"


def write_replay(replay: Replay, folder: Path) -> None:
    """Saves the buffer into a checkpoint's folder."""
    entries = replay.buffer.entries
    encoded = encode(Episode, [e for each in entries for e in each.episodes], FORGOTTEN - {"old_logprobs"})
    record = {
        "entries": [{"step": e.step, "priority": e.priority, "count": len(e.episodes)} for e in entries],
        "columns": encoded.columns,
        "group_means": replay.group_means,
    }
    (folder / _ARRAYS).write_bytes(safetensors.numpy.save(encoded.arrays))
    (folder / _RECORD).write_text(json.dumps(record))


def read_replay(replay: Replay, folder: Path) -> None:
    """Replaces the buffer with that of a checkpoint."""
    record = json.loads((folder / _RECORD).read_text())
    arrays = safetensors.numpy.load((folder / _ARRAYS).read_bytes())
    if "columns" not in record:
        _migrate_rows(record, arrays)
    replay.group_means = record["group_means"]
    entries = record["entries"]
    episodes = iter(decode(Episode, Encoded(sum(e["count"] for e in entries), record["columns"], arrays)))
    replay.buffer.entries = [
        Entry(list(islice(episodes, e["count"])), e["step"], e["priority"]) for e in entries
    ]


def _migrate_rows(record: dict[str, Any], arrays: dict[str, Any]) -> None:
    """The first release wrote an object for each episode, with the lengths of its sequences."""
    rows = [row for entry in record["entries"] for row in entry["episodes"]]
    for entry in record["entries"]:
        entry["count"] = len(entry["episodes"])
    columns = record["columns"] = {key: [row[key] for row in rows] for key in (rows[0] if rows else ())}
    columns["sequences"] = [len(row["lengths"]) for row in rows]
    columns["old_logprobs"] = [row["turn_ends"][-1] if row["has_old_logprobs"] else None for row in rows]
    for name in arrays.keys() - {"old_logprobs"}:
        arrays[f"sequences.{name}"] = arrays.pop(name)
        columns[f"sequences.{name}"] = [length for row in rows for length in row["lengths"]]
