"""Post-train language models with reinforcement learning. Only the names in `__all__` are public."""

import os
import sys
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from rlhf.agents.policy import Policy
from rlhf.agents.turn import LimitReached, Turn
from rlhf.episode import Episode, Task, TokenSequence, by_group
from rlhf.errors import InputError, RunError, Unavailable
from rlhf.masking import masked_console

if TYPE_CHECKING:
    from rlhf.algorithms.replay import Replay
    from rlhf.recipe.algorithm import AlgorithmSettings

# Imported when asked for, since every reward process imports this package.
_LATE = {"AlgorithmSettings": "rlhf.recipe.algorithm", "Replay": "rlhf.algorithms.replay"}

__all__ = [
    "AlgorithmSettings",
    "Episode",
    "InputError",
    "LimitReached",
    "Policy",
    "Replay",
    "RunError",
    "Task",
    "TokenSequence",
    "Turn",
    "Unavailable",
    "by_group",
    "train",
]


def __getattr__(name: str) -> object:
    if name not in _LATE:
        raise AttributeError(f"module 'rlhf' has no attribute '{name}'")
    return getattr(import_module(_LATE[name]), name)


def train(recipe: str | os.PathLike[str], overrides: Iterable[str] = (), *, local: bool = False) -> Path:
    """Does what `rlhf train RECIPE key=value ... [--local]` does, and returns the path of `final/`."""
    from rlhf.recipe.loading import load_recipe

    settings = load_recipe(recipe, overrides)
    # Huge pages spare torch most of its page faults. It reads this once, at its first allocation.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1" if sys.platform == "linux" else "0")
    from rlhf.training import launch  # takes seconds, so a mistake in the recipe is reported first

    with masked_console():
        return launch.train(settings, local)
