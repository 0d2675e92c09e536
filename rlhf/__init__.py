"""Post-train language models with reinforcement learning. Only the names in `__all__` are public."""

import inspect
import os
import sys
from collections.abc import Callable, Iterable
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlhf.agents.policy import Policy
from rlhf.agents.turn import LimitReached, Turn
from rlhf.collector import collector_paused
from rlhf.episode import Episode, Task, TokenSequence, by_group
from rlhf.errors import InputError, RunError, Unavailable
from rlhf.masking import masked_console

if TYPE_CHECKING:
    from rlhf.algorithms.methods.base import Guide, Method, MethodContext, Step
    from rlhf.algorithms.objective import Replies
    from rlhf.algorithms.replay import Replay
    from rlhf.experience.base import Experience
    from rlhf.recipe.algorithm import AlgorithmSettings
    from rlhf.recipe.loading import Source
    from rlhf.recipe.typed import Recipe
    from rlhf.tracking.run_reader import Run

__version__ = "0.1.0"
# Imported when asked for, since every reward process imports this package.
_LATE = {
    "AlgorithmSettings": "rlhf.recipe.algorithm",
    **dict.fromkeys(("Guide", "Method", "MethodContext", "Step"), "rlhf.algorithms.methods.base"),
    "Experience": "rlhf.experience.base",
    "Recipe": "rlhf.recipe.typed",
    "Replay": "rlhf.algorithms.replay",
    "Replies": "rlhf.algorithms.objective",
    "Run": "rlhf.tracking.run_reader",
}

__all__ = [
    "AlgorithmSettings",
    "Episode",
    "Experience",
    "Guide",
    "InputError",
    "LimitReached",
    "Method",
    "MethodContext",
    "Policy",
    "Recipe",
    "Replay",
    "Replies",
    "Run",
    "RunError",
    "Step",
    "Task",
    "TokenSequence",
    "Turn",
    "Unavailable",
    "by_group",
    "evaluate",
    "read_experience",
    "read_run",
    "train",
]


def __getattr__(name: str) -> object:
    if name not in _LATE:
        raise AttributeError(f"module 'rlhf' has no attribute '{name}'")
    return getattr(import_module(_LATE[name]), name)


def train(
    recipe: "Source",
    overrides: Iterable[str] = (),
    *,
    local: bool = False,
    callbacks: Iterable[Callable[[dict[str, float]], object]] = (),
) -> Path:
    """Does what `rlhf train RECIPE key=value ... [--local]` does, and returns the path of `final/`.

    The recipe is a file's path, a dictionary or a `Recipe`. Each callback is given every step's metrics, and
    ends the run by returning True.
    """
    from rlhf.recipe.loading import load_recipe

    settings = load_recipe(recipe, overrides)
    if callable(callbacks) or not all(map(callable, listed := list(callbacks))):
        raise InputError("'callbacks' should be a list of functions, each of which takes a step's metrics.")
    if any(map(inspect.iscoroutinefunction, listed)):
        raise InputError("A callback is called between two steps, and is not awaited. Remove its 'async'.")
    # Huge pages spare torch most of its page faults. It reads this once, at its first allocation.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1" if sys.platform == "linux" else "0")
    with collector_paused():
        from rlhf.training import launch  # takes seconds, so a mistake in the recipe is reported first

    with masked_console():
        return launch.train(settings, local, listed)


def evaluate(
    recipe: "Source",
    overrides: Iterable[str] = (),
    *,
    model: str | os.PathLike[str] | None = None,
    success: float = 1.0,
    output: str | os.PathLike[str] | None = None,
    local: bool = False,
) -> dict[str, dict[str, Any]]:
    """Does what `rlhf eval` does, and returns the results of each evaluation set."""
    from rlhf.commands import evaluate as command
    from rlhf.tracking.console import Display

    named = None if model is None else os.fspath(model)
    folder = None if output is None else Path(output)
    with masked_console():
        return command.evaluate(recipe, list(overrides), named, success, local, Display(), folder)


def read_run(run: str | os.PathLike[str]) -> "Run":
    """Opens a run's folder, or the `final/` that `train` has returned."""
    from rlhf.tracking.run_reader import open_run

    return open_run(run)


def read_experience(model: str | os.PathLike[str], *, embedder: str | None = None) -> "Experience":
    """Opens the experience store in a `final/` or an exported model, to advise that model at inference."""
    from rlhf.experience.method import open_experience

    return open_experience(model, embedder=embedder)
