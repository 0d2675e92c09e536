"""Chooses the episodes of a step that are kept, and gives each its line of JSON."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from pydantic_core import to_json

from rlhf import storage
from rlhf.episode import Episode, Floats, Media, Message, by_group
from rlhf.images import images_in, read_image
from rlhf.masking import masked, masked_values
from rlhf.tracking.text import shortened
from rlhf.tracking.token_texts import TokenTexts

_ANSWER_LENGTH = 2000  # an answer may be a whole test suite


def first_groups(episodes: list[Episode], max_episodes: int, max_tokens: float = math.inf) -> list[Episode]:
    """The first groups within the limits, or else what fits of the first, and at least one episode."""
    kept: list[Episode] = []
    tokens = 0
    for group in by_group(episodes):
        for index, episode in enumerate(group):
            tokens += sum(map(len, episode.sequences))
            if len(kept) + index >= max_episodes or tokens > max_tokens:
                return kept or group[: max(index, 1)]
        kept += group
    return kept


def mean_advantage(episode: Episode) -> float | None:
    """The mean of an episode's advantages, or None if it has none."""
    advantages = episode.advantages
    return None if advantages is None or not len(advantages) else float(advantages.mean())


def episode_line(episode: Episode, texts: TokenTexts | None = None) -> str:
    """An episode as one line of JSON, as it is written to `episodes/`. Without `texts` it has no tokens."""
    is_long = len(str(episode.answer)) > _ANSWER_LENGTH
    fields = {
        "task": episode.task,
        "group": episode.group,
        "sample": episode.sample,
        "reward": episode.reward,
        "answer": shortened(str(episode.answer), _ANSWER_LENGTH) if is_long else episode.answer,
        **({"side": episode.side} if episode.side else {}),
        "components": episode.components,
        "source": episode.source,
        **({"turn_roles": episode.roles} if episode.turn_roles else {}),
        "turn_rewards": [episode.turn_rewards.get(turn, 0.0) for turn in range(len(episode.turn_ends))],
        "error": episode.error,
        "finish": episode.finish,
        "advantage": mean_advantage(episode),
        "greedy_reward": episode.baseline.reward if episode.baseline else None,
        "messages": [_with_image_files(each) for each in episode.messages],
    }
    sequences = _sequences(episode, texts) if texts else []
    if any(masked(text := "".join(each["tokens"])) != text for each in sequences):
        sequences = []  # their ids would give the secret away
    # pydantic writes floats ten times as fast, but refuses the lone surrogates that a message may hold.
    tokens = to_json(sequences, ensure_ascii=True, inf_nan_mode="null").decode()
    others = json.dumps(masked_values(fields), default=lambda each: masked(str(each)))
    return f'{others.removesuffix("}")}, "sequences": {tokens}}}\n'


def image_file(media: Media) -> str:
    """Where an image lies, from the folder of the file that holds its episodes."""
    return f"images/{media.hash}"


def write_images(episodes: Iterable[Episode], folder: Path) -> None:
    """Writes each image that the episodes show into that folder, once."""
    for reference in {each for episode in episodes for each in images_in(episode.messages)}:
        if not (file := folder / image_file(media := read_image(reference)[0])).exists():
            storage.make_folder(file.parent)
            storage.write_whole(file, media.data)


def _with_image_files(message: Message) -> Message:
    if not message.get("images"):
        return message
    return message | {"images": [image_file(read_image(each)[0]) for each in message["images"]]}


def _sequences(episode: Episode, texts: TokenTexts) -> list[dict[str, Any]]:
    return [
        {
            "token_ids": sequence.token_ids.tolist(),
            "tokens": texts.of(sequence.token_ids),
            "action_mask": sequence.action_mask.astype(int).tolist(),
            "logprobs": sequence.logprobs.tolist(),
            "versions": sequence.versions.tolist(),
            "advantages": advantages,
            "learner_logprobs": learner_logprobs,
        }
        | (
            {"media": [[s.start, s.stop, image_file(s.media)] for s in sequence.media]}
            if sequence.media
            else {}
        )
        for sequence, advantages, learner_logprobs in zip(
            episode.sequences,
            _by_token(episode, episode.advantages),
            _by_token(episode, episode.old_logprobs),
            strict=True,
        )
    ]


def _by_token(episode: Episode, by_action: Floats | None) -> list[list[float] | None]:
    """A list for each sequence, with 0 on context."""
    if by_action is None:
        return [None] * len(episode.sequences)
    rows: list[list[float] | None] = []
    for sequence in episode.sequences:
        own, by_action = np.split(by_action, [sequence.action_mask.sum()])
        row = np.zeros(len(sequence), np.float32)
        row[sequence.action_mask] = own
        rows.append(row.tolist())
    return rows
