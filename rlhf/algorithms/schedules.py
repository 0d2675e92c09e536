"""Learning-rate schedules. They count steps, however many updates a step makes."""

import math

from rlhf.recipe.algorithm import AlgorithmSettings
from rlhf.recipe.train import TrainSettings


def learning_rate(step: int, settings: TrainSettings) -> float:
    """The rate for `step`, counted from 1. Neither the first step nor the last is wasted on a rate of 0."""
    warmup = settings.warmup
    if step <= warmup:
        return settings.learning_rate * step / warmup
    progress = (step - 1 - warmup) / (settings.steps - warmup)
    remaining = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    floor = settings.min_lr_ratio
    return settings.learning_rate * (floor + (1 - floor) * remaining[settings.schedule])


def at_step(settings: AlgorithmSettings, step: int) -> AlgorithmSettings:
    """The settings at that step. Over `ramp_steps`, the tool bonus fades out and the replay loss in."""
    ramp = (1 - math.cos(math.pi * min(step / settings.ramp_steps, 1))) / 2
    faded = {"tool_bonus": settings.tool_bonus * (1 - ramp), "replay_weight": settings.replay_weight * ramp}
    return settings.model_copy(update=faded)
