"""Watches each step for the ways in which a run goes wrong without an error."""

import math
from collections.abc import Callable

from rlhf.episode import Episode
from rlhf.errors import RunError
from rlhf.tracking.metrics import Metrics

# Rounding alone stays well below these.
_EXACT_GAP, _ROUGH_GAP = 1e-3, 0.1
_STEPS_BETWEEN_REPEATS = 10
_PATIENCE = 3
_NEARLY_ALL = 0.9


class Unhealthy(RunError):
    """Raised between steps, so what was learnt until then can be saved."""


class Health:
    def __init__(
        self,
        exact: bool,
        scores_truncated: bool,
        max_unscored_share: float,
        steps_left: int,
        warn: Callable[[str], None],
    ) -> None:
        self._gap_alarm = _EXACT_GAP if exact else _ROUGH_GAP
        self._max_unscored_share, self._warn = max_unscored_share, warn
        self._patience = min(_PATIENCE, steps_left)
        self._scores_truncated = scores_truncated
        self._last_warned: dict[str, int] = {}
        self._unscored_steps = self._constant_steps = 0

    def check_step(self, step: int, metrics: Metrics, episodes: list[Episode]) -> None:
        gap = metrics.get("policy/logprob_gap", 0.0)
        if not gap <= self._gap_alarm:
            advice = "The generator is not sampling from the policy that is being trained."
            self._once_in_a_while(step, "gap", f"sampler and learner differ by {gap:.2g} per token. {advice}")
        if not all(math.isfinite(value) for name, value in metrics.items() if name.endswith("/grad_norm")):
            advice = "Lower train.learning_rate if this goes on."
            self._once_in_a_while(step, "finite", f"a gradient was not finite, and was skipped. {advice}")
        self._constant_steps = (
            self._constant_steps + 1 if metrics.get("reward/constant_group_share") == 1 else 0
        )
        if self._constant_steps >= self._patience:
            message = (
                "rewards are constant within every group, so there is nothing to learn from. "
                "Read episodes/: the task may be too hard or too easy, or the reward broken."
            )
            self._once_in_a_while(step, "constant", message)
        if not self._scores_truncated and metrics.get("rollout/truncated_share", 0) >= _NEARLY_ALL:
            message = (
                "nearly all replies were cut, and algorithm.truncated discards their rewards. "
                "If this goes on, raise rollout.max_new_tokens or set it to 'keep'."
            )
            self._once_in_a_while(step, "truncated", message)
        share = self.check_scored(step, "training", episodes)
        self._unscored_steps = self._unscored_steps + 1 if share > self._max_unscored_share else 0
        if self._unscored_steps >= self._patience:
            raise Unhealthy(
                f"Stopped at step {step}: {share:.0%} of its episodes are unscored, because "
                f"{_first_error(episodes)}. Fix that, or raise train.max_unscored_share."
            )

    def check_scored(self, step: int, name: str, episodes: list[Episode]) -> float:
        """Returns the share of episodes that are unscored."""
        unscored = sum(episode.error is not None for episode in episodes)
        if unscored:
            message = f"{unscored} of {len(episodes)} {name} episodes are unscored: {_first_error(episodes)}."
            self._once_in_a_while(step, f"unscored {name}", message)
        return unscored / len(episodes)

    def _once_in_a_while(self, step: int, kind: str, message: str) -> None:
        if kind not in self._last_warned or step - self._last_warned[kind] >= _STEPS_BETWEEN_REPEATS:
            self._last_warned[kind] = step
            self._warn(f"step {step}: {message}")


def _first_error(episodes: list[Episode]) -> str | None:
    return next(episode.error for episode in episodes if episode.error is not None)
