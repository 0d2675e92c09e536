"""The episodes that the page holds: as many as fit, from steps spread over the run."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from itertools import groupby
from pathlib import Path, PurePosixPath
from typing import Any

from rlhf.episode import Media
from rlhf.errors import InputError, describe
from rlhf.images import BadImage, images_in, thumbnail
from rlhf.tracking.files import whole_lines
from rlhf.tracking.report.runs import finite
from rlhf.tracking.text import conversation, printable, shortened

_MAX_STEPS, _MAX_TOKENS, _MAX_IMAGES, _TEXT_LENGTH = 32, 16_384, 8, 20_000

# Context is [text, id]. An action adds the sampler's log-probability, its version, the advantage, and the
# learner's log-probability less the sampler's. A string is a remark between tokens.
Token = list[Any] | str


def sample_episodes(files: dict[int, Path], budget: int) -> dict[str, Any]:
    """A run's episodes for the page: as many as fit in `budget` bytes, and at least one."""
    chosen, left = spread(list(files)), budget
    steps: list[dict[str, Any]] = []
    for index, step in enumerate(chosen):
        try:
            lines = [line for line in whole_lines(files[step]) if line.strip()]
            # A whole group is worth more than another step, so the first may exceed the step's share.
            groups, size = _groups(lines, files[step].parent, left // (len(chosen) - index), budget // 2)
        except FileNotFoundError:  # a resume has just removed it
            continue
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{files[step]} is damaged ({describe(error)}). Remove it.") from None
        if steps and size > left:
            break
        if groups:
            steps.append({"step": step, "written": len(lines), "groups": groups})
            left -= size
    return {"written": len(files), "steps": sorted(steps, key=lambda each: each["step"])}


def spread(steps: list[int]) -> list[int]:
    """Orders steps so that any prefix is evenly spread: the last, the first, the middle, the quarters."""
    shares = [1, 0, *(odd / 2**level for level in range(1, 8) for odd in range(1, 2**level, 2))]
    ordered = [steps[round(share * (len(steps) - 1))] for share in shares if steps]
    return list(dict.fromkeys(ordered))[:_MAX_STEPS]


def _groups(
    lines: list[bytes], folder: Path, share: int, most: int
) -> tuple[list[list[dict[str, Any]]], int]:
    """The first group, cut to `most` bytes, and further whole groups within `share`. Also their size."""
    groups: list[list[dict[str, Any]]] = []
    size, thumbnail_of = 0, cache(partial(_thumbnail, folder))
    for _, records in groupby(map(json.loads, lines), key=lambda record: record["group"]):
        group: list[dict[str, Any]] = []
        grown = size
        for episode in (_episode(each, thumbnail_of) for each in records):
            before = grown
            grown += size_on_page(json.dumps(episode, separators=(",", ":")))
            if groups and grown > share:
                return groups, size
            if not groups and group and grown > most:
                return [group], before
            group.append(episode)
        groups.append(group)
        size = grown
    return groups, size


def size_on_page(json_text: str) -> int:
    """The bytes that JSON takes in the page, which escapes each "<"."""
    return len(json_text) + 5 * json_text.count("<")


def _thumbnail(folder: Path, name: str) -> str | None:
    """None for an image that is gone, since the episode is still worth showing."""
    with suppress(OSError, BadImage):
        return thumbnail(Media((folder / "images" / PurePosixPath(name).name).read_bytes()))
    return None


def _episode(record: dict[str, Any], thumbnail_of: Callable[[str], str | None]) -> dict[str, Any]:
    tokens: list[Token] = []
    for sequence in record["sequences"]:
        if "tokens" in sequence:
            tokens += ["The history was rewritten, so a new sequence starts."] if tokens else []
            tokens += _tokens(sequence)
    if (extra := len(tokens) - _MAX_TOKENS) > 0:
        tokens[_MAX_TOKENS // 2 : -_MAX_TOKENS // 2] = [f"{extra:,} tokens are left out."]
    return {
        **{key: _number(record.get(key)) for key in ("reward", "advantage", "greedy_reward")},
        **{key: shortened(str(record.get(key) or ""), 2000) for key in ("task", "source", "finish", "error")},
        "answer": answer_text(record),
        "side": shortened(str(record.get("side") or ""), 20),
        "group": int(record["group"]),
        "sample": int(record.get("sample", 0)),
        "components": [
            [printable(name), _number(each)] for name, each in record.get("components", {}).items()
        ],
        "actions": sum(sum(sequence["action_mask"]) for sequence in record["sequences"]),
        "tokens": tokens,
        "images": [*filter(None, map(thumbnail_of, images_in(record["messages"])[-_MAX_IMAGES:]))],
        # A reward model's pairs have no sequences, nor has an agent that failed at once.
        "text": "" if tokens else shortened(conversation(record["messages"]), _TEXT_LENGTH),
    }


def answer_text(record: dict[str, Any]) -> str:
    """The answer that a saved episode's task expects, or nothing."""
    return "" if (answer := record.get("answer")) is None else shortened(str(answer), 500)


def _tokens(sequence: dict[str, Any]) -> list[Token]:
    unknown = [None] * len(sequence["token_ids"])
    keys = ("tokens", "token_ids", "action_mask", "logprobs", "versions", "advantages", "learner_logprobs")
    tokens: list[Token] = []
    columns = [sequence.get(key) or unknown for key in keys]
    for text, token_id, is_action, sampler, version, advantage, learner in zip(*columns, strict=True):
        token = [printable(text), token_id]
        if is_action:
            gap = None if learner is None or sampler is None else learner - sampler
            token += [_number(sampler), version, _number(advantage), _number(gap)]
        tokens.append(token)
    for start, stop, _ in reversed(sequence.get("media") or ()):
        tokens[start:stop] = [f"An image of {stop - start} tokens."]
    return tokens


def _number(value: Any) -> float | None:
    return None if finite(value) is None else float(f"{value:.4g}")
