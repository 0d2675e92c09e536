"""A large data set is tokenised as it is used. An even sample of its rows stands for it at the start."""

import hashlib
from collections.abc import Iterable

from rlhf.data.chat import Renderer
from rlhf.episode import Task

SAMPLE = 2048  # rows, spread over the set, that are tokenised at once


def sample_stride(count: int) -> int:
    """How far apart the sampled rows are. It is 1 for a small set."""
    return -(-count // SAMPLE)


def fingerprint_of(sample: Iterable[tuple[Task, bytes]], all_tasks: list[Task], renderer: Renderer) -> str:
    """A hash of the sampled rows' ids and tokens.

    A large set also gives `all_tasks`. Their ids, the template and the vocabulary then stand in for the
    tokens of the rows outside the sample.
    """
    digest = hashlib.blake2b(digest_size=16)
    for task, tokens in sample:
        digest.update(task.id.encode() + tokens)
    if all_tasks:
        digest.update("".join([task.id for task in all_tasks]).encode())
        vocabulary = sorted(renderer.tokenizer.get_vocab().items())
        digest.update(ascii((renderer.template, renderer.template_kwargs, vocabulary)).encode())
    return digest.hexdigest()
