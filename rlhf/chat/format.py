"""The one place that knows a model's chat format, for RL and SFT alike.

    render   messages  ->  the template's text
    target   a written turn  ->  what the policy would have had to sample for it
    read     what the policy sampled  ->  its reasoning, answer and calls

Nothing here names a family. The marks are found in what the template makes of made-up conversations.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rlhf.chat import probes
from rlhf.chat.common_calls import Call, Finder, find_common_calls, take_calls
from rlhf.chat.dialect import REASONING, Dialect, reasoning_of
from rlhf.chat.learned_calls import CallGrammar
from rlhf.chat.library_calls import library_finder
from rlhf.chat.marks import Marks
from rlhf.chat.probes import ASKED, FIRST, KEY_A, RESULT, Render, after_question, shared_opening
from rlhf.chat.stated_tools import (
    CALLS_IN_CONTENT,
    HERMES_EXAMPLE,
    calls_as_text,
    results_as_text,
    with_tool_list,
    without_system,
)
from rlhf.chat.thoughts import Thought
from rlhf.episode import Message

_EMPTY, _CLOSER = "ZqEmpty", "ZqCloser"
_TRIAL_TYPES = {"zq_a": "string", "zq_b": "integer", "zq_c": "string", "zq_d": "boolean", "zq_e": "array"}
_TRIAL = {
    "zq_a": "two words, (7)",
    "zq_b": -7,
    "zq_c": "75001",
    "zq_d": False,
    "zq_e": [1.5, {"x": None}, "y"],
}


@dataclass(frozen=True)
class Reading:
    """What a reply holds."""

    text: str  # all of it but its well-formed calls
    reasoning: str
    answer: str
    calls: list[Call]
    problems: list[str]  # one for each call that could not be read
    has_thought: bool = False  # even an empty one


class ChatFormat:
    """What is known of one chat template. Each part is learned when it is first needed."""

    def __init__(self, template: Render, tokens: list[str], stops: set[str], tokenizer: Any = None) -> None:
        """`tokens` are the added tokens that the template names, and `stops` those that end a reply."""
        self._template, self._tokens, self._stops, self._tokenizer = template, tokens, stops, tokenizer

    @cached_property
    def dialect(self) -> Dialect:
        return Dialect.learn(self._template)

    @cached_property
    def marks(self) -> Marks:
        def render(messages: list[Message], tools: list[Any], awaits_reply: bool) -> str:
            return self._template(self.dialect.translate(messages), tools, awaits_reply)

        return Marks.learn(render, self._tokens, self._stops, self.dialect.writes_calls)

    def render(
        self,
        messages: list[Message],
        tools: list[Any],
        awaits_reply: bool = True,
        template: Render | None = None,
    ) -> str:
        """The conversation's text, or a ValueError. `template` is this one with a row's own variables."""
        template = template or self._template
        if not tools and all(each["role"] not in ("assistant", "tool") for each in messages):
            return template(messages, tools, awaits_reply)
        dialect = self.dialect
        messages = dialect.translate(list(map(self._with_reasoning_apart, messages)))
        if not dialect.writes_calls:
            # One that lists tools may still tell a turn of calls by that key.
            messages = [(each if dialect.lists_tools else {}) | calls_as_text(each) for each in messages]
            messages = messages if dialect.lists_tools else results_as_text(messages)
        if is_stated := bool(tools) and not dialect.lists_tools:
            messages, tools = with_tool_list(messages, tools, self._example, not dialect.writes_calls), []
        with suppress(ValueError):
            return template(messages, tools, awaits_reply)
        # Gemma 2's template has no system role, and Mistral's take no empty reply.
        filled = [each | {"content": _EMPTY} if _is_empty_reply(each) else each for each in messages]
        text = template(without_system(filled) if is_stated else filled, tools, awaits_reply)
        return text.replace(_EMPTY, "")

    def _with_reasoning_apart(self, message: Message) -> Message:
        """A template that writes the marks itself would double those in the content."""
        if message["role"] != "assistant" or not self.dialect.reasoning_key or reasoning_of(message):
            return message
        thought, content = self.marks.thought, message.get("content") or ""
        if (
            thought.closer not in content
            or self.marks.splits_content
            or not (opening := self._inline(content))
        ):
            return message
        return message | {REASONING: thought.inside(opening), "content": content[len(opening) :].lstrip("\n")}

    def _inline(self, content: str) -> str:
        """The reasoning that a written turn begins with. It may lack the opener only if a prompt has that."""
        opens = self.marks.thought.left_open(after_question(self._template, awaits_reply=True))
        return self.marks.thought.opening_of(content, None if opens else False)

    def target(
        self, prompt: str, whole: str, turn: Message, template: Render | None = None
    ) -> tuple[str, str]:
        """The context of a written turn, and its text up to its end. `whole` is the prompt with the turn."""
        if turn.get("tool_calls") and self.dialect.lists_tools and not self.dialect.writes_calls:
            raise ValueError(
                "it does not write 'tool_calls'. Put the call into 'content', as the model writes it"
            )
        if whole.startswith(prompt):
            spoken = whole[len(prompt) :]
        else:  # the template rewrites earlier turns, or opens a finished turn otherwise than an awaited one
            awaited = self.render([ASKED], [], True, template)
            # Some templates drop all that stands before a closer, even where it is only mentioned.
            content, closer = turn.get("content") or "", self.marks.thought.closer
            masked = content if self._inline(content) else content.replace(closer, _CLOSER)
            alone = self.render([ASKED, turn | {"content": masked}], [], False, template)
            awaited, alone = (each.partition(probes.QUESTION)[2] for each in (awaited, alone))
            shared = len(shared_opening(awaited, alone))
            surplus, spoken = awaited[shared:], alone[shared:]
            if probes.SAID not in after_question(self._template, probes.reply(probes.SAID)):
                spoken = turn.get("content") or ""  # it only writes prompts
            prompt, spoken = self._after_closed_thought(prompt, surplus, spoken.removeprefix(surplus))
        if opened := self.marks.thought.left_open(prompt):
            spoken = self._in_open_thought(opened, spoken, turn)
        return prompt, self.marks.ended(
            spoken.replace(_CLOSER, self.marks.thought.closer), bool(turn.get("tool_calls"))
        )

    def _after_closed_thought(self, prompt: str, surplus: str, spoken: str) -> tuple[str, str]:
        """A prompt may close the reasoning at once. A turn that has some is taught without that."""
        thought = self.marks.thought
        if thought.closer not in surplus or thought.closer not in spoken:
            return prompt, spoken
        reasoning, _, rest = spoken.partition(thought.closer)
        if thought.inside(reasoning).strip():
            return prompt.removesuffix(surplus), spoken
        return prompt, rest.lstrip()

    def _in_open_thought(self, opened: str, spoken: str, turn: Message) -> str:
        """The turn's reasoning comes first, even if the template drops it, and then its answer."""
        thought, content = self.marks.thought, turn.get("content") or ""
        inline = thought.opening_of(content)
        spoken = thought.without_opener(spoken)
        if inline and not inline.endswith(thought.closer):
            return spoken
        line = "\n" * opened.endswith("\n")
        reasoning, closer, answer = spoken.partition(thought.closer)
        if not closer:
            reasoning, answer = "", spoken if spoken[:1].isspace() else 2 * line + spoken
        if not reasoning.strip():
            own = thought.without_opener(inline).removesuffix(thought.closer)
            reasoning = own or (reasoning if closer and not reasoning_of(turn) else reasoning_of(turn) + line)
        return reasoning + thought.closer + answer

    def spoken(self, turn: Message, prompt: str | None = None) -> str:
        """What the policy would write for this turn, after that prompt or after a plain question."""
        awaited, whole = self.render([ASKED], []), self.render([ASKED, turn], [], False)
        turn = turn if self.dialect.writes_calls else calls_as_text(turn)
        return self.target(awaited if prompt is None else prompt, whole, turn)[1]

    def read(self, raw: str, tools: list[Any], prompt: str = "", stop: str | None = "") -> Reading:
        """Splits a sampled reply into its reasoning, answer and calls.

        `raw` has its special tokens, except `stop`, the one that ended it. That is None if it was cut off.
        """
        return self._read(raw, tools, prompt, stop, self._finder[0] if tools else None)

    def _read(self, raw: str, tools: list[Any], prompt: str, stop: str | None, own: Finder | None) -> Reading:
        marks, thought = self.marks, self.marks.thought
        # A reply that ends without closing what the prompt opened has answered without reasoning.
        is_open: bool | None = bool(thought.left_open(prompt)) and (stop is None or thought.closer in raw)
        is_open = is_open if prompt else None
        if not (opening := thought.opening_of(raw, is_open)):
            opening = (thought := Thought()).opening_of(raw, False if prompt else None)
        rest = raw[len(opening) :]
        kept, calls, problems = take_calls(rest, tools, own) if own else (rest, [], [])
        if not calls:  # a model may have been taught one of these instead
            kept, calls, common_problems = take_calls(rest, tools, find_common_calls)
            problems = common_problems if calls else problems or common_problems
        if own and not problems and marks.shows_call(kept, None if calls else stop):
            problems = [f"The tool call could not be read. Write it as: {self._example}"]
        answer = marks.without_scaffold(kept).strip()
        return Reading(
            (opening + kept).strip() if calls else raw,
            marks.without_scaffold(thought.inside(opening)),
            answer,
            calls,
            problems,
            bool(opening),
        )

    def message(self, raw: str, reading: Reading, prompt: str, calls: list[dict[str, Any]]) -> Message:
        """A sampled reply as the template is to be given it. What it cannot write stays in the content."""
        opened = self.marks.thought.left_open(prompt) if reading.has_thought else ""
        if not self.dialect.writes_calls and (calls or not self.dialect.reasoning_key):
            return probes.reply(opened + raw, *calls) | {CALLS_IN_CONTENT: True}
        is_cut_short = (
            reading.has_thought and self.marks.thought.is_tags and self.marks.thought.closer not in raw
        )
        if (
            is_cut_short
            or not self.dialect.reasoning_key
            or (reading.reasoning and not self.marks.has_thought(opened + raw))
        ):
            return probes.reply(opened + reading.text, *calls)
        return probes.reply(reading.answer, *calls) | (
            {REASONING: reading.reasoning} if reading.reasoning else {}
        )

    def is_same_reply(self, sampled: Reading, written: Reading) -> bool:
        """Whether the template's text is the policy's reply, but for spacing and what it cannot write."""

        def gist(each: Reading) -> tuple[object, ...]:
            is_dropped = each.calls and self.dialect.drops_text_beside_calls
            if is_dropped and not self.dialect.reasoning_key:
                return (each.calls,)
            return (
                each.calls,
                each.has_thought,
                "".join((each.reasoning + ("" if is_dropped else each.answer)).split()),
            )

        return gist(sampled) == gist(written)

    def bridge(self, turn: Message, later: list[Message]) -> str:
        """What the template writes from the end of a turn on, for later messages and the next reply."""
        calls = [probes.call(e["function"]["name"], {}, e["id"]) for e in turn.get("tool_calls") or ()]
        stand_in = probes.reply("", *calls) if calls else probes.reply(probes.SAID)
        text = self.render([ASKED, stand_in, *later], []).partition(probes.QUESTION)[2]
        if not calls:
            return text.partition(probes.SAID)[2].removeprefix(self.marks.before_end)
        start = len(shared_opening(text, after_question(self.render, awaits_reply=True)))
        return text[self.marks.next_end(text, start) :]

    @property
    def unreadable(self) -> str | None:
        """Why tools cannot be used with this template, if a call and its result fail a round trip."""
        return self._finder[1]

    @cached_property
    def _finder(self) -> tuple[Finder | None, str | None]:
        """The family's own reader, where the common one is not enough."""
        if not self.dialect.writes_calls:
            return None, None
        tools, made = [probes.tool(FIRST, **_TRIAL_TYPES)], probes.call(FIRST, _TRIAL)
        try:
            spoken = self.marks.without_end(self.spoken(probes.reply("", made)))
            if RESULT not in self.render([ASKED, probes.reply("", made), probes.result(made)], tools):
                return None, "it leaves out a tool's result"
        except ValueError as error:
            return None, f"it fails on a call and its result ({error})"
        prompt = self.render([ASKED], tools)
        grammar = CallGrammar.learn(*self.marks.call_samples, self.marks.marker)
        library = library_finder(self._tokenizer, self.marks.call_end)
        for finder in (None, grammar.find if grammar else None, library):
            reading = self._read(spoken, tools, prompt, "", finder)
            if (reading.calls, reading.answer, reading.problems) == ([(FIRST, _TRIAL)], "", []):
                return finder, None
        return None, f"its calls, such as {self._example!r}, cannot be read"

    @cached_property
    def _example(self) -> str:
        if not self.dialect.writes_calls:
            return HERMES_EXAMPLE
        sample = self.marks.call_sample({KEY_A: probes.TEXT})
        return sample.replace(FIRST, "TOOL").replace(KEY_A, "PARAMETER").replace(probes.TEXT, "VALUE").strip()

    def __str__(self) -> str:
        if self.unreadable:
            return f"chat; no tools, since {self.unreadable}"
        if self.dialect.writes_calls:
            return "chat; a tool call and its result made a round trip"
        if self.dialect.lists_tools:
            return "chat; it does not show how a call is written, so only the common formats are read"
        return "chat; it knows no tools, so they are stated in the system message"


def _is_empty_reply(message: Message) -> bool:
    return message["role"] == "assistant" and not message.get("tool_calls") and not message["content"].strip()
