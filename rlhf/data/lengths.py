"""Measures prompts without tokenising all of them, which would take minutes for a million.

A token covers at least one byte. So a prompt has at most as many tokens as its messages have bytes,
plus those that the template adds. These are counted once for each form: its roles, tools and options.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from rlhf.data.chat import Renderer
from rlhf.data.limits import Limits
from rlhf.episode import Task, Tokens
from rlhf.errors import InputError

_PROBE = 'a "probe" <&> \\ é\nof text'  # a template that escapes or repeats text gives itself away
_BATCH = 1024
_JOIN_TOKENS = 8  # the template's own text may split in another way beside each message


def measure_prompts(
    tasks: Sequence[Task], renderer: Renderer, limits: Limits, stride: int
) -> tuple[NDArray[np.float64], dict[int, Tokens]]:
    """Each prompt's length, or a bound on it that is within the limit; and every `stride`-th's tokens."""
    sample = dict(_encode(tasks, range(0, len(tasks), stride), renderer, limits))
    lengths = _token_bounds(tasks, renderer) if stride > 1 else np.full(len(tasks), math.inf)
    if any(len(tokens) > lengths[index] for index, tokens in sample.items()):
        lengths[:] = math.inf  # the tokenizer or the template makes text longer
    for index, tokens in sample.items():
        lengths[index] = len(tokens)
    in_doubt = (lengths > limits.tokens) | np.isinf(lengths)
    in_doubt[np.argsort(lengths)[-_BATCH:]] = True  # a few outliers would loosen the bound on the longest
    in_doubt[::stride] = False
    for index, tokens in _encode(tasks, np.flatnonzero(in_doubt).tolist(), renderer, limits):
        lengths[index] = len(tokens)
    return lengths, sample


def _encode(
    tasks: Sequence[Task], indices: Sequence[int], renderer: Renderer, limits: Limits
) -> Iterator[tuple[int, Tokens]]:
    for start in range(0, len(indices), _BATCH):
        batch = indices[start : start + _BATCH]
        texts = [renderer.render(tasks[n]) if tasks[n].prompt else "" for n in batch]  # or an agent writes it
        for index, tokens in zip(batch, renderer.encode(texts), strict=True):
            if tasks[index].prompt and len(tokens) == 0:
                raise InputError(
                    f"{tasks[index].origin} renders to no tokens. Check the row and the template."
                )
            limits.check_vocabulary(tasks[index], tokens)
            yield index, tokens


def _token_bounds(tasks: Sequence[Task], renderer: Renderer) -> NDArray[np.float64]:
    """An upper bound on each prompt's tokens. It is infinite where none can be given."""
    added: dict[Hashable, float] = {}
    bounds = np.full(len(tasks), float(_JOIN_TOKENS))  # of a task without a prompt
    for index, task in enumerate(tasks):
        prompt, row = task.prompt, task.row
        if isinstance(prompt, str):
            roles, text = None, prompt
        elif all(len(each) == 2 and "content" in each for each in prompt):
            roles = tuple([each["role"] for each in prompt])
            text = "".join([each["content"] for each in prompt])
        else:  # tool calls and the like
            bounds[index] = math.inf
            continue
        if prompt:
            form = roles, str(row.get("tools")), str(row.get("chat_template_kwargs"))
            if form not in added:
                added[form] = _added_tokens(task, renderer)
            bounds[index] = added[form] + (len(text) if text.isascii() else len(text.encode()))
    return bounds


def _added_tokens(task: Task, renderer: Renderer) -> float:
    probes = [each | {"content": _PROBE} for each in task.messages]
    text = renderer.render(replace(task, prompt=_PROBE if isinstance(task.prompt, str) else probes))
    if text.count(_PROBE) != len(probes):
        return math.inf
    return len(renderer.encode([text.replace(_PROBE, "")])[0]) + _JOIN_TOKENS * len(probes)
