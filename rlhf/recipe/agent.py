"""The recipe's `agent` section: what plays an episode of several turns, and within which limits."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from rlhf.recipe.section import Code, Count, Positive, Section, Text
from rlhf.user_code import check_reference

# The classes in rlhf/agents/suites/. An adapter plays a whole episode, and the others are environments.
ADAPTERS = {"openenv": "OpenEnv", "verifiers": "Verifiers"}
SUITES = {"reasoning_gym": "ReasoningGym", "textarena": "TextArena", "miniwob": "MiniWob", **ADAPTERS}
PYTHON_TOOL = "python"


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


class McpServer(Section):
    """The recipe's settings for one MCP server, whose tools the policy may call."""

    command: Text | None = None
    """A program that serves over stdio, which each episode starts anew. `python` is this interpreter."""
    args: list[str] = []
    """Its arguments. A script is looked for beside the recipe."""
    env: dict[str, str] = {}
    """Its environment variables. It inherits only a few, such as `PATH` and `HOME`."""
    url: Annotated[str, Field(pattern=r"^(https?://|\$\{)")] | None = None
    """A server that is already running, over streamable HTTP."""
    tools: Annotated[list[Text], Field(min_length=1)] | None = None
    """The tools to offer. By default, all."""

    @model_validator(mode="after")
    def _check_one_way(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("give either 'command' or 'url'.")
        self.refuse_changed(
            *(("args", "env") if self.url else ()), because="on a server that is already running"
        )
        return self

    def __str__(self) -> str:
        return self.url or " ".join(Path(each).name for each in (str(self.command), *self.args[:1]))


class WorkspaceSettings(Section):
    """The recipe's settings for each episode's [workspace](sandbox.md#workspaces)."""

    files_key: Text = "files"
    """The column with the files that the folder starts with: each one's text by its path."""
    tests_key: Text = "test_files"
    """The column with the hidden tests, in the same form."""
    test_command: Text | None = None
    """Passes if its status is 0. By default the tests' `test*` functions and unittest cases are run."""
    allow_background: bool = False
    """Scores an episode that leaves a process running, which otherwise gets 0."""
    seconds: Positive = 30
    """Clock time for one command."""
    test_seconds: Positive = 60
    """Clock time for the hidden tests."""
    memory_mib: Count = 1024
    """Address space of each process."""
    disk_mib: Count = 64
    """Size of the folder together with `/tmp`. It is held in memory."""
    processes: Count = 32
    """Processes and threads."""
    output_kib: Count = 64
    """A command that prints more is stopped."""
    service: Code | None = None
    """`FILE.py:CLASS` of a container service, in place of bubblewrap."""
    options: dict[str, Any] = {}
    """Keyword arguments for that class."""

    @model_validator(mode="after")
    def _check_service(self) -> Self:
        check_reference(self.service, what="CLASS")
        unused = ("memory_mib", "processes") if self.service else ("options",)
        self.refuse_changed(*unused, because="with a service" if self.service else "without a service")
        return self


class AgentSettings(Section):
    """The recipe's settings for one agent.

    Each gives a `function`, a `script`, or else an `environment`, tools or both. Tools are `tools`, `mcp` and
    `workspace`. A task that no agent takes is a prompt with one reply. See [Agents](agents.md).
    """

    function: Code | None = None
    """`FILE.py:NAME` of an async function that plays the episode, or of a class with an async `__call__`."""
    environment: Code | None = None
    """`FILE.py:CLASS`, or `reasoning_gym`, `textarena`, `miniwob`, `openenv` or `verifiers`."""
    methods_as_tools: bool = False
    """Makes the environment's methods tools, as they are anyway if it has no `step`."""
    tools: list[Code] = []
    """What the policy may call: `FILE.py:NAME` for a function of yours or a class of tools, and `python`."""
    mcp: list[McpServer] = []
    """MCP servers, whose tools the policy may call."""
    workspace: WorkspaceSettings | None = None
    """Gives each episode a folder with a shell and tools for files. `{}` takes the defaults."""
    script: Text | None = None
    """A program that plays the episode through OpenAI's or Anthropic's API."""
    python: Text | None = None
    """The interpreter for a script in Python, if it has an environment of its own. By default, this one."""
    options: dict[str, Any] = {}
    """Keyword arguments for the function, or for the environment's constructor."""
    args: list[str] = []
    """The script's command-line arguments."""
    sandbox: SandboxSettings = SandboxSettings()
    """Where the `python` tool runs the policy's code: see [Sandbox](sandbox.md)."""
    sources: Annotated[list[Text], Field(min_length=1)] | None = None
    """The data sources that it takes; by default, all. The first agent that applies is used."""

    append_only: bool = False
    """Keeps earlier turns as they were sampled, even where the template would drop their reasoning."""
    answer_only: bool = False
    """Gives the agent or environment each reply without its reasoning."""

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
    """Episodes at once. By default 1024, 64 with a workspace, and 32 where each starts a program."""

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if sum(map(bool, (self.function, self.script, self.environment or self.has_tools))) != 1:
            raise ValueError(
                "give one of 'function', 'script', 'environment', 'tools', 'mcp' and 'workspace'."
            )
        if self.has_tools and self.environment in SUITES:
            raise ValueError(f"'{self.environment}' takes no tools beside it. Remove them.")
        in_use = {
            "options": self.function or self.environment,
            "args": self.script,
            "sandbox": PYTHON_TOOL in self.tools,
            "python": (self.script or "").endswith(".py"),
            "methods_as_tools": self.environment and self.environment not in SUITES,
            "tool_timeout_seconds": self.tools
            or self.mcp
            or (self.environment and self.environment not in SUITES),
        }
        self.refuse_changed(*(k for k, used in in_use.items() if not used), because="on this kind of agent")
        check_reference(self.function)
        check_reference(self.environment, tuple(SUITES))
        for tool in self.tools:
            check_reference(tool, (PYTHON_TOOL,))
        return self

    @property
    def max_concurrent(self) -> int:
        starts_a_program = (
            self.script or any(each.command for each in self.mcp) or self.environment == "verifiers"
        )
        return self.max_running or (32 if starts_a_program else 64 if self.workspace else 1024)

    @property
    def has_tools(self) -> bool:
        return bool(self.tools or self.mcp or self.workspace)

    @property
    def needs_prompt(self) -> bool:
        return (self.has_tools and not self.environment) or "{prompt}" in "".join(self.args)

    @property
    def gives_rewards(self) -> bool:
        return bool(self.function or self.environment or self.workspace)

    @property
    def may_give_rewards(self) -> bool:
        return self.gives_rewards or bool(self.script)


def agent_for(agents: list[AgentSettings], source: str) -> int | None:
    """The index of the first that applies. Without one, a task is a prompt with a single reply."""
    return next((n for n, each in enumerate(agents) if each.sources is None or source in each.sources), None)
