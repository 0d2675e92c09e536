"""Turns written replies into tokens: as if the policy had sampled them, and as a reward model reads them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rlhf.data.chat import Renderer
from rlhf.data.messages import is_trained
from rlhf.episode import Episode, MediaSpan, Message, Reply, Task, Tokens
from rlhf.errors import InputError


@dataclass(frozen=True)
class Transcriber:
    """Tokenises written replies as if the policy had sampled them."""

    renderer: Renderer
    stop_ids: frozenset[int]

    def replay(self, episode: Episode, task: Task, turns: list[Message]) -> None:
        """Adds each trained turn on the context that generation would give it, up to its end token."""
        for index, turn in enumerate(turns):
            if is_trained(turn):
                context, reply = self._encode(*self.renderer.target(task, turns[: index + 1]))
                unsampled = np.zeros(len(reply), np.float32), np.full(len(reply), -1, np.int32)
                context, media = self.renderer.with_media(context, [*task.messages, *turns])
                episode.add_turn(context, Reply(reply.astype(np.int32), *unsampled, "stop"), media)

    def _encode(self, before: str, spoken: str) -> tuple[Tokens, Tokens]:
        context, whole = self.renderer.encode([before, before + spoken])
        # Encoded alone, a reply may gain a leading space. Encoded together, it may merge with the prompt.
        extends = np.array_equal(whole[: len(context)], context)
        reply = whole[len(context) :] if extends else self.renderer.encode([spoken], opening=False)[0]
        if len(context) == 0:  # the first token needs one to be predicted from
            context = np.array([self._special("bos", "eos")], np.int32)
        if len(reply) and reply[-1] in self._ends:
            return context, reply
        if self.renderer.template is None or not self.renderer.format.marks.after_end:
            return context, self._ended(reply)
        (gap,) = self.renderer.encode([self.renderer.format.marks.after_end], opening=False)
        return context, self._ended(np.concatenate([reply, gap]))

    @cached_property
    def _ends(self) -> set[int]:
        """A base model does not stop at its template's end, so it is taught to go on to its own."""
        ends = self.renderer.end_ids
        is_base = (
            ends and self.stop_ids.isdisjoint(ends.values()) and not self.renderer.format.marks.ends_open_next
        )
        return {*self.stop_ids, *(() if is_base else ends.values())}

    def transcript(self, task: Task, turns: Sequence[Message]) -> tuple[Tokens, list[MediaSpan]]:
        """The whole conversation, for a reward model. Plain text gets an end token to read the score at."""
        (tokens,) = self.renderer.encode([self.renderer.render(task, turns, awaits_reply=False)])
        has_end = self.renderer.template is not None or (len(tokens) and tokens[-1] in self.stop_ids)
        return self.renderer.with_media(tokens if has_end else self._ended(tokens), [*task.messages, *turns])

    def _ended(self, tokens: Tokens) -> Tokens:
        return np.append(tokens, np.int32(self._special("eos")))

    def _special(self, *kinds: str) -> int:
        ids = (getattr(self.renderer.tokenizer, f"{kind}_token_id") for kind in kinds)
        if (found := next((token for token in ids if token is not None), None)) is None:
            raise InputError(
                "The model's tokenizer has no end token. Set eos_token in its tokenizer_config.json."
            )
        return found
