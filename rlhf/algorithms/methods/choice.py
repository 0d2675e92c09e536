"""Which methods a recipe asks for."""

from rlhf.algorithms.methods.alol import LeftoverLunch
from rlhf.algorithms.methods.archer import TurnCritic
from rlhf.algorithms.methods.base import Method, MethodContext, OfflineMethod
from rlhf.algorithms.methods.branching import Branching
from rlhf.algorithms.methods.covariance import CovarianceClip
from rlhf.algorithms.methods.degenerate import Degenerate
from rlhf.algorithms.methods.direct_advantage import DirectAdvantage
from rlhf.algorithms.methods.distillation import Distillation
from rlhf.algorithms.methods.dqo import DirectQ
from rlhf.algorithms.methods.esrl import DropConfident
from rlhf.algorithms.methods.gere import Gere
from rlhf.algorithms.methods.inspo import Inspo
from rlhf.algorithms.methods.kto import Kto
from rlhf.algorithms.methods.own_method import checked_method
from rlhf.algorithms.methods.preferences import Orpo, Preferences
from rlhf.algorithms.methods.process_rewards import ProcessRewards
from rlhf.algorithms.methods.recap import Reweighting
from rlhf.algorithms.methods.supervised import Supervised
from rlhf.algorithms.methods.text_mix import TextMix
from rlhf.recipe.algorithm import AlgorithmSettings

_OFFLINE: dict[str, type[OfflineMethod]] = {
    **dict.fromkeys(("dpo", "ipo", "simpo"), Preferences),
    "orpo": Orpo,
    "kto": Kto,
    "alol": LeftoverLunch,
    "dqo": DirectQ,
    "direct_advantage": DirectAdvantage,
}


def online_methods(context: MethodContext) -> list[Method]:
    """The recipe's methods, built in and the user's own, in the order in which they act."""
    return [method(context) for method in _built_in(context.settings) + own_methods(context.settings)]


def _built_in(settings: AlgorithmSettings) -> list[type[Method]]:
    asked: dict[type[Method], object] = {
        Branching: settings.branch,
        DropConfident: settings.drop_confident,
        ProcessRewards: settings.process,
        Reweighting: settings.reweight,
        CovarianceClip: settings.covariance_clip,
        Degenerate: settings.degenerate,
        Inspo: settings.inspo,
        Distillation: settings.distill,
        TurnCritic: settings.advantage == "archer",
        Gere if settings.is_anchored else TextMix: settings.text_mix,
    }
    return [method for method, is_asked in asked.items() if is_asked]


def offline_method(context: MethodContext) -> OfflineMethod:
    """The method that gives an offline stage its objectives."""
    return _OFFLINE.get(context.settings.name, Supervised)(context)


def own_methods(settings: AlgorithmSettings) -> list[type[Method]]:
    """The classes of the user's methods. Each has a name of its own, under which its state is saved."""
    taken = {"experience", *(each.name for each in _built_in(settings))}
    methods = []
    for reference in settings.methods:
        methods.append(checked_method(reference, taken))
        taken.add(methods[-1].name)
    return methods
