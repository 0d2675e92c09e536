"""The guards: they watch each step for the ways in which a run goes wrong without an error."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from statistics import fmean

from rlhf.episode import Episode
from rlhf.errors import Unhealthy
from rlhf.recipe.monitoring import Guard, GuardSettings
from rlhf.tracking.metrics import Metrics

_GAP, _ENTROPY = "policy/logprob_gap", "policy/entropy"
_EXACT_GAP, _ROUGH_GAP = 1e-3, 0.1  # rounding alone stays well below these
# A gap is reported once it is this many times that of the first steps, and over this share of its limit.
_GAP_GROWTH = 5
_SHARE_OF_GAP_LIMIT = 0.3
_FIRST_STEPS, _STEPS_BETWEEN_REPEATS = 3, 10
_MAX_OUT_OF_RANGE, _MIN_ADVANTAGE = 0.02, 1e-3
_BY_CHANCE = ("constant", "truncated", "entropy")  # one step may trip these in a healthy run


@dataclass
class Health:
    """Applies the guards to each step, and warns or stops the run."""

    settings: GuardSettings
    is_exact: bool  # activations are fp32
    cuts_are_meant: bool
    logged: Iterable[Metrics]  # before this start
    steps: int  # of the whole run, which may be shorter than the patience
    warn: Callable[[str], None]

    def __post_init__(self) -> None:
        self._first = list(islice((line for line in self.logged if line["step"] > 0), _FIRST_STEPS))
        self._streaks, self._last_warned = Counter[str](), dict[str, int]()

    def check_step(self, step: int, metrics: Metrics, episodes: list[Episode]) -> None:
        """Runs every guard on a step, and warns or raises."""
        self.check_scored(step, "training", episodes)
        if (share := metrics.get("critic/out_of_range_share", 0)) > _MAX_OUT_OF_RANGE:
            self._warn_throttled(
                step, "range", f"{share:.0%} of the returns lie outside critic.value_range. Widen it."
            )
        problems = dict(self._problems(metrics, episodes))
        self._first = [*self._first, metrics][:_FIRST_STEPS]
        self._streaks = Counter({guard: self._streaks[guard] + 1 for guard in problems})
        for guard, problem in problems.items():
            has_lasted = self._streaks[guard] >= min(self.settings.patience, self.steps)
            if has_lasted and guard in self.settings.stop_on:
                raise Unhealthy(
                    f"Stopped at step {step}: {problem} To go on, take '{guard}' out of guards.stop_on."
                )
            if guard != "unscored" and (has_lasted or guard not in _BY_CHANCE):
                self._warn_throttled(step, guard, problem)

    def check_scored(self, step: int, name: str, episodes: list[Episode]) -> None:
        """Reports the episodes that could not be scored."""
        if errors := [episode.error for episode in episodes if episode.error is not None]:
            message = f"{len(errors)} of {len(episodes)} {name} episodes are unscored: {errors[0]}."
            self._warn_throttled(step, f"unscored {name}", message)

    def _problems(self, metrics: Metrics, episodes: list[Episode]) -> Iterator[tuple[Guard, str]]:
        settings = self.settings
        if not all(math.isfinite(value) for name, value in metrics.items() if name.endswith("/grad_norm")):
            yield "gradient", "a gradient was not finite, and was skipped. Lower train.learning_rate."
        elif metrics.get("policy/grad_norm") == 0 and _expects_gradient(episodes):
            advice = "Check your own loss, and whether clipping or a correction masks every token."
            yield "gradient", f"the policy's gradient is 0, although advantages are not. {advice}"

        gap, most = metrics.get(_GAP, 0.0), gap_limit(settings, self.is_exact)
        differ = f"sampler and learner differ by {gap:.2g} per token"
        if not gap <= most:
            yield "gap", f"{differ}. The generator is not sampling from the policy that is being trained."
        elif (early := self._early_mean(_GAP)) and gap > max(_GAP_GROWTH * early, _SHARE_OF_GAP_LIMIT * most):
            yield "gap", f"{differ}, up from {early:.2g}. Lower train.learning_rate, or use float32."

        learns_otherwise = "distill/loss" in metrics or "experience/records" in metrics
        if metrics.get("reward/constant_group_share") == 1 and not learns_otherwise:
            advice = "Read episodes/: the task may be too hard or too easy, or the reward broken."
            yield "constant", f"rewards are constant within every group, so nothing is learnt. {advice}"

        cut = 0 if self.cuts_are_meant else metrics.get("rollout/truncated_share", 0)
        if cut > settings.max_truncated_share:
            advice = "Raise rollout.max_new_tokens or the agent's limits, or else guards.max_truncated_share."
            yield "truncated", f"{cut:.0%} of the replies were cut at a limit. {advice}"

        entropy, early = metrics.get(_ENTROPY, math.inf), self._early_mean(_ENTROPY)
        if early and entropy < settings.min_entropy_share * early:
            advice = "Unless the task is solved, lower train.learning_rate or set algorithm.entropy_coef."
            yield "entropy", f"entropy has collapsed from {early:.2g} to {entropy:.2g} per token. {advice}"

        errors = [episode.error for episode in episodes if episode.error is not None]
        if (share := len(errors) / len(episodes)) > settings.max_unscored_share:
            yield "unscored", f"{share:.0%} of its episodes are unscored, because {errors[0]}. Fix that."

    def _early_mean(self, name: str) -> float | None:
        values = [line[name] for line in self._first if line.get(name) is not None]
        return fmean(values) if values else None

    def _warn_throttled(self, step: int, kind: str, message: str) -> None:
        if kind not in self._last_warned or step - self._last_warned[kind] >= _STEPS_BETWEEN_REPEATS:
            self._last_warned[kind] = step
            self.warn(f"step {step}: {message}")


def _expects_gradient(episodes: list[Episode]) -> bool:
    """Whether the advantages should give a gradient. Equal replies with opposite ones cancel each other."""
    sums = defaultdict[tuple[int, bytes], float](float)
    for episode in episodes:
        if episode.advantages is not None and episode.sequences:
            sums[episode.group, episode.action_ids.tobytes()] += float(episode.advantages.sum())
    return any(abs(each) > _MIN_ADVANTAGE for each in sums.values())


def gap_limit(settings: GuardSettings, is_exact: bool) -> float:
    """The largest gap between the sampler's and the learner's log-probabilities that passes."""
    return settings.max_gap or (_EXACT_GAP if is_exact else _ROUGH_GAP)


def unscored_because(episodes: list[Episode]) -> str:
    """A sentence on why some episodes are unscored, to add to a message. It is empty if none is."""
    return next((f" Some are unscored: {each.error}." for each in episodes if each.error), "")
