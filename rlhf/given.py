"""Objects that a caller in Python puts where a recipe names code or data."""

import pickle
import re
from typing import Any, Self

from rlhf.errors import InputError, describe

PREFIX = "python:"


class Given(str):
    """Reads as `python:NAME`, which is all that a run stores of it, and carries the object itself.

    A copy of it goes to each process that needs one, with what its code refers to.
    """

    value: Any

    def __new__(cls, value: Any, name: str | None = None) -> Self:
        function = getattr(value, "func", value)  # of a partial
        name = name or getattr(function, "__name__", type(value).__name__)
        given = super().__new__(cls, PREFIX + re.sub(r"\W", "", name))
        given.value = value
        return given

    def __str__(self) -> str:
        return self

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (self.pickled(), self.removeprefix(PREFIX))

    def pickled(self) -> bytes:
        """For another process of this run."""
        import cloudpickle

        try:
            return cloudpickle.dumps(self.value)
        except Exception as error:  # pickling fails in many ways
            raise InputError(
                f"'{self.removeprefix(PREFIX)}' has to run in another process, and cannot be copied there "
                f"({describe(error)}). Have it create that object when it is called, or put it in a file."
            ) from None


def _received(pickled: bytes, name: str) -> Given:
    return Given(pickle.loads(pickled), name)


def value_of(reference: str) -> Any:
    """The object behind `python:NAME`. A stored recipe has only the name."""
    if not isinstance(reference, Given):
        raise InputError(
            f"'{reference}' was an object in the program that started this run. Make the same call from "
            "Python, or override that setting with a file."
        )
    return reference.value
