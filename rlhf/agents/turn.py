"""What passes between an agent and the policy: a question, and the turn that answers it."""

import copy
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from rlhf.episode import Finish, Message

Schema = dict[str, Any]  # of a tool, as OpenAI's API takes it


class LimitReached(BaseException):
    """Ends an agent, whose episode is then scored. No Exception, so that a retry loop cannot swallow it."""


@dataclass(frozen=True)
class Question:
    """An agent's request for the policy's next turn."""

    messages: list[Message]
    tools: list[Schema]
    max_tokens: int | None
    stop: tuple[str, ...]


@dataclass(frozen=True)
class Turn:
    """What the policy said."""

    content: str  # without its well-formed tool calls
    # Each is {"id": ..., "type": "function", "function": {"name": ..., "arguments": {...}}}.
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # one for each tool call that could not be read
    finish: Finish = "stop"
    index: int = 0  # among the episode's turns
    prompt_tokens: int = 0
    reply_tokens: int = 0

    @property
    def message(self) -> Message:
        """To append to the conversation."""
        calls = {"tool_calls": copy.deepcopy(self.tool_calls)} if self.tool_calls else {}
        return {"role": "assistant", "content": self.content, **calls}


Ask = Callable[[Question], Awaitable[Turn | Finish]]  # or the limit that leaves no room for a turn
