"""A few of a step's episodes as a table. Its cells are numbers and plain strings, never HTML."""

import json
from typing import Any

from rlhf.episode import Episode
from rlhf.tracking.episode_lines import first_groups, mean_advantage
from rlhf.tracking.text import conversation, printable, shortened

_ROWS, _CELL_LENGTH = 32, 4000


def episode_table(step: int, episodes: list[Episode]) -> list[dict[str, Any]]:
    """The rows of a step's W&B table."""
    return [_row(step, episode) for episode in first_groups(episodes, _ROWS)]


def _row(step: int, episode: Episode) -> dict[str, Any]:
    # A prompt may hold replies too, so the policy's own are counted from the end.
    replies = [index for index, each in enumerate(episode.messages) if each.get("role") == "assistant"]
    own = replies[-max(len(episode.turn_ends), 1) :]
    start = own[0] if own else len(episode.messages)
    return {
        "step": step,
        "group": episode.group,
        "sample": episode.sample,
        "prompt": shortened(conversation(episode.messages[:start]), _CELL_LENGTH),
        "reply": shortened(conversation(episode.messages[start:]), _CELL_LENGTH),
        "reward": episode.reward,
        "advantage": mean_advantage(episode),
        "components": json.dumps(episode.components),
        "finish": episode.finish,
        "tokens": episode.action_count,
        "error": shortened(episode.error or "", _CELL_LENGTH),
        "source": printable(episode.source),
        "task": episode.task,
    }
