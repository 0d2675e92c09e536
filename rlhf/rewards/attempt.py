"""An episode as rewards read it. Nothing is decoded until one of them asks for it."""

import os
import re
from dataclasses import dataclass, replace
from functools import cached_property

from rlhf.chat.thoughts import Thought
from rlhf.data.chat import Renderer
from rlhf.episode import TURNS, Episode, Message, Task, Tokens
from rlhf.rewards.failures import RewardFailure


@dataclass
class RunInfo:
    """What reward functions may know of the whole run."""

    renderer: Renderer | None
    steps: int

    @cached_property
    def prefill(self) -> str:
        """What the template writes at the start of a reply that is awaited, and not of an earlier one.

        awaited   QUESTION<end><assistant><think>
        earlier   QUESTION<end><assistant>REPLY       ->  <think>
        """
        if self.renderer is None or self.renderer.template is None:
            return ""
        turns = {"QUESTION": "user", "REPLY": "assistant", "?": "user"}
        chat = [{"role": role, "content": text} for text, role in turns.items()]
        try:
            awaited, earlier = (
                self.renderer.format.render(messages, []).partition("QUESTION")[2]
                for messages in (chat[:1], chat)
            )
        except ValueError as error:
            raise RewardFailure(f"needs the prefill, and the chat template fails: {error}") from None
        header = os.path.commonprefix([awaited, earlier.partition("REPLY")[0]])  # noqa: RUF071 (no paths)
        return awaited.removeprefix(re.sub(r"<[^<>]*\Z", "", header))  # <think> and </think> begin alike


@dataclass
class Attempt:
    """An episode with its task, as reward functions read it."""

    episode: Episode
    task: Task
    run: RunInfo
    decoded: str | None = None  # the raw response, if it is at hand

    @property
    def response(self) -> str:
        return self.episode.messages[-1].get("content") or ""

    @property
    def raw_response(self) -> str:
        if self.decoded is not None:
            return self.decoded
        if self.run.renderer is None or not self.episode.sequences:
            return self.response
        last_turn_starts = [0, 0, *self.episode.turn_ends][-2]
        return self.run.renderer.decode(self._reply_ids[last_turn_starts:], keep_special=True)

    @cached_property
    def reading(self) -> tuple[str, str]:
        """The last reply's reasoning, and its answer."""
        episode, renderer, ids = self.episode, self.run.renderer, self.token_ids
        if renderer is None or renderer.template is None or ids is None or "repaired" in episode.counts:
            opening = Thought().opening_of(self.response)
            answer = self.response[len(opening) :].strip() if opening else self.response
            return Thought().inside(opening), answer
        prefill = self.task.prefill or ""
        prompt = self.whole_text.removesuffix(self.raw_response).removesuffix(prefill)
        found = renderer.format.read(
            prefill + self.raw_response, [], prompt, "" if episode.finish != "length" else None
        )
        return renderer.special_texts.sub("", found.reasoning), renderer.special_texts.sub("", found.answer)

    @property
    def token_ids(self) -> Tokens | None:
        return self._reply_ids if self.episode.sequences else None

    @property
    def _reply_ids(self) -> Tokens:
        episode = self.episode
        if episode.inherited:
            return episode.sequences[0].token_ids[-episode.inherited - episode.action_count :]
        return episode.action_ids

    @property
    def turns(self) -> list[Message]:
        """The messages that followed the prompt."""
        messages, opening = self.episode.messages, self.task.messages
        if messages[: len(opening)] == opening:
            return messages[len(opening) :]
        # An agent wrote its own opening.
        return messages[next((n for n, each in enumerate(messages) if each["role"] == "assistant"), -1) :]

    @property
    def templated_prompt(self) -> str:
        """The prompt after the chat template, with its special tokens. `whole_text` starts with it."""
        if self.run.renderer is None or not self.episode.sequences:
            return "".join(f"{each.get('content') or ''}\n" for each in self.task.messages)
        if TURNS in self.episode.notes:
            return self._without_guides(self.run.renderer, len(self.turns))
        last = self.episode.sequences[-1]
        length = last.action_mask.argmax() - self.episode.inherited
        return self.run.renderer.decode(last.token_ids[:length], keep_special=True)

    @property
    def whole_text(self) -> str:
        if self.run.renderer is None or not self.episode.sequences:
            return self.templated_prompt + self.raw_response
        if TURNS in self.episode.notes:
            return self._without_guides(self.run.renderer, 1) + self.raw_response
        # In one piece, since some tokenizers drop the space that a text starts with.
        return self.run.renderer.decode(self.episode.sequences[-1].token_ids, keep_special=True)

    def _without_guides(self, renderer: Renderer, dropped: int) -> str:
        """The conversation before its last messages. Its tokens hold advice, which may hold an answer."""
        earlier = self.episode.messages[:-dropped]
        return renderer.render(replace(self.task, prompt=earlier) if renderer.template else self.task)
