"""Renders a task to token ids, once. Generator and learner both get these ids, never text."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from rlhf.data.readers import without_nulls
from rlhf.episode import Task, Tokens
from rlhf.errors import InputError, describe
from rlhf.recipe.schema import DataSettings

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Renderer:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", settings: DataSettings) -> None:
        self.tokenizer = tokenizer
        self._template_kwargs = settings.template_kwargs
        self.template = _choose_template(tokenizer, settings.chat_template)
        # A template from the recipe travels with the trained model.
        self.own_template: str | None = None if settings.chat_template in (True, "auto") else self.template
        if settings.template_kwargs and self.template is None:
            raise InputError("data.template_kwargs needs a chat template, and none is in use. Remove it.")

    def encode(self, tasks: list[Task]) -> list[Tokens]:
        # A template writes its own special tokens; adding them again would double the first.
        encoded = self.tokenizer(
            [self.render(task) for task in tasks], add_special_tokens=self.template is None, verbose=False
        )
        return [np.array(ids, dtype=np.int32) for ids in encoded["input_ids"]]

    def render(self, task: Task) -> str:
        if self.template is None:
            if isinstance(task.prompt, str):
                return task.prompt
            raise InputError(
                f"{task.origin} is a conversation, but no chat template is in use. "
                "Set data.chat_template to a template file, or give the prompt as text."
            )
        try:
            tools = task.row.get("tools")
            text = self.tokenizer.apply_chat_template(
                task.messages,
                tools=without_nulls(json.loads(tools) if tools and isinstance(tools, str) else tools) or None,
                chat_template=self.template if isinstance(self.template, str) else None,
                add_generation_prompt=True,
                tokenize=False,
                **self._template_kwargs,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(f"The chat template fails on {task.origin}: {describe(error)}") from None
        return cast(str, text)

    def decode(self, token_ids: Tokens, keep_special: bool = False) -> str:
        text = self.tokenizer.decode(
            token_ids.tolist(), skip_special_tokens=not keep_special, clean_up_tokenization_spaces=False
        )
        return cast(str, text)


def _choose_template(tokenizer: "PreTrainedTokenizerBase", setting: str | bool) -> Any:
    if setting is False:
        return None
    if setting is True and not tokenizer.chat_template:
        raise InputError("data.chat_template is true, but the model has none. Name a template file.")
    if setting is True or setting == "auto":
        return tokenizer.chat_template or None
    try:
        return Path(setting).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"data.chat_template: cannot read {setting} ({describe(error)}).") from None
