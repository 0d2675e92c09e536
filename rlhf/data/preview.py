"""A data set's rows as the trainer will see them, for `rlhf data`."""

from collections.abc import Iterator
from pathlib import Path

from rlhf.collector import collector_paused
from rlhf.data.columns import IMAGE_COLUMNS, PAIR_COLUMNS, Table
from rlhf.data.layouts import Columns, read_tasks
from rlhf.data.messages import read_tools
from rlhf.data.repeats import describe_repeats, task_keys
from rlhf.data.replies import read_demonstrations
from rlhf.data.rows import Row
from rlhf.episode import Task
from rlhf.errors import InputError
from rlhf.images import BadImage, images_in, read_image
from rlhf.recipe.data import ReadSettings


@collector_paused()
def preview(path: Path, settings: ReadSettings) -> tuple[Iterator[Row], list[str]]:
    """The rows, and notes on how they were read."""
    table = Table.read(path, settings)
    if (columns := Columns.of(table)).pair:
        pairs, left_out = read_demonstrations(table)
        tasks = [each.task for each in pairs]
        rows = (_shown(p.task, columns) | dict(zip(PAIR_COLUMNS, p.replies, strict=True)) for p in pairs)
        summary = "pairs from {!r} and {!r}, prompts".format(*columns.pair)
    else:
        tasks, columns = read_tasks(table, needs_prompt=lambda _: table.names != ["seed"])
        rows = (_shown(task, columns) for task in tasks)
        left_out = {}
        summary = "prompts"
    for task in tasks:
        try:
            list(map(read_image, images_in(task.messages)))
        except BadImage as error:
            raise InputError(f"{task.origin}: {error}.") from None
    return rows, [
        f"{path.name}: {len(tasks)} {summary} {columns}",
        *(f"{count} left out as {why}" for why, count in left_out.items()),
        *table.notes,
        *describe_repeats(tasks, task_keys(tasks), has_replies=bool(columns.pair)),
    ]


def _shown(task: Task, columns: Columns) -> Row:
    used = [columns.prompt, columns.attachment, columns.answer, *columns.pair, *columns.context]
    used += [name for name, value in task.row.items() if value in (None, "")]  # as absent as in a CSV file
    row = {"messages": task.messages if task.prompt else []}
    used += IMAGE_COLUMNS if images_in(task.messages) else []
    if task.answer is not None:
        row["answer"] = task.answer
    row |= {name: task.row[name] for name in sorted(task.row) if name not in (*used, *row)}
    return row | ({"tools": read_tools(row["tools"], task.origin)} if "tools" in row else {})
