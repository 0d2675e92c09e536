"""An entry of the recipe's `rewards`."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from rlhf.recipe.agent import SandboxSettings
from rlhf.recipe.models import Placement
from rlhf.recipe.section import Count, Label, Positive, Section, Text


class RewardSettings(Section):
    name: Literal["math", "unit_tests"] | None = None
    function: Text | None = None
    model: Text | None = None
    id: Label | None = None
    weight: float = 1.0
    sources: Annotated[list[Text], Field(min_length=1)] | None = None
    timeout_seconds: Positive = 30
    workers: Count = 1
    sandbox: SandboxSettings = SandboxSettings()
    label: Text | None = None
    reads: Literal["conversation", "response"] = "conversation"
    placement: Placement = "auto"
    revision: Text | None = None
    trust_remote_code: bool = False

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if sum(kind is not None for kind in (self.name, self.function, self.model)) != 1:
            raise ValueError("give one of 'name: math', 'function: FILE.py:FUNCTION' and 'model: NAME'.")
        of_models = ("label", "reads", "placement", "revision", "trust_remote_code")
        for key in ("timeout_seconds", "workers") if self.model else of_models:
            if getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"'{key}' has no effect on this kind of reward. Remove it.")
        if self.name != "unit_tests" and self.sandbox != SandboxSettings():
            raise ValueError("'sandbox' is only for 'name: unit_tests'. Remove it.")
        if self.function is not None:
            file, _, function = self.function.rpartition(":")
            if not file.endswith(".py") or not function.isidentifier():
                raise ValueError(f"'{self.function}' should have the form FILE.py:FUNCTION.")
        return self

    @property
    def title(self) -> str:
        if self.model is not None:
            return self.id or re.sub(r"[^\w.-]", "_", Path(self.model.removesuffix("/final")).name)
        return self.id or self.name or str(self.function).rpartition(":")[2]
