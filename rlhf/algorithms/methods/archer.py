"""ArCHer (arXiv 2402.19446): a critic of whole turns learns from the replay buffer, and guides the policy.

A transition is packed as one episode of three turns, which the token tree computes on one context s:

    a fresh turn after s,    the turn that was taken after s,    the first token after s', unless it ended
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from rlhf.algorithms.methods.base import Method, Step, Updates
from rlhf.algorithms.methods.excerpts import as_episode, excerpt, turn_reward
from rlhf.algorithms.minibatches import policy_objective
from rlhf.algorithms.objective import CriticDesign, Forward, Head, Loss, Objective
from rlhf.algorithms.returns import whiten
from rlhf.device import to_device
from rlhf.episode import Context, Episode, Output, Reply
from rlhf.errors import InputError
from rlhf.recipe.models import CriticSettings
from rlhf.recipe.requirements import CRITIC

Q, V, Q_TARGET, V_TARGET = (slice(start, start + 2) for start in range(0, 8, 2))  # the head's outputs
_READS = frozenset[Output]({"head", "head_after"})


def transition_loss(forward: Forward, gamma: float) -> Loss:
    """The temporal-difference loss of the Q and V heads on one turn."""
    before, after = forward.outputs["head"], forward.outputs["head_after"]
    first = forward.by_episode.starts
    fresh, taken, end = first + np.array([[*e.turn_ends[:2], e.turn_ends[-1]] for e in forward.episodes]).T

    def at(outputs: Tensor, rows: np.ndarray) -> Tensor:
        return outputs.index_select(0, to_device(rows, outputs.device))

    rewards = forward.constant(np.array([each.reward for each in forward.episodes]))
    discounts = forward.constant(gamma * (taken < end))  # 0 where the episode ended
    following = at(before, np.minimum(taken, end - 1))[:, V_TARGET].detach()
    q_errors = at(after, taken - 1)[:, Q] - (rewards[:, None] + discounts[:, None] * following)
    values = at(before, first)[:, V]
    v_errors = values - at(after, fresh - 1)[:, Q_TARGET].detach()
    return Loss((q_errors.square() + v_errors.square()).sum(1), {"value": values})


def move_targets(head: Tensor, rate: float = 0.1) -> Tensor:
    """Moves the target heads towards the trained ones. `head` is [8, width], with the targets last."""
    online, targets = head.chunk(2)
    return torch.cat([online, targets.lerp(online, rate)])


def _least_value(outputs: Tensor) -> Tensor:
    return outputs[:, V].amin(1)


def critic(_: CriticSettings) -> CriticDesign:
    """ArCHer's critic: two Q heads and two V heads, each with a target copy."""
    head = Head(8, _least_value, move_targets, partial(move_targets, rate=1.0))
    return CriticDesign(_READS, partial(transition_loss, gamma=1.0), head)


def left_to_the_critic(episodes: list[Episode], *_: object) -> list[None]:
    """ArCHer's estimator gives no advantages, since the policy learns only from freshly sampled turns."""
    return [None] * len(episodes)


class TurnCritic(Method):
    """ArCHer: a critic of whole turns, trained off-policy from replay."""

    name = "archer"

    def before_advantages(self, episodes: list[Episode], step: Step) -> None:
        if any(each.notes.get("has_own_limits") for each in episodes):
            raise InputError(
                "archer samples turns without the agent, so the agent's own 'stop' and 'max_tokens' would be "
                "missed. Give the same as rollout.stop and rollout.max_new_tokens."
            )

    async def critic_updates(self, planned: Updates, step: Step) -> Updates:
        transitions = []
        for episode, turn, fresh in await self._draw(step.settings.critic_updates, step):
            start, stop = [0, *episode.turn_ends][turn : turn + 2]
            following = [excerpt(episode, stop, stop + 1)] if stop < episode.action_count else []
            transitions.append(as_episode(episode, fresh, excerpt(episode, start, stop), *following))
            transitions[-1].reward = turn_reward(episode, turn)
        loss = partial(transition_loss, gamma=step.settings.gamma)
        batches = _in_batches(transitions, step.settings.turns_per_update)
        return [[Objective("critic", _READS, loss, {(e,): 1 / len(each) for e in each})] for each in batches]

    async def policy_updates(self, planned: Updates, step: Step) -> Updates:
        drawn = await self._draw(step.settings.policy_updates, step)
        turns = [as_episode(episode, fresh) for episode, _, fresh in drawn]
        values, outputs = [await self.context.read(CRITIC, turns, name) for name in ("values", "head_after")]
        gains = np.array(
            [after[-1, Q].min() - value[0] for value, after in zip(values, outputs, strict=True)]
        )
        advantages = whiten([gains])[0] if turns and step.settings.whiten else gains
        for turn, advantage in zip(turns, advantages, strict=True):
            turn.advantages = np.full(turn.action_count, advantage, np.float32)
        batches = _in_batches(turns, step.settings.turns_per_update)
        objectives = (policy_objective(each, step.settings, self.context.max_length) for each in batches)
        return [[each] for each in objectives if each]

    async def _draw(self, updates: int, step: Step) -> list[tuple[Episode, int, tuple[Context, Reply]]]:
        """Turns of the buffer, each with a fresh one on its context."""
        episodes = [episode for entry in step.buffer.entries for episode in entry.episodes]
        if not episodes:
            return []
        counts = np.array([len(each.turn_ends) for each in episodes])
        chosen = step.random.choice(
            len(episodes), updates * step.settings.turns_per_update, p=counts / counts.sum()
        )
        turns = [(episodes[index], int(step.random.integers(counts[index]))) for index in chosen]
        contexts = [
            excerpt(episode, start := [0, *episode.turn_ends][turn], start + 1)[0] for episode, turn in turns
        ]
        fresh = zip(contexts, await self.context.reply_to(contexts, step.random), strict=True)
        return [(*each, turn) for each, turn in zip(turns, fresh, strict=True)]


def _in_batches(episodes: list[Episode], size: int) -> list[list[Episode]]:
    return [episodes[start : start + size] for start in range(0, len(episodes), size)]
