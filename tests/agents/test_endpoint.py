import asyncio
import json
import time
from contextlib import asynccontextmanager, suppress

import aiohttp
import openai
import psutil
import pytest

from rlhf.agents.policy import Policy
from rlhf.agents.script import script_agent
from rlhf.agents.turn import Question, Turn
from rlhf.episode import Task
from rlhf.errors import InputError

HELLO = [{"role": "user", "content": "hi"}]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
CALLS = [
    {"id": f"call{n}", "type": "function", "function": {"name": "add", "arguments": {"a": n}}} for n in (1, 2)
]
TASK = Task("ab", "say {level} $(date)", None, "train", {"level": 3, "name": "a b; c"}, "train.jsonl line 1")


def scripted(*answers):
    """A policy that gives, or raises, these answers in turn, and the questions that it was asked."""
    questions = []

    async def ask(question):
        questions.append(question)
        if isinstance(answer := answers[len(questions) - 1], Exception):
            raise answer
        return answer

    return Policy(ask), questions


@asynccontextmanager
async def client_of(policy):
    async with policy.endpoint() as (url, key):
        assert url.startswith("http://127.0.0.1:")
        direct = openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(base_url=url, api_key=key, http_client=direct) as client:
            yield client


def complete(policy, **request):
    async def run():
        async with client_of(policy) as client:
            return await client.chat.completions.create(**{"model": "any", "messages": HELLO, **request})

    return asyncio.run(run())


@pytest.mark.parametrize("streamed", [False, True])
def test_the_official_client_calls_tools_and_its_history_comes_back_as_it_left(streamed):
    first = Turn("", CALLS, prompt_tokens=5, reply_tokens=7)
    policy, questions = scripted(first, Turn("é3", finish="length"))
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "ok"} for call in CALLS]

    async def create(client, messages):
        request = {"model": "any", "messages": messages, "tools": TOOLS}
        if not streamed:
            return await client.chat.completions.create(**request)
        async with client.chat.completions.stream(
            **request, stream_options={"include_usage": True}
        ) as stream:
            await stream.until_done()
            return stream.current_completion_snapshot

    async def run():
        async with client_of(policy) as client:
            assert [model.id async for model in client.models.list()] == ["policy"]
            one = await create(client, HELLO)
            return one, await create(client, [*HELLO, one.choices[0].message.model_dump(), *results])

    one, two = asyncio.run(run())
    assert (one.choices[0].finish_reason, one.usage.prompt_tokens, one.usage.total_tokens) == (
        "tool_calls",
        5,
        12,
    )
    assert [call.function.arguments for call in one.choices[0].message.tool_calls] == ['{"a": 1}', '{"a": 2}']
    assert (two.choices[0].finish_reason, two.choices[0].message.content) == ("length", "é3")
    assert questions[1] == Question([*HELLO, first.message, *results], TOOLS, None, ())


def test_a_request_is_reduced_to_plain_messages_and_limits():
    policy, questions = scripted(Turn("ok"))
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b" * 2**21}]
    messages = [{"role": "developer", "content": parts, "name": None}]
    ignored = {"temperature": 0, "top_p": 0.1, "seed": 1, "n": 1, "response_format": {"type": "text"}}
    complete(
        policy,
        messages=messages,
        tools=TOOLS,
        tool_choice="none",
        max_completion_tokens=9,
        stop="x",
        **ignored,
    )
    assert questions == [Question([{"role": "system", "content": "a\n" + "b" * 2**21}], [], 9, ("x",))]


@pytest.mark.parametrize(
    ("request_", "reason"),
    [
        ({"n": 2}, "n=2 is not supported"),
        ({"tool_choice": "required"}, "not among the tools"),
        ({"tool_choice": TOOLS[0]}, "not among the tools"),
        ({"response_format": {"type": "grammar"}}, "response_format"),
        ({"logprobs": True}, "logprobs"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "No address"),
        ({"messages": []}, "at least one"),
        ({"messages": ["hi"]}, "list of objects"),
        ({"messages": [{"role": "robot"}]}, "role"),
        ({"tools": [{"type": "custom"}]}, "'function'"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"stop": [1]}, "stop"),
    ],
)
def test_what_cannot_be_honoured_is_refused(request_, reason):
    policy, questions = scripted()
    with pytest.raises(openai.BadRequestError, match=reason):
        complete(policy, **request_)
    assert not questions


@pytest.mark.parametrize(
    ("answer", "raised", "reason", "limit"),
    [
        ("turns", openai.BadRequestError, "reached its limit", "turns"),
        (ValueError("roles must alternate"), openai.BadRequestError, "must alternate", None),
        (OSError("the generator is gone"), OSError, "is gone", None),
    ],
)
def test_a_turn_that_is_not_given_is_not_retried(answer, raised, reason, limit):
    policy, questions = scripted(answer)
    with pytest.raises(raised, match=reason):
        complete(policy, stream=True)
    assert (len(questions), policy.outcome.limit) == (1, limit)


def test_an_agent_cannot_swallow_a_failure_of_ours():
    async def run():
        async with client_of(scripted(OSError("gone"))[0]) as client:
            with suppress(openai.InternalServerError):
                await client.chat.completions.create(model="any", messages=HELLO)

    with pytest.raises(OSError, match="gone"):
        asyncio.run(run())


async def post(url, key, data=None):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    data = data or json.dumps({"messages": HELLO})
    async with aiohttp.request("POST", f"{url}/chat/completions", data=data, headers=headers) as response:
        return response.status


def test_only_its_own_key_opens_an_episode_and_only_while_it_lasts():
    (ours, asked), (theirs, asked_there) = scripted(Turn("ok")), scripted()

    async def run():
        async with ours.endpoint() as (url, key), theirs.endpoint() as (other_url, other_key):
            assert url != other_url
            assert [await post(url, each) for each in (None, other_key, "é", key)] == [401, 401, 401, 200]
            assert [await post(url, key, "{"), await post(f"{url}/x", key)] == [400, 404]
        assert not [each for each in psutil.Process().net_connections() if f":{each.laddr.port}/" in url]

    asyncio.run(run())
    assert (len(asked), asked_there) == (1, [])


@pytest.mark.parametrize("disconnects", [False, True])
def test_no_turn_outlives_its_request_or_its_episode(disconnects):
    async def run():
        started, ended = asyncio.Event(), asyncio.Event()

        async def ask(question):
            started.set()
            try:
                await asyncio.sleep(60)
            finally:
                ended.set()

        async with asyncio.timeout(10), Policy(ask).endpoint() as address:
            request = asyncio.create_task(post(*address))
            await started.wait()
            if disconnects:
                request.cancel()
                await ended.wait()
        assert ended.is_set()
        await asyncio.gather(request, return_exceptions=True)
        assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(run())


def script(tmp_path, text, *args, name="agent.py"):
    (tmp_path / name).write_text(text)
    (tmp_path / name).chmod(0o644 if name.endswith(".py") else 0o755)
    return script_agent(str(tmp_path / name), list(map(str, args)))


CHATS = """
import json, os, sys
from openai import OpenAI

assert os.environ["OPENAI_BASE_URL"].startswith("http://127.0.0.1:")
assert os.environ["ANTHROPIC_BASE_URL"] + "/v1" == os.environ["OPENAI_BASE_URL"]
assert os.environ["ANTHROPIC_API_KEY"] == os.environ["OPENAI_API_KEY"]
assert "inherited" not in os.environ.values()
assert os.environ["no_proxy"] == os.environ["NO_PROXY"] == "inside,127.0.0.1,localhost"
create = OpenAI(base_url=os.environ["OPENAI_BASE_URL"]).chat.completions.create
messages = [{"role": "user", "content": json.dumps([sys.stdin.read(), *sys.argv[1:]])}]
text = "".join(c.choices[0].delta.content or "" for c in create(model="x", messages=messages, stream=True))
create(model="x", messages=[{"role": "user", "content": text}])
"""


def test_a_program_gets_the_task_as_plain_text_and_reaches_the_policy(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "inside")
    for name in ("API_KEY", "AUTH_TOKEN", "API_URL", "BASE_URL"):
        monkeypatch.setenv(f"ANTHROPIC_{name}", "inherited")
    policy, questions = scripted(Turn("one"), Turn("two"))
    asyncio.run(script(tmp_path, CHATS, "{prompt}", "--n={level}{name}", '{"a": {b}}')(TASK, policy))
    given, echoed = (question.messages[0]["content"] for question in questions)
    assert json.loads(given) == [TASK.prompt, TASK.prompt, "--n=3a b; c", '{"a": {b}}']
    assert echoed == "one"


def test_a_failed_program_reports_the_end_of_its_errors(tmp_path):
    flood = "import sys\nprint('x' * 10**7)\nsys.exit('y' * 10**7 + 'the cause')"
    unread = Task("ab", "z" * 10**6, None, "train", {}, "")
    with pytest.raises(RuntimeError, match=r"agent.py exited with status 1\. y+the cause$") as caught:
        asyncio.run(script(tmp_path, flood)(unread, scripted()[0]))
    assert len(str(caught.value)) < 2100


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize("cancelled", [False, True])
def test_a_programs_children_end_with_the_episode(tmp_path, cancelled):
    file = tmp_path / "pids"
    text = f'#!/bin/sh\nsleep 60 &\necho $$ $! > "$1.new"\nmv "$1.new" "$1"\n{"wait" * cancelled}\n'

    async def run():
        episode = asyncio.create_task(script(tmp_path, text, file, name="agent")(TASK, scripted()[0]))
        async with asyncio.timeout(10):
            while not file.exists():
                await asyncio.sleep(0.01)
            if cancelled:
                episode.cancel()
            await asyncio.wait([episode])
        assert episode.cancelled() if cancelled else episode.result() is None

    asyncio.run(run())
    pids, deadline = [int(each) for each in file.read_text().split()], time.monotonic() + 2
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert [is_running(pid) for pid in pids] == [False, False]


def test_a_program_that_cannot_run_is_refused_at_once(tmp_path):
    with pytest.raises(InputError, match="there is no file"):
        script_agent(str(tmp_path / "agent.py"), [])
    (tmp_path / "agent.sh").write_text("")
    with pytest.raises(InputError, match="not executable"):
        script_agent(str(tmp_path / "agent.sh"), [])
