"""Scripts as their frameworks' manuals have them. None knows of rlhf."""

import pytest

SCRIPTS = {
    "openai-agents": '''
import sys
from agents import Agent, Runner, function_tool
from pydantic import BaseModel

@function_tool
def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b

class Answer(BaseModel):
    value: int

first = Runner.run_sync(Agent(name="Helper", instructions="Be brief.", tools=[add]), sys.argv[1])
checker = Agent(name="Checker", output_type=Answer)
second = Runner.run_sync(checker, [*first.to_input_list(), {"role": "user", "content": "As a number?"}])
print(second.final_output.value)
''',
    "anthropic": """
import sys
import anthropic

client, messages = anthropic.Anthropic(), [{"role": "user", "content": sys.argv[1]}]
schema = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
tools = [{"name": "add", "input_schema": schema}]
request = {"model": "any", "max_tokens": 100, "tools": tools}
reply = client.messages.create(**request, messages=messages, tool_choice={"type": "any"})
call = reply.content[-1]
result = {"type": "tool_result", "tool_use_id": call.id, "content": str(call.input["a"] + 1)}
messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]
with client.messages.stream(**request, messages=messages) as stream:
    print(stream.get_final_text())
""",
    "langgraph": '''
import sys
from langchain_openai import ChatOpenAI
from langgraph.prebuilt import create_react_agent
from pydantic import BaseModel

def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b

class Answer(BaseModel):
    value: int

graph = create_react_agent(ChatOpenAI(model="any"), [add], response_format=Answer)
print(graph.invoke({"messages": [("user", sys.argv[1])]})["structured_response"].value)
''',
    "smolagents": '''
import sys
from smolagents import OpenAIServerModel, ToolCallingAgent, tool

@tool
def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: One.
        b: The other.
    """
    return a + b

print(ToolCallingAgent(tools=[add], model=OpenAIServerModel(model_id="any"), max_steps=1).run(sys.argv[1]))
''',
}


@pytest.mark.parametrize("framework", SCRIPTS)
def test_an_unchanged_script_trains(one_step, tmp_path, framework):
    (tmp_path / "bot.py").write_text(SCRIPTS[framework])
    line = one_step(f"agent={{script: {tmp_path}/bot.py, args: ['{{prompt}}']}}")
    assert (line["rollout/turns"], line["rollout/repaired"]) == (2, 1)
