"""Turns episodes into numbers. A mean over nothing is left out, never reported as 0."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from rlhf.episode import Episode, by_group, rewards_differ

Metrics = dict[str, float]
OFFLINE_OBJECTIVES = (
    "sft",
    "dpo",
    "ipo",
    "simpo",
    "orpo",
    "kto",
    "ranking",
    "value",
    "success",
    "alol",
    "dqo",
    "lines",
)
ANY_OFFLINE_OBJECTIVE = f"({'|'.join(OFFLINE_OBJECTIVES)})"


def reward_metrics(episodes: list[Episode]) -> Metrics:
    """The metrics of the episodes' rewards and their components."""
    scored = [episode for episode in episodes if episode.reward is not None]
    # With one sample a prompt, episodes are compared across the batch.
    groups = by_group(scored) if len(by_group(episodes)) < len(episodes) else [scored]
    samples: dict[str, Sequence[float]] = {
        "reward/mean": _rewards(scored),
        "reward/constant_group_share": [not rewards_differ(group) for group in groups if group],
        "reward/greedy": _rewards(list(dict.fromkeys(each.baseline for each in scored if each.baseline))),
        **{f"reward/component/{title}": _components(scored, title) for title in _titles(scored)},
        **{f"reward/role/{role}": _role_rewards(scored, role) for role in _roles(scored)},
    }
    samples["reward/group_std"] = [float(np.std(_rewards(group))) for group in groups if group]
    spread: dict[str, Any] = {"reward/std": np.std, "reward/min": min, "reward/max": max}
    samples |= {name: [measure(_rewards(scored))] for name, measure in spread.items() if scored}
    return _means(samples) | {"reward/unscored": sum(episode.error is not None for episode in episodes)}


def rollout_metrics(episodes: list[Episode]) -> Metrics:
    """The metrics of a step's sampled episodes: rewards, lengths and entropy."""
    metrics = reward_metrics(episodes) | _length_metrics("rollout", episodes)
    if sampled := [episode.sampler_logprobs for episode in episodes if episode.sequences]:
        # The mean surprise of sampled tokens is an unbiased estimate of the entropy.
        metrics["policy/entropy"] = -sum(float(row.sum()) for row in sampled) / sum(map(len, sampled))
    for source, own in _by_source(episodes).items():
        metrics |= _means({f"source/{source}/reward": _rewards(own)})
        metrics[f"source/{source}/episodes"] = len(own)
        metrics |= _length_metrics(f"source/{source}", own)
    return metrics


def staleness_metrics(episodes: list[Episode], version: int) -> Metrics:
    """How many versions before that one the tokens were sampled."""
    if not (rows := [episode.sampler_versions for episode in episodes if episode.action_count]):
        return {}
    return {
        "rollout/staleness": version - sum(int(row.sum()) for row in rows) / sum(map(len, rows)),
        "rollout/max_staleness": version - min(int(row.min()) for row in rows),
    }


def evaluation_metrics(name: str, episodes: list[Episode]) -> Metrics:
    """An evaluation set's metrics. Each task counts once, and a reply that broke its scoring is wrong."""
    scored = [episode for episode in episodes if episode.reward is not None]
    counted = [episode for episode in episodes if episode.evaluated_reward is not None] if scored else []

    def rewards_by_task(some: list[Episode]) -> list[list[float]]:
        return [[each.evaluated_reward or 0.0 for each in group] for group in by_group(some)]

    by_task = {"reward": rewards_by_task(counted)}
    if len(titles := _titles(scored)) > 1:
        groups = by_group(scored)
        by_task |= {f"component/{title}": [_components(group, title) for group in groups] for title in titles}
    for role in _roles(scored):
        by_task[f"role/{role}"] = [_role_rewards(group, role) for group in by_group(scored)]
    for source, own in _by_source(counted).items():
        by_task[f"source/{source}/reward"] = rewards_by_task(own)
    per_task = {f"eval/{name}/{key}": [fmean(row) for row in rows if row] for key, rows in by_task.items()}
    has_rewards = any(each.reward is not None or each.error for each in episodes)  # distillation needs none
    unscored = {f"eval/{name}/unscored": sum(has_rewards and each.reward is None for each in episodes)}
    return _means(per_task) | _length_metrics(f"eval/{name}", episodes) | unscored


def _length_metrics(prefix: str, episodes: list[Episode]) -> Metrics:
    """An episode counts once, however many turns and sequences it has."""
    played, by_agents = [each for each in episodes if each.sequences], [e for e in episodes if e.counts]
    samples: dict[str, Sequence[float]] = {
        "response_tokens": [each.action_count for each in played],
        "truncated_share": [each.finish != "stop" for each in played],
    }
    if by_agents:
        samples["turns"] = [len(each.turn_ends) for each in played]
        samples["timed_out_share"] = [each.finish == "time" for each in played]
        samples["split_share"] = [len(each.sequences) > 1 for each in played]
        for name in ("tool_turns", "malformed", "tool_errors", "repaired", "violations"):
            samples[name] = [each.counts.get(name, 0) for each in played]
    failed = {f"{prefix}/failed": len(episodes) - len(played)} if by_agents else {}
    return _means({f"{prefix}/{name}": values for name, values in samples.items()}) | failed


def _by_source(episodes: list[Episode]) -> dict[str, list[Episode]]:
    """Nothing if all have one source."""
    found = defaultdict[str, list[Episode]](list)
    for episode in episodes:
        found[episode.source].append(episode)
    return found if len(found) > 1 else {}


def _titles(episodes: list[Episode]) -> list[str]:
    return sorted({title for episode in episodes for title in episode.components})


def _roles(episodes: list[Episode]) -> list[str]:
    return sorted({role for episode in episodes for role in episode.turn_roles.values()})


def _role_rewards(episodes: list[Episode], role: str) -> list[float]:
    return [each.reward_of(role) or 0.0 for each in episodes if role in each.turn_roles.values()]


def _components(episodes: list[Episode], title: str) -> list[float]:
    return [episode.components[title] for episode in episodes if title in episode.components]


def _rewards(episodes: list[Episode]) -> list[float]:
    return [episode.reward for episode in episodes if episode.reward is not None]


def _means(samples: Mapping[str, Sequence[float]]) -> Metrics:
    return {name: float(np.mean(values)) for name, values in samples.items() if len(values)}
