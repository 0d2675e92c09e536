"""Plays a task set of the verifiers library. Its own code runs the episode, against our endpoint."""

import importlib
import sys
from itertools import islice
from typing import Any

from rlhf.agents.environment import seed_of
from rlhf.agents.policy import Policy
from rlhf.episode import Task
from rlhf.errors import InputError, RunError, describe
from rlhf.user_code import import_extra

_HARNESS = "rlhf_chat"


class Verifiers:
    """Plays the task whose number is the row's seed. `options` are the library's environment settings."""

    def __init__(self, taskset: str | dict[str, Any], **options: Any) -> None:
        self._library, loaders = (
            import_extra("verifiers.v1"),
            importlib.import_module("verifiers.v1.utils.loaders"),
        )
        sys.modules[_HARNESS] = importlib.import_module("rlhf.agents.suites.verifiers_harness")
        stated = {"taskset": {"id": taskset} if isinstance(taskset, str) else taskset, **options}
        try:
            config = loaders.resolve_env_config(stated)
            agents = {name: each for name, each in config if isinstance(each, self._library.AgentConfig)}
            for name, agent in agents.items():
                # Its own defaults are a rented sandbox, and a harness with a shell that it downloads.
                defaults = {} if "runtime" in agent.model_fields_set else {"runtime": {"type": "subprocess"}}
                if agent.harness is None and loaders.default_harness_id(config.taskset.id) == "bash":
                    defaults["harness"] = {"id": _HARNESS}
                stated[name] = defaults | stated.get(name, {})
            self._config, self._load = loaders.resolve_env_config(stated), loaders.load_environment
            self._upcoming, self._tasks = iter(self._load(self._config).taskset), list[Any]()
        except Exception as error:  # a task set is a user's package
            raise InputError(f"verifiers refused agent.options: {describe(error)}") from None
        self._policy_agents = [name for name, agent in agents.items() if agent.client is None]
        if len(self._policy_agents) != 1:
            raise InputError(
                "The policy plays one agent of a verifiers environment, and this one has "
                f"{len(self._policy_agents)} without a 'client'. "
                "Give each of the others one in agent.options."
            )

    async def __call__(self, task: Task, policy: Policy) -> float | None:
        number, library = seed_of(task), self._library
        if "seed" not in task.row:
            raise RunError(
                f"{task.origin} has no 'seed' to choose a verifiers task by. Set data to seeds:0..N."
            )
        self._tasks += islice(self._upcoming, max(number + 1 - len(self._tasks), 0))
        if number >= len(self._tasks):
            raise RunError(
                f"The task set has {len(self._tasks)} tasks. Set data to seeds:0..{len(self._tasks) - 1}."
            )
        environment = self._load(self._config)
        async with policy.endpoint() as (url, key), environment.serving():
            client = library.EvalClientConfig(
                base_url=url, api_key_var="RLHF_UNSET", headers={"x-api-key": key}
            )
            episode = await environment.run_episode(
                self._tasks[number], library.ModelContext("policy", client)
            )
        if not episode.ok and policy.outcome.limit is None:
            errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
            raise RuntimeError(f"verifiers reports: {errors[-1].message if errors else 'a failure':.300}")
        rewards = [each.reward for each in episode.traces if each.agent.name in self._policy_agents]
        return sum(rewards) / len(rewards) if rewards else None
