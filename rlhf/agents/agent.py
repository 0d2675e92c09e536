"""Loads a recipe's agent, and plays one episode with it within its time."""

import asyncio
import copy
import importlib
import inspect
from bdb import BdbQuit
from collections.abc import Awaitable, Callable
from itertools import chain
from typing import Any

from rlhf.agents.environment import EnvironmentAgent
from rlhf.agents.policy import Outcome, Policy, record_result
from rlhf.agents.tools.loop import Tool, ToolAgent
from rlhf.agents.tools.mcp_servers import McpTools
from rlhf.agents.tools.methods import tools_of
from rlhf.agents.tools.python import python_tool
from rlhf.agents.tools.workspace import WorkspaceTools, files_of
from rlhf.agents.turn import Ask, Occasion
from rlhf.episode import Task
from rlhf.errors import InputError, RunError, suggest
from rlhf.recipe.agent import ADAPTERS, PYTHON_TOOL, SUITES, AgentSettings, agent_for
from rlhf.rewards.failures import is_transient
from rlhf.user_code import ending_forks, explain, file_of, load_named

Play = Callable[[Task, Policy], Awaitable[Any]]


class Agent:
    """A recipe's agent once it is loaded, whichever kind it is."""

    def __init__(self, settings: AgentSettings) -> None:
        self.settings, self._play = settings, _load(settings)
        self._file = file_of(settings.function or settings.environment)

    def __str__(self) -> str:
        settings = self.settings
        names = [*filter(None, [settings.function, settings.environment, settings.script]), *settings.tools]
        names += [*map(str, settings.mcp), *["a workspace"] * bool(settings.workspace)]
        sources = f", for {' and '.join(settings.sources)}" if settings.sources else ""
        short = ", ".join(name.rpartition("/")[2] for name in names)
        return f"{short}, up to {settings.max_turns} turns{sources}"

    @property
    def uses_tools(self) -> bool:
        """Whether it offers tools, as far as that is known before it plays."""
        play = self._play
        is_tool_class = (
            isinstance(play, EnvironmentAgent) and inspect.isclass(play.build) and play.has_tools(play.build)
        )
        return self.settings.has_tools or is_tool_class

    async def play(self, task: Task, ask: Ask, occasion: Occasion | None = None) -> Outcome:
        """Plays one episode. Whatever the agent raises is a failure of this episode alone."""
        clock = asyncio.timeout(self.settings.timeout_seconds)
        policy = Policy(ask, clock, occasion)
        outcome = policy.outcome
        try:
            async with clock:
                try:
                    with ending_forks():
                        result = await self._play(copy.deepcopy(task), policy)
                finally:
                    policy.stop_clock()
            record_result(policy, result)
        except (BdbQuit, RunError, KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:
            # The agent may also have awaited a task of its own that was cancelled.
            own = asyncio.current_task()
            if isinstance(error, asyncio.CancelledError) and own and own.cancelling():
                raise
            if clock.expired():
                outcome.limit = "time"
            elif outcome.limit is None:  # past a limit, an agent's own error only reports that
                while isinstance(error, BaseExceptionGroup):
                    error = error.exceptions[0]
                outcome.error = f"the agent raised {explain(error, self._file)}"
                outcome.reply_failed = not is_transient(error)
        return outcome


def check_agents(agents: list[AgentSettings], task_sets: list[list[Task]]) -> None:
    """Refuses agents that would never run, or that name a source which no row has."""
    sources = {task.source for tasks in task_sets for task in tasks}
    if agents and not sources:
        raise InputError("Nothing is sampled, so the agent would never run. Remove it, or add an eval set.")
    for source in {source for each in agents for source in each.sources or ()} - sources:
        raise InputError(
            f"An agent names the source '{source}', which no row has. {suggest(source, sources)}"
        )
    if not any(each.workspace for each in agents):
        return
    for task in chain.from_iterable(task_sets):
        if (index := agent_for(agents, task.source)) is not None and (workspace := agents[index].workspace):
            files_of(task, workspace)  # refuses bad files


def gives_rewards(agents: list[AgentSettings], task: Task) -> bool:
    """Whether the agent that plays this task rewards it too."""
    if (index := agent_for(agents, task.source)) is None:
        return False
    if (workspace := agents[index].workspace) and not agents[index].environment:
        return bool(task.row.get(workspace.tests_key))
    return agents[index].may_give_rewards


def _load(settings: AgentSettings) -> Play:
    if settings.function:
        return _function_agent(load_named(settings.function, "agent"), settings)
    if settings.script:
        from rlhf.agents.script import script_agent

        return script_agent(settings.script, settings.args, settings.python)
    if not settings.environment:
        return _tool_agent(settings)
    if settings.environment in ADAPTERS:
        adapter = _built_in(settings.environment)
        _check_call(adapter, settings)
        return adapter(**copy.deepcopy(settings.options))
    is_suite = settings.environment in SUITES
    build = _built_in(settings.environment) if is_suite else load_named(settings.environment, "environment")
    agent = EnvironmentAgent(build, settings, _tool_agent(settings))
    agent.check()
    _check_call(build, settings)
    if is_suite:
        build(**copy.deepcopy(settings.options))  # refuses an unknown game, or a missing extra
    return agent


def _function_agent(code: Any, settings: AgentSettings) -> Play:
    """A class gets the options, and an object of it is made for each episode."""
    is_class = inspect.isclass(code)
    if not any(map(inspect.iscoroutinefunction, (code, code.__call__))):
        raise InputError(f"The agent {settings.function} should be: async def NAME(task, policy).")
    _check_call(code, settings, *[] if is_class else [None, None])
    if is_class:
        return lambda task, policy: code(**copy.deepcopy(settings.options))(task, policy)
    return lambda task, policy: code(task, policy, **copy.deepcopy(settings.options))


def _built_in(name: str) -> Callable[..., Any]:
    return getattr(importlib.import_module(f"rlhf.agents.suites.{name}"), SUITES[name])


def _tool_agent(settings: AgentSettings) -> ToolAgent:
    tools = list[Tool]()
    for name in settings.tools:
        tools += (
            [python_tool(settings.sandbox)] if name == PYTHON_TOOL else tools_of(load_named(name, "tool"))
        )
    servers = list(map(McpTools, settings.mcp))
    for server in servers:
        server.check()
    workspaces = [WorkspaceTools(settings.workspace)] if settings.workspace else []
    return ToolAgent(tools, settings.tool_timeout_seconds, [*servers, *workspaces])


def _check_call(function: Callable[..., Any], settings: AgentSettings, *args: None) -> None:
    try:
        inspect.signature(function).bind(*args, **settings.options)
    except TypeError as error:
        given = "a task, a policy and agent.options" if args else "agent.options"
        name = getattr(function, "__name__", settings.function)
        raise InputError(f"{name} cannot be called with {given}: {error}. Fix either.") from None
