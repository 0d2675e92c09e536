"""Real OpenEnv servers: the one that its own `init` writes, and ones with JSON actions and with tools."""

import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import pytest

from rlhf.recipe.agent import AgentSettings
from tests.agents.test_agents import Script, play
from tests.agents.test_stateful_tools import TOKENIZER
from tests.agents.test_tools import hermes
from tests.helpers import episodes_of

OWN = '''
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, Observation, State, create_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation

class Move(Action):
    steps: int

class Place(Observation):
    at: int

class Walk(Environment):
    SUPPORTS_CONCURRENT_SESSIONS, state = True, State()

    def reset(self, seed=None, **_):
        return Place(at=seed)

    def step(self, action, **_):
        return Place(at=action.steps, reward=action.steps + 1, done=True)

class Echo(MCPEnvironment):
    state = State()

    def __init__(self):
        server = FastMCP("echo")

        @server.tool
        def shout(text: str) -> str:
            """Repeats it louder."""
            return text.upper()

        super().__init__(server)

    def reset(self, **_):
        return Observation()

    def _step_impl(self, action, **_):
        return Observation()

walk = create_app(Walk, Move, Place, max_concurrent_envs=4)
echo = create_app(Echo, CallToolAction, CallToolObservation)
'''


@contextmanager
def serving(app, folder):
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    (folder / "own.py").write_text(OWN)
    with subprocess.Popen([sys.executable, "-m", "uvicorn", app, "--port", str(port)], cwd=folder) as server:
        try:
            deadline = time.monotonic() + 120
            while server.poll() is None and time.monotonic() < deadline:
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def test_the_librarys_own_environment_trains(one_step, recipe, tmp_path):
    command = [sys.executable, "-m", "openenv.cli", "init", "my_env"]
    subprocess.run(command, cwd=tmp_path, check=True, env={"PATH": str(tmp_path)})  # with no uv to lock it
    with serving("my_env.server.app:app", tmp_path) as url:
        agent = f"agent={{environment: openenv, options: {{url: '{url}'}}, max_turns: 2, max_running: 1}}"
        assert one_step(agent, "rewards=[]", "data=seeds:0..3")["rollout/turns"] == 2
    episode = episodes_of(recipe, 1)[0]
    assert episode["turn_rewards"][0] == pytest.approx(0.1 * len(episode["messages"][1]["content"].strip()))


def test_an_action_of_several_types_is_json(one_step, tmp_path):
    with serving("own:walk", tmp_path) as url:
        line = one_step(f"agent={{environment: openenv, options: {{url: '{url}'}}}}", "data=seeds:0..3")
    assert (line["reward/component/agent"], line["rollout/turns"]) == (1, 1)


def test_a_servers_tools_are_the_policys(tmp_path):
    script = Script(hermes("shout", text="hi"), "done", tokenizer=TOKENIZER)
    with serving("own:echo", tmp_path) as url:
        agent = AgentSettings(environment="openenv", options={"url": url})
        (episode,) = play(agent, script, tokenizer=TOKENIZER, max_tokens=9999)
    assert [each["content"] for each in episode.messages[2:]] == ["HI", "done"]
    (episode,) = play(agent, script, tokenizer=TOKENIZER)
    assert "gave no episode" in episode.error and not episode.reply_failed
