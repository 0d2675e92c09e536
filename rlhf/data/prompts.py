"""A file's tasks as prompts that fit the model, and the order in which training takes them."""

import hashlib
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rlhf.data.chat import Renderer
from rlhf.data.layouts import Columns, read_tasks
from rlhf.episode import Task, Tokens
from rlhf.errors import InputError
from rlhf.recipe.schema import DataSettings

_ENCODE_BATCH = 1024


@dataclass(frozen=True, slots=True)
class Prompt:
    task: Task
    token_ids: Tokens


@dataclass(frozen=True)
class LengthLimit:
    tokens: int
    reason: str  # where the limit comes from, and how to raise it


@dataclass(frozen=True)
class PromptSet:
    path: Path
    columns: Columns
    prompts: list[Prompt]
    dropped: int  # rows left out as too long

    def fingerprint(self) -> str:
        digest = hashlib.blake2b(digest_size=16)
        for prompt in self.prompts:
            digest.update(prompt.task.id.encode() + prompt.token_ids.tobytes())
        return digest.hexdigest()

    def take(self, position: int, count: int, shuffle_seed: int | None) -> dict[int, Prompt]:
        """The next prompts of an endless run of passes, keyed by position. A resume needs only that."""
        taken, size = {}, len(self.prompts)
        for index in range(position, position + count):
            lap, offset = divmod(index, size)
            taken[index] = self.prompts[
                offset if shuffle_seed is None else _order(size, shuffle_seed, lap)[offset]
            ]
        return taken


@lru_cache(maxsize=2)
def _order(size: int, seed: int, lap: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, lap]).permutation(size)


def load_prompts(
    path: Path, settings: DataSettings, renderer: Renderer, limit: LengthLimit, first: int | None = None
) -> PromptSet:
    tasks, columns = read_tasks(path, settings.prompt_key, settings.answer_key)
    tasks = tasks[:first]
    prompts: list[Prompt] = []
    for start in range(0, len(tasks), _ENCODE_BATCH):
        batch = tasks[start : start + _ENCODE_BATCH]
        prompts += map(Prompt, batch, renderer.encode(batch))
    if empty := next((prompt for prompt in prompts if len(prompt.token_ids) == 0), None):
        raise InputError(f"{empty.task.origin} renders to no tokens. Check the row and the chat template.")
    too_long = [prompt for prompt in prompts if len(prompt.token_ids) > limit.tokens]
    if too_long and (settings.overlong == "error" or len(too_long) == len(prompts)):
        way_out = ", or leave such rows out with data.overlong=drop" if len(too_long) < len(prompts) else ""
        raise InputError(
            f"The prompt in {too_long[0].task.origin} is too long: {len(too_long[0].token_ids)} tokens, "
            f"where {limit.tokens} fit ({len(too_long)} of {len(prompts)} rows are over). "
            f"{limit.reason}{way_out}."
        )
    fitting = [prompt for prompt in prompts if len(prompt.token_ids) <= limit.tokens]
    return PromptSet(path, columns, fitting, dropped=len(too_long))
