"""Episodes of several turns: their tokens, limits and failures, and training on them."""

import asyncio
import io
import json
import threading
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from rlhf.agents.agent import Agent
from rlhf.agents.runner import EpisodeRunner
from rlhf.agents.worker import AgentWorker
from rlhf.cli import main
from rlhf.cluster.local import LocalGroup
from rlhf.cluster.remote_agents import RemoteAgents
from rlhf.cluster.supervisor import WorkerSupervisor
from rlhf.data.chat import Renderer
from rlhf.data.columns import Table
from rlhf.data.layouts import read_tasks
from rlhf.data.order import take_mixed
from rlhf.data.prompts import Prompt
from rlhf.episode import Task
from rlhf.errors import InputError, RunError
from rlhf.generation.interface import Sampling
from rlhf.recipe.agent import AgentSettings
from rlhf.recipe.data import TemplateSettings
from rlhf.recipe.presets import METHODS, ONLINE
from rlhf.rewards.scorer import Scorer
from rlhf.tracking.metrics import rollout_metrics
from rlhf.user_code import load_named
from tests import tiny
from tests.helpers import (
    episodes_of,
    logprobs_of,
    make_engine,
    make_learner,
    policy_batch,
    read_lines,
    refusal,
    reply_of,
    rlhf_command,
    run_command,
    train,
    transfer,
    write_lines,
)

TASK = Task("0a", "begin", None, "rows", {}, "rows.jsonl line 1")
STOPS = frozenset({tiny.EOS, tiny.END_OF_TURN})
CODE = '''
import asyncio, os, pathlib, threading, time
import rlhf

class Counting:
    """Pays for digits in each of its turns."""
    closed, hold = [], threading.Event()

    def __init__(self, turns=3, trouble=None):
        self.left, self.trouble = turns, trouble

    def reset(self, seed):
        self.seed, self.thread = seed, threading.current_thread()
        return f"go {seed % 10}"

    def step(self, action):
        assert threading.current_thread() is self.thread
        self.left -= 1
        if self.trouble == "hang":
            self.hold.wait(60)
        if self.trouble == "crash" and (action == "crash" or self.seed == 1):
            raise ConnectionError("the server is down")
        observation = "x" * 50 + "<end>" if self.trouble == "long" else f"left {self.left}"
        return observation, sum(map(str.isdigit, action)) / 4, not self.left

    def close(self):
        self.closed.append(self)

async def stubborn(task, policy):
    while True:
        try:
            await policy.chat(task.messages)
        except Exception:
            pass

async def placed(task, policy):
    first, second = await asyncio.gather(policy.chat(task.messages), policy.chat(task.messages))
    pathlib.Path(__file__).with_name(f"pid-{os.getpid()}").touch()
    await policy.chat([*task.messages, second.message, {"role": "user", "content": first.content}])
    return len(first.content)

class Slow:
    stages = []

    def __init__(self):
        time.sleep(0.3)

    reset = step = print

    async def close(self):
        await asyncio.sleep(0.3)
        self.stages.append("closed")

async def rebuilding(task, policy):
    await policy.chat(task.messages)
    await policy.chat([{"role": "user", "content": "x" * 50 + chr(0xDCFF)}])
    return 0

async def unrewarded(task, policy):
    await asyncio.gather(policy.chat(task.messages), policy.chat(task.messages))

def fetch() -> str:
    try:
        raise ConnectionRefusedError()
    except OSError as error:
        raise LookupError("as an HTTP client would") from error

def add(a: int, b: int) -> int:
    return a + b

def lookup(name: str) -> str:
    raise rlhf.Unavailable("the directory is down")
'''


@pytest.fixture
def code(tmp_path):
    (tmp_path / "code.py").write_text(CODE)
    return tmp_path / "code.py"


def counting(code, turns=3, trouble=None, **limits):
    options = {"turns": turns, "trouble": trouble}
    return AgentSettings(environment=f"{code}:Counting", options=options, **limits)


def closed(agent):
    return len(Agent(agent)._play.build.closed)


def play(agent, generate, samples=1, tokenizer=None, max_tokens=500, remote=False, new_tokens=5):
    async def run():
        renderer = Renderer(tokenizer or tiny.make_tokenizer(), TemplateSettings())
        here, there = Agent(agent), RemoteAgents([WorkerSupervisor(LocalGroup(AgentWorker([agent])))])
        how = there.play if remote else lambda _, *episode: here.play(*episode)
        replica = SimpleNamespace(generate=generate)
        runner = EpisodeRunner(lambda _: replica, renderer, Scorer([], False, {}), max_tokens, [agent], how)
        sampling = Sampling(new_tokens, stop_ids=STOPS)
        return await runner.run({0: Prompt(TASK, np.ones(1, np.int32))}, samples, sampling, (0,))

    return asyncio.run(run())


class Script:
    """Stands in for the sampler where a test must choose the policy's words. It keeps each context."""

    def __init__(self, *replies, tokenizer=None):
        self.tokenizer, self.replies, self.contexts = tokenizer or tiny.make_tokenizer(), list(replies), []

    async def __call__(self, request):
        self.contexts.append(request.context)
        reply = self.replies.pop(0) if self.replies[1:] else self.replies[0]
        pieces = [reply] if isinstance(reply, str) else reply
        ids = [n for piece in pieces for n in self.tokenizer.encode(piece, add_special_tokens=False)]
        return reply_of([*ids, tiny.END_OF_TURN])


def trained_on(episode):
    """For each turn, the tokens before it in the sequence that the learner is given."""
    starts = [
        (sequence, index)
        for sequence in episode.sequences
        for index in np.flatnonzero(sequence.action_mask & ~np.roll(sequence.action_mask, 1))
    ]
    return [sequence.token_ids[:index].tolist() for sequence, index in starts]


def test_a_word_keeps_the_tokens_that_it_was_sampled_as(code):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["hello"])
    script = Script(["hel", "lo"], tokenizer=tokenizer)
    (episode,) = play(counting(code), script, tokenizer=tokenizer)
    (sequence,) = episode.sequences
    assert (
        tokenizer.decode(sequence.token_ids)
        == "<s>u:go 0<end>a:hello<end>u:left 2<end>a:hello<end>u:left 1<end>a:hello<end>"
    )
    assert tokenizer.convert_tokens_to_ids("hello") not in sequence.token_ids
    assert trained_on(episode) == [each.tolist() for each in script.contexts] and episode.turn_ends == [
        6,
        12,
        18,
    ]


def test_a_template_that_drops_earlier_reasoning_splits_the_episode(code):
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template = tiny.TEMPLATE.replace("message.content", "message.content.split('?')[-1]")
    script = Script("why?1", "2", "how?3")
    (episode,) = play(counting(code), script, tokenizer=tokenizer)
    assert [tokenizer.decode(each.token_ids) for each in episode.sequences] == [
        "<s>u:go 0<end>a:why?1<end>",
        "<s>u:go 0<end>a:1<end>u:left 2<end>a:2<end>u:left 1<end>a:how?3<end>",
    ]
    assert trained_on(episode) == [each.tolist() for each in script.contexts]
    assert tokenizer.decode(episode.action_ids) == "why?1<end>2<end>how?3<end>" and episode.reward == 0.75


@pytest.mark.parametrize("knows_tools", [True, False])
def test_tool_calls_reach_the_learner_as_they_were_written(code, knows_tools):
    tokenizer = tiny.make_tokenizer("".join(map(chr, range(10, 127))))
    tokenizer.chat_template = tiny.TEMPLATE if knows_tools else tiny.TEMPLATE.replace("if tools", "if false")
    call = '<tool_call>{ "name":"add",  "arguments":{"b":2,"a":1}}</tool_call>'
    script = Script("<tool_call>{oops</tool_call>", call + call, "3", tokenizer=tokenizer)
    (episode,) = play(AgentSettings(tools=[f"{code}:add"]), script, tokenizer=tokenizer, max_tokens=5000)
    (sequence,) = episode.sequences
    assert call + call + "<end>" in tokenizer.decode(sequence.token_ids) and '"add"' in tokenizer.decode(
        script.contexts[0]
    )
    assert [each["content"] for each in episode.messages[-3:]] == ["3", "3", "3"]
    assert trained_on(episode) == [each.tolist() for each in script.contexts]
    assert Counter(episode.counts) == Counter(malformed=1, tool_turns=1)


def test_eight_turns_compute_each_token_once_in_the_engine_and_once_in_the_learner(code, model_folder):
    learner, engine, computed = make_learner(model_folder()), make_engine(model_folder()), Counter()
    transfer(learner, engine, 0)
    for name, backbone in (("learner", learner.backbone), ("engine", engine._backbone)):
        backbone.model.get_input_embeddings().register_forward_hook(
            lambda _, ids, __, name=name: computed.update({name: ids[0].numel()})
        )
    episodes = play(counting(code, turns=8), engine.generate, samples=3)
    assert all(len(each.sequences) == 1 and len(each.turn_ends) == 8 for each in episodes)
    for episode in episodes:
        episode.advantages = np.ones(episode.action_count, np.float32)
    learner.accumulate_gradient("policy", policy_batch(episodes))
    # Nothing is predicted from an episode's last token.
    rows = [each.sequences[0].token_ids[:-1] for each in episodes]
    distinct = len({row[:end].tobytes() for row in rows for end in range(1, len(row) + 1)})
    assert computed == {"engine": distinct, "learner": distinct}
    for episode, logprobs in zip(episodes, logprobs_of(learner, episodes), strict=True):
        np.testing.assert_allclose(logprobs, episode.sampler_logprobs, atol=1e-4)


remotely = pytest.mark.parametrize("remote", [False, True])


@remotely
@pytest.mark.parametrize(
    ("settings", "max_tokens", "finish", "turns"),
    [
        ({"max_turns": 2}, 500, "turns", 2),
        ({}, 26, "length", 2),
        ({"trouble": "hang", "timeout_seconds": 0.2}, 500, "time", 1),
    ],
)
def test_a_limit_ends_an_episode_with_a_score(code, remote, settings, max_tokens, finish, turns):
    agent = counting(code, 5, limit_reward=-1, **settings)
    (episode,) = play(agent, Script("7"), max_tokens=max_tokens, remote=remote)
    assert (episode.finish, len(episode.turn_ends), closed(agent)) == (finish, turns, 1)
    assert episode.reward == (-1 if finish == "time" else -0.5)


def test_waiting_for_the_generator_is_not_timed_and_no_turn_waits_for_another_episode(code):
    first_is_done, asked = asyncio.Event(), []

    async def generate(request):
        asked.append(request)
        if len(asked) == 1:
            await first_is_done.wait()
            await asyncio.sleep(0.6)
        elif len(asked) == 4:
            first_is_done.set()
        return reply_of([tiny.END_OF_TURN])

    episodes = play(counting(code, timeout_seconds=0.5), generate, samples=2)
    assert [(each.finish, len(each.turn_ends)) for each in episodes] == [("stop", 3)] * 2


def test_an_agent_cannot_swallow_its_limit(code):
    (episode,) = play(AgentSettings(function=f"{code}:stubborn", max_turns=3), Script("a"))
    assert (episode.finish, episode.reward, len(episode.sequences)) == ("turns", 0, 3)


def test_an_observation_is_cut_and_stays_text(code):
    (episode,) = play(counting(code, 2, "long", max_observation_chars=20), Script("a"))
    assert episode.messages[2]["content"] == "x" * 10 + "\n[... 35 characters cut ...]\nxxxxx< end>"
    assert (episode.sequences[0].token_ids == tiny.END_OF_TURN).sum() == 4


@remotely
def test_a_crashing_environment_is_closed_and_its_episode_removed_and_counted(code, remote):
    agent = counting(code, 1, "crash")
    episodes = sorted(play(agent, Script("crash", "11", "1"), 3, remote=remote), key=lambda e: e.reward or 0)
    assert [each.reward for each in episodes] == [None, 0.25, 0.5] and closed(agent) == 3
    assert "ConnectionError: the server is down (code.py, line" in episodes[0].error
    metrics = rollout_metrics(episodes)
    assert (metrics["rollout/failed"], metrics["reward/mean"], metrics["rollout/turns"]) == (1, 0.375, 1)


@pytest.mark.parametrize("after_seconds", [0.1, 0.45])
def test_an_environment_is_closed_even_if_cancelled_while_it_is_built_or_closed(code, after_seconds):
    agent = Agent(AgentSettings(environment=f"{code}:Slow", timeout_seconds=0.2))
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(agent.play(TASK, None), after_seconds))
    assert agent._play.build.stages == ["closed"]


def test_a_prompt_that_is_built_anew_is_an_observation_too(code):
    agent = AgentSettings(function=f"{code}:rebuilding", max_observation_chars=4)
    (episode,) = play(agent, Script("a"), remote=True)
    assert episode.reward == 0 and "47 characters cut" in episode.messages[0]["content"]


def test_a_last_reply_that_is_cut_is_at_a_limit_too(code):
    async def rambling(request):
        return reply_of([5] * 5, "length")

    (episode,) = play(AgentSettings(tools=[f"{code}:add"], limit_reward=-1), rambling, max_tokens=5000)
    assert (episode.reward, episode.action_limit) == (-1, 40)


ALTERNATING = (
    "{% for message in messages if message.role != 'tool' and not message.tool_calls %}"
    "{% if (message.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('alternate') }}{% endif %}"
    "{% endfor %}"
)


@pytest.mark.parametrize("knows_tools", [True, False], ids=["as Mistral's", "as Gemma 2's"])
def test_templates_that_insist_on_alternating_roles(code, knows_tools):
    tokenizer = tiny.make_tokenizer("".join(map(chr, range(10, 127))))
    tokenizer.chat_template = ALTERNATING + tiny.TEMPLATE.replace("if tools", f"if tools and {knows_tools}")
    call = '<tool_call>{"name": "add", "arguments": {"a": 1, "b": 2}}</tool_call>'
    script = Script(call, call + "<tool_call>{</tool_call>", "3", tokenizer=tokenizer)
    (episode,) = play(AgentSettings(tools=[f"{code}:add"]), script, tokenizer=tokenizer, max_tokens=5000)
    assert trained_on(episode) == [each.tolist() for each in script.contexts] and len(script.contexts) == 3


def test_one_seed_is_another_task_in_another_set():
    first, second = (
        read_tasks(Table.read(Path("seeds:0..0")), source=n, needs_prompt=str.isdigit) for n in "ab"
    )
    assert first[0][0].id != second[0][0].id


@pytest.mark.parametrize(("name", "call"), [("lookup", '[lookup(name="x")]'), ("fetch", "[fetch()]")])
def test_a_tool_that_is_unavailable_removes_its_episode(code, name, call):
    tokenizer = tiny.make_tokenizer("".join(map(chr, range(10, 127))))
    script = Script(call, tokenizer=tokenizer)
    (episode,) = play(AgentSettings(tools=[f"{code}:{name}"]), script, tokenizer=tokenizer, max_tokens=5000)
    assert "the agent raised" in episode.error and not episode.sequences


@remotely
def test_a_failing_generator_ends_the_run_and_closes_every_environment(code, remote):
    started = threading.Semaphore(0)

    async def generate(request):
        started.release()
        while started._value < 3:
            await asyncio.sleep(0.01)
        raise RunError("the generator died")

    with pytest.raises(RunError, match="the generator died"):
        play(counting(code), generate, samples=3, remote=remote)
    assert closed(counting(code)) == 3


ON_COUNTING = (
    "data=seeds:0..9",
    "eval={every: 0, sets: {test: {path: 'seeds:10..13'}}}",
    "rewards=[]",
    "rollout.max_new_tokens=4",
    "train.checkpoint_every=0",
)


@pytest.mark.parametrize(
    "name", [*sorted(ONLINE.keys() - {"dvpo", "distill", "frozen", *METHODS}), "ma_rlhf", "esrl"]
)
def test_every_algorithm_trains_on_several_turns(recipe, code, name):
    agent = f"agent={{environment: '{code}:Counting', options: {{turns: 2}}, max_turns: 2}}"
    learns = name in ("loop", "ppo", "remax")
    algorithm = "{name: remax, kl_coef: 0.005}" if name == "remax" else name
    lines = train(recipe, *ON_COUNTING, agent, f"algorithm={algorithm}", f"train.steps={16 if learns else 2}")
    assert all(line["policy/logprob_gap"] < 1e-4 and line["rollout/turns"] == 2 for line in lines[1:])
    assert lines[1]["policy/grad_norm"] > 0
    assert not learns or lines[-1]["eval/test/reward"] > lines[0]["eval/test/reward"] + 0.2
    scored = [each for each in episodes_of(recipe, 1) if name != "esrl" or each["reward"] is not None]
    assert all(sum(each["turn_rewards"]) == each["reward"] for each in scored)


def test_dvpo_trains_on_several_turns_with_no_reward_at_all(recipe, code, offline):
    settings = "algorithm=dvpo", f"critic={offline('value_model')}", f"agent.function={code}:unrewarded"
    (line,) = train(recipe, *settings, "rewards=[]", "eval=null", "train.steps=1")
    assert line["rollout/turns"] == 2 and line["policy/grad_norm"] > 0 and not line["reward/unscored"]


def test_sets_are_mixed_by_weight_each_with_its_own_agent_rewards_and_metrics(recipe, code, tmp_path):
    mix = {"sums": {"path": str(tmp_path / "train.jsonl"), "weight": 2}, "games": "seeds:0..9"}
    agent = {"environment": f"{code}:Counting", "options": {"trouble": "crash"}, "sources": ["games"]}
    settings = [
        f"data={json.dumps({'train': None, 'mix': mix, 'shuffle': False})}",
        f"agent={json.dumps(agent)}",
    ]
    lines = train(
        recipe, *settings, "rewards.0.sources=[sums]", "eval.sets.test.source=sums", "train.steps=2"
    )
    assert (lines[1]["source/sums/episodes"], lines[1]["source/games/episodes"]) == (8, 4)
    assert lines[1]["source/games/turns"] == 3 and lines[1]["source/sums/reward"] >= 0
    assert lines[2]["rollout/failed"] == 4 and "source/games/reward" not in lines[2]
    found = {each["source"]: list(each["components"]) for each in episodes_of(recipe, 1)}
    assert found == {"sums": ["score"], "games": ["agent"]}


@pytest.mark.parametrize("weights", [(1, 1), (2, 1), (0.1, 5, 2.5), (1e-3, 1, 1, 7)])
def test_a_mix_goes_on_from_any_position(weights):
    parts = [(weight, [(part, n) for n in range(7)]) for part, weight in enumerate(weights)]
    whole = take_mixed(parts, 0, 200, 0)
    assert all(take_mixed(parts, start, 2, 0).items() <= whole.items() for start in range(198))
    counts = Counter(part for part, _ in whole.values())
    assert all(abs(counts[part] - 200 * weight / sum(weights)) <= 1.5 for part, weight in enumerate(weights))


def test_a_seed_from_a_csv_is_a_number(recipe, code, tmp_path):
    (tmp_path / "seeds.csv").write_text("seed,level\n12,a\n")
    settings = f"agent.environment={code}:Counting", f"data={tmp_path / 'seeds.csv'}", "rewards=[]"
    train(recipe, *settings, "train.steps=1", "eval=null", "rollout.prompts_per_step=1")
    assert {each["messages"][0]["content"] for each in episodes_of(recipe, 1)} == {"go 2"}


def test_agents_run_on_ray_workers_when_asked(recipe, code, tmp_path):
    settings = f"agent.function={code}:placed", "cluster.agent.workers=2", "rollout.one_copy=true"
    result = run_command(rlhf_command("train", recipe, *settings, "train.steps=1", "eval=null"))
    assert result.returncode == 0 and len(list(tmp_path.glob("pid-*"))) == 2, result.stdout + result.stderr
    (line,) = read_lines(tmp_path / "run/metrics.jsonl")
    assert (
        line["rollout/turns"] == 3 and line["policy/logprob_gap"] < 1e-4 and "reward/component/agent" in line
    )


EXISTING_SCRIPT = """
import sys
from openai import OpenAI

client, messages = OpenAI(), [{"role": "user", "content": sys.argv[1]}]
tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
for _ in range(2):
    stream = client.chat.completions.create(model="gpt-4o", messages=messages, tools=tools, stream=True)
    text = "".join(chunk.choices[0].delta.content or "" for chunk in stream)
    messages += [{"role": "assistant", "content": text}, {"role": "user", "content": "more"}]
"""


def test_a_script_on_the_openai_client_is_trained_unchanged(recipe, tmp_path):
    (tmp_path / "bot.py").write_text(EXISTING_SCRIPT)
    agent = f"agent={{script: {tmp_path / 'bot.py'}, args: ['{{prompt}}']}}"
    (line,) = train(recipe, agent, "train.steps=1", "eval=null", "rollout.prompts_per_step=1")
    assert line["rollout/turns"] == 2 and line["policy/grad_norm"] > 0 and line["policy/logprob_gap"] < 1e-4
    assert all(len(each["sequences"]) == 1 for each in episodes_of(recipe, 1))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("agent.function=CODE:add", "async def NAME(task, policy)"),
        ("agent.environment=CODE:Countng", "Did you mean 'Counting'"),
        ("agent.environment=textarina", "Did you mean 'textarena'"),
        ("agent={environment: 'CODE:Counting', options: {size: 1}}", "cannot be called with agent.options"),
        ("agent={tools: ['CODE:add'], function: 'CODE:placed'}", "give one of"),
        ("agent={tools: ['CODE:add'], sources: [trian]}", "Did you mean 'train'"),
        ("agent={tools: ['CODE:add'], args: [a]}", "no effect"),
        ("data=seeds:1-5", "seeds:FIRST..LAST"),
        ("data=seeds:1..5", "no prompt column"),
        ("algorithm=spear", "Add an 'agent'"),
    ],
)
def test_mistakes_are_refused_before_training(recipe, code, mistake, message):
    assert message in refusal(recipe, mistake.replace("CODE", str(code)))


def test_a_person_can_play(recipe, code, tmp_path, monkeypatch, capsys):
    write_lines(tmp_path / "train.jsonl", {"prompt": "first"}, {"prompt": "what is 1 + 2?\x1b[2J"})
    monkeypatch.setattr("sys.stdin", io.StringIO("[add(a=1, b=2)]\n3\\\n3\n"))
    assert (
        main(["play", str(recipe), f"agent.tools=['{code}:add']", "--task", "2", "model=absent/model"]) == 0
    )
    printed = capsys.readouterr().out
    assert "user: what is 1 + 2?" in printed and "\x1b" not in printed and "tool: 3" in printed
    assert "reward 0.666667 (score 0.666667); finish: stop" in printed


def test_the_phones_demonstrations_are_well_formed_but_seldom_right_and_one_call_never_is():
    apps = Path(__file__).parents[2] / "recipes/apps"
    wander, phone = load_named(f"{apps}/make_calls.py:wander", ""), load_named(f"{apps}/phone.py:Phone", "")()
    right = []
    for seed in range(300):
        phone.reset(seed)
        steps = [phone.step(each["content"]) for each in wander(seed) if each["role"] == "assistant"]
        assert not any(info for *_, info in steps) and phone.answer not in steps[0][0]
        right.append(steps[-1][1])
    assert 0.1 < np.mean(right) < 0.3


def test_archer_trains_on_turns_unless_the_agent_limits_them_itself(recipe, code, tmp_path):
    settings = [
        *ON_COUNTING,
        "algorithm={name: archer, critic_updates: 2}",
        "critic.warmup_steps=0",
        "train.steps=2",
    ]
    asks = "await policy.chat([{'role': 'user', 'content': 'a'}], stop=['.'])"
    (tmp_path / "short.py").write_text(f"async def play(task, policy): {asks}; return 1")
    with pytest.raises(InputError, match=r"rollout\.stop"):
        train(recipe, *settings, f"agent.function={tmp_path}/short.py:play", f"output_dir={tmp_path}/refused")
    last = train(recipe, *settings, f"agent={{environment: '{code}:Counting', options: {{turns: 2}}}}")[-1]
    assert last["train/updates"] == 2 and last["policy/logprob_gap"] < 1e-4 < last["critic/grad_norm"]


def test_a_recipes_tool_has_the_recipes_deadline(recipe, tmp_path, monkeypatch, capsys):
    (tmp_path / "slow.py").write_text("import asyncio\nasync def wait(): await asyncio.sleep(60)")
    replies = iter(["[wait()]", "1"])
    monkeypatch.setattr("builtins.input", lambda _: next(replies))
    assert (
        main(
            ["play", str(recipe), f"agent={{tools: ['{tmp_path}/slow.py:wait'], tool_timeout_seconds: 0.1}}"]
        )
        == 0
    )
    assert "wait took more than 0.1 seconds" in capsys.readouterr().out
