"""What a trained critic predicts, and the objective that it is fitted by."""

from collections.abc import Callable
from functools import partial

from rlhf.algorithms.losses import value_loss
from rlhf.algorithms.methods import archer, hl_gauss, oreal
from rlhf.algorithms.minibatches import weigh
from rlhf.algorithms.objective import CriticDesign, Objective
from rlhf.episode import Episode
from rlhf.recipe.algorithm import AlgorithmSettings
from rlhf.recipe.models import CriticSettings


def _squared(settings: CriticSettings) -> CriticDesign:
    return CriticDesign(frozenset({"values"}), partial(value_loss, value_clip=settings.value_clip))


# By `critic.loss`, or by an advantage that has a critic of its own kind.
CRITICS: dict[str, Callable[[CriticSettings], CriticDesign]] = {
    "squared": _squared,
    "hl_gauss": hl_gauss.critic,
    "oreal": oreal.critic,
    "archer": archer.critic,
}


def critic_design(settings: AlgorithmSettings, critic: CriticSettings) -> CriticDesign:
    """The head and the loss of the critic that the recipe asks for."""
    return CRITICS.get(settings.advantage, CRITICS[critic.loss])(critic)


def critic_objective(
    episodes: list[Episode], settings: AlgorithmSettings, critic: CriticSettings
) -> Objective | None:
    """What the critic minimises on these episodes, or None if no token carries a loss."""
    design = critic_design(settings, critic)
    weights = weigh(episodes, design.aggregation, 0, settings.truncated == "mask")
    if not weights:
        return None
    scale = critic.joint_weight if critic.placement == "joint" else 1.0
    return Objective(
        "critic", design.reads, design.loss, {(each,): scale * weight for each, weight in weights.items()}
    )
