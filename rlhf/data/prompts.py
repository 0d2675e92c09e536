"""A file's tasks as prompts that fit the model."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from rlhf.data.chat import Renderer
from rlhf.data.layouts import Columns
from rlhf.data.limits import Limits
from rlhf.episode import Task, Tokens
from rlhf.errors import InputError

_ENCODE_BATCH = 1024


@dataclass(frozen=True, slots=True)
class Prompt:
    task: Task
    token_ids: Tokens


@dataclass(frozen=True)
class PromptSet:
    path: Path
    columns: Columns
    prompts: list[Prompt]
    dropped: int  # rows left out as too long

    def __len__(self) -> int:
        return len(self.prompts)

    @property
    def weighted_parts(self) -> list[tuple[float, list[Prompt]]]:
        return [(1.0, self.prompts)]

    def __str__(self) -> str:
        if self.columns.prompt is None and not self.prompts[0].task.prompt:
            return f"{self.path.name}: {len(self)} tasks for an agent"
        longest = max(len(prompt.token_ids) for prompt in self.prompts)
        source = f" from '{self.columns.prompt}'" if self.columns.prompt else ""
        answer = f"answer from '{self.columns.answer}'" if self.columns.answer else "no answer column"
        dropped = f"; {self.dropped} left out as too long" if self.dropped else ""
        return f"{self.path.name}: {len(self)} prompts of up to {longest} tokens{source}, {answer}{dropped}"

    def fingerprint(self) -> str:
        digest = hashlib.blake2b(digest_size=16)
        for prompt in self.prompts:
            digest.update(prompt.task.id.encode() + prompt.token_ids.tobytes())
        return digest.hexdigest()


@dataclass(frozen=True)
class PromptMix:
    parts: dict[str, tuple[float, PromptSet]]  # by name, with its weight

    @cached_property
    def prompts(self) -> list[Prompt]:
        return [prompt for _, each in self.parts.values() for prompt in each.prompts]

    @property
    def weighted_parts(self) -> list[tuple[float, list[Prompt]]]:
        return [(weight, each.prompts) for weight, each in self.parts.values()]

    def __len__(self) -> int:
        return len(self.prompts)

    def __str__(self) -> str:
        total = sum(weight for weight, _ in self.parts.values())
        lines = [f"{weight / total:.0%} {name}, {each}" for name, (weight, each) in self.parts.items()]
        return f"\n{'':<11}".join(lines)

    def fingerprint(self) -> str:
        return "".join(each.fingerprint() for _, each in self.parts.values())


def encode_prompts(
    path: Path, tasks: list[Task], columns: Columns, renderer: Renderer, limit: Limits
) -> PromptSet:
    prompts: list[Prompt] = []
    for start in range(0, len(tasks), _ENCODE_BATCH):
        batch = tasks[start : start + _ENCODE_BATCH]
        texts = [renderer.render(task) if task.prompt else "" for task in batch]  # or an agent writes it
        prompts += map(Prompt, batch, renderer.encode(texts))
    if empty := next((each for each in prompts if each.task.prompt and len(each.token_ids) == 0), None):
        raise InputError(f"{empty.task.origin} renders to no tokens. Check the row and the chat template.")
    fitting = [prompts[index] for index in limit.select(tasks, [[p.token_ids] for p in prompts], "prompt")]
    return PromptSet(path, columns, fitting, dropped=len(prompts) - len(fitting))
