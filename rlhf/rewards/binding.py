"""Matches a function's parameters with what its convention offers, and builds its calls."""

import inspect
import itertools
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from rlhf.data.rows import find_column, plain_name
from rlhf.episode import ENVIRONMENT, Task
from rlhf.errors import InputError, suggest
from rlhf.recipe.rewards import RewardSettings
from rlhf.rewards import conventions
from rlhf.rewards.attempt import Attempt
from rlhf.rewards.call import Call
from rlhf.rewards.conventions import ON_REQUEST, STAND_INS, Convention
from rlhf.rewards.functions import RewardFunction
from rlhf.rewards.signature import Signature
from rlhf.user_code import name_of

_TRAINER_ARGUMENTS = ("trainer_state", "log_extra", "log_metric")  # TRL's; one for the call, not a list
_COLUMN_FIRST = ("images", "response_reasoning", "response_answer", "agent_files", "environments")
_NOT_COLUMNS_IN_TRL = ("prompt", "completion")


@dataclass(frozen=True)
class Binding:
    """How one reward function is called: which argument gets which value."""

    convention: Convention
    by_position: list[str]
    by_name: Signature
    options: dict[str, Any] = field(default_factory=dict)
    is_a_guess: bool = False  # the signature names nothing, as that of a decorator's wrapper

    @classmethod
    def of(cls, function: RewardFunction, settings: RewardSettings) -> "Binding":
        """Works out from a function's signature how it is to be called."""
        parameters = inspect.signature(function).parameters.values()
        named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        names, options = [each.name for each in named], {} if settings.factory else settings.options
        required = [each.name for each in named if each.default is each.empty and each.name not in options]
        convention = conventions.recognise(names, name_of(str(settings.code)), settings.written_for)

        order = conventions.positional_order(convention, names, required)
        free = itertools.takewhile(lambda each: each.name not in (*options, *ON_REQUEST), parameters)
        kinds = [each.kind for each in free if each.kind < each.KEYWORD_ONLY]
        by_position = order if inspect.Parameter.VAR_POSITIONAL in kinds else order[: len(kinds)]
        for name, value in zip(names, by_position, strict=False):
            if name != value and name in convention.given:
                raise InputError(
                    f"The reward '{settings.title}' is called by position, so its '{name}' would get the "
                    f"{value}. Name its parameters out of {', '.join(convention.given)}, in that order."
                )
        by_name = Signature.of(function, f"The reward '{settings.title}'", len(by_position))
        if not by_name.takes_everything and (unknown := [name for name in options if name not in names]):
            advice = suggest(unknown[0], names) if names else "Remove it."
            raise InputError(
                f"The reward '{settings.title}' does not take the option '{unknown[0]}'. {advice}"
            )
        is_a_guess = bool(parameters) and not names and settings.written_for is None
        return cls(convention, by_position, by_name, options, is_a_guess)

    @property
    def offered(self) -> set[str]:
        """The names that need no column."""
        trainer_arguments = _TRAINER_ARGUMENTS if self.convention is conventions.TRL else ()
        return {*self.convention.given, *ON_REQUEST, *STAND_INS, *trainer_arguments, *self.options}

    def call(self, attempts: list[Attempt], step: int) -> Call:
        """Builds the call for attempts that share a task."""
        convention, signature = self.convention, self.by_name
        in_lists = convention.unit != "episode"
        call = Call(len(attempts) if in_lists else None, unwraps=convention is conventions.VERL)

        def argument(name: str) -> Any:
            values = [self._value(name, each) for each in attempts]
            return values if in_lists else values[0]

        call.args = [argument(name) for name in self.by_position]
        call.kwargs = {name: argument(name) for name in self._names(attempts[0].task)}
        if (
            convention is conventions.TRL
            and signature.takes_everything
            and ENVIRONMENT in attempts[0].episode.artifacts
        ):
            call.kwargs["environments"] = argument("environments")
        if convention is conventions.OURS:  # where a row has no value, a parameter keeps its default
            call.kwargs = {k: v for k, v in call.kwargs.items() if v is not None or k in signature.required}
        if convention is conventions.TRL:
            state = SimpleNamespace(global_step=step, max_steps=attempts[0].run.steps)
            for name, value in zip(_TRAINER_ARGUMENTS, (state, call.log_extra, call.log_metric), strict=True):
                if signature.takes_everything or name in (*signature.required, *signature.optional):
                    call.kwargs[name] = value
        call.kwargs |= self.options
        return call

    def _names(self, task: Task) -> list[str]:
        convention, signature = self.convention, self.by_name
        columns = list(task.row) if convention.passes_columns else []
        if convention is conventions.TRL:
            columns = [name for name in columns if name not in _NOT_COLUMNS_IN_TRL]
        # What goes by position has been passed, under whatever name.
        given = [name for name in convention.given if not self.by_position or name in signature.optional]
        present = {*given, *ON_REQUEST, *columns, *map(plain_name, columns)}
        if convention is conventions.TRL and task.answer is not None:
            present.update(conventions.ANSWER_NAMES)
        others = [*given, *columns] if signature.takes_everything else []
        optional = [name for name in signature.optional if name in present]
        return list(dict.fromkeys([*signature.required, *optional, *others]))

    def _value(self, name: str, attempt: Attempt) -> Any:
        if provide := self.convention.given.get(name):
            return provide(attempt)
        if name in ("image", "images") and (images := ON_REQUEST["images"](attempt)):
            return images if name == "images" else images[0]
        # The other conventions know only a column of that name. A few names yield to one here too.
        if (
            self.convention.given is conventions.OURS.given
            and name in ON_REQUEST
            and name not in _COLUMN_FIRST
        ):
            return ON_REQUEST[name](attempt)
        if (column := find_column(attempt.task.row, name)) is not None:
            return attempt.task.row[column]
        provide = ON_REQUEST.get(name) or STAND_INS.get(name)
        return provide(attempt) if provide else None
