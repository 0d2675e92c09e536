"""Finds the prompt and the answer among a file's columns, and turns its rows into tasks."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlhf.data.readers import Row, read_rows, without_nulls
from rlhf.episode import Message, Task
from rlhf.errors import InputError, suggest

# The first that a file has is taken. `instruction` precedes `input`, which is only its attachment.
PROMPT_COLUMNS = ("prompt", "messages", "question", "problem", "instruction", "query", "input")
ANSWER_COLUMNS = ("answer", "ground_truth", "solution", "reward_model.ground_truth")
SOURCE_COLUMNS = ("data_source", "datasource")
MEDIA_COLUMNS = ("image", "images", "video", "videos", "audio")
ROLES = ("system", "developer", "user", "assistant", "tool")


@dataclass(frozen=True)
class Columns:
    prompt: str
    answer: str | None
    source: str | None


def read_tasks(
    path: Path, prompt_key: str | None = None, answer_key: str | None = None
) -> tuple[list[Task], Columns]:
    rows = list(read_rows(path))
    if not rows:
        raise InputError(f"{path} has no rows.")
    names = _column_names(row for _, row in rows)
    if media := _first_present(MEDIA_COLUMNS, names):
        raise InputError(f"{path} has the column '{media}', and only text is supported. Remove it.")
    for setting, key in (("prompt_key", prompt_key), ("answer_key", answer_key)):
        if key is not None and not _first_present([key], names):
            raise InputError(f"data.{setting}: {path} has no column '{key}'. {suggest(key, names)}")
    prompt = _first_present([prompt_key] if prompt_key else PROMPT_COLUMNS, names)
    if prompt is None:
        raise InputError(f"{path} has no prompt column among {names}. Name it with data.prompt_key.")
    answer = _first_present([answer_key] if answer_key else ANSWER_COLUMNS, names)
    columns = Columns(prompt, answer, _first_present(SOURCE_COLUMNS, names))
    return [_make_task(row, origin, columns, path.stem) for origin, row in rows], columns


def _column_names(rows: Iterable[Row]) -> list[str]:
    """Every column that holds a value in some row, and the fields of struct columns as `column.field`."""
    names: dict[str, None] = {}
    for row in rows:
        for name, value in row.items():
            if value is not None and value != []:
                names[name] = None
            if isinstance(value, dict):
                names.update(dict.fromkeys(f"{name}.{field}" for field in value))
    return list(names)


def _first_present(wanted: Iterable[str], names: list[str]) -> str | None:
    spellings = {name.strip().lower(): name for name in names} | {name: name for name in names}
    found = (spellings.get(name) or spellings.get(name.lower()) for name in wanted)
    return next((name for name in found if name), None)


def _cell(row: Row, column: str | None) -> Any:
    if column is None or column in row:
        return row.get(column or "")
    struct, _, field = column.partition(".")
    if field:
        return row[struct].get(field) if isinstance(row.get(struct), dict) else None
    return row.get(_first_present([column], list(row)) or "")


def _make_task(row: Row, origin: str, columns: Columns, default_source: str) -> Task:
    prompt, answer = _cell(row, columns.prompt), _cell(row, columns.answer)
    if isinstance(prompt, list) and prompt:
        prompt = [_checked_message(message, origin) for message in prompt]
        if prompt[-1]["role"] == "assistant":
            # A whole conversation: its last turn is what the policy should have said.
            reference = prompt.pop().get("content")
            answer = reference if answer is None else answer
    if not isinstance(prompt, str | list) or not (prompt.strip() if isinstance(prompt, str) else prompt):
        raise InputError(
            f"{origin}: '{columns.prompt}' should be text or a list of messages, not {prompt!r:.60}. "
            "Fix or remove the row."
        )
    if isinstance(prompt, str) and columns.prompt.lower() == "instruction" and _cell(row, "input"):
        prompt += f"\n{_cell(row, 'input')}"
    content = json.dumps(without_nulls(row), sort_keys=True, default=str)
    return Task(
        id=hashlib.blake2b(content.encode(), digest_size=8).hexdigest(),
        prompt=prompt,
        answer=answer,
        source=str(_cell(row, columns.source) or default_source),
        row=row,
        origin=origin,
    )


def _checked_message(message: Any, origin: str) -> Message:
    if not isinstance(message, dict) or message.get("role") not in ROLES:
        raise InputError(f"{origin}: each message needs a 'role' out of {ROLES}, unlike {message!r:.80}.")
    if not isinstance(message.get("content"), str) and not message.get("tool_calls"):
        raise InputError(f"{origin}: each message needs text as its 'content', unlike {message!r:.80}.")
    return without_nulls(message)
