"""What all sections of a recipe share: strict types, and advice on an unknown key."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, WrapValidator, model_validator

from rlhf.errors import suggest
from rlhf.given import Given
from rlhf.recipe.renamed import RENAMED, with_new_names

Count = Annotated[int, Field(ge=1)]
Whole = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]
Label = Annotated[str, Field(pattern=r"^[\w.-]+$")]  # becomes part of a metric's name


def _keep_given(value: Any, validate: Callable[[Any], Any]) -> Any:
    """Pydantic would make a plain text of it."""
    return value if isinstance(value, Given) else validate(value)


OrGiven = WrapValidator(_keep_given)
Code = Annotated[Text, OrGiven]
DataSource = Annotated[Text | Annotated[list[Text], Field(min_length=1)], OrGiven]


class Section(BaseModel):
    """The base of every section of a recipe."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, use_attribute_docstrings=True)

    _heading: ClassVar[str] = ""  # of the sections that have renamed keys

    if not TYPE_CHECKING:  # or mypy would accept any attribute

        def __getattr__(self, name: str) -> Any:
            """Users' code may read a setting by its old name."""
            if new := RENAMED.get(type(self)._heading, {}).get(name):
                return getattr(self, new)
            return super().__getattr__(name)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, values: Any) -> Any:
        if cls._heading and isinstance(values, dict):
            values = with_new_names(cls._heading, values)
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key '{key}'. {cls._advice_for_unknown(str(key))}")
        return values

    @classmethod
    def _advice_for_unknown(cls, key: str) -> str:
        return suggest(key, cls.model_fields)

    def refuse_changed(self, *keys: str, because: str) -> None:
        """Raises if any of these keys differs from its default, since it would have no effect."""
        for key in keys:
            if getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"'{key}' has no effect {because}. Remove it.")
