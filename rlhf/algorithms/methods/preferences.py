"""The losses on pairs of a chosen and a rejected reply: DPO, IPO, SimPO, ORPO, and a user's own."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from torch import Tensor
from torch.nn.functional import logsigmoid

from rlhf.algorithms.methods.base import OfflineMethod
from rlhf.algorithms.methods.supervised import imitation
from rlhf.algorithms.objective import Example, Forward, Loss, Objective, Replies
from rlhf.algorithms.own_parts import own_pair_loss
from rlhf.episode import Episode, by_group
from rlhf.recipe.algorithm import AlgorithmSettings
from rlhf.user_code import is_reference

PairLoss = Callable[[Replies, Replies, AlgorithmSettings], Tensor]


def _logistic(lead: Tensor, smoothing: float) -> Tensor:
    return -(1 - smoothing) * logsigmoid(lead) - smoothing * logsigmoid(-lead)


def dpo(chosen: Replies, rejected: Replies, settings: AlgorithmSettings) -> Tensor:
    """DPO (arXiv 2305.18290): the chosen reply should gain more on the reference than the rejected one."""
    return _logistic(settings.beta * (chosen.log_ratios - rejected.log_ratios), settings.label_smoothing)


def ipo(chosen: Replies, rejected: Replies, settings: AlgorithmSettings) -> Tensor:
    """IPO (arXiv 2310.12036): the lead per token has a target, and does not grow without bound."""
    lead = chosen.log_ratios / chosen.lengths - rejected.log_ratios / rejected.lengths
    return (lead - 1 / (2 * settings.beta)).square()


def simpo(chosen: Replies, rejected: Replies, settings: AlgorithmSettings) -> Tensor:
    """SimPO (arXiv 2405.14734): the chosen reply's mean log-probability should lead by a margin."""
    lead = settings.beta * (chosen.mean_logprobs - rejected.mean_logprobs)
    return _logistic(lead - settings.margin, settings.label_smoothing)


def orpo(chosen: Replies, rejected: Replies, settings: AlgorithmSettings) -> Tensor:
    """ORPO (arXiv 2403.07691), beside its SFT term: the chosen reply should have the better odds."""
    means = (side.mean_logprobs.clamp(max=-1e-7) for side in (chosen, rejected))  # certainty has no odds
    better, worse = (mean - (-mean.expm1()).log() for mean in means)
    return -settings.beta * logsigmoid(better - worse)


PAIR_LOSSES: dict[str, PairLoss] = {"dpo": dpo, "ipo": ipo, "simpo": simpo, "orpo": orpo}


def pair_loss(chosen: Forward, rejected: Forward, settings: AlgorithmSettings) -> Loss:
    """The recipe's loss, with each side's log-probability and the reward that it implies."""
    has_reference = settings.requirements.reference
    better, worse = (Replies.of(side, has_reference) for side in (chosen, rejected))
    loss = own_pair_loss if is_reference(settings.loss) else PAIR_LOSSES[settings.name]
    high, low = (
        settings.beta * (e.log_ratios if has_reference else e.mean_logprobs) for e in (better, worse)
    )
    statistics = {"accuracy": high > low, "lead": high - low, "chosen_reward": high, "rejected_reward": low}
    statistics |= {"chosen_logprob": better.logprobs, "rejected_logprob": worse.logprobs}
    return Loss(loss(better, worse, settings), statistics)


class Preferences(OfflineMethod):
    """A stage whose loss is a mean over pairs."""

    async def objectives(self, episodes: list[Episode]) -> tuple[list[Objective], list[Objective]]:
        return [pair_objective(episodes, self.context.settings)], []


class Orpo(OfflineMethod):
    """ORPO also imitates the chosen replies."""

    async def objectives(self, episodes: list[Episode]) -> tuple[list[Objective], list[Objective]]:
        settings, chosen = self.context.settings, [group[0] for group in by_group(episodes)]
        texts = list(map(_with_prompt, chosen)) if settings.orpo.prompt_loss else chosen
        return [pair_objective(episodes, settings), imitation(texts, settings, self.context.max_length)], []


def pair_objective(episodes: list[Episode], settings: AlgorithmSettings) -> Objective:
    """The mean loss over pairs. Each group is a chosen and a rejected reply, in that order."""
    pairs = by_group(episodes)
    weights: dict[Example, float] = {tuple(pair): 1 / len(pairs) for pair in pairs}
    return Objective(settings.name, frozenset({"logprobs"}), partial(pair_loss, settings=settings), weights)


def _with_prompt(episode: Episode) -> Episode:
    """The same tokens, which the tree computes once, with a loss on the prompt's text as well."""
    first, *others = episode.sequences
    places = np.arange(len(first))
    mask = first.action_mask | ((places > 0) & (places < first.action_mask.argmax()))
    for span in first.media:
        mask[span.start : span.stop] = False
    return Episode(
        episode.task, episode.group, episode.sample, sequences=[replace(first, action_mask=mask), *others]
    )
