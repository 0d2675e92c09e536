"""One call of a reward, as it travels to the function, and what is made of the function's result."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

from rlhf.rewards.failures import ReplyFailure


@dataclass(frozen=True)
class Score:
    """What one reward made of one episode: a value, or a failure."""

    value: float | None = None  # None where the reward does not apply
    extras: dict[str, float] = field(default_factory=dict)  # logged, and no part of the reward
    failure: str | None = None
    lines: list[float] | None = None  # for process rewards
    is_ours: bool = False  # the infrastructure failed, and the reply could not have caused that


@dataclass
class Call:
    """The arguments of one call of a reward function, and the reading of its result."""

    count: int | None  # of the episodes, where the function takes and returns lists
    unwraps: bool = False  # a sequence stands for its first item, as in verl's own scorers
    args: list[Any] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)
    logged: dict[str, Any] = field(default_factory=dict)  # a value for each episode, or one for all

    # TRL's two, with its names for the parameters. Pickling keeps them bound to the call that they are in.
    def log_metric(self, name: str, value: Any) -> None:
        """Stands for TRL's `log_metric`."""
        self.logged[name] = value

    def log_extra(self, column: str, values: Any) -> None:
        """Stands for TRL's `log_extra`."""
        self.logged[column] = values

    def read(self, result: Any) -> list[Score]:
        """One score for each episode. Raises ReplyFailure if it is unclear which belongs to which."""
        if self.count is None:
            is_wrapped = self.unwraps and isinstance(result, tuple | list) and result
            return [_score(result[0] if is_wrapped else result, {})]
        if isinstance(result, dict):
            result = self._without_logs(result)
        values = _plain(result)
        if not isinstance(values, list | tuple):
            values = [values] if self.count == 1 else None
        if values is None or len(values) != self.count:
            raise ReplyFailure(f"returned {result!r:.60}, not a list of {self.count} rewards")
        logged = {name: self._for_each(value, self.count) for name, value in self.logged.items()}
        return [_score(each, {k: column[n] for k, column in logged.items()}) for n, each in enumerate(values)]

    def _without_logs(self, result: dict[str, Any]) -> Any:
        """OpenRLHF's form."""
        if "rewards" not in result:
            raise ReplyFailure(f"returned {result!r:.60}, which has no 'rewards'")
        self.logged["scores"] = result.get("scores")
        if isinstance(logs := result.get("extra_logs"), dict):
            self.logged |= logs
        return result["rewards"]

    @staticmethod
    def _for_each(value: Any, count: int) -> list[Any]:
        value = _plain(value)
        return list(value) if isinstance(value, list | tuple) and len(value) == count else [value] * count


def _score(result: Any, logged: dict[str, Any]) -> Score:
    if callable(result):
        return Score(failure="returned a function. Name it under 'factory' in place of 'function'")
    if isinstance(result, dict):
        if "score" not in result:
            return Score(failure=f"returned {result!r:.60}, which has no 'score'")
        logged = logged | {name: value for name, value in result.items() if name != "score"}
        result = result["score"]
    value = _number(result)
    if value is None and result is not None:
        return Score(failure=f"returned {result!r:.60}, not a number or None")
    if value is not None and not math.isfinite(value):
        return Score(failure=f"returned {value}")
    numbers = {re.sub(r"[^\w./-]", "_", str(name)): _number(each) for name, each in logged.items()}
    extras = {name: n for name, n in numbers.items() if n is not None and math.isfinite(n)}
    return Score(value, extras, lines=_finite_numbers(logged.get("lines")))


def _finite_numbers(values: Any) -> list[float] | None:
    if not isinstance(values := _plain(values), list | tuple):
        return None
    numbers = [n for n in map(_number, values) if n is not None and math.isfinite(n)]
    return numbers if len(numbers) == len(values) else None


def _plain(value: Any) -> Any:
    """Tensors and arrays as lists and numbers, without importing their libraries. A column counts as flat."""
    if getattr(value, "ndim", 0) == 2 and value.shape[1] == 1:
        value = value[:, 0]
    return value.tolist() if hasattr(value, "tolist") else value


def _number(value: Any) -> float | None:
    if isinstance(value, str | bytes) or not hasattr(value, "__float__"):
        return None
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except OverflowError:
        return math.inf
    except (TypeError, ValueError, RuntimeError):  # an array of several
        return None
