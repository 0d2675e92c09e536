"""Which methods a recipe asks for."""

import re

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
from rlhf.algorithms.methods.preferences import Orpo, Preferences
from rlhf.algorithms.methods.process_rewards import ProcessRewards
from rlhf.algorithms.methods.recap import Reweighting
from rlhf.algorithms.methods.supervised import Supervised
from rlhf.algorithms.methods.text_mix import TextMix
from rlhf.algorithms.own_parts import load_part
from rlhf.errors import InputError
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
    """In the order in which they act."""
    settings = context.settings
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
    built_in = [method(context) for method, is_asked in asked.items() if is_asked]
    return built_in + [method(context) for method in own_methods(settings)]


def offline_method(context: MethodContext) -> OfflineMethod:
    """The method that gives an offline stage its objectives."""
    return _OFFLINE.get(context.settings.name, Supervised)(context)


def own_methods(settings: AlgorithmSettings) -> list[type[Method]]:
    """The classes of the user's methods. Each has a name of its own, under which its state is saved."""
    methods: dict[str, type[Method]] = {}
    for reference in settings.methods:
        if not (isinstance(method := load_part(reference), type) and issubclass(method, Method)):
            raise InputError(f"algorithm.methods: {reference} is no subclass of rlhf.Method. Make it one.")
        if not re.fullmatch(r"\w+", name := str(getattr(method, "name", ""))) or name in methods:
            raise InputError(
                f"algorithm.methods: give {reference} a 'name' of its own, in letters and digits."
            )
        methods[name] = method
    return list(methods.values())
