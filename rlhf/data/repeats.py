"""Tells which rows pose the same task: to report repeats and overlap, and to hold out whole tasks."""

import hashlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rlhf.episode import Task
from rlhf.errors import InputError
from rlhf.images import BadImage, images_in, read_image

Keys = NDArray[np.uint64]


def task_keys(tasks: Sequence[Task]) -> Keys:
    """A hash for each task, which is equal for the same prompt whatever the answer, order or file."""
    digests = b"".join(hashlib.blake2b(_key_text(task).encode(), digest_size=8).digest() for task in tasks)
    return np.frombuffer(digests, "<u8")


def _key_text(task: Task) -> str:
    prompt = task.prompt
    if not prompt or "seed" in task.row:  # the task is in the rest of the row
        return task.id
    if isinstance(prompt, str):
        return prompt.strip()
    try:
        images = [read_image(each)[0].hash for each in images_in(prompt)]
    except BadImage as error:
        raise InputError(f"{task.origin}: {error}.") from None
    return "\0".join([*(each.get("content", "").strip() for each in prompt), *images])


def describe_repeats(tasks: Sequence[Task], keys: Keys, has_replies: bool = False) -> list[str]:
    """Notes on the rows that repeat a prompt. Rows with replies count only if they are wholly equal."""
    if has_replies:
        keys = np.array([int(task.id, 16) for task in tasks], np.uint64)
    _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
    repeats = np.flatnonzero(firsts[groups] != np.arange(len(tasks))).tolist()
    conflicts = [n for n in repeats if str(tasks[n].answer) != str(tasks[firsts[groups[n]]].answer)]
    findings = {
        f"rows repeat a {'row' if has_replies else 'prompt'} and are kept": repeats,
        "of them give another answer": conflicts,
    }
    return [
        f"{len(found)} {what}, first {tasks[found[0]].origin} (see {tasks[firsts[groups[found[0]]]].origin})"
        for what, found in findings.items()
        if found
    ]


def _describe_overlap(
    tasks: Sequence[Task], keys: Keys, training: Sequence[Task], trained: Keys
) -> list[str]:
    if not len(shared := np.flatnonzero(np.isin(keys, trained))):
        return []
    twin = training[int(np.argmax(trained == keys[shared[0]]))]
    return [
        f"{len(shared)} of {len(tasks)} prompts are also trained on, "
        f"first {tasks[shared[0]].origin} (see {twin.origin})"
    ]


def describe_sets(training: Sequence[Task], sets: dict[str, list[Task]], has_replies: bool) -> list[str]:
    """Notes on repeated tasks in each set, and on evaluation tasks that are also trained on."""
    trained = task_keys(training)
    lines = [f"train: {line}" for line in describe_repeats(training, trained, has_replies)]
    for name, tasks in sets.items():
        keys = task_keys(tasks)
        found = describe_repeats(tasks, keys, has_replies) + _describe_overlap(tasks, keys, training, trained)
        lines += [f"eval {name}: {line}" for line in found]
    return lines
