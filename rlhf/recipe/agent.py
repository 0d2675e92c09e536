"""The recipe's `agent` section: what plays an episode of several turns, and within which limits."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from rlhf.recipe.section import Count, Positive, Section, Text
from rlhf.user_code import check_reference

SUITES = ("reasoning_gym", "textarena", "miniwob")
PYTHON_TOOL = "python"
_KINDS = ("function", "environment", "tools", "script")


class SandboxSettings(Section):
    """The recipe's settings for where and within which limits the model's code runs."""

    url: Annotated[str, Field(pattern=r"^(https?://|\$\{)")] | None = None
    """A SandboxFusion service to use instead of bubblewrap. Programs are posted to `URL/run_code`."""
    run_without_sandbox: bool = False
    """Runs the code in a plain subprocess, with your files, network and user."""
    seconds: Positive = 5
    """Clock time for one program, from its start."""
    memory_mib: Count = 512
    """Address space of each process. Also the size of each scratch folder, `/tmp` and `/dev/shm`."""
    processes: Count = 16
    """Processes and threads, the program included."""
    output_kib: Count = 64
    """Standard output and error together. A program that prints more is stopped."""

    @model_validator(mode="after")
    def _check_one_way(self) -> Self:
        if self.url and self.run_without_sandbox:
            raise ValueError("give 'url' or 'run_without_sandbox', not both.")
        return self


class AgentSettings(Section):
    """The recipe's settings for one agent.

    Each gives one of `function`, `environment`, `tools` and `script`. A task that no agent takes is a prompt
    with one reply. See [Agents](agents.md).
    """

    function: Text | None = None
    """`FILE.py:NAME` of an async function that plays the episode."""
    environment: Text | None = None
    """`FILE.py:CLASS` with `reset` and `step`, or `reasoning_gym`, `textarena` or `miniwob`."""
    tools: list[Text] = []
    """What the policy may call: `FILE.py:NAME` for a function of yours, and `python`."""
    script: Text | None = None
    """A program that plays the episode through OpenAI's API."""
    options: dict[str, Any] = {}
    """Keyword arguments for the function, or for the environment's constructor."""
    args: list[str] = []
    """The script's command-line arguments."""
    sandbox: SandboxSettings = SandboxSettings()
    """Where the `python` tool runs the policy's code: see [Sandbox](sandbox.md)."""
    sources: Annotated[list[Text], Field(min_length=1)] | None = None
    """The data sources that it takes; by default, all. The first agent that applies is used."""

    max_turns: Count = 8
    """Calls to the policy in one episode."""
    max_observation_chars: Count = 4000
    """A longer observation loses its middle."""
    timeout_seconds: Positive = 600
    """For an episode, without its waits for the policy."""
    tool_timeout_seconds: Positive = 30
    """For one call of a tool of yours."""
    limit_reward: float = 0.0
    """Added to an episode that a limit ends."""
    max_running: Count | None = None
    """Episodes at once. By default 1024, or 32 for a script."""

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
        self.refuse_changed(*(k for k, used in in_use.items() if not used), because="on this kind of agent")
        check_reference(self.function)
        check_reference(self.environment, SUITES)
        for tool in self.tools:
            check_reference(tool, (PYTHON_TOOL,))
        return self

    @property
    def max_concurrent(self) -> int:
        return self.max_running or (32 if self.script else 1024)  # a script is a process

    @property
    def gives_rewards(self) -> bool:
        return bool(self.function or self.environment)


def agent_for(agents: list[AgentSettings], source: str) -> int | None:
    """The index of the first that applies. Without one, a task is a prompt with a single reply."""
    return next((n for n, each in enumerate(agents) if each.sources is None or source in each.sources), None)
