"""Finds the replies that the offline stages learn from: one to imitate, or a chosen and a rejected one."""

import math
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace

from rlhf.data.columns import REPLY_COLUMNS, Table, cell
from rlhf.data.image_columns import RowImages
from rlhf.data.last_turns import mostly_finished
from rlhf.data.layouts import VERDICTS, Columns, make_task, read_answer, read_prompt
from rlhf.data.messages import ASSISTANT_MARK, from_transcript, is_trained, is_transcript, read_messages
from rlhf.data.rows import Row
from rlhf.data.sides import read_reply, separate
from rlhf.episode import Message, Task
from rlhf.errors import InputError
from rlhf.images import images_in

_SAMPLE_ROWS = 200


@dataclass(frozen=True)
class Demonstration:
    """A row's prompt with its reply, or with a pair of replies. The assistant's turns are actions."""

    task: Task  # its prompt is "" for plain text
    replies: list[list[Message]]
    margin: float
    is_bare_text: bool  # the row does not say where a prompt ends


def reply_columns(table: Table) -> list[str]:
    """Two for pairs, one for a reply, a whole conversation or plain text, and none for bare prompts."""
    columns = Columns.of(table)
    if columns.pair:
        return list(columns.pair)
    if _is_conversation(table, columns.prompt):
        return [_continuation_column(table, str(columns.prompt)) or str(columns.prompt)]
    column = table.find(REPLY_COLUMNS, "answer_key") if columns.prompt else table.find(["text"])
    if column is None and _is_conversation(table, table.find(["messages"])):
        column = table.find(["messages"])  # beside a column that repeats its first turn
    return [column] if column else []


def _continuation_column(table: Table, prompt: str) -> str | None:
    """The reply that continues the assistant's last turn. A column that repeats its answer is none."""
    usual = ["completion", *(["response", "output"] if prompt.lower() == "prompt" else [])]
    if (column := table.find(usual)) is None or table.settings.last_turn is not None:
        return column if table.settings.last_turn == "continue" else None
    texts = []
    for origin, row in table.rows[:_SAMPLE_ROWS]:
        match read_messages(cell(row, prompt), origin):
            case [*_, {"role": "assistant", "content": text}] if cell(row, column) not in (None, ""):
                texts.append((text, read_reply(row, origin, column)[-1].get("content")))
    return None if mostly_finished(texts) else column


def _is_conversation(table: Table, column: str | None) -> bool:
    origin, row = table.rows[0]
    match read_messages(cell(row, column), origin):
        case [*_, {"role": "assistant"}]:
            return True
    return False


def read_demonstrations(
    table: Table, chats: bool = True, keeps_bad: bool = False
) -> tuple[list[Demonstration], dict[str, int]]:
    """Reads each row's replies, and counts the rows that were left out, by reason.

    Unless `chats`, a transcript stays text. `keeps_bad` keeps the rows that are labelled false.
    """
    columns = Columns.of(table)
    sides = reply_columns(table)
    if not sides:
        raise InputError(
            f"{table.path} has no replies among its columns {table.names}. Give 'messages' that end with the "
            "assistant, 'prompt' and 'completion', 'chosen' and 'rejected', or 'text'."
        )
    has_prompt = columns.prompt is not None and columns.prompt not in sides
    images = RowImages(table)
    demonstrations = []
    left_out = Counter[str]()
    label = None if columns.verdict or columns.pair or keeps_bad else table.find(["label"])
    if label not in (None, *sides) and {str(cell(row, label)) for _, row in table.rows} == {"0", "1"}:
        table.notes.append(
            f"{table.path.name}: all rows are imitated; a '{label}' of false, not 0, leaves one out"
        )
    for origin, row in table.rows:
        if columns.verdict and not keeps_bad and not _is_good(row, origin, columns.verdict):
            left_out[f"bad examples by their '{columns.verdict}'"] += 1
            continue
        prompt = read_prompt(row, origin, columns) if has_prompt else None
        prompt, replies = separate(prompt, [read_reply(row, origin, side) for side in sides])
        if chats and is_transcript(prompt):
            prompt = from_transcript(str(prompt))
            replies = [from_transcript(ASSISTANT_MARK + reply[0].get("content", "")) for reply in replies]
            if not prompt or not all(map(_ends_with_assistant, replies)):
                left_out["transcripts with an empty turn at the end"] += 1
                continue
        if not all(map(_ends_with_assistant, replies)):
            raise InputError(
                f"{origin}: '{sides[0]}' should end with the assistant's turn. Fix or remove the row."
            )
        if not all(any(map(is_trained, reply)) for reply in replies):
            left_out["rows whose turns are all marked to have no loss"] += 1
            continue
        source = str(cell(row, columns.source) or table.name)
        answer = read_answer(row, origin, columns.answer)
        task = make_task(row, origin, prompt, answer, source, system=table.settings.system_prompt)
        placed = [images.placed([*task.messages, *each], row, origin) for each in replies]
        if images_in(placed[0]):
            count = len(task.messages)
            task, replies = replace(task, prompt=placed[0][:count]), [each[count:] for each in placed]
        margin = _read_margin(row, origin) if len(sides) == 2 else 0.0
        is_bare_text = not has_prompt and isinstance(prompt, str)
        demonstrations.append(Demonstration(task, replies, margin, is_bare_text))
    if not demonstrations:
        raise InputError(f"The rows of {table.path} are all {' or '.join(left_out)}. Check the file.")
    return demonstrations, dict(left_out)


def _ends_with_assistant(turns: list[Message]) -> bool:
    return bool(turns) and turns[-1]["role"] == "assistant"


def _is_good(row: Row, origin: str, column: str) -> bool:
    return cell(row, column) is None or read_verdict(row, origin, column)


def read_verdict(row: Row, origin: str, column: str | None) -> bool:
    """Whether a row's reply is labelled as a good one."""
    label = cell(row, column)
    if (verdict := VERDICTS.get(str(label).lower())) is None:
        raise InputError(f"{origin}: '{column}' should be true or false, as in the first row. Fix the row.")
    return verdict


def _read_margin(row: Row, origin: str) -> float:
    margin = row.get("margin") or 0.0
    with suppress(ValueError, TypeError, OverflowError):
        if math.isfinite(float(margin)):
            return float(margin)
    raise InputError(f"{origin}: 'margin' should be a number, not {margin!r:.60}. Fix or remove the row.")
