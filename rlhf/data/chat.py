"""Renders a task to token ids, once. Generator and learner both get these ids, never text."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from rlhf.chat.format import ChatFormat
from rlhf.chat.probes import Render
from rlhf.data.image_tokens import ImageTokens, without_brackets
from rlhf.data.messages import read_tools
from rlhf.episode import Identities, MediaSpan, Message, Task, Tokens, ids_of, split_identities
from rlhf.errors import InputError, describe
from rlhf.images import BadImage, images_in, without_images
from rlhf.recipe.data import TemplateSettings

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_PROBE = "probing_for_parts"


class Renderer:
    """Applies the chat template and the tokenizer to tasks and conversations."""

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        settings: TemplateSettings,
        images: ImageTokens | None = None,
        stop_ids: Iterable[int] = (),
    ) -> None:
        self.tokenizer = tokenizer
        self.images = images
        self._stop_ids = list(stop_ids)
        self.template_kwargs = settings.template_kwargs
        self.template = _choose_template(tokenizer, settings.chat_template)
        # For the saved model: a template from the recipe travels with it, and otherwise whether one was used.
        from_recipe = settings.chat_template not in (True, False, "auto")
        self.saved_template: str | bool = self.template if from_recipe else self.template is not None
        if settings.template_kwargs and self.template is None:
            raise InputError("data.template_kwargs needs a chat template, and none is in use. Remove it.")

    def encode(self, texts: list[str], opening: bool = True) -> list[Identities]:
        """Token ids, or identities where a text shows images. `opening` is false after other tokens."""
        # A template writes its own special tokens; adding them again would double the first.
        adds_special_tokens = opening and self.template is None
        plain = list(map(without_brackets, texts))
        encoded = self.tokenizer(plain, add_special_tokens=adds_special_tokens, verbose=False)
        found = [np.array(ids, dtype=np.int32) for ids in encoded["input_ids"]]
        return found if self.images is None else list(map(self.images.identities, texts, found))

    def with_media(self, tokens: Identities, messages: list[Message]) -> tuple[Tokens, list[MediaSpan]]:
        """What `encode` gave for these messages, as token ids and the images among them."""
        if self.images is None or tokens.dtype == np.int32:
            return tokens, []
        return split_identities(tokens)[0], self.images.spans(tokens, messages)

    def render(self, task: Task, turns: Sequence[Message] = (), awaits_reply: bool = True) -> str:
        """The prompt and the turns that followed it."""
        if self.template is None:
            if isinstance(task.prompt, str) and len(turns) <= 1:
                return task.prompt + "".join(turn.get("content", "") for turn in turns)
            raise InputError(
                f"{task.origin} is a conversation, but no chat template is in use. "
                "Set data.chat_template to a template file, or "
                + ("remove data.system_prompt." if task.system else "give the prompt as text.")
            )
        tools = read_tools(task.row.get("tools"), task.origin)
        template = self._template_for(task)
        with _errors_naming(task):
            if (prefill := task.prefill) is None or (turns and turns[0]["role"] != "assistant"):
                return self.format.render([*task.messages, *turns], tools, awaits_reply, template)
            if not turns and awaits_reply:
                opening = "" if self.format.marks.marker.match(prefill) else self.format.marks.answer_opening
                return continued(
                    self.format.render(task.messages[:-1], tools, True, template) + opening, prefill
                )
            first, *rest = turns or [{"role": "assistant"}]
            whole = first | {"content": prefill + first.get("content", "")}
            return self.format.render([*task.messages[:-1], whole, *rest], tools, awaits_reply, template)

    def target(self, task: Task, turns: Sequence[Message]) -> tuple[str, str]:
        """The context that generation would give the last of these turns, and that turn's text."""
        prompt, whole = self.render(task, turns[:-1]), self.render(task, turns, awaits_reply=False)
        if self.template is None:
            return prompt, whole[len(prompt) :]
        if (
            task.prefill
            and len(turns) == 1
            and not turns[0].get("tool_calls")
            and not whole.startswith(prompt)
        ):
            whole = prompt + turns[0]["content"]  # it goes on in mid-turn, so it gets no opening of its own
        with _errors_naming(task):
            return self.format.target(prompt, whole, turns[-1], self._template_for(task))

    def _template_for(self, task: Task) -> Render:
        own = task.row.get("chat_template_kwargs") or {}
        # Data may set the template's variables, but not the template, which is a program.
        if not isinstance(own, dict) or "chat_template" in own:
            raise InputError(f"{task.origin}: 'chat_template_kwargs' should hold variables, not {own!r:.60}.")
        return partial(self._apply, own=own)

    @cached_property
    def format(self) -> ChatFormat:
        stops = {*self.tokenizer.convert_ids_to_tokens(self._stop_ids)}
        return ChatFormat(partial(self._apply, own={}), self._named_tokens, stops, self.tokenizer)

    @cached_property
    def end_ids(self) -> dict[str, int]:
        """The tokens with which the template ends a turn, by their text."""
        added = {each.content: number for number, each in self.tokenizer.added_tokens_decoder.items()}
        return {end: added[end] for end in self.format.marks.ends if end in added} if self.template else {}

    @cached_property
    def _named_tokens(self) -> list[str]:
        """The added tokens that the template writes. Some families' role markers are not special."""
        source = "".join(self.template.values()) if isinstance(self.template, dict) else self.template or ""
        added = (each.content for each in self.tokenizer.added_tokens_decoder.values())
        return [text for text in added if re.fullmatch(r"[^\w\s].+[^\w\s]", text) and text in source]

    def count_tokens(self, text: str) -> int:
        """The length of a text that is put inside a prompt."""
        return len(self.encode([text], opening=False)[0])

    @cached_property
    def markup(self) -> re.Pattern[str]:
        """Matches the text of any token that could give an observation a structure of its own."""
        return re.compile("|".join([self.special_texts.pattern, *map(re.escape, self._named_tokens)]))

    @cached_property
    def special_texts(self) -> re.Pattern[str]:
        """Matches the text of any special token."""
        added = self.tokenizer.added_tokens_decoder.values()
        texts = {*self.tokenizer.all_special_tokens, *(each.content for each in added if each.special)}
        return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")

    def remark_if_templated(self, tasks: Iterable[Task]) -> str:
        """A remark if a prompt has been through a template already, as rows made for OpenRLHF may have."""
        for task in tasks if self.template is not None else ():
            said = (
                each.get("content") or "" for each in without_images(task.messages) if each["role"] == "user"
            )
            if any(map(self.special_texts.search, said)):
                as_text = "" if isinstance(task.prompt, str) else "give it as text and "
                fix = f"{as_text}set data.chat_template=false"
                return f"; {task.origin} holds special tokens: if it is templated, {fix}"
        return ""

    def _apply(
        self, messages: list[Message], tools: list[Any], awaits_reply: bool, own: dict[str, Any]
    ) -> str:
        apply = partial(self._run_template, tools=tools, awaits_reply=awaits_reply, own=own)
        if self.images is not None:
            return self.images.render(messages, apply, self._needs_parts)
        if images_in(messages):
            raise BadImage(
                "there is an image, and the model takes only text. "
                "Name a vision-language model, or ignore a column of images with data.image_key=false"
            )
        if self._needs_parts:
            messages = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
        return apply(messages)

    @cached_property
    def _needs_parts(self) -> bool:
        """Some vision models' templates drop content that is plain text, without an error."""

        def shows(content: Any) -> bool:
            with suppress(ValueError):
                return _PROBE in self._run_template([{"role": "user", "content": content}], [], True, {})
            return False

        return not shows(_PROBE) and shows([{"type": "text", "text": _PROBE}])

    def _run_template(
        self, messages: list[Message], tools: list[Any], awaits_reply: bool, own: dict[str, Any]
    ) -> str:
        try:
            text = self.tokenizer.apply_chat_template(
                messages,
                tools=tools or None,
                chat_template=self.template if isinstance(self.template, str) else None,
                add_generation_prompt=awaits_reply,
                tokenize=False,
                **self.template_kwargs | own,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise ValueError(describe(error)) from None
        return cast(str, text)

    def decode(self, token_ids: Tokens, keep_special: bool = False) -> str:
        """The text of these tokens."""
        text = self.tokenizer.decode(
            ids_of(token_ids).tolist(),
            skip_special_tokens=not keep_special,
            clean_up_tokenization_spaces=False,
        )
        return cast(str, text)


@contextmanager
def _errors_naming(task: Task) -> Iterator[None]:
    """Turns a failure of the template or of an image into an input error that names the row."""
    try:
        yield
    except BadImage as error:
        raise InputError(f"{task.origin}: {error}.") from None
    except ValueError as error:
        raise InputError(f"The chat template fails on {task.origin}: {error}") from None


def continued(prompt: str, reply: str) -> str:
    """Appends a reply to its prompt. A tag that ends the prompt, such as <think>, is not repeated."""
    _, bracket, rest = prompt.rpartition("<")
    return prompt + reply.removeprefix(bracket + rest)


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
