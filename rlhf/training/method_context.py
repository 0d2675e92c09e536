"""Gives the methods what they may use of a run's workers."""

from functools import cache

import numpy as np

from rlhf.algorithms.methods.base import MethodContext
from rlhf.episode import AGENT, Episode, Floats, Output, Reply, Tokens
from rlhf.planning.plan import Plan
from rlhf.planning.workloads import Workload
from rlhf.training.roles import Roles
from rlhf.training.rollouts import Rollouts

_EPISODES_PER_CALL = 4096  # a call has a deadline, and a method may read a whole file


def make_method_context(plan: Plan, roles: Roles, rollouts: Rollouts | None) -> MethodContext:
    async def read(role: str, episodes: list[Episode], output: Output) -> list[Floats]:
        found = []
        for start in range(0, len(episodes), _EPISODES_PER_CALL):
            found += await roles.by_name[role].read(episodes[start : start + _EPISODES_PER_CALL], output)
        return found

    async def reply_to(contexts: list[Tokens], random: np.random.Generator) -> list[Reply]:
        assert rollouts is not None and isinstance(plan.training, Workload)
        return await rollouts.reply_to(plan.training.sampling, contexts, random)

    @cache
    def text_of(token: int) -> str:
        return plan.renderer.decode(np.array([token]))

    texts = [row.episodes[0] for row in plan.mixed_texts.rows] if plan.mixed_texts else []
    weights = {AGENT: 1.0} | {each.title: each.weight for each in plan.recipe.rewards}
    algorithm, max_length = plan.recipe.algorithm, plan.recipe.max_actions
    return MethodContext(algorithm, max_length, read, reply_to, text_of, texts, weights)
