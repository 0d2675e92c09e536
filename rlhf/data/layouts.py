"""Finds the prompt and the answer among a file's columns, and turns its rows into tasks."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from rlhf.data.columns import Table, cell, checked_message
from rlhf.data.readers import Row, without_nulls
from rlhf.episode import Message, Task
from rlhf.errors import InputError

# The first that a file has is taken. `instruction` precedes `input`, which is only its attachment.
PROMPT_COLUMNS = ("prompt", "messages", "question", "problem", "instruction", "query", "input")
ANSWER_COLUMNS = ("answer", "ground_truth", "solution", "reward_model.ground_truth")
SOURCE_COLUMNS = ("data_source", "datasource")


@dataclass(frozen=True)
class Columns:
    prompt: str | None
    answer: str | None
    source: str | None

    @classmethod
    def of(cls, table: Table, prompt_key: str | None, answer_key: str | None) -> "Columns":
        return cls(
            table.find(PROMPT_COLUMNS, prompt_key, "data.prompt_key"),
            table.find(ANSWER_COLUMNS, answer_key, "data.answer_key"),
            table.find(SOURCE_COLUMNS),
        )


def read_tasks(
    table: Table,
    prompt_key: str | None = None,
    answer_key: str | None = None,
    source: str | None = None,
    needs_prompt: Callable[[str], bool] = lambda source: True,
) -> tuple[list[Task], Columns]:
    """`source` is for rows that name none. Some agents write the prompt of their source's tasks."""
    columns, tasks = Columns.of(table, prompt_key, answer_key), []
    for origin, row in table.rows:
        own_source = str(cell(row, columns.source) or source or table.path.stem)
        if columns.prompt is None and needs_prompt(own_source):
            raise InputError(
                f"{table.path} has no prompt column among {table.names}. Name it with data.prompt_key."
            )
        has_prompt = cell(row, columns.prompt) is not None or needs_prompt(own_source)
        prompt = read_prompt(row, origin, str(columns.prompt)) if has_prompt else ""
        answer = cell(row, columns.answer)
        if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
            # A whole conversation: its last turn is what the policy should have said.
            reference = prompt.pop().get("content")
            answer = reference if answer is None else answer
            if not prompt:
                raise InputError(
                    f"{origin}: '{columns.prompt}' has no message before the assistant's. Add one."
                )
        task = make_task(row, origin, prompt, answer, own_source)
        # The same seed is another task in another environment.
        tasks.append(replace(task, id=_digest(f"{source} {task.id}")) if source else task)
    return tasks, columns


def read_prompt(row: Row, origin: str, column: str) -> str | list[Message]:
    prompt = cell(row, column)
    if isinstance(prompt, list) and prompt:
        return [checked_message(message, origin) for message in prompt]
    if not isinstance(prompt, str) or not prompt.strip():
        raise InputError(
            f"{origin}: '{column}' should be text or a list of messages, not {prompt!r:.60}. "
            "Fix or remove the row."
        )
    return (
        f"{prompt}\n{cell(row, 'input')}"
        if column.lower() == "instruction" and cell(row, "input")
        else prompt
    )


def make_task(row: Row, origin: str, prompt: str | list[Message], answer: Any, source: Any) -> Task:
    content = json.dumps(without_nulls(row), sort_keys=True, default=str)
    return Task(_digest(content), prompt, answer, str(source), row, origin)


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
