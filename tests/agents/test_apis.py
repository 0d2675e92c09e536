"""The Responses and Messages APIs through their makers' clients, and replies of a demanded form."""

import asyncio
import json
import time
from typing import Literal

import anthropic
import openai
import pydantic
import pytest

from rlhf.agents.turn import Question, Turn
from rlhf.episode import Episode
from rlhf.rewards.blame import Floors
from tests.agents.test_endpoint import CALLS, HELLO, TASK, client_of, script, scripted
from tests.chat import test_templates as real
from tests.chat.real import Family
from tests.helpers import episodes_of, train

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": SCHEMA}}]
FIRST = Turn("Why.</think>So.", CALLS, reasoning="Why.", answer="So.", prompt_tokens=5, reply_tokens=7)
LAST = Turn("é3", answer="é3")
ECHOED = [
    {"role": "system", "content": "Be brief."},
    *HELLO,
    {"role": "assistant", "content": "So.", "reasoning_content": "Why.", "tool_calls": CALLS},
    *({"role": "tool", "content": "ok", "tool_call_id": call["id"]} for call in CALLS),
]


@pytest.mark.parametrize("how", ["whole", "streamed", "by id"])
def test_the_responses_api(how):
    policy, questions = scripted(FIRST, LAST)
    request = {
        "model": "any",
        "instructions": "Be brief.",
        "tools": [{"type": "function", **TOOLS[0]["function"]}],
    }

    async def create(client, **more):
        if how != "streamed":
            return await client.responses.create(**request, **more)
        async with client.responses.stream(**request, **more) as stream:
            return await stream.get_final_response()

    async def run():
        async with client_of(policy) as client:
            one = await create(client, input="hi")
            calls = [each for each in one.output if each.type == "function_call"]
            results = [{"type": "function_call_output", "call_id": e.call_id, "output": "ok"} for e in calls]
            if how == "by id":
                return one, await create(client, input=results, previous_response_id=one.id)
            return one, await create(
                client, input=[*HELLO, *(each.to_dict() for each in one.output), *results]
            )

    one, two = asyncio.run(run())
    openai.types.responses.Response.model_validate(one.to_dict())
    assert (one.output_text, one.usage.total_tokens, two.output_text) == ("So.", 12, "é3")
    assert questions[1] == Question(ECHOED, TOOLS, None, ())


def with_anthropic(policy, use):
    async def run():
        async with policy.endpoint() as (url, key):
            direct = anthropic.DefaultAsyncHttpxClient(trust_env=False)
            async with anthropic.AsyncAnthropic(base_url=url[:-3], api_key=key, http_client=direct) as client:
                return await use(client.messages)

    return asyncio.run(run())


@pytest.mark.parametrize("streamed", [False, True])
def test_the_messages_api(streamed):
    policy, questions = scripted(FIRST, LAST)
    request = {"model": "any", "max_tokens": 9, "system": "Be brief.", "thinking": {"type": "adaptive"}}
    request["tools"] = [{"name": "add", "input_schema": SCHEMA}]

    async def create(api, messages):
        if not streamed:
            return await api.create(**request, messages=messages)
        async with api.stream(**request, messages=messages) as stream:
            return await stream.get_final_message()

    async def use(api):
        one = await create(api, HELLO)
        results = [{"type": "tool_result", "tool_use_id": e.id, "content": "ok"} for e in one.content[2:]]
        later = [{"role": "assistant", "content": one.content}, {"role": "user", "content": results}]
        return one, await create(api, [*HELLO, *later])

    one, two = with_anthropic(policy, use)
    anthropic.types.Message.model_validate(one.to_dict())
    assert (one.stop_reason, one.content[2].input, one.usage.output_tokens) == ("tool_use", {"a": 1}, 7)
    assert (two.stop_reason, two.content[0].text) == ("end_turn", "é3")
    assert questions[1] == Question(ECHOED, TOOLS, 9, ())


@pytest.mark.parametrize(
    ("more", "reason"),
    [
        ({"messages": [*HELLO, {"role": "assistant", "content": "{"}]}, "cannot be begun"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "your own tools"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image", "source": {"type": "url"}}]}]},
            "No address",
        ),
        ({"tool_choice": "any"}, "wrong form"),
    ],
)
def test_the_messages_api_refuses_what_it_cannot_do(more, reason):
    with pytest.raises(anthropic.BadRequestError, match=reason):
        with_anthropic(
            scripted()[0], lambda api: api.create(**{"model": "m", "max_tokens": 9, "messages": HELLO} | more)
        )


class Verdict(pydantic.BaseModel):
    class Part(pydantic.BaseModel):
        score: int = pydantic.Field(gt=2)

    city: str
    mood: Literal["cold", "warm"]
    parts: list[Part] = pydantic.Field(min_length=1)
    sure: bool


@pytest.mark.parametrize(
    ("written", "expected", "repaired"),
    [
        (
            'city": "Oslo", "mood": "warm", "parts": [{"score": 4}], "sure": true}<|im_end|>',
            ("warm", 4, True),
            0,
        ),
        ('city": "Oslo", "mood": "mild", "parts": [{"sco', ("cold", 3, False), 1),
    ],
)
def test_a_structured_reply_is_trained_on_its_sampled_tokens_alone(written, expected, repaired):
    async def agent(policy):
        async with client_of(policy) as client:
            reply = await client.chat.completions.parse(model="m", messages=HELLO, response_format=Verdict)
        return reply.choices[0].message.parsed, policy.outcome.counts

    family = Family("qwen3_5_think")
    (found, counts), episode, (context,) = family.play(agent, [written])
    assert (found.city, found.mood, found.parts[0].score, found.sure) == ("Oslo", *expected)
    assert context.endswith('<think>\n\n</think>\n\n{"') and '"mood"' in context
    assert family.tokenizer.decode(episode.action_ids) == written and counts["repaired"] == repaired


@pytest.mark.parametrize("name", real.WRITTEN)
@pytest.mark.parametrize("choice", ["required", "note"])
def test_a_demanded_call_begins_in_the_familys_own_format(name, choice):
    async def agent(policy):
        turn = await policy.chat([real.ASK], real.TOOLS, tool_choice=choice)
        await policy.chat([real.ASK, turn.message, real.probes.result(turn.tool_calls[0])], real.TOOLS)
        return turn

    family = real.family_of(name)
    ((prompt, target),) = family.taught([real.ASK, real.probes.reply("", real.CALLS[1])], real.TOOLS)
    junk, _, (context, _) = family.play(agent, ["?"] * 2)
    assert (
        junk.was_repaired
        and len(junk.tool_calls) == 1
        and (choice == "note") == ("note" in context[len(prompt) :])
    )
    rest = target.removeprefix(context.removeprefix(prompt))
    turn, episode, _ = family.play(agent, [rest, "a"])
    assert turn.tool_calls[0]["function"] == real.CALLS[1]["function"] and not turn.was_repaired
    assert family.tokenizer.decode(episode.action_ids) == rest + "a" and len(rest) < len(target)


def test_a_schema_that_points_elsewhere_is_refused():
    async def agent(policy):
        await policy.chat(HELLO, json_schema={"$ref": "other.json"})

    with pytest.raises(ValueError, match="schema cannot be used"):
        Family("qwen3").play(agent, ["1<|im_end|>"])


def test_a_repaired_reply_never_beats_one_that_fitted():
    lucky, wrong = Episode("a", 0, 0, counts={"repaired": 1}, reward=1.0), Episode("a", 0, 1, reward=0.25)
    Floors().apply([lucky, wrong])
    assert lucky.reward == 0.25


CLIENT = """
import json, os, pathlib, urllib.request
def ask(**headers):
    body = json.dumps({"messages": [{"role": "user", "content": "hi"}]}).encode()
    headers["Authorization"] = "Bearer " + os.environ["OPENAI_API_KEY"]
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
    return json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]
"""


def test_a_limit_ends_a_script_that_would_retry_for_ever(tmp_path):
    stubborn = CLIENT + "while True:\n    try: ask()\n    except OSError: pass"
    policy, start = scripted(Turn("a"), *["turns"] * 999)[0], time.monotonic()
    asyncio.run(asyncio.wait_for(script(tmp_path, stubborn)(TASK, policy), 60))
    assert policy.outcome.limit == "turns" and time.monotonic() - start < 60


def test_a_script_leaves_a_reward_and_files_and_names_roles(recipe, tmp_path):
    (tmp_path / "bot.py").write_text(
        CLIENT
        + """
ask(**{"X-RLHF-Role": "writer"}), ask(**{"X-RLHF-Train": "false"})
output = pathlib.Path(os.environ["RLHF_OUTPUT"])
(output / "reward").write_text(json.dumps({"writer": int(os.environ["RLHF_SAMPLE"])}))
(output / "patch.txt").write_text("abc")
"""
    )
    (tmp_path / "reward.py").write_text("def score(agent_files): return len(agent_files['patch.txt'])")
    train(
        recipe, f"agent.script={tmp_path}/bot.py", "train.steps=1", "eval=null", "rollout.prompts_per_step=1"
    )
    found = [(each["components"], each["turn_roles"]) for each in episodes_of(recipe, 1)]
    assert found == [({"agent": n, "score": 3}, ["writer"]) for n in range(4)], json.dumps(found)
