"""Gives a conversation its tokens, so that what the policy sampled is never tokenised again.

    turn 1    text   <user>hi<assistant>                 ids  [a b c]  +  sampled [X Y]
    turn 2    text   <user>hi<assistant>ok<user>more...  ids  [a b c X Y d e f]

The template renders every turn. Where its text holds an earlier prompt and then the same reply, that reply's
own tokens stand in, and only the rest is encoded. Where the agent or the template rewrote the history, the
template's text counts.
"""

from dataclasses import dataclass, field

import numpy as np

from rlhf.agents.messages import Incremental, identity
from rlhf.agents.turn import Schema, Turn
from rlhf.chat.format import Reading
from rlhf.data.chat import Renderer
from rlhf.episode import Identities, Message, Tokens

_NO_TOKENS = np.zeros(0, np.int32)


@dataclass(eq=False)
class Exchange:
    """One prompt and its reply. It holds only what the prompt adds to its parent's."""

    parent: "Exchange | None" = None
    text: str = ""
    tokens: Identities = field(default_factory=lambda: _NO_TOKENS)
    messages: list[Message] = field(default_factory=list)
    tools: list[Schema] = field(default_factory=list)
    is_appended: bool = False  # so its text is not a part of the template's for the whole conversation

    reply: Tokens = field(default_factory=lambda: _NO_TOKENS)
    raw: str = ""  # the reply's text, without its stop id
    stopped: bool = False
    reading: Reading = field(default_factory=lambda: Reading("", "", "", [], []))
    message: Message = field(default_factory=dict)
    children: list["Exchange"] = field(default_factory=list)

    @property
    def context(self) -> Identities:
        pieces, each = [self.tokens], self.parent
        while each is not None:
            pieces.append(each.tokens)
            each = each.parent
        return np.concatenate(pieces[::-1])


class History:
    """The exchanges of one episode, as a tree, since an agent may go back or ask several things at once."""

    def __init__(self, renderer: Renderer, append_only: bool) -> None:
        self._renderer, self._format, self._append_only = renderer, renderer.format, append_only
        self._root = Exchange()
        self._by_reply: dict[str, Exchange] = {}  # by the identity of the message that the agent was given
        self._structured = Incremental(self._as_sampled)

    def prompt(self, messages: list[Message], tools: list[Schema]) -> Exchange:
        """The next exchange, still without its reply. Raises ValueError if the template fails."""
        if self._append_only and (appended := self._appended(messages, tools)):
            return appended
        text = _encodable(self._format.render(self._structured(messages), tools))
        for earlier, start in self._with_the_same_prompt(text):
            if (end := self._end_of_reply(earlier, text, start)) is not None:
                return Exchange(earlier, text[start:], self._after(earlier, text[end:]), messages, tools)
        return Exchange(self._root, text, self._renderer.encode([text])[0], messages, tools)

    def add(self, exchange: Exchange, reading: Reading, turn: Turn) -> None:
        """Takes an exchange that has its reply, and the turn that the agent was given for it."""
        assert exchange.parent is not None
        exchange.reading = reading
        exchange.parent.children.append(exchange)
        for content in (turn.content, turn.answer):
            self._by_reply[identity(len(exchange.messages), turn.message | {"content": content})] = exchange

    def _as_sampled(self, position: int, message: Message) -> Message:
        """The agent's copy of a reply may lack its reasoning, and has lost its special tokens."""
        if message["role"] != "assistant" or not (found := self._by_reply.get(identity(position, message))):
            return message
        return found.message | (
            {"tool_calls": message["tool_calls"]} if "tool_calls" in found.message else {}
        )

    def _appended(self, messages: list[Message], tools: list[Schema]) -> Exchange | None:
        last = next((n for n in reversed(range(len(messages))) if messages[n]["role"] == "assistant"), 0)
        earlier = self._by_reply.get(identity(last, messages[last]))
        if earlier is None or earlier.messages != messages[:last] or earlier.tools != tools:
            return None
        text = _encodable(self._format.bridge(messages[last], messages[last + 1 :]))
        return Exchange(earlier, text, self._after(earlier, text), messages, tools, is_appended=True)

    def _with_the_same_prompt(self, text: str) -> list[tuple[Exchange, int]]:
        """The exchanges whose prompt the text begins with, each with that prompt's end, the longest first."""
        found = [(self._root, 0)]
        for parent, start in found:
            matching = (e for e in parent.children if not e.is_appended and text.startswith(e.text, start))
            found += [(each, start + len(each.text)) for each in matching]
        return sorted(found[1:], key=lambda each: each[1])[::-1]

    def _end_of_reply(self, earlier: Exchange, text: str, start: int) -> int | None:
        """The template may space or order a call otherwise than the policy did. That is the same reply."""
        end = self._format.marks.next_end(text, start)
        written, stop = text[start:end], "" if earlier.stopped else None
        if written == earlier.raw:
            return end
        reading = self._format.read(written, earlier.tools, earlier.text, stop)
        if end < len(text) and self._format.is_same_reply(earlier.reading, reading):
            return end
        end = start + len(earlier.raw)
        is_closed = not self._renderer.end_ids or self._format.marks.marker.match(text, end)
        return end if text.startswith(earlier.raw, start) and is_closed else None

    def _after(self, earlier: Exchange, text: str) -> Identities:
        """The earlier reply, and then the text, which begins where the template ends that reply."""
        (rest,), reply = self._renderer.encode([text], opening=False), earlier.reply
        ends = {*self._renderer.end_ids.values()}
        if not earlier.stopped or not len(rest):
            return np.concatenate([reply, rest])
        # Where a template has only one end, any of the model's stop ids can take its place.
        if rest[0] == reply[-1] or ends == {rest[0]}:
            return np.concatenate([reply, rest[1:]])
        if not ends or self._append_only:
            return np.concatenate([reply, rest[1:] if ends and rest[0] not in ends else rest])
        return np.concatenate([reply[:-1], rest])


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()  # a tokenizer takes no lone surrogate
