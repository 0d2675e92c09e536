"""A file's rows as the trainer will see them, for `rlhf data`."""

from collections.abc import Iterator
from pathlib import Path

from rlhf.data.columns import Table
from rlhf.data.layouts import Columns, read_tasks
from rlhf.data.readers import Row
from rlhf.data.replies import PAIR_COLUMNS, read_demonstrations, reply_columns


def preview(path: Path) -> Iterator[Row]:
    table = Table.read(path)
    columns, sides = Columns.of(table, None, None), reply_columns(table)
    if len(sides) == 2 or (sides and columns.prompt is None):
        for each in read_demonstrations(table):
            others = {
                name: value for name, value in each.task.row.items() if name not in (columns.prompt, *sides)
            }
            if len(sides) == 2:
                prompt = each.task.messages if each.task.prompt else []
                yield {**others, "messages": prompt, **dict(zip(PAIR_COLUMNS, each.replies, strict=True))}
            else:
                yield {**others, "text": each.replies[0][0]["content"]}
        return
    for task in read_tasks(table)[0]:
        others = {
            name: value for name, value in task.row.items() if name not in (columns.prompt, columns.answer)
        }
        yield {
            **others,
            "messages": task.messages,
            **({} if task.answer is None else {"answer": task.answer}),
        }
