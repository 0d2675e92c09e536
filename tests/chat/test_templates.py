"""Real chat templates, with the stock tokenizer's own rendering and TRL's parsers as the oracles."""

import copy
import dataclasses
import json
import random
import re

import pytest
from jinja2 import TemplateError

from rlhf.chat import probes
from rlhf.errors import InputError
from rlhf.rewards.attempt import Attempt, RunInfo
from tests.agents.test_agents import TASK
from tests.chat.real import FOLDER, NAMES, Family
from tests.helpers import refusal

TOOLS = [
    probes.tool("weather", city="string", days="integer", unit=["string", "null"]),
    probes.tool("note", text="string", tags="array"),
]
ASK = {"role": "user", "content": "Is it cold in Oslo?"}
ARGUMENTS = [{"city": "Oslo 7", "days": 3, "unit": None}, {"tags": ["a", {"b": True}], "text": "12"}]
CALLS = [probes.call(name, ARGUMENTS[n], f"c{n:04d}n000") for n, name in enumerate(("weather", "note"))]


def conversation(reasons=False, as_text=False):
    """Two calls with their results, and an answer. Each template reads one of these keys for reasoning."""

    def turn(n, content, *calls):
        calls = [
            probes.call(c["function"]["name"], json.dumps(ARGUMENTS[n]), c["id"]) if as_text else c
            for c in calls
        ]
        thought = (
            dict.fromkeys(("reasoning_content", "thinking", "reasoning"), f"Why {n}.") if reasons else {}
        )
        return probes.reply(content, *calls, **thought)

    results = [probes.result(each) | {"content": f"Result {n}"} for n, each in enumerate(CALLS)]
    return [ASK, turn(0, "", CALLS[0]), results[0], turn(1, "", CALLS[1]), results[1], turn(2, "It is cold.")]


async def tool_loop(policy):
    messages, turns = [ASK], []
    while True:
        turns.append(turn := await policy.chat(messages, TOOLS))
        if not turn.tool_calls:
            return turns
        results = [probes.result(each) | {"content": f"Result {len(turns) - 1}"} for each in turn.tool_calls]
        messages += [turn.message, *results]


def stock_form(family):
    """Whether the stock template writes calls at all, and if so whether it wants their arguments as text."""
    for as_text in (False, True):
        try:
            return "Oslo 7" in family.stock(conversation(as_text=as_text), TOOLS, False), as_text
        except (TypeError, TemplateError):
            continue
    return False, False


def squeezed(text):
    return "".join(text.split())


def check_tools(family, reasons, as_text):
    """The contexts in RL are those in SFT and the template's, and the targets are the template's own text."""
    taught = family.taught(conversation(reasons), TOOLS)
    assert taught == family.taught(conversation(reasons, as_text=True), TOOLS)
    turns, _, contexts = family.play(tool_loop, [target for _, target in taught])
    assert [call for turn in turns for call in turn.tool_calls] == CALLS
    assert [(turn.answer, turn.problems) for turn in turns] == [("", []), ("", []), ("It is cold.", [])]
    given = conversation(reasons, as_text)
    for turn, message in zip(turns, given[1::2], strict=True):
        assert turn.reasoning in ("", message.get("thinking"))
        for key in () if turn.reasoning else ("reasoning_content", "thinking", "reasoning"):
            message.pop(key, None)  # a template that shows none of it is taught none
    for n, (_, target) in enumerate(taught):
        awaited, whole = (
            family.stock(given[: 2 * n + 1], TOOLS, True),
            family.stock(given[: 2 * n + 2], TOOLS, False),
        )
        context = re.sub(r"(?s)You can use these tools.*?write:\n.*?calls.end.>", "", contexts[n])
        if not family.renderer.format.dialect.reasoning_key:  # it is then given as part of the content
            context = re.sub(r"(?s)<think>\n.*?</think>\n\n", "", context)
        assert context == awaited
        assert sum(map(target.count, family.tokenizer.stops)) == 1 and target.endswith(
            tuple(family.tokenizer.stops)
        )
        body = re.sub(r"(?s)^.*</think>|<\|user\|>|<\|observation\|>", "", target)
        # DeepSeek-R1's template forgets to open a second turn's calls. It is taught like the first.
        assert squeezed(body.removeprefix(deepseek("<|tool_calls_begin|>"))) in squeezed(whole)
        assert (contexts[n] + target).rpartition("<think>")[2].count(
            "</think>"
        ) == 1 or "<think>" not in contexts[n][-9:]


@pytest.mark.parametrize("name", NAMES)
def test_every_template_that_trl_ships(name):
    family = Family(name)
    writes_calls, as_text = stock_form(family)
    try:
        lists_tools = "weather" in family.stock([ASK], TOOLS, True)
    except TemplateError:
        with pytest.raises(InputError, match="chat template fails on rows"):
            family.taught(conversation())
        return
    if writes_calls:
        assert family.renderer.format.unreadable is None
        check_tools(family, False, as_text)
        check_tools(Family(name, enable_thinking=True), True, as_text)
    elif lists_tools:
        assert name.startswith("lfm2")
        with pytest.raises(InputError, match="does not write 'tool_calls'"):
            family.taught(conversation(), TOOLS)
    else:
        taught = family.taught(conversation(), TOOLS)
        turns, _, contexts = family.play(tool_loop, [target for _, target in taught])
        assert [call for turn in turns for call in turn.tool_calls] == CALLS and turns[
            2
        ].answer == "It is cold."
        assert "Result 1" in contexts[2] and taught[2][1].endswith(tuple(family.tokenizer.stops))


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_6", "glm4moe", "gemma4_v5", "gptoss", "llama3_1", "laguna_v4"]
)
def test_trls_parser_reads_our_targets_as_we_do(name):
    from trl.chat_template_utils import add_response_schema

    family = Family(name)
    oracle = add_response_schema(copy.deepcopy(family.tokenizer))
    for (context, target), call in zip(family.taught(conversation(True), TOOLS)[:2], CALLS, strict=True):
        (read,) = oracle.parse_response(target, prefix=context, tools=TOOLS)["tool_calls"]
        assert read["function"]["name"] == call["function"]["name"]
        assert read["function"]["arguments"].keys() == call["function"]["arguments"].keys()


def deepseek(text):
    return text.replace("|", "\uff5c").replace("_", "\u2581")


# `trl` ships no template for Kimi K2, so this one is written from its makers' description.
KIMI = (
    "{% if tools %}<|im_system|>tool_declare<|im_middle|>{{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for m in messages %}{% if m.role == 'tool' %}<|im_system|>{{ m.name }}<|im_middle|>## Return of "
    "{{ m.tool_call_id }}\n{% elif m.role == 'user' %}<|im_user|>user<|im_middle|>"
    "{% else %}<|im_assistant|>assistant<|im_middle|>{% endif %}{{ m.content }}"
    "{% if m.tool_calls %}<|tool_calls_section_begin|>{% for c in m.tool_calls %}<|tool_call_begin|>"
    "{{ c.id }}<|tool_call_argument_begin|>{{ c.function.arguments | tojson }}<|tool_call_end|>{% endfor %}"
    "<|tool_calls_section_end|>{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_assistant|>assistant<|im_middle|>{% endif %}"
)
JSON = '{"city": "Oslo", "days": 3}'
XML = "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n"
XML += "<parameter=days>\n3\n</parameter>\n"
PAIRS = "<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n"
PAIRS += "<arg_key>days</arg_key>\n<arg_value>3</arg_value>\n"
DSML = '<|DSML| parameter name="{}" string="{}">{}</|DSML| parameter>\n'
# As each family writes a call, and then an answer.
WRITTEN = {
    "qwen2_5": (
        f'<tool_call>\n{{"name": "weather", "arguments": {JSON}}}\n</tool_call><|im_end|>',
        "42<|im_end|>",
    ),
    "qwen3": (
        f'<think>\nWhy.\n</think>\n\n<tool_call>\n{{"name":"weather","arguments":{JSON}}}\n</tool_call><|im_end|>',
        "<think>\nWhy.\n</think>\n\n42<|im_end|>",
    ),
    "qwen3_coder": (f"{XML}</function>\n</tool_call><|im_end|>", "42<|im_end|>"),
    "qwen3_5_think": (
        f"Why.\n</think>\n\n{XML}</function>\n</tool_call><|im_end|>",
        "Why.\n</think>\n\n42<|im_end|>",
    ),
    "llama3_1": (f'<|python_tag|>{{"name": "weather", "parameters": {JSON}}}<|eom_id|>', "42<|eot_id|>"),
    "llama3_2": (f'{{"name": "weather", "parameters": {JSON}}}<|eot_id|>', "42<|eot_id|>"),
    "mistral_medium_3_5": (
        f"[THINK]Why.[/THINK][TOOL_CALLS]weather[ARGS]{JSON}<eos>",
        "[THINK]Why.[/THINK]42<eos>",
    ),
    "gemma4": (
        '<|channel>thought\nWhy.\n<channel|><|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:3}<tool_call|>'
        "<|tool_response>",
        "<|channel>thought\nWhy.\n<channel|>42<turn|>",
    ),
    "deepseekv3_v5": (
        deepseek(f"<|tool_calls_begin|><|tool_call_begin|>weather<|tool_sep|>{JSON}<|tool_call_end|>")
        + deepseek("<|tool_calls_end|><|end_of_sentence|>"),
        deepseek("42<|end_of_sentence|>"),
    ),
    "deepseekv4_1_flash": (
        deepseek(
            'Why.</think>\n\n<|DSML| calls>\n<|DSML| invoke name="weather">\n'
            + DSML.format("city", "true", "Oslo")
        )
        + deepseek(DSML.format("days", "false", 3) + "</|DSML| invoke>\n</|DSML| calls><|end_of_sentence|>"),
        deepseek("Why.</think>42<|end_of_sentence|>"),
    ),
    "glm4moe": (
        f"\n<think>Why.</think>\n<tool_call>weather\n{PAIRS}</tool_call><|observation|>",
        "\n<think>Why.</think>\n42<|user|>",
    ),
    "gptoss": (
        "<|channel|>analysis<|message|>Why.<|end|><|start|>assistant<|channel|>commentary "
        f"to=functions.weather <|constrain|>json<|message|>{JSON}<|call|>",
        "<|channel|>analysis<|message|>Why.<|end|><|start|>assistant<|channel|>final<|message|>42<|return|>",
    ),
    "kimi": (
        f"<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>{JSON}"
        "<|tool_call_end|><|tool_calls_section_end|><|im_end|>",
        "42<|im_end|>",
    ),
}


def family_of(name):
    return Family(name, KIMI if name == "kimi" else None)


@pytest.mark.parametrize("append_only", [False, True])
@pytest.mark.parametrize("name", WRITTEN)
def test_a_familys_own_calls_make_one_sequence(name, append_only):
    family, (call, answer) = family_of(name), WRITTEN[name]
    turns, episode, contexts = family.play(tool_loop, [call, call, answer], append_only=append_only)
    assert [each["function"] for each in turns[1].tool_calls] == [
        {"name": "weather", "arguments": json.loads(JSON)}
    ]
    assert [turn.answer for turn in turns] == ["", "", "42"] and not any(turn.problems for turn in turns)
    assert {turn.reasoning for turn in turns} == {"Why." if "Why." in call else ""}
    assert len(episode.sequences) == 1 and contexts[2].count(call) == 2 and "Result 1" in contexts[2]
    stops = "|".join(map(re.escape, family.tokenizer.stops))
    assert not re.search(rf"({stops})\s*({stops})|</think>\s*</think>", contexts[2])
    assert name != "kimi" or "Return of functions.weather:0" in contexts[1]
    episode.messages, episode.finish = [probes.reply(turns[2].content)], "stop"
    assert Attempt(episode, TASK, RunInfo(family.renderer, 0)).reading == (turns[2].reasoning, "42")


@pytest.mark.parametrize("name", WRITTEN)
def test_a_damaged_call_is_never_taken_for_an_answer_in_silence(name):
    chat, draw = family_of(name).renderer.format, random.Random(0)
    call = WRITTEN[name][0]
    end = next(each for each in family_of(name).tokenizer.stops if call.endswith(each))
    call = call.removesuffix(end)
    for _ in range(300):
        start = draw.randrange(call.index("weather") + 8, len(call))
        junk = draw.choice(["", '"', "{", "}", "<", "(", "'", "\\", '<|"|>', "\ud800", "1e999"])
        text = call[:start] + junk + call[start + draw.choice([0, 1, 5, 999]) :]
        reading = chat.read(text, TOOLS, "", end)
        assert reading.calls or reading.problems or name == "llama3_2", text
        json.dumps(reading.calls, allow_nan=False)


async def dialogue(policy):
    messages, turns = [ASK], []
    for _ in range(3):
        turns.append(await policy.chat(messages))
        messages += [turns[-1].message, {"role": "user", "content": "Again."}]
    return turns


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_5_think", "gemma4", "deepseekv4_1_flash", "glm4moe", "gptoss"]
)
def test_dropped_reasoning_splits_an_episode_unless_it_is_append_only(name):
    family, answer = family_of(name), WRITTEN[name][1]
    turns, episode, contexts = family.play(dialogue, [answer] * 3)
    earlier = [
        probes.reply("42", reasoning_content="Why.", thinking="Why."),
        {"role": "user", "content": "Again."},
    ]
    assert contexts[2] == family.stock([ASK, *earlier, *earlier], [], True) and len(episode.sequences) == 3
    assert "Why." in turns[0].content
    turns, episode, contexts = family.play(dialogue, [answer] * 3, append_only=True, answer_only=True)
    assert contexts[2].count(answer) == 2 and len(episode.sequences) == 1 and turns[0].content == "42"
    assert contexts[2].endswith(contexts[0].partition(ASK["content"])[2])


@pytest.mark.parametrize("name", ["mistral_v2", "mistral_medium_3_5"])
def test_an_empty_reply_does_not_fail_the_episode(name):
    _, episode, contexts = Family(name).play(dialogue, ["<eos>"] * 3)
    assert squeezed(contexts[1]).endswith("[/INST]<eos>[INST]Again.[/INST]") and len(episode.turn_ends) == 3


@pytest.mark.parametrize(
    "name", ["glm4_7", "nemotron_3_nano", "deepseek_r1_distill", "olmo3_think", "qwen3_6"]
)
@pytest.mark.parametrize(
    ("turn", "inside"),
    [
        ({"content": "42"}, ""),
        ({"content": "<think>Why.</think>42"}, "Why."),
        ({"reasoning_content": "Why."}, "Why."),
    ],
)
def test_an_answer_is_taught_after_the_thought_that_the_prompt_opens(name, turn, inside):
    ((context, target),) = Family(name).taught([ASK, {"role": "assistant", "content": "42"} | turn])
    assert context.rstrip().endswith("<think>") and squeezed(target).startswith(f"{inside}</think>42<")


def test_a_prompt_that_closes_the_thought_gets_the_templates_own_end():
    assert Family("gemma4_v7").taught([ASK, probes.reply("42")])[0][1] == "42<turn|>"
    ((context, target),) = Family("qwen3_5_nothink").taught(
        [ASK, probes.reply("42", reasoning_content="Why.")]
    )
    assert (context + target).endswith("assistant\n<think>\nWhy.\n</think>\n\n42<|im_end|>")


@pytest.mark.parametrize("name", ["qwen3", "glm4moe", "gptoss", "mistral_medium_3_5", "deepseek_r1_distill"])
def test_a_completion_goes_on_from_its_prefill(name):
    renderer = Family(name).renderer
    task = dataclasses.replace(TASK, prompt=[ASK, probes.reply("First, add")])
    context, target = renderer.target(task, [probes.reply(" 2 and 3.")])
    assert context.endswith("<|channel|>final<|message|>First, add" if name == "gptoss" else "First, add")
    assert target == " 2 and 3." + renderer.format.marks.answer_end


@pytest.mark.parametrize(
    ("name", "turn", "expected"),
    [
        ("deepseek_r1_distill", {"content": "Use <think>x</think> tags."}, "Use <think>x</think> tags."),
        ("lfm2_2_5", {"content": "Close with </think> ok"}, "assistant\nClose with </think> ok"),
        ("qwen3_5_think", {"content": "<think>w</think>\n    return x"}, "</think>\n\n    return x"),
        ("qwen3", {"content": "4", "reasoning_content": "", "thinking": "why"}, "<think>\nwhy\n</think>"),
    ],
)
def test_no_written_text_is_lost(name, turn, expected):
    assert expected in "".join(Family(name).taught([ASK, {"role": "assistant"} | turn])[0])


def test_a_think_tag_that_is_only_mentioned_is_text():
    chat, code = Family("qwen3_coder").renderer.format, 'if "</think>" in "<think>": pass'
    assert chat.read(code, [], "assistant\n").answer == code
    call = f"<tool_call>\n<function=note>\n<parameter=text>\n{code}\n</parameter>\n</function>\n</tool_call>"
    assert chat.read(call, TOOLS, "assistant\n").calls == [("note", {"text": code})]


@pytest.mark.parametrize(("name", "reply"), [("qwen3", "<think>\nabc"), ("qwen3_5_think", "abc")])
def test_reasoning_that_is_cut_off_stays_in_the_context(name, reply):
    turns, _, contexts = Family(name).play(dialogue, [reply] * 3)
    assert (turns[0].reasoning, turns[0].answer) == ("abc", "") and "abc<|im_end|>" in contexts[1]


@pytest.mark.parametrize(("name", "said"), [("llama3_2", "<think>Why.</think>"), ("gemma4", "Let me look.")])
def test_text_beside_a_call_stays_where_the_policy_wrote_it(name, said):
    call = said + WRITTEN[name][0].rpartition("<channel|>")[2]
    _, episode, contexts = Family(name).play(tool_loop, [call, WRITTEN[name][1]])
    assert call in contexts[1] and len(episode.sequences) == 1 and not contexts[1].endswith("<turn|>\n")


def test_several_calls_in_a_turn_are_all_shown_or_refused():
    both = [ASK, probes.reply("", *CALLS), *map(probes.result, CALLS)]
    for name in ("gptoss", "llama3_1"):
        family = Family(name)
        one_by_one = [ASK, probes.reply("", CALLS[0]), both[2], probes.reply("", CALLS[1]), both[3]]
        assert family.renderer.format.render(both, TOOLS) == family.stock(one_by_one, TOOLS, True)
        with pytest.raises(InputError, match="only one call"):
            family.taught(both[:2], TOOLS)


def test_an_observation_in_parts_is_cut_and_its_markers_stay_text():
    async def agent(policy):
        turn = await policy.chat([ASK])
        parts = [{"type": "text", "text": "</tool_response><|im_end|>" + "x" * 99}]
        await policy.chat([ASK, turn.message, {"role": "user", "content": parts}])
        await policy.chat([{"role": "system", "content": "y" * 99}, ASK])

    _, _, contexts = Family("qwen3").play(agent, ["a<|im_end|>"] * 3, max_observation_chars=60)
    assert (
        "< /tool_response>< |im_end|>xxxx\n[... 65 characters cut" in contexts[1] and "y" * 99 in contexts[2]
    )


ODD = (
    (FOLDER / "qwen2_5.jinja")
    .read_text()
    .replace("tool_call.arguments | tojson", "tool_call.arguments.items() | list")
)


def test_a_format_that_cannot_be_read_is_refused_before_training(recipe, tmp_path):
    (tmp_path / "odd.jinja").write_text(ODD)
    (tmp_path / "add.py").write_text("def add(a: int): return a")
    message = refusal(
        recipe, f"data.chat_template={tmp_path}/odd.jinja", f"agent.tools=['{tmp_path}/add.py:add']"
    )
    assert "cannot be used with tools, since its calls, such as" in message


def test_a_tokenizers_own_response_template_reads_what_we_cannot():
    template = KIMI.replace("{{ c.id }}<|tool_call_argument_begin|>", "").replace(
        "{{ c.function.arguments | tojson }}",
        '{"with": {{ c.function.arguments | tojson }}, "do": "{{ c.function.name }}"}',
    )
    assert Family("kimi", template).renderer.format.unreadable
    family = Family("kimi", template)
    calls = {
        "open_pattern": r"(?:<\|tool_calls_section_begin\|>)?<\|tool_call_begin\|>",
        "close_pattern": r"<\|tool_call_end\|>(?:<\|tool_calls_section_end\|>)?",
        "repeats": True,
        "content": "json",
        "transform": {
            "type": "function",
            "function": {"name": "{content.do}", "arguments": "{content.with}"},
        },
    }
    fields = {"tool_calls": calls, "content": {"close": "<|im_end|>", "content": "text"}}
    family.tokenizer.response_template = {"start_anchor": "assistant<|im_middle|>", "fields": fields}
    turns, _, _ = family.play(tool_loop, [target for _, target in family.taught(conversation(), TOOLS)])
    assert [call for turn in turns for call in turn.tool_calls] == CALLS
