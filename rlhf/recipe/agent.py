"""The recipe's `agent` section: what plays an episode of several turns, and within which limits."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from rlhf.errors import suggest
from rlhf.recipe.section import Count, Positive, Section, Text

SUITES = ("reasoning_gym", "textarena")
PYTHON_TOOL = "python"
_KINDS = ("function", "environment", "tools", "script")


class SandboxSettings(Section):
    url: Annotated[str, Field(pattern="^https?://")] | None = None
    run_without_sandbox: bool = False
    seconds: Positive = 5
    memory_mib: Count = 512
    processes: Count = 16
    output_kib: Count = 64

    @model_validator(mode="after")
    def _check_one_way(self) -> Self:
        if self.url and self.run_without_sandbox:
            raise ValueError("give 'url' or 'run_without_sandbox', not both.")
        return self


class AgentSettings(Section):
    function: Text | None = None
    environment: Text | None = None
    tools: list[Text] = []
    script: Text | None = None
    options: dict[str, Any] = {}
    args: list[str] = []
    sandbox: SandboxSettings = SandboxSettings()
    sources: Annotated[list[Text], Field(min_length=1)] | None = None

    max_turns: Count = 8
    max_observation_chars: Count = 4000
    timeout_seconds: Positive = 600
    tool_timeout_seconds: Positive = 30
    limit_reward: float = 0.0
    max_running: Count | None = None

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if sum(bool(getattr(self, kind)) for kind in _KINDS) != 1:
            raise ValueError("give one of 'function', 'environment', 'tools' and 'script'.")
        in_use = {
            "options": self.function or self.environment,
            "args": self.script,
            "sandbox": PYTHON_TOOL in self.tools,
            "tool_timeout_seconds": self.tools,
        }
        for key, used in in_use.items():
            if not used and getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"'{key}' has no effect on this kind of agent. Remove it.")
        _check_reference(self.function, ())
        _check_reference(self.environment, SUITES)
        for tool in self.tools:
            _check_reference(tool, (PYTHON_TOOL,))
        return self

    @property
    def most_at_once(self) -> int:
        return self.max_running or (32 if self.script else 1024)  # a script is a process

    @property
    def gives_rewards(self) -> bool:
        return bool(self.function or self.environment)


def agent_for(agents: list[AgentSettings], source: str) -> int | None:
    """The index of the first that applies. Without one, a task is a prompt with a single reply."""
    return next((n for n, each in enumerate(agents) if each.sources is None or source in each.sources), None)


def _check_reference(reference: str | None, built_in: tuple[str, ...]) -> None:
    if reference is not None and reference not in built_in:
        file, _, name = reference.rpartition(":")
        if not file.endswith(".py") or not name.isidentifier():
            advice = (
                f" Or is it built in? {suggest(reference.rpartition('/')[2], built_in)}" if built_in else ""
            )
            raise ValueError(f"'{reference}' should have the form FILE.py:NAME.{advice}")
