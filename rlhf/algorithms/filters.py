"""Chooses the groups and episodes that are worth training on."""

from rlhf.episode import Episode, by_group, rewards_differ


def mixed_groups(episodes: list[Episode]) -> list[list[Episode]]:
    """The groups whose rewards differ, before any shaping by length."""
    return [group for group in by_group(episodes) if rewards_differ(group)]


def with_enough_advantage(episodes: list[Episode], minimum: float) -> list[Episode]:
    """The episodes with an advantage of at least that size. The others leave the loss's denominator too."""
    return [e for e in episodes if e.advantages is not None and abs(e.advantages).max() >= minimum]
