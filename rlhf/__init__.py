"""Post-train language models with reinforcement learning. Only the names in `__all__` are public."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path

from rlhf.episode import Episode, TokenSequence
from rlhf.errors import InputError, RunError

__all__ = ["Episode", "InputError", "RunError", "TokenSequence", "train"]


def train(recipe: str | os.PathLike[str], overrides: Iterable[str] = (), *, local: bool = False) -> Path:
    """Does what `rlhf train RECIPE key=value ... [--local]` does, and returns the path of `final/`."""
    from rlhf.recipe.loading import load_recipe

    settings = load_recipe(recipe, overrides)
    # Huge pages spare torch most of its page faults. It reads this once, at its first allocation.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1" if sys.platform == "linux" else "0")
    from rlhf.training import launch  # takes seconds, so a mistake in the recipe is reported first

    return launch.train(settings, local)
