"""The marks that a template puts in and after the assistant's turn."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from rlhf.chat.dialect import REASONING
from rlhf.chat.probes import (
    FIRST,
    FOLLOW_UP,
    KEY_A,
    KEY_B,
    NEXT,
    NUMBER,
    RESULT,
    SAID,
    SECOND,
    TEXT,
    THOUGHT,
    WORDS,
    Render,
    after_question,
    call,
    reply,
    result,
    shared_opening,
)
from rlhf.chat.thoughts import Thought

_TAG = r"<[^<>\n]{1,60}>|\[/?[A-Z_]+\]"
_CALL = call(FIRST, {KEY_A: TEXT})


@dataclass(frozen=True)
class Marks:
    """The marks of one template.

    An end is the marker with which the policy ends a turn. It is empty if the template has none.
    """

    render: Render
    marker: re.Pattern[str]
    thought: Thought
    answer_end: str
    call_end: str
    before_end: str  # what stands between an answer and its end
    after_end: str  # what follows the end of a conversation's last turn
    ends_open_next: bool  # the template has no end of its own: the next speaker's marker serves as one

    @classmethod
    def learn(cls, render: Render, tokens: list[str], stops: set[str], writes_calls: bool) -> Self:
        """Finds the marks in made-up conversations. `render` takes messages in our form."""
        marker = re.compile("|".join([*map(re.escape, sorted(tokens, key=len, reverse=True)), _TAG]))
        thought = _learn_thought(render, marker)
        last = after_question(render, reply(SAID)).partition(SAID)[2]
        earlier = after_question(render, reply(SAID), FOLLOW_UP).partition(SAID)[2].partition(NEXT)[0]
        own = [each for each in marker.findall(last) if each != thought.closer]
        answer_end = call_end = next(iter([e for e in own if e in stops] + own + marker.findall(earlier)), "")
        last_call = after_question(render, reply("", _CALL)).partition(TEXT)[2]
        if writes_calls and answer_end not in last_call:
            answered = after_question(render, reply("", _CALL), result(_CALL)).partition(TEXT)[2]
            following = answered.partition(RESULT)[0].removeprefix(last_call)
            found = marker.findall(last_call)[-1:] if own else marker.findall(following)
            call_end = next(iter(found), answer_end)
        before_end, _, after_end = last.partition(answer_end) if own else ("", "", "")
        return cls(render, marker, thought, answer_end, call_end, before_end, after_end, not own)

    @property
    def ends(self) -> set[str]:
        return {self.answer_end, self.call_end} - {""}

    @cached_property
    def answer_opening(self) -> str:
        """What the template puts before an answer, apart from any reasoning, such as its channel."""
        opening = self._spoken(reply(SAID)).partition(SAID)[0]
        return opening if self.marker.search(opening) and self.thought.closer not in opening else ""

    @cached_property
    def splits_content(self) -> bool:
        """Whether the template itself takes the reasoning out of a message's content."""
        inline = f"{self.thought.opener}\n{THOUGHT}\n{self.thought.closer}\n\n{SAID}"
        return self._spoken(reply(inline)) == self._spoken(reply(SAID) | {REASONING: THOUGHT})

    def ended(self, spoken: str, has_calls: bool) -> str:
        """A turn's text up to and with its end."""
        if (cut := spoken.removesuffix(self.after_end).rstrip()).endswith(tuple(self.ends)):
            return cut
        return spoken + (self.call_end if has_calls else self.answer_end)

    def without_end(self, spoken: str) -> str:
        """What `ended` gave, as a reply's text is read."""
        return next((spoken.removesuffix(end) for end in self.ends if spoken.endswith(end)), spoken)

    def next_end(self, text: str, start: int) -> int:
        """Where the turn that begins at `start` has its end. That is the text's length if it has none."""
        found = self._any_end.search(text, start)
        return found.start() if found else len(text)

    def has_thought(self, text: str) -> bool:
        """Whether a reply's reasoning is in the family's own marks."""
        return bool(self.thought.opening_of(text))

    def without_scaffold(self, text: str) -> str:
        """Removes what the template writes around a reply's parts, such as the name of a channel."""
        tags = (self.thought.opener, self.thought.closer) if self.thought.is_tags else ()
        return self._scaffold.sub(lambda found: found[0] if any(e in found[0] for e in tags) else "", text)

    def shows_call(self, text: str, stop: str | None) -> bool:
        """Whether the text, or the token that ended it, has a marker that only calls have."""
        return (stop == self.call_end != self.answer_end) or any(each in text for each in self._call_markers)

    def call_sample(self, arguments: dict[str, Any], *more: dict[str, Any]) -> str:
        """The text of a call of FIRST alone, without what any reply would have around it."""
        lead, name, rest = self._spoken(reply("", call(FIRST, arguments), *more)).partition(FIRST)
        return self._scaffold.split(lead)[-1] + name + self.without_end(self.ended(rest, True))

    @property
    def call_samples(self) -> tuple[str, str]:
        """One call with two arguments, and two calls with one each, if the template writes two."""
        two = self.call_sample({KEY_A: TEXT}, call(SECOND, {KEY_A: TEXT}, "zqid00002"))
        return self.call_sample({KEY_A: TEXT, KEY_B: NUMBER}), two if SECOND in two else ""

    def _spoken(self, turn: dict[str, Any]) -> str:
        text = after_question(self.render, turn).removesuffix(self.after_end)
        return text[len(shared_opening(after_question(self.render, awaits_reply=True), text)) :]

    @cached_property
    def _any_end(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self.ends)) or "(?!)")

    @cached_property
    def _around_answers(self) -> str:
        texts = [self._spoken(reply(SAID)), self._spoken(reply(SAID) | {REASONING: THOUGHT})]
        if SAID in (before_name := self._spoken(reply(SAID, _CALL)).partition(FIRST)[0]):
            texts.append(before_name.partition(SAID)[0])
        return "\0".join(
            [*texts, after_question(self.render, awaits_reply=True), self.thought.opener, self.thought.closer]
        )

    @cached_property
    def _call_markers(self) -> set[str]:
        return {*self.marker.findall(self._spoken(reply("", _CALL)))} - {
            *self.marker.findall(self._around_answers)
        }

    @cached_property
    def _scaffold(self) -> re.Pattern[str]:
        """Each marker of a plain reply, with the words that the template joins to it."""
        unit = re.compile(rf"(?: ?[\w=]+)?({self.marker.pattern})\w*")
        texts = WORDS.sub("\0", self._around_answers + "\0" + self._spoken(reply("", _CALL)))
        markers = {*self.marker.findall(self._around_answers)}
        units = {each[0].strip() for each in unit.finditer(texts) if each[1] in markers} | markers
        return re.compile("|".join(map(re.escape, sorted(units, key=len, reverse=True))) or "(?!)")


def _learn_thought(render: Render, marker: re.Pattern[str]) -> Thought:
    for turn in (reply(SAID), reply("", _CALL)):
        before, _, after = after_question(render, turn | {REASONING: THOUGHT}).partition(THOUGHT)
        if not (closer := marker.search(after)):
            continue
        if closer[0].replace("/", "", 1) in before and "/" in closer[0]:
            return Thought(closer[0].replace("/", "", 1), closer[0])
        plain = after_question(render, reply(SAID), FOLLOW_UP)
        header = shared_opening(before, plain, after_question(render, awaits_reply=True))
        starts = [each.start() for each in marker.finditer(before)] or [0]
        return Thought(before[min(len(header), starts[-1]) :].strip(), closer[0])
    return Thought()
