"""Loads a recipe's agent, and plays one episode with it within its time."""

import asyncio
import copy
import inspect
from bdb import BdbQuit
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from rlhf.agents.environment import EnvironmentAgent
from rlhf.agents.policy import Outcome, Policy, checked_reward
from rlhf.agents.turn import Ask
from rlhf.episode import Task
from rlhf.errors import InputError, RunError, suggest
from rlhf.recipe.agent import PYTHON_TOOL, SUITES, AgentSettings, agent_for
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
        names = settings.tools or [str(settings.function or settings.environment or settings.script)]
        sources = f", for {' and '.join(settings.sources)}" if settings.sources else ""
        return f"{', '.join(Path(name).name for name in names)}, up to {settings.max_turns} turns{sources}"

    async def play(self, task: Task, ask: Ask) -> Outcome:
        """Whatever the agent raises is a failure of this episode alone."""
        clock = asyncio.timeout(self.settings.timeout_seconds)
        policy = Policy(ask, clock)
        outcome = policy.outcome
        try:
            async with clock:
                try:
                    with ending_forks():
                        result = await self._play(copy.deepcopy(task), policy)
                finally:
                    policy.stop_clock()
            outcome.final_reward = None if result is None else checked_reward(result)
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


def gives_rewards(agents: list[AgentSettings], task: Task) -> bool:
    """Whether the agent that plays this task rewards it too."""
    return (index := agent_for(agents, task.source)) is not None and agents[index].gives_rewards


def _load(settings: AgentSettings) -> Play:
    if settings.function:
        function = load_named(settings.function, "agent")
        if not inspect.iscoroutinefunction(function):
            raise InputError(f"The agent {settings.function} should be: async def NAME(task, policy).")
        _check_call(function, settings, None, None)
        return lambda task, policy: function(task, policy, **copy.deepcopy(settings.options))
    if settings.environment:
        agent = EnvironmentAgent(_environment_class(settings.environment), settings.options)
        agent.check(settings.environment)
        _check_call(agent.build, settings)
        if settings.environment in SUITES:
            agent.build(**copy.deepcopy(settings.options))  # refuses an unknown game, or a missing extra
        return agent
    if settings.script:
        from rlhf.agents.script import script_agent

        return script_agent(settings.script, settings.args)
    from rlhf.agents.tools import tool_agent

    return tool_agent([_tool(each, settings) for each in settings.tools], settings.tool_timeout_seconds)


def _environment_class(name: str) -> Callable[..., Any]:
    if name not in SUITES:
        return load_named(name, "environment")
    from rlhf.agents.suites.miniwob import MiniWob
    from rlhf.agents.suites.reasoning_gym import ReasoningGym
    from rlhf.agents.suites.textarena import TextArena

    suites: dict[str, type] = {"reasoning_gym": ReasoningGym, "textarena": TextArena, "miniwob": MiniWob}
    return suites[name]


def _tool(name: str, settings: AgentSettings) -> Callable[..., Any]:
    if name != PYTHON_TOOL:
        return load_named(name, "tool")
    from rlhf.sandbox.tool import python_tool

    return python_tool(settings.sandbox)


def _check_call(function: Callable[..., Any], settings: AgentSettings, *args: None) -> None:
    try:
        inspect.signature(function).bind(*args, **settings.options)
    except TypeError as error:
        given = "a task, a policy and agent.options" if args else "agent.options"
        raise InputError(f"{function.__name__} cannot be called with {given}: {error}. Fix either.") from None
