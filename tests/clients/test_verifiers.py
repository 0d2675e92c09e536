"""Task sets written for verifiers, which its own code plays and scores."""

import pytest

from rlhf.errors import RunError
from rlhf.recipe.agent import AgentSettings
from tests.agents import test_agents
from tests.agents.test_stateful_tools import TOKENIZER
from tests.agents.test_tools import hermes
from tests.helpers import episodes_of, refusal

TASKS = """
import verifiers.v1 as vf

class Data(vf.TaskData):
    factor: int

class Task(vf.Task[Data]):
    @vf.reward(weight=1.0)
    async def size(self, trace: vf.Trace) -> float:
        return self.data.factor * sum(map(ord, trace.last_reply))

class Sizes(vf.Taskset[Task, vf.TasksetConfig]):
    def load(self):
        rows = [Data(prompt=f"Task {n}", system_prompt="Be brief.", factor=n + 1) for n in range(3)]
        return [Task(each, self.config.task) for each in rows]

__all__ = ["Sizes"]
"""
TOOLS = '''
import verifiers.v1 as vf

class Tools(vf.Toolset[vf.ToolsetConfig]):
    @vf.tool
    def double(self, a: int) -> int:
        """Doubles a number."""
        return 2 * a

class Config(vf.TaskConfig):
    tools: vf.ToolsetConfig = vf.ToolsetConfig()

class Task(vf.Task[vf.TaskData, vf.State, Config]):
    @classmethod
    def toolsets(cls, config):
        return [Tools(config.tools)]

    @vf.reward(weight=1.0)
    async def used(self, trace: vf.Trace) -> float:
        return float(any(e.role == "tool" and "42" in str(e.content) for e in trace.branches[-1].messages))

class SetConfig(vf.TasksetConfig):
    task: Config = Config()

class Doubling(vf.Taskset[Task, SetConfig]):
    def load(self):
        return [Task(vf.TaskData(prompt="Double 21."), self.config.task)]

__all__ = ["Doubling"]
if __name__ == "__main__":
    Tools.run()
'''
AGENT = "agent={environment: verifiers, options: {taskset: sizes}}"


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    (tmp_path / "sizes.py").write_text(TASKS)
    (tmp_path / "doubling.py").write_text(TOOLS)
    monkeypatch.syspath_prepend(tmp_path)


def test_a_task_set_trains(one_step, recipe):
    one_step(AGENT, "rewards=[]", "data=seeds:2..2")
    for episode in episodes_of(recipe, 1):
        system, user, reply = (each["content"] for each in episode["messages"])
        assert (system, user, episode["reward"]) == ("Be brief.", "Task 2", 3 * sum(map(ord, reply.strip())))


def test_the_librarys_own_environment_of_several_attempts_trains(one_step):
    assert one_step(AGENT, "agent.options.id=best-of-n", "rewards=[]", "data=seeds:0..2")["rollout/turns"] > 1


@pytest.mark.parametrize("max_turns", [8, 2])
def test_a_tasks_tools_are_called(monkeypatch, max_turns):
    monkeypatch.setattr(test_agents, "TASK", test_agents.Task("0a", "", None, "rows", {"seed": 0}, "seed 0"))
    script = test_agents.Script(*[hermes("double", a=21)] * 2, "42", tokenizer=TOKENIZER)
    agent = AgentSettings(environment="verifiers", options={"taskset": "doubling"}, max_turns=max_turns)
    (episode,) = test_agents.play(agent, script, tokenizer=TOKENIZER, max_tokens=9999)
    assert (episode.error, episode.reward, len(episode.sequences)) == (None, 1, 1)


def test_mistakes_are_named(one_step, recipe):
    assert "verifiers refused" in refusal(recipe, AGENT, "agent.options.taskset=absent", "data=seeds:0..2")
    with pytest.raises(RunError, match=r"Set data to seeds:0\.\.2"):
        one_step(AGENT, "data=seeds:7..7")
