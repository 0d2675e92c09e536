"""What a set's rewards say about tasks like them. Tasks are the unit, since the samples of one are alike."""

import math
from dataclasses import dataclass

import numpy as np

_CONFIDENCE, _NORMAL_QUANTILE = 0.95, 1.959964


@dataclass(frozen=True)
class Estimate:
    """An evaluation's mean reward, with its confidence interval and pass@k."""

    reward: float
    interval: tuple[float, float] | None  # 95%; None where one task allows none
    pass_at: dict[int, float]

    @classmethod
    def of(cls, tasks: list[list[float]], success: float) -> "Estimate":
        """Each task has at least one reward. k doubles up to the fewest that any task has."""
        means, fewest = np.array([np.mean(each) for each in tasks]), min(map(len, tasks))
        counts = [(len(each), sum(reward >= success for reward in each)) for each in tasks]
        ks = sorted({fewest, *(2**power for power in range(fewest.bit_length()))})
        pass_at = {k: float(np.mean([pass_at_k(*each, k) for each in counts])) for k in ks}
        return cls(float(means.mean()), _interval(tasks, means), pass_at)


def pass_at_k(samples: int, successes: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a success."""
    return 1 - math.comb(samples - successes, k) / math.comb(samples, k)


def _interval(tasks: list[list[float]], means: np.ndarray) -> tuple[float, float] | None:
    """Student's, except for rewards of 0 and 1, where that would be too narrow near either end."""
    count, mean = len(means), float(means.mean())
    reach = _student_quantile(count - 1) * float(means.std(ddof=1)) / math.sqrt(count) if count > 1 else None
    if any(reward not in (0, 1) for each in tasks for reward in each):
        return None if reach is None else (mean - reach, mean + reach)
    # The independent trials that would be as precise: at least one for each task, at most every sample.
    trials = mean * (1 - mean) * (_NORMAL_QUANTILE / reach) ** 2 if reach else count
    return _wilson(mean, min(max(trials, count), sum(map(len, tasks))))


def _wilson(share: float, trials: float) -> tuple[float, float]:
    weight = _NORMAL_QUANTILE**2 / trials
    centre = (share + weight / 2) / (1 + weight)
    reach = math.sqrt(weight * share * (1 - share) + weight**2 / 4) / (1 + weight)
    return max(centre - reach, 0.0), min(centre + reach, 1.0)


def _student_quantile(freedom: int) -> float:
    """With t = sqrt(freedom) tan(angle), the density is proportional to cos(angle) ** (freedom - 1)."""
    edges = np.linspace(0, math.pi / 2, 100_001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(_CONFIDENCE * mass[-1], mass, edges[1:]))
