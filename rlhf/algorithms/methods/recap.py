"""RECAP (arXiv 2510.21978): weight shifts to the rewards and losses that are worsening or unsteady."""

from statistics import fmean

import numpy as np

from rlhf.algorithms.methods.base import Method, Step
from rlhf.algorithms.methods.text_mix import TEXT
from rlhf.episode import Episode
from rlhf.errors import Unhealthy
from rlhf.recipe.methods import ReweightSettings

_TINY = 1e-15
_MAX_DECLINE = 10.0
_TEXT_LOSS = f"{TEXT}/cross_entropy"  # no reward's title has a slash


def decline_and_unrest(history: list[float], is_loss: bool) -> tuple[float, float]:
    """How much an objective has worsened over its history, and how unsteady it is."""
    if len(history) < 2:
        return 1.0, 0.0
    recent = np.array(history[len(history) % 2 :])
    older, newer = (half.sum() for half in np.split(recent, 2))
    decline = newer / (older + _TINY) if is_loss else older / (newer + _TINY)
    return min(decline, _MAX_DECLINE), recent.std() / (recent.mean() + _TINY)


def objective_weights(histories: dict[str, list[float]], settings: ReweightSettings) -> dict[str, float]:
    """A weight for each reward and loss, from its recent history. Their mean is 1."""
    signals = np.array([decline_and_unrest(each, name == _TEXT_LOSS) for name, each in histories.items()])
    odds = np.exp((signals - signals.max(0)) / settings.temperature)
    shares = (odds / odds.sum(0)) @ [settings.decline_share, 1 - settings.decline_share]
    return dict(zip(histories, (len(histories) * shares).tolist(), strict=True))


class Reweighting(Method):
    """RECAP: weighs each reward and loss by its means in earlier steps, which are the method's state."""

    name = "reweight"

    def before_advantages(self, episodes: list[Episode], step: Step) -> None:
        settings, stated = step.settings.reweight, self.context.reward_weights
        assert settings is not None
        values = {name: [e.components[name] for e in episodes if name in e.components] for name in stated}
        means = {name: fmean(each) for name, each in values.items() if each and stated[name]}
        if negative := [name for name in means if min(values[name]) < 0]:
            raise Unhealthy(
                f"algorithm.reweight needs rewards of 0 or more, and '{negative[0]}' is not. Shift it."
            )
        for name in [*means, *[_TEXT_LOSS] * bool(step.settings.text_mix)]:
            self.state.setdefault(name, [])
        weights = objective_weights(self.state, settings) if self.state else {}
        for episode in episodes:
            changes = [(weights[name] - 1) * stated[name] * episode.components.get(name, 0) for name in means]
            if not (step.settings.truncated == "zero" and episode.finish != "stop"):
                episode.add_shaping([-1], [sum(changes)])
        step.loss_weights[TEXT] = weights.get(_TEXT_LOSS, 1.0)
        step.metrics.update({f"reweight/{name}": weight for name, weight in weights.items()})
        for name, mean in means.items():
            self._observe(name, mean, settings)

    def after_step(self, step: Step) -> None:
        if step.settings.reweight and np.isfinite(step.metrics.get(_TEXT_LOSS, np.nan)):
            self._observe(_TEXT_LOSS, step.metrics[_TEXT_LOSS], step.settings.reweight)

    def _observe(self, name: str, mean: float, settings: ReweightSettings) -> None:
        self.state[name] = [*self.state[name], mean][-2 * settings.window :]
