"""What passes between an agent and the policy: a question, and the turn that answers it."""

import copy
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from rlhf.episode import Finish, Message

Schema = dict[str, Any]  # of a tool, as OpenAI's API takes it


class LimitReached(BaseException):
    """Ends an agent at a limit, and its episode is then scored. `except Exception` does not catch it."""


@dataclass(frozen=True)
class Question:
    """An agent's request for the policy's next turn."""

    messages: list[Message]
    tools: list[Schema]
    max_tokens: int | None
    stop: tuple[str, ...]
    must_call: tuple[str, ...] = ()  # the reply has to call one of these tools
    json_schema: dict[str, Any] | None = None  # an answer has to fit it
    role: str | None = None
    train: bool = True


@dataclass(frozen=True)
class Occasion:
    """Where in the run an episode is played."""

    step: int = 0
    sample: int = 0
    is_evaluation: bool = False


@dataclass(frozen=True)
class Turn:
    """What the policy said."""

    content: str  # without its well-formed tool calls
    # Each is {"id": ..., "type": "function", "function": {"name": ..., "arguments": {...}}}.
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # one for each tool call that could not be read
    finish: Finish = "stop"
    index: int = 0  # among the episode's turns, or -1 for a call that is not trained on
    prompt_tokens: int = 0
    reply_tokens: int = 0
    reasoning: str = ""
    answer: str = ""  # the content without the reasoning
    was_repaired: bool = False  # to fit a demanded call or schema

    @property
    def message(self) -> Message:
        """The turn as an assistant message, to append to the conversation."""
        calls = {"tool_calls": copy.deepcopy(self.tool_calls)} if self.tool_calls else {}
        return {"role": "assistant", "content": self.content, **calls}


def tools_for(choice: str, tools: list[Schema]) -> tuple[list[Schema], tuple[str, ...]]:
    """The tools that are offered under this `tool_choice`, and those of which one has to be called."""
    names = tuple(tool.get("function", tool)["name"] for tool in tools)
    if choice in ("auto", "none"):
        return tools if choice == "auto" else [], ()
    if not names or choice not in ("required", *names):
        raise ValueError(f"tool_choice={choice!r:.60} asks for a tool that is not among the tools.")
    return tools, names if choice == "required" else (choice,)


Ask = Callable[[Question], Awaitable[Turn | Finish]]  # or the limit that leaves no room for a turn
