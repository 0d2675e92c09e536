"""An environment's methods as tools, and a real MCP server."""

import json

import psutil
import pytest

from rlhf.recipe.agent import AgentSettings
from rlhf.recipe.loading import load_recipe
from tests import tiny
from tests.agents.test_agents import Script, play
from tests.agents.test_tools import hermes
from tests.chat.real import save_model
from tests.helpers import episodes_of, refusal, train
from tests.tiny_vision import picture

TOKENIZER = tiny.make_tokenizer("".join(map(chr, range(10, 127))))
# As TRL's `environment_factory` takes it.
COUNTER = '''
import threading

class Counter:
    def reset(self, level=None, **kwargs) -> str | None:
        self._count, self._thread, self.lock = level or 0, threading.get_ident(), threading.Lock()
        return " count up"

    def increment(self, by: int) -> int:
        """Adds to the counter.

        Args:
            by: How much.
        """
        assert threading.get_ident() == self._thread
        self._count += by
        return self._count

    @property
    def count(self):
        return self._count

class Scored(Counter):
    def get_reward(self) -> float:
        return self._count

def counted(completions, environments, **kwargs):
    return [each.count + len(text) / 100 for each, text in zip(environments, completions)]
'''
SERVER = '''
import os, pathlib
from mcp.server.mcpserver import Image, MCPServer

server, total = MCPServer("counter"), []

@server.tool()
def add(amount: int) -> int:
    """Adds to the total."""
    total.append(amount)
    return sum(total)

@server.tool()
def look():
    return Image(pathlib.Path(__file__).with_name("a.png"))

@server.tool()
def crash() -> str:
    os._exit(1)

server.run()
'''


def run(*replies, samples=1, **settings):
    script = Script(*replies, tokenizer=TOKENIZER)
    episodes = play(AgentSettings(**settings), script, samples, TOKENIZER, max_tokens=9999)
    return episodes, [each["content"] for each in episodes[0].messages if each["role"] == "tool"]


@pytest.mark.parametrize("max_turns", [8, 1])
def test_methods_are_tools_with_one_state_which_counts_even_at_a_limit(tmp_path, max_turns):
    (tmp_path / "counter.py").write_text(COUNTER)
    calls = hermes("increment", by=2) + hermes("increment", by=3) + hermes("get_reward")
    (episode,), results = run(calls, "done", environment=f"{tmp_path}/counter.py:Scored", max_turns=max_turns)
    assert episode.reward == 5 and episode.messages[0]["content"] == "begin count up"
    assert max_turns == 1 or results == [
        "2",
        "5\nError: There is no tool named 'get_reward'; the tools are increment.",
    ]


@pytest.mark.parametrize("workers", [None, 2], ids=["here", "in other processes"])
def test_trls_reward_functions_get_the_environments(recipe, tmp_path, workers, monkeypatch):
    if workers:
        monkeypatch.setattr("rlhf.rewards.scorer.threading.main_thread", lambda: None)
    (tmp_path / "counter.py").write_text(COUNTER)
    settings = (
        f"agent.environment={tmp_path}/counter.py:Counter",
        f"rewards.0.function={tmp_path}/counter.py:counted",
    )
    (line,) = train(recipe, *settings, "train.steps=1", "eval=null", "data.shuffle=false")
    assert [int(each["reward"]) for each in episodes_of(recipe, 1)] == [0] * 4 + [1] * 4 + [2] * 4
    assert line["policy/grad_norm"] > 0


@pytest.fixture
def server(tmp_path):
    (tmp_path / "server.py").write_text(SERVER)
    before = set(psutil.Process().children())
    yield {"command": "python", "args": [str(tmp_path / "server.py")]}
    assert not [
        each for each in set(psutil.Process().children()) - before if "server.py" in str(each.cmdline())
    ]


def test_an_mcp_server_keeps_its_state_and_its_errors_are_feedback(server):
    replies = hermes("add", amount=2) + hermes("add", amount="x"), hermes("add", amount=3), "done"
    (episode,), (first, refused, second) = run(*replies, mcp=[server], limit_reward=-1)
    assert (first, second, episode.counts.get("tool_errors")) == ("2", "5", 1) and "valid integer" in refused


def test_a_server_that_a_call_ends_fails_its_episode(server):
    (episode,), _ = run(hermes("crash"), mcp=[server])
    assert "ended in a call of crash" in episode.error and episode.reply_failed


def test_an_image_from_an_mcp_server_is_never_dropped(server, tmp_path):
    (tmp_path / "a.png").write_bytes(picture(0))
    (episode,), _ = run(hermes("look"), mcp=[server])
    assert "the model takes only text" in episode.error


def test_a_servers_secrets_stay_references(recipe, monkeypatch):
    monkeypatch.setenv("PW", "Hj4madeUp66Tt10qq")
    server = {"command": "./run.sh", "args": ["--token", "${env:PW}", "/data"], "env": {"DB": "${env:PW}"}}
    recipe.write_text(json.dumps(json.loads(recipe.read_text()) | {"agent": {"mcp": [server]}}))
    loaded = load_recipe(recipe)
    assert "madeUp" not in json.dumps(loaded.saved_form()) and "madeUp" in loaded.agents[0].mcp[0].env["DB"]
    assert loaded.agents[0].mcp[0].command == str(recipe.with_name("run.sh"))


def test_an_mcp_server_trains_from_a_recipe(recipe, server, tmp_path):
    settings = json.loads(recipe.read_text()) | {
        "agent": {"mcp": [{"command": "python", "args": ["server.py"]}]}
    }
    recipe.write_text(json.dumps(settings))
    (tmp_path / "reward.py").write_text("def score(episode): return int(episode.action_ids.sum())")
    model = f"model.path={save_model(tmp_path / 'model')}"
    assert "did not start" in refusal(recipe, model, "agent.mcp.0.args=[absent.py]")
    (line,) = train(recipe, model, "train.steps=1", "eval=null", "rollout.prompts_per_step=1")
    assert line["policy/grad_norm"] > 0 and line["policy/logprob_gap"] < 1e-4 and not line["rollout/failed"]
