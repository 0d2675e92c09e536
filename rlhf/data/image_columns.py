"""Puts a row's images into its messages: from content parts, or from a column as verl and TRL have it."""

import os
from contextlib import suppress
from dataclasses import replace
from typing import Any

from rlhf.data.columns import Table, cell
from rlhf.data.rows import Row, parse_cell
from rlhf.episode import Message, Task
from rlhf.errors import InputError
from rlhf.images import IMAGE_MARK, BadImage, as_reference, images_in


class RowImages:
    """Finds a table's column of images, and places each row's in its conversation."""

    def __init__(self, table: Table) -> None:
        self.column = table.image_column
        self._folder = table.folder

    def shown_in(self, task: Task) -> Task:
        """The task with its row's images in its prompt. Without a prompt, they stay in the row."""
        if not task.prompt or (self.column is None and isinstance(task.prompt, str)):
            return task
        placed = self.placed(task.messages, task.row, task.origin)
        return replace(task, prompt=placed) if images_in(placed) else task

    def placed(self, messages: list[Message], row: Row, origin: str) -> list[Message]:
        """The messages with their images. Unless places are marked, those open the first user's message."""
        if self.column is None and not any("images" in each for each in messages):
            return messages
        try:
            given = [as_reference(each) for each in _listed(cell(row, self.column), origin)]
            return [
                self._resolved(each, origin) for each in _filled(messages, [each for each in given if each])
            ]
        except BadImage as error:
            raise InputError(f"{origin}: {error}.") from None

    def _resolved(self, message: Message, origin: str) -> Message:
        if not message.get("images"):
            return message
        if message["role"] == "assistant":
            raise BadImage("the assistant's turn shows an image, which the policy cannot write. Remove it")
        found = [
            each if each.startswith("data:") else os.path.normpath(self._folder(origin).absolute() / each)
            for each in message["images"]
        ]
        return message | {"images": found}


def _filled(messages: list[Message], given: list[str]) -> list[Message]:
    if not any("images" in each for each in messages):
        messages = [_with_open_places(each) for each in messages] if given else messages
    places = images_in(messages).count(None)  # type: ignore[arg-type]
    if given and not images_in(messages):
        if (first := next((n for n, each in enumerate(messages) if each["role"] == "user"), None)) is None:
            raise BadImage("the row has images, and no user's message to show them in. Add a prompt")
        content = IMAGE_MARK * len(given) + messages[first].get("content", "")
        opening = messages[first] | {"content": content, "images": given}
        return [*messages[:first], opening, *messages[first + 1 :]]
    # A column may repeat the images that the messages hold themselves.
    if places != len(given) and (places or len(given) != len(images_in(messages))):
        raise BadImage(
            f"the row has {len(given)} images, and its messages have {places} places for them. Fix it"
        )
    rest = iter(given)
    return [m | {"images": [e or next(rest) for e in m["images"]]} if "images" in m else m for m in messages]


def _with_open_places(message: Message) -> Message:
    count = 0 if message["role"] == "assistant" else message.get("content", "").count(IMAGE_MARK)
    return message | {"images": [None] * count} if count else message


def _listed(value: Any, origin: str) -> list[Any]:
    if isinstance(value, str) and value.lstrip().startswith("["):
        with suppress(ValueError):
            value = parse_cell(value, origin)
    return [each for each in (value if isinstance(value, list) else [value]) if each not in (None, "")]
