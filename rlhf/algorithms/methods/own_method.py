"""Wraps a user's method, so that its faults are named, and none of them trains wrongly in silence."""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import replace
from inspect import iscoroutinefunction, isfunction
from typing import Any

import numpy as np
from numpy.random import Generator

from rlhf.algorithms.methods.base import Guide, Method, Step
from rlhf.algorithms.own_parts import load_part, per_action, reporting_failure
from rlhf.episode import Episode, Task
from rlhf.errors import InputError

_HOOKS = {name: each for name, each in vars(Method).items() if isfunction(each)}


def checked_method(reference: str, taken_names: Collection[str]) -> type[Method]:
    """Loads the class that the recipe names, and returns a subclass whose hooks are checked."""
    if not (isinstance(method := load_part(reference), type) and issubclass(method, Method)):
        raise InputError(f"algorithm.methods: {reference} is no subclass of rlhf.Method. Make it one.")
    if not re.fullmatch(r"\w+", name := str(getattr(method, "name", ""))) or name in taken_names:
        raise InputError(f"algorithm.methods: give {reference} a 'name' of its own, in letters and digits.")
    for name, hook in _HOOKS.items():
        if iscoroutinefunction(getattr(method, name)) != (is_async := iscoroutinefunction(hook)):
            raise InputError(f"algorithm.methods: write {reference} with `{'async ' * is_async}def {name}`.")
    checked = type(method.__name__, (_Checked, method), {"reference": reference})
    hooks = {name: _reporting(getattr(checked, name), reference) for name in _HOOKS}
    return type(method.__name__, (checked,), hooks)


class _Checked(Method):
    """A mixin that checks what the hooks of a user's method return and change."""

    reference: str

    def guide(self, task: Task, is_evaluation: bool, random: Generator) -> Guide | None:
        match guide := super().guide(task, is_evaluation, random):
            case None | Guide(instruction=str(), advice=None):
                return guide
            case Guide(instruction=str(), advice=advice) if callable(advice):
                return replace(guide, advice=_reporting(advice, self.reference))
        raise ValueError(f"a Guide has a text as instruction and a function as advice, unlike {guide!r:.80}")

    def after_scoring(self, episodes: list[Episode]) -> None:
        super().after_scoring(episodes)
        if not np.isfinite([each.reward for each in episodes if each.reward is not None]).all():
            raise ValueError("a reward should be a finite number or None")

    async def after_advantages(self, batch: list[Episode], replayed: list[Episode], step: Step) -> None:
        await super().after_advantages(batch, replayed, step)
        for episode in (each for each in batch + replayed if each.advantages is not None):
            episode.advantages = per_action(episode.advantages, episode).astype(np.float32)

    def after_step(self, step: Step) -> None:
        super().after_step(step)
        if json.loads(json.dumps(self.state, default=repr)) != self.state:
            raise ValueError(
                "its state should be plain JSON, with texts as keys and no tuples or NumPy values"
            )


def _reporting(hook: Callable[..., Any], reference: str) -> Callable[..., Any]:
    """Wraps a hook, async or not, so that its failure names the user's method."""

    async def awaiting(*arguments: Any, **named: Any) -> Any:
        with reporting_failure(reference, calls_workers=True):
            return await hook(*arguments, **named)

    return awaiting if iscoroutinefunction(hook) else reporting_failure(reference, calls_workers=True)(hook)
