import asyncio
import copy
import json
import random
import threading
import time
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from rlhf.agents.policy import Policy
from rlhf.agents.tools.functions import FunctionTool as Tool
from rlhf.agents.tools.loop import ToolAgent
from rlhf.agents.turn import Turn
from rlhf.chat.format import ChatFormat
from rlhf.episode import Task
from rlhf.errors import InputError, Unavailable

TASK = Task("ab", "go", "42", "train", {}, "train.jsonl line 1")


def tool_agent(functions, seconds):
    return ToolAgent(list(map(Tool, functions)), seconds)


WITHOUT_TEMPLATE = ChatFormat(lambda *_: "", [], set())


def parse_tool_calls(text, tools):
    reading = WITHOUT_TEMPLATE.read(text, tools)
    return reading.text, reading.calls, reading.problems


def in_stated_format(messages, tools):
    """The messages that a template without tools is given."""
    given = []
    WITHOUT_TEMPLATE.render(messages, tools, template=lambda messages, *_: given.extend(messages))
    return given


def add(a: int, b: int = 0) -> int:
    return a + b


def note(text: str, tags: list[str] | None = None, urgent: bool = False, to: str | None = None):
    return {"text": text, "tags": tags}


TOOLS = [Tool(add).schema, Tool(note).schema]
ADD, NOTE = '{"name": "add", "arguments": {"a": 1}}', '{"name": "note", "arguments": {"text": "7"}}'
XML_ADD = "<function=add>\n<parameter=a>\n1\n</parameter>\n</function>"
XML_NOTE = "<function=note>\n<parameter=text>\n7\n</parameter>\n</function>"
LLAMA = f"{ADD}; {NOTE}".replace("arguments", "parameters")
FORMATS = {
    "hermes": f"<tool_call>\n{ADD}\n</tool_call>\n<tool_call>{NOTE}</tool_call>",
    "hermes unclosed": f"<tool_call>{ADD}<tool_call>{NOTE}",
    "xml": f"<tool_call>\n{XML_ADD}\n</tool_call>\n<tool_call>\n{XML_NOTE}\n</tool_call>",
    "xml unwrapped": XML_ADD + XML_NOTE,
    "llama": LLAMA,
    "llama tagged": f"<|python_tag|>{LLAMA}",
    "mistral list": f"[TOOL_CALLS] [{ADD}, {NOTE}]",
    "mistral args": '[TOOL_CALLS]add[ARGS]{"a": 1}[TOOL_CALLS]note[CALL_ID]a1[ARGS]{"text": "7"}',
    "pythonic": "[add(a=1), note(text='7')]",
    "pythonic tagged": "<|python_start|>[add(a=1), note(text='7')]<|python_end|>",
}


def hermes(name, /, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


@pytest.mark.parametrize("thought", ["", f"<think>{hermes('add', a=9)}</think>", "[add(a=9)]</think>"])
@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_its_parallel_calls_and_reasoning_gives_none(name, thought):
    calls = [("add", {"a": 1}), ("note", {"text": "7"})]
    assert parse_tool_calls(f"{thought}\n{FORMATS[name]}", TOOLS) == (thought, calls, [])


def test_xml_values_take_the_type_of_their_parameter():
    values = {"text": " [1]\n", "tags": '["x"]', "urgent": "True", "to": "None"}
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>" for key, value in values.items())
    _, calls, _ = parse_tool_calls(f"<function=note>{body}</function>", TOOLS)
    assert calls == [("note", {"text": " [1]\n", "tags": ["x"], "urgent": True, "to": None})]


@pytest.mark.parametrize(
    "text",
    [
        " It is 3.\n",
        '{"name": "Ada", "age": 36}',
        '{"name": "Ada"',
        "[1, 2]",
        "[]",
        "[sqrt(2), sqrt(3)]",
        f"One could send {ADD} or [add(a=1)].",
        f"<think>perhaps {hermes('add', a=1)}",
    ],
)
def test_what_is_no_call_stays_text(text):
    assert parse_tool_calls(text, TOOLS) == (text, [], [])


@pytest.mark.parametrize(
    ("text", "feedback"),
    [
        ('<tool_call>{"name": "add", "arguments": {"a": </tool_call>', "not valid JSON"),
        (f"<tool_call>{ADD}}}</tool_call>", "more brackets"),
        ('<tool_call>{"name": "add", "a": 1}</tool_call>', 'under "arguments"'),
        ('<tool_call>{"name": "add", "arguments": [1]}</tool_call>', "must be a JSON object"),
        ("<tool_call>3</tool_call>", 'with "name"'),
        (hermes("sub", a=1), "no tool named 'sub'; the tools are add, note"),
        (hermes("add", a=float("nan")), "plain JSON"),
        (hermes("note", text="\ud800"), "plain JSON"),
        (hermes("add", a=json.loads("[" * 40 + "]" * 40)), "plain JSON"),
        ("<function=add><parameter=a>1</function>", "</parameter>"),
        ("<function=add><parameter=a>1", "</function>"),
        (ADD[:-1], "not valid JSON"),
        (f"{ADD} Done.", "whole reply"),
        ("[TOOL_CALLS]add[ARGS]{", "not valid JSON"),
        ("[add(a=len('x'))]", "literal"),
        ("[add(1)]", "named"),
        ("[add(a=1]", "not a valid list"),
        ("[sub(a=1)]", "no tool named"),
    ],
)
def test_a_bad_call_stays_in_the_text_and_gets_feedback(text, feedback):
    content, calls, (problem,) = parse_tool_calls(text, TOOLS)
    assert (content, calls) == (text, [])
    assert feedback in problem


def test_good_calls_leave_the_text_and_bad_ones_do_not():
    content, calls, problems = parse_tool_calls(f"So.{hermes('add', a=1)} {hermes('sub')} Wait.", TOOLS)
    assert (content, calls, len(problems)) == (f"So. {hermes('sub')} Wait.", [("add", {"a": 1})], 1)


PIECES = [
    *["<tool_call>", "</tool_call>", "<function=", "<function=add>", "</function>", "<parameter=a>"],
    *[
        "</parameter>",
        "<think>",
        "</think>",
        "[TOOL_CALLS]",
        "[ARGS]",
        "<|python_tag|>",
        "[add(",
        "a=",
        "add",
    ],
    *['{"name": "add"', '{"a":', "1e999", "\\ud800", "lambda:", "1+", "{}", *"{}[]()\"',;-9 \n\0é", ADD],
]


def test_any_reply_is_read_without_an_error():
    draw, made = random.Random(0), 0
    for _ in range(10_000):
        text = draw.choice(["", *FORMATS.values()])
        for _ in range(draw.randrange(6)):
            at = draw.randint(0, len(text))
            text = text[:at] + draw.choice(PIECES) + text[at + draw.choice([0, 0, 1, 9]) :]
        content, calls, problems = parse_tool_calls(text, TOOLS)
        assert calls or content == text
        assert all(name in ("add", "note") and isinstance(values, dict) for name, values in calls)
        assert json.loads(json.dumps([calls, problems], allow_nan=False))[1] == problems
        made += len(calls)
    assert made > 3000


@pytest.mark.parametrize("opening", ["", "<tool_call>", "[add(a=", "<function=add><parameter=a>"])
def test_a_reply_that_repeats_itself_takes_linear_time(opening):
    for piece in PIECES:
        start = time.process_time()
        parse_tool_calls(opening + piece * (100_000 // len(piece)), TOOLS)
        assert time.process_time() - start < 2, piece


def call_of(name, arguments):
    return {"id": name, "type": "function", "function": {"name": name, "arguments": arguments}}


CONVERSATION = [
    {"role": "user", "content": "go"},
    {"role": "assistant", "tool_calls": [call_of("add", {"a": 1}), call_of("note", '{"text": "7"}')]},
    {"role": "tool", "content": "1"},
    {"role": "tool", "content": "ok"},
    {"role": "assistant", "content": " <tool_call>{ \n"},
    {"role": "user", "content": "again"},
]


def test_the_stated_format_is_one_that_we_read():
    given = copy.deepcopy(CONVERSATION)
    system, first, calls, results, *rest = in_stated_format(given, TOOLS)
    assert system["role"] == "system"
    assert all(json.dumps(tool["function"]) in system["content"] for tool in TOOLS)
    assert calls == {"role": "assistant", "content": f"{hermes('add', a=1)}\n{hermes('note', text='7')}"}
    blocks = "<tool_response>1</tool_response>\n<tool_response>ok</tool_response>"
    assert results == {"role": "user", "content": blocks}
    assert [first, *rest] == [given[0], *given[4:]]
    assert given == CONVERSATION


def test_the_stated_format_keeps_the_system_message_and_only_grows():
    messages = [{"role": "system", "content": "Be brief."}, *CONVERSATION]
    texts = [
        "".join(f"|{each['role']}:{each['content']}" for each in in_stated_format(messages[:count], TOOLS))
        for count in range(1, len(messages) + 1)
    ]
    assert all(texts[-1].startswith(text) for text in texts)
    assert texts[-1].startswith("|system:Be brief.\n\nYou can use")
    assert texts[-1].count("|system:") == 1


def play(functions, *replies, seconds=5):
    """The messages that followed the prompt in the last question, and the counts."""
    questions = []

    async def ask(question):
        questions.append(question)
        text, calls, problems = parse_tool_calls([*replies, "done"][len(questions) - 1], question.tools)
        return Turn(text, [call_of(*call) for call in calls], problems)

    policy = Policy(ask)
    asyncio.run(tool_agent(functions, seconds)(TASK, policy))
    assert len(questions) == len(replies) + 1
    return questions[-1].messages[1:], policy.outcome.counts


class Place(BaseModel):
    city: str


def book(
    task: Task, where: Place, /, json: Literal["a", "b"], nights: Annotated[int, Field(ge=1)] = 1
) -> list[object]:
    """Books a room.

    Args:
        where (Place): The town,
            as in: Oslo.
        nights: How long.

    Returns:
        nights: Not a parameter.
    """
    return [task.answer, where.city, json, nights]


def test_a_schema_comes_from_the_signature_and_the_docstring():
    function = Tool(book).schema["function"]
    assert (function["name"], function["description"]) == ("book", "Books a room.")
    assert function["parameters"]["required"] == ["where", "json"]
    assert function["parameters"]["properties"] == {
        "where": {"$ref": "#/$defs/Place", "description": "The town, as in: Oslo."},
        "json": {"enum": ["a", "b"], "type": "string"},
        "nights": {"default": 1, "description": "How long.", "minimum": 1, "type": "integer"},
    }


def test_a_tool_gets_typed_values_and_the_task():
    (said, result), counts = play([book], hermes("book", where={"city": "Oslo"}, json="a", nights="2"))
    assert said["tool_calls"][0]["id"] == result["tool_call_id"]
    assert (result["role"], result["content"]) == ("tool", '["42", "Oslo", "a", 2]')
    assert +counts == {"tool_turns": 1}


def test_a_default_may_be_a_pydantic_field():
    def roll(sides: int = Field(6, ge=2)):
        return sides

    (_, default, refused), _ = play([roll], hermes("roll") + hermes("roll", sides=1))
    assert default["content"] == "6" and "greater than or equal to 2" in refused["content"]


def untyped(a): ...
def variadic(*a: int): ...
def opaque(a: threading.Thread): ...
def unresolved(a: "Missing"): ...  # noqa: F821


@pytest.mark.parametrize(
    ("functions", "reason"),
    [
        ([add, add], "Two tools are named 'add'"),
        ([untyped], "'a' of the tool 'untyped' has no type"),
        ([variadic], "any number of values"),
        ([opaque], "no JSON schema"),
        ([unresolved], "Missing"),
        ([lambda: 1], "a function with a name"),
    ],
)
def test_a_tool_that_cannot_be_described_is_refused(functions, reason):
    with pytest.raises(InputError, match=reason):
        tool_agent(functions, 1)


def test_the_calls_of_a_turn_run_at_once_and_answer_in_order():
    barrier = threading.Barrier(3, timeout=3)

    def plain(n: int):
        barrier.wait()
        return n

    async def awaited(n: int):
        await asyncio.to_thread(barrier.wait)
        return n

    messages, _ = play([plain, awaited], hermes("plain", n=1) + hermes("awaited", n=2) + hermes("plain", n=3))
    assert [each["content"] for each in messages[1:]] == ["1", "2", "3"]


def test_the_models_mistakes_become_feedback_and_are_counted():
    release = threading.Event()

    def fails():
        raise TimeoutError("its own")

    def hangs():
        release.wait(10)

    mistakes = hermes("add", a="x", task=1) + hermes("fails") + hermes("hangs") + hermes("sub")
    messages, counts = play([add, fails, hangs], mistakes, "<tool_call>{", seconds=0.5)
    release.set()
    arguments, failed, last, unread = [m["content"] for m in messages if m["role"] != "assistant"]
    hung, unknown = last.split("\n")
    assert "a: Input should be a valid integer" in arguments and "task: Extra inputs" in arguments
    assert (failed, hung) == ("Error: TimeoutError: its own", "Error: hangs took more than 0.5 seconds.")
    assert "no tool named 'sub'" in unknown and "not valid JSON" in unread
    assert (counts["malformed"], counts["tool_errors"]) == (3, 2)


@pytest.mark.parametrize("outage", [Unavailable, ConnectionRefusedError])
def test_an_outage_is_not_feedback(outage):
    def down():
        raise outage("the database is down")

    with pytest.raises(outage):
        play([add, down], hermes("add", a=1) + hermes("down"))
