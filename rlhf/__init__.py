"""Post-train language models with reinforcement learning. Only the names in `__all__` are public."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path

from rlhf.agents.policy import LimitReached, Policy, Turn
from rlhf.episode import Episode, Task, TokenSequence
from rlhf.errors import InputError, RunError, Unavailable

__all__ = [
    "Episode",
    "InputError",
    "LimitReached",
    "Policy",
    "RunError",
    "Task",
    "TokenSequence",
    "Turn",
    "Unavailable",
    "train",
]


def train(recipe: str | os.PathLike[str], overrides: Iterable[str] = (), *, local: bool = False) -> Path:
    """Does what `rlhf train RECIPE key=value ... [--local]` does, and returns the path of `final/`."""
    from rlhf.recipe.loading import load_recipe

    settings = load_recipe(recipe, overrides)
    # Huge pages spare torch most of its page faults. It reads this once, at its first allocation.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1" if sys.platform == "linux" else "0")
    from rlhf.training import launch  # takes seconds, so a mistake in the recipe is reported first

    return launch.train(settings, local)
