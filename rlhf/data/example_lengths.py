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


def measure_doubtful(
    demonstrations: list[Demonstration], measure: Callable[[int], int], limit: float, closer: str | None
) -> None:
    """Calls `measure` on a sample, and on each row that may be too long or a tie.

    `measure` gives the tokens of the row at an index. `closer` is the template's end of reasoning.
    """
    count = len(demonstrations)
    lengths = {index: measure(index) for index in range(0, count, sample_stride(count))}
    if len(lengths) == count:
        return
    forms, sizes = zip(*(_form_and_bytes(each, closer) for each in demonstrations), strict=True)
    shortest = {forms[index]: lengths[index] for index in sorted(lengths, key=lambda n: -lengths[n])}
    for index, form in enumerate(forms):
        if form not in shortest:
            shortest[form] = lengths[index] = measure(index)
    bounds = np.array(sizes) + [shortest[form] for form in forms]
    if any(length > bounds[index] for index, length in lengths.items()):
        bounds[:] = math.inf  # the tokenizer or the template makes text longer
    waits = (bounds <= limit) & np.isfinite(bounds)
    waits[[*lengths, *np.argsort(np.where(waits, bounds, 0))[-_LARGEST:]]] = False
    for index in np.flatnonzero(~waits).tolist():
        if index not in lengths:
            measure(index)


def _form_and_bytes(demonstration: Demonstration, closer: str | None) -> tuple[Hashable, float]:
    """The bytes are infinite where there is no telling."""
    task, replies = demonstration.task, demonstration.replies
    messages = [*task.messages, *(turn for reply in replies for turn in reply)]
    if not all(len(each) == 2 and "content" in each for each in messages):  # tool calls and the like
        return None, math.inf
    if replies[1:] and _may_be_tie(replies, closer):
        return None, math.inf
    roles, text = tuple([each["role"] for each in messages]), "".join([each["content"] for each in messages])
    options = str(task.row.get("tools")), str(task.row.get("chat_template_kwargs"))
    form = roles, isinstance(task.prompt, str), demonstration.is_bare_text, options
    return form, float(len(text) if text.isascii() else len(text.encode()))


def _may_be_tie(replies: list[list[Message]], closer: str | None) -> bool:
    """A template may trim spaces, and drop reasoning."""
    chosen, rejected = ("".join([turn["content"] for turn in each]) for each in replies)
    has_reasoning = closer is not None and (closer in chosen or closer in rejected)
    return has_reasoning or chosen.split() == rejected.split()
