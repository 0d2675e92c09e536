"""Finds the prompt and the answer among a file's columns, and turns its rows into tasks."""

import hashlib
import json
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from rlhf.data.columns import (
    ANSWER_COLUMNS,
    PAIR_COLUMNS,
    PROMPT_COLUMNS,
    REPLY_COLUMNS,
    SHORT_ANSWER_COLUMNS,
    SOURCE_COLUMNS,
    Table,
    cell,
    holder_of,
)
from rlhf.data.image_columns import RowImages
from rlhf.data.last_turns import are_prefills, describe_last_turns
from rlhf.data.messages import from_transcript, is_transcript, read_messages, with_context
from rlhf.data.rows import Row, without_nulls
from rlhf.data.sides import read_reply, separate
from rlhf.episode import Message, Task
from rlhf.errors import InputError

VERDICTS = {"true": True, "1": True, "false": False, "0": False}
SWIFT_REJECTED = ("rejected_response", "rejected_messages")
_CANONICAL = json.JSONEncoder(sort_keys=True, default=str, check_circular=False)


@dataclass(frozen=True)
class Columns:
    """Which of a table's columns hold the prompt, the answer, the source and a pair."""

    prompt: str | None
    answer: str | None
    source: str | None
    attachment: str | None  # Alpaca's `input`
    pair: tuple[str, ...]  # chosen and rejected, or neither
    verdict: str | None  # says whether the row's reply is a good one
    context: tuple[str, ...]  # what goes before the prompt
    has_last_turns: bool = False  # that stand in for answers

    @classmethod
    def of(cls, table: Table) -> "Columns":
        """Finds the prompt's and the answer's columns."""
        prompt = table.find(PROMPT_COLUMNS, "prompt_key")
        label = table.find(["kto_tag", "label"])
        pair = tuple(filter(None, (table.find([side], f"{side}_key") for side in PAIR_COLUMNS)))
        pair = pair if len(pair) == 2 else _swift_pair(table, prompt)
        first_label = _first_label(table, label)
        is_judged = table.find(["completion"]) and first_label in VERDICTS
        # Beside other replies, 0 and 1 are more often classes than verdicts.
        is_true_or_false = first_label in ("true", "false") and not pair
        has_verdicts = is_judged or (is_true_or_false and not _label_is_the_answer(table, prompt, label))
        replies = () if is_judged else REPLY_COLUMNS
        answers = [name for name in (*ANSWER_COLUMNS, *replies) if not (is_judged and name == "label")]
        return cls(
            prompt,
            table.find(answers, "answer_key"),
            table.find(SOURCE_COLUMNS, "source_key"),
            table.find(["input"]) if prompt and prompt.strip().lower() == "instruction" else None,
            pair,
            label if has_verdicts else None,
            tuple(name for name in ("system", "history") if name in table.names),
        )

    def __str__(self) -> str:
        prompt = " and ".join(f"'{name}'" for name in (self.prompt, self.attachment) if name)
        shared = "what {!r} and {!r} share".format(*self.pair) if self.pair else "no column"
        otherwise = "answer from the last turn" if self.has_last_turns else "no answer column"
        answer = f"answer from '{self.answer}'" if self.answer else otherwise
        context = f" after {' and '.join(map(repr, self.context))}" if self.context else ""
        source = f", source from '{self.source}'" if self.source else ""
        return f"from {prompt or shared}{context}, {answer}{source}"


def _first_label(table: Table, column: str | None) -> str | None:
    """The first value that a row has there, as text in lower case."""
    values = (cell(row, column) for _, row in table.rows) if column else ()
    return next((str(value).lower() for value in values if value is not None), None)


def _label_is_the_answer(table: Table, prompt: str | None, label: str | None) -> bool:
    """The recipe says so, or the rows are questions with an answer, whose label is a yes or a no."""
    answer = table.find(["answer", "solution"])
    reply_is_an_answer = answer is not None and answer == table.find(REPLY_COLUMNS)
    is_conversation = prompt == table.find(["messages", "conversations"])
    return table.settings.answer_key == label or (reply_is_an_answer and not is_conversation)


def _swift_pair(table: Table, prompt: str | None) -> tuple[str, ...]:
    """In ms-swift's layout the chosen reply is the ordinary one."""
    rejected = table.find(SWIFT_REJECTED)
    conversation = prompt if prompt == table.find(["messages"]) else None
    chosen = table.find(["chosen_response", "response"]) or conversation
    if not (chosen and rejected) or any(cell(row, rejected) in (None, "") for _, row in table.rows):
        return ()
    return chosen, rejected


def read_tasks(
    table: Table,
    source: str | None = None,
    needs_prompt: Callable[[str], bool] = lambda source: True,
    chats: bool = True,
    can_continue: bool = True,
) -> tuple[list[Task], Columns]:
    """Turns a table's rows into tasks, and returns them with the columns that were used.

    `source` is for rows that name none.
    `needs_prompt` is false for a source whose agent writes the prompts itself.
    `chats` is false where no chat template is in use, so that a transcript stays text.
    `can_continue` is false for agents, which cannot continue an unfinished turn.
    """
    columns = Columns.of(table)
    if columns.prompt is None and not columns.pair:
        columns = replace(columns, prompt=table.find(["text"]))
    needs_prompt = cache(needs_prompt)
    usual_source = source or table.name
    _unify_answers(table, columns.answer)
    is_short = columns.answer == table.find(SHORT_ANSWER_COLUMNS) and not table.settings.answer_key
    worked = table.find(["solution"]) if is_short else None  # for the rows that lack the short one
    images = RowImages(table)
    tasks: list[Task] = []
    for origin, row in table.rows:
        own_source = str(cell(row, columns.source) or usual_source)
        prompt: str | list[Message] = ""
        if needs_prompt(own_source) or cell(row, columns.prompt) is not None:
            prompt = _prompt_of(table, row, origin, columns)
        if chats and is_transcript(prompt):
            prompt = from_transcript(str(prompt))
        answer = read_answer(row, origin, columns.answer)
        answer = read_answer(row, origin, worked) if answer is None else answer
        task = make_task(row, origin, prompt, answer, own_source, source, table.settings.system_prompt)
        tasks.append(images.shown_in(task))
    if ending := [index for index, task in enumerate(tasks) if task.prefill is not None]:
        turns = [(tasks[index].messages[-1], tasks[index].answer) for index in ending]
        continued = can_continue and are_prefills(table, columns.prompt, turns)
        table.notes.append(describe_last_turns(table.path.name, len(ending), continued))
        columns = replace(columns, has_last_turns=not continued)
        for index in ending:
            task = tasks[index]
            if len(messages := task.messages) == 1:
                raise InputError(f"{task.origin} has no message before the assistant's. Add one.")
            if not continued:  # a whole conversation: its last turn is what the policy should have said
                answer = messages[-1].get("content") if task.answer is None else task.answer
                tasks[index] = replace(task, prompt=messages[:-1], answer=answer)
    if columns.answer and (bare := [task.origin for task in tasks if task.answer in (None, "")]):
        table.notes.append(f"{table.path.name}: {len(bare)} rows have no answer, first {bare[0]}")
    return tasks, columns


def _prompt_of(table: Table, row: Row, origin: str, columns: Columns) -> str | list[Message]:
    if columns.prompt is not None:
        return read_prompt(row, origin, columns)
    if not columns.pair:
        raise InputError(
            f"{table.path} has no prompt column among {table.names}. Name it with data.prompt_key."
        )
    if shared := separate(None, [read_reply(row, origin, side) for side in columns.pair])[0]:
        return shared
    raise InputError(f"{origin}: the two replies share no opening that could be the prompt. Add a 'prompt'.")


def read_prompt(row: Row, origin: str, columns: Columns) -> str | list[Message]:
    """A row's prompt, as text or as messages. An empty one is refused."""
    prompt = read_messages(cell(row, columns.prompt), origin)
    if not prompt or not isinstance(prompt, str | list) or (isinstance(prompt, str) and prompt.isspace()):
        found = "but is empty" if prompt is None else f"not {prompt!r:.60}"
        raise InputError(
            f"{origin}: '{columns.prompt}' should be text or a list of messages, {found}. "
            "Fix or remove the row."
        )
    attachment = cell(row, columns.attachment)
    return prompt if attachment in (None, "") or isinstance(prompt, list) else f"{prompt}\n{attachment}"


def read_answer(row: Row, origin: str, column: str | None) -> Any:
    """A row's reference answer. Of a conversation, that is its last reply."""
    match answer := cell(row, column):
        case str():
            return answer
        case float() if math.isnan(answer):  # pandas' empty cell
            return None
        case [*_, {"role": "assistant"}]:
            return read_messages(answer, origin)[-1].get("content")
    return answer


def _unify_answers(table: Table, column: str | None) -> None:
    """Among answers that are text, 7 is "7": a reward written for one type would fail on the other."""
    kinds = {type(cell(row, column)) for _, row in table.rows}
    if column is None or str not in kinds or not kinds & {int, float}:
        return
    numeric = [
        row for _, row in table.rows if type(value := cell(row, column)) in (int, float) and value == value
    ]
    for row in numeric:
        holder, key = holder_of(row, column)
        holder[key] = str(holder[key])
    if numeric:
        table.notes.append(
            f"{table.path.name}: {len(numeric)} numbers in '{column}' became text, as the rest are"
        )


def make_task(
    row: Row,
    origin: str,
    prompt: str | list[Message],
    answer: Any,
    source: str,
    salt: str | None = None,
    system: str | None = None,
) -> Task:
    """Makes a task whose id is a hash of its row. A `salt` tells equal seeds of two environments apart."""
    content = _CANONICAL.encode(row)
    digest = _digest(_CANONICAL.encode(without_nulls(row)) if ": null" in content else content)
    prompt = with_context(prompt, row, origin, system)
    return Task(_digest(f"{salt} {digest}") if salt else digest, prompt, answer, source, row, origin, system)


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
