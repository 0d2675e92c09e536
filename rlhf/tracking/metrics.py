"""Turns episodes into numbers. A mean over nothing is left out, never reported as 0."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from rlhf.episode import Episode, by_group

Metrics = dict[str, float]


def rollout_metrics(episodes: list[Episode]) -> Metrics:
    scored = [episode for episode in episodes if episode.reward is not None]
    components = sorted({label for episode in scored for label in episode.components})
    samples: dict[str, Sequence[float]] = {
        "reward/mean": _rewards(scored),
        "reward/constant_group_share": [len(set(_rewards(group))) == 1 for group in by_group(scored)],
        **{
            f"reward/component/{c}": [e.components[c] for e in scored if c in e.components]
            for c in components
        },
        "rollout/response_tokens": [episode.action_count for episode in episodes],
        "rollout/truncated_share": [episode.finish == "length" for episode in episodes],
    }
    # The mean surprise of sampled tokens is an unbiased estimate of the entropy.
    entropy = -float(np.concatenate([episode.sampler_logprobs for episode in episodes]).mean())
    return _means(samples) | {"reward/unscored": len(episodes) - len(scored), "policy/entropy": entropy}


def evaluation_metrics(name: str, episodes: list[Episode]) -> Metrics:
    """Each task counts once, however many of its samples were scored."""
    scored = [episode for episode in episodes if episode.reward is not None]
    samples: dict[str, Sequence[float]] = {
        f"eval/{name}/reward": [float(np.mean(_rewards(group))) for group in by_group(scored)],
        f"eval/{name}/response_tokens": [episode.action_count for episode in episodes],
        f"eval/{name}/truncated_share": [episode.finish == "length" for episode in episodes],
    }
    return _means(samples) | {f"eval/{name}/unscored": len(episodes) - len(scored)}


def _rewards(episodes: list[Episode]) -> list[float]:
    return [episode.reward for episode in episodes if episode.reward is not None]


def _means(samples: dict[str, Sequence[float]]) -> Metrics:
    return {name: float(np.mean(values)) for name, values in samples.items() if len(values)}


class Stopwatch:
    """Times a step from the end of the one before it, and the phases inside it."""

    def __init__(self) -> None:
        self._start = time.perf_counter()
        self._phases: defaultdict[str, float] = defaultdict(float)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._phases[f"time/{name}"] += time.perf_counter() - start

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For evaluation and saving, which belong to no step."""
        start = time.perf_counter()
        yield
        self._start += time.perf_counter() - start

    def lap(self) -> Metrics:
        now = time.perf_counter()
        times = {"time/step": now - self._start, **self._phases}
        self._start = now
        self._phases.clear()
        return times
