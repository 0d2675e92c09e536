"""Finds the rows of a large offline set that can wait to be tokenised until a step takes them.

A token covers at least one byte, and the template adds much the same to all rows of one form: the same roles,
tools and options. So a row is no longer than its bytes, plus the whole of any other row of its form.
"""

import math
from collections.abc import Callable, Hashable

import numpy as np

from rlhf.data.replies import Demonstration
from rlhf.data.sampled_rows import sample_stride
from rlhf.episode import Message

_LARGEST = 256  # rows that are measured for their size alone, since the longest is probably among them


def measure_up_front(
    demonstrations: list[Demonstration],
    measure: Callable[[int], int],
    limit: float,
    reasoning_closer: str | None,
) -> None:
    """Calls `measure` on each row that cannot wait: a sample, the largest, and any that may be left out.

    `measure` tokenises the row at an index, and returns its length.
    """
    count = len(demonstrations)
    lengths = {index: measure(index) for index in range(0, count, sample_stride(count))}
    if len(lengths) == count:
        return
    forms, sizes = zip(*(_form_and_bytes(each, reasoning_closer) for each in demonstrations), strict=True)
    shortest: dict[Hashable, int] = {}  # by form, among the measured rows
    for index, length in lengths.items():
        shortest[forms[index]] = min(length, shortest.get(forms[index], length))
    for index, form in enumerate(forms):
        if form not in shortest:
            shortest[form] = lengths[index] = measure(index)
    bounds = np.array(sizes) + [shortest[form] for form in forms]
    if any(length > bounds[index] for index, length in lengths.items()):
        bounds[:] = math.inf  # the tokenizer or the template makes text longer
    can_wait = (bounds <= limit) & np.isfinite(bounds)
    largest = np.argsort(np.where(can_wait, bounds, 0))[-_LARGEST:]
    can_wait[largest] = False
    for index in np.flatnonzero(~can_wait).tolist():
        if index not in lengths:
            measure(index)


def _form_and_bytes(demonstration: Demonstration, reasoning_closer: str | None) -> tuple[Hashable, float]:
    """A row's form, and the bytes of its text. They are infinite for a row that must be measured anyway."""
    task, replies = demonstration.task, demonstration.replies
    messages = [*task.messages, *(turn for reply in replies for turn in reply)]
    if not all(len(each) == 2 and "content" in each for each in messages):  # tool calls, images and the like
        return None, math.inf
    if len(replies) == 2 and _may_be_tie(replies, reasoning_closer):
        return None, math.inf
    roles = tuple([each["role"] for each in messages])
    options = str(task.row.get("tools")), str(task.row.get("chat_template_kwargs"))
    form = roles, isinstance(task.prompt, str), demonstration.is_bare_text, options
    text = "".join([each["content"] for each in messages])
    return form, float(len(text) if text.isascii() else len(text.encode()))


def _may_be_tie(replies: list[list[Message]], reasoning_closer: str | None) -> bool:
    """Whether both sides could give the same tokens, since a template may trim spaces and drop reasoning."""
    chosen, rejected = ("".join([turn["content"] for turn in each]) for each in replies)
    if reasoning_closer is not None and (reasoning_closer in chosen or reasoning_closer in rejected):
        return True
    return chosen.split() == rejected.split()
