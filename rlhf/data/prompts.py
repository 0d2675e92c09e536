"""A file's tasks as prompts that fit the model. In a large set, most are tokenised when first used."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from rlhf.data.chat import Renderer
from rlhf.data.layouts import Columns
from rlhf.data.lengths import measure_prompts
from rlhf.data.limits import Limits
from rlhf.data.sampled_rows import fingerprint_of, sample_stride
from rlhf.episode import Task, Tokens
from rlhf.errors import InputError


class Prompt:
    """A task with its prompt's token ids, which may be computed when first used."""

    __slots__ = ("_tokens", "task")

    def __init__(self, task: Task, token_ids: Tokens | Callable[[Task], Tokens]) -> None:
        self.task = task
        self._tokens = token_ids

    @property
    def token_ids(self) -> Tokens:
        if callable(self._tokens):
            self._tokens = self._tokens(self.task)
        return self._tokens


@dataclass(frozen=True)
class PromptSet:
    """The prompts of one data set that fit the model."""

    path: Path
    columns: Columns
    prompts: list[Prompt]
    dropped: int  # rows left out as too long
    longest: int  # tokens; in a large set, a bound
    renderer: Renderer

    def __len__(self) -> int:
        return len(self.prompts)

    @property
    def weighted_parts(self) -> list[tuple[float, list[Prompt]]]:
        return [(1.0, self.prompts)]

    @property
    def sample(self) -> list[Prompt]:
        """Prompts spread evenly over the set, for statistics. In a small set, these are all."""
        return self.prompts[:: sample_stride(len(self))]

    def __str__(self) -> str:
        if not any(prompt.task.prompt for prompt in self.prompts):
            return f"{self.path.name}: {len(self)} tasks for an agent"
        size = f"{'up to' if sample_stride(len(self)) == 1 else 'no more than'} {self.longest} tokens"
        dropped = f"; {self.dropped} left out as too long" if self.dropped else ""
        remark = self.renderer.remark_if_templated(each.task for each in self.sample)
        return f"{self.path.name}: {len(self)} prompts of {size} {self.columns}{dropped}{remark}"

    def fingerprint(self) -> str:
        """A hash of the prompts, by which a resume notices changed data."""
        sample = ((prompt.task, prompt.token_ids.tobytes()) for prompt in self.sample)
        all_tasks = [prompt.task for prompt in self.prompts] if sample_stride(len(self)) > 1 else []
        return fingerprint_of(sample, all_tasks, self.renderer)


@dataclass(frozen=True)
class PromptMix:
    """Several sets of prompts, each with its weight in training."""

    parts: dict[str, tuple[float, PromptSet]]  # by name, with its weight

    @cached_property
    def prompts(self) -> list[Prompt]:
        return [prompt for _, each in self.parts.values() for prompt in each.prompts]

    @property
    def weighted_parts(self) -> list[tuple[float, list[Prompt]]]:
        return [(weight, each.prompts) for weight, each in self.parts.values()]

    @property
    def sample(self) -> list[Prompt]:
        return [prompt for _, each in self.parts.values() for prompt in each.sample]

    @property
    def longest(self) -> int:
        return max(each.longest for _, each in self.parts.values())

    def __len__(self) -> int:
        return len(self.prompts)

    def __str__(self) -> str:
        total = sum(weight for weight, _ in self.parts.values())
        lines = [f"{weight / total:.0%} {name}, {each}" for name, (weight, each) in self.parts.items()]
        return f"\n{'':<11}".join(lines)

    def fingerprint(self) -> str:
        """The fingerprints of all its sets, joined."""
        return "".join(each.fingerprint() for _, each in self.parts.values())


def encode_prompts(
    path: Path, tasks: list[Task], columns: Columns, renderer: Renderer, limits: Limits
) -> PromptSet:
    """Makes a prompt set of the tasks that fit the length limits."""
    lengths, sample = measure_prompts(tasks, renderer, limits, sample_stride(len(tasks)))
    fitting = limits.fitting(tasks, lengths, "prompt")
    longest = int(np.max(lengths[fitting]))

    def encode(task: Task) -> Tokens:
        (tokens,) = renderer.encode([renderer.render(task) if task.prompt else ""])
        limits.check_vocabulary(task, tokens)
        if len(tokens) > longest:
            raise InputError(
                f"The prompt in {task.origin} is too long: the template or tokenizer makes {len(tokens)} "
                f"tokens of it, more than it has bytes, where {longest} were planned for. Remove the row."
            )
        return tokens

    prompts = [Prompt(tasks[index], sample.get(index, encode)) for index in fitting]
    return PromptSet(path, columns, prompts, len(tasks) - len(prompts), longest, renderer)
