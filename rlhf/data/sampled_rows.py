"""A large data set is tokenised as it is used. An even sample of its rows stands for it at the start."""

import hashlib
from collections.abc import Iterable

from rlhf.data.chat import Renderer
from rlhf.episode import Task

SAMPLE = 2048  # rows, spread over the set, that are tokenised at once


def sample_stride(count: int) -> int:
    """How far apart the sampled rows are. It is 1 for a small set."""
    return -(-count // SAMPLE)


def fingerprint_of(sample: Iterable[tuple[Task, bytes]], others: list[Task], renderer: Renderer) -> str:
    """A hash of the sampled rows' tokens. With `others`, also of all that their tokens follow from."""
    digest = hashlib.blake2b(digest_size=16)
    for task, tokens in sample:
        digest.update(task.id.encode() + tokens)
    if others:
        digest.update("".join([task.id for task in others]).encode())
        vocabulary = sorted(renderer.tokenizer.get_vocab().items())
        digest.update(ascii((renderer.template, renderer.template_kwargs, vocabulary)).encode())
    return digest.hexdigest()
