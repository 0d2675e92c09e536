"""The stages that learn from data: their losses, and the objectives that each name stands for."""

from functools import partial

import numpy as np
from torch.nn.functional import binary_cross_entropy_with_logits, logsigmoid

from rlhf.algorithms.methods.base import OfflineMethod
from rlhf.algorithms.minibatches import weigh
from rlhf.algorithms.objective import Example, Forward, Loss, Objective
from rlhf.algorithms.returns import gae
from rlhf.algorithms.shaping import token_rewards
from rlhf.episode import Episode, by_group
from rlhf.recipe.algorithm import AlgorithmSettings


def cross_entropy(forward: Forward) -> Loss:
    """The SFT loss: the negative log-likelihood of the reply."""
    return Loss(-forward.by_episode.sum(forward.outputs["logprobs"]))


def bradley_terry(chosen: Forward, rejected: Forward, settings: AlgorithmSettings) -> Loss:
    """The reward model's loss: the chosen reply should score above the rejected one."""
    better, worse = chosen.outputs["score"], rejected.outputs["score"]
    lead, margins = better - worse, chosen.constant([each.margin for each in chosen.episodes])
    loss = -logsigmoid(lead - settings.margin - margins) + settings.center_coef * (better + worse).square()
    return Loss(loss, {"accuracy": lead > 0, "lead": lead})


def value_regression(forward: Forward, settings: AlgorithmSettings) -> Loss:
    """The value model's squared error. Its GAE targets use this pass's values, and need no other pass."""
    values, returns = forward.outputs["values"], []
    rows = np.split(values.detach().cpu().numpy().astype(np.float64), forward.by_episode.starts[1:])
    for episode, current in zip(forward.episodes, rows, strict=True):
        assert episode.reward is not None
        rewards = token_rewards(episode, episode.reward, settings)
        returns.append(current + gae(rewards, current, settings.gamma, settings.lam))
    return Loss(forward.by_episode.sum((values - forward.constant(np.concatenate(returns))).square()) / 2)


def success_loss(forward: Forward) -> Loss:
    """Teaches a head to predict, before each token, the chance that the reply succeeds."""
    logits, episodes = forward.outputs["head"][:, 0], forward.by_episode
    rewards = episodes.spread(forward.constant(np.array([each.reward for each in forward.episodes])))
    return Loss(episodes.sum(binary_cross_entropy_with_logits(logits, rewards, reduction="none")))


class Supervised(OfflineMethod):
    """The plain offline stages: SFT, and reward, value and success models."""

    async def objectives(self, episodes: list[Episode]) -> tuple[list[Objective], list[Objective]]:
        return offline_objectives(episodes, self.context.settings, self.context.max_length), []


def offline_objectives(
    episodes: list[Episode], settings: AlgorithmSettings, max_length: int
) -> list[Objective]:
    """The named stage's objectives. A group is one row: a reply, or a chosen and then a rejected one."""
    groups = by_group(episodes)

    def per_pair(scale: float) -> dict[Example, float]:
        return {tuple(group): scale / len(groups) for group in groups}

    chosen = [group[0] for group in groups]
    per_token = partial(_per_token, settings, max_length)

    def ranking(scale: float) -> Objective:
        loss = partial(bradley_terry, settings=settings)
        return Objective("ranking", frozenset({"score"}), loss, per_pair(scale))

    match settings.name:
        case "sft":
            return [imitation(chosen, settings, max_length)]
        case "reward_model":
            return [ranking(1.0)]
        case "hydra_sft":
            return [imitation(chosen, settings, max_length), ranking(settings.ranking_weight)]
        case "success_model":
            return [Objective("success", frozenset({"head"}), success_loss, per_token(episodes))]
    scored = [episode for episode in episodes if episode.reward is not None]
    loss = partial(value_regression, settings=settings)
    return [Objective("value", frozenset({"values"}), loss, per_token(scored))]


def imitation(episodes: list[Episode], settings: AlgorithmSettings, max_length: int) -> Objective:
    """The SFT loss on these episodes."""
    return Objective(
        "sft", frozenset({"logprobs"}), cross_entropy, _per_token(settings, max_length, episodes)
    )


def _per_token(settings: AlgorithmSettings, max_length: int, episodes: list[Episode]) -> dict[Example, float]:
    return {(each,): weight for each, weight in weigh(episodes, settings.aggregation, max_length).items()}
