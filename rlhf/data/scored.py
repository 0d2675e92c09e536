"""Replies that come with a score: in a column beside them, or as the episodes that a run has saved."""

import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from rlhf.data.chat import Renderer
from rlhf.data.columns import Table, cell
from rlhf.data.layouts import make_task
from rlhf.data.rows import Row
from rlhf.episode import Episode, MediaSpan, Task, TokenSequence
from rlhf.errors import InputError, describe
from rlhf.images import read_image

_SAVED_COLUMNS = {"task", "group", "messages", "sequences"}
_ARRAYS = {"token_ids": np.int32, "action_mask": np.bool_, "logprobs": np.float32, "versions": np.int32}


def score_column(table: Table) -> str | None:
    """The column that holds the replies' scores, or None."""
    return table.find(["reward", "score"], "reward_key")


def has_scores(table: Table) -> bool:
    """An evaluation set need not have the column that `data.reward_key` names."""
    with suppress(InputError):
        return score_column(table) is not None
    return False


def only_scored(table: Table) -> Table:
    """The table without the rows that have no score."""
    if (column := score_column(table)) is None:
        raise InputError(
            f"{table.path} has no scores among its columns {table.names}. Name them with data.reward_key."
        )
    if not (rows := [(origin, row) for origin, row in table.rows if cell(row, column) not in (None, "")]):
        raise InputError(f"No row of {table.path} has a score in '{column}'. Check the file.")
    return table.with_rows(rows)


def read_score(row: Row, origin: str, column: str | None) -> float:
    """A row's score, which must be a finite number."""
    with suppress(ValueError, TypeError, OverflowError):
        if math.isfinite(score := float(cell(row, column))):
            return score
    raise InputError(
        f"{origin}: '{column}' should be a number, not {cell(row, column)!r:.60}. Fix or remove the row."
    )


def holds_saved_episodes(table: Table) -> bool:
    """Whether the rows are episodes as a run writes them."""
    return {*table.names} >= _SAVED_COLUMNS


def saved_episode(row: Row, origin: str, folder: Path, column: str | None = "reward") -> tuple[Task, Episode]:
    """Rebuilds a saved episode with the tokens that were sampled. `folder` holds its file and images."""
    reward = read_score(row, origin, column)
    try:
        messages = [
            each | {"images": [str(folder / file) for file in each["images"]]} if each.get("images") else each
            for each in row["messages"]
        ]
        prompt = messages[: [each["role"] for each in messages].index("assistant")]
        task = make_task(
            {"messages": row["messages"], "reward": reward},
            origin,
            prompt,
            None,
            str(row.get("source") or ""),
        )
        arrays: Any = [{k: np.array(each[k], t) for k, t in _ARRAYS.items()} for each in row["sequences"]]
        sequences = [TokenSequence(**each) for each in arrays]
        for sequence, saved in zip(sequences, row["sequences"], strict=True):
            for start, stop, file in saved.get("media") or ():
                sequence.media.append(MediaSpan(start, stop, read_image(str(folder / file))[0]))
        episode = Episode(task.id, 0, 0, messages, sequences, row["finish"], reward=reward)
        episode.turn_ends = _turn_ends(sequences)
        if len(by_turn := row.get("turn_rewards") or []) == len(episode.turn_ends):
            episode.turn_rewards = {turn: float(each) for turn, each in enumerate(by_turn) if each}
        if not len(episode.sampler_logprobs) or episode.action_ids.min() < 0:
            raise ValueError("it has no sampled tokens")
    except (KeyError, TypeError, ValueError, IndexError, OverflowError) as error:
        raise InputError(
            f"{origin} is not an episode as a run saves it ({describe(error)}). Remove the row."
        ) from None
    return task, episode


def check_tokenizer(row: Row, task: Task, episode: Episode, renderer: Renderer) -> None:
    """Refuses an episode of another tokenizer, whose ids would be trained on as nonsense."""
    saved = "".join(row["sequences"][0].get("tokens") or ())
    ids = episode.sequences[0].token_ids
    own = renderer.decode(ids, keep_special=True) if ids.max() < len(renderer.tokenizer) else ""
    if saved and _letters(saved) != _letters(own):
        raise InputError(
            f"{task.origin} was sampled with another tokenizer. Remove its 'sequences' to use its text."
        )


def _letters(text: str) -> str:
    return re.sub("[^A-Za-z0-9]", "", text)


def _turn_ends(sequences: list[TokenSequence]) -> list[int]:
    """A turn is a run of actions."""
    mask = np.concatenate([np.append(each.action_mask, False) for each in sequences])
    return mask.cumsum()[:-1][mask[:-1] & ~mask[1:]].tolist()
