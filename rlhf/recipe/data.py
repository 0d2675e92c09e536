"""The recipe's `data` and `eval` sections."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from rlhf.recipe.section import Count, Label, NonNegative, Positive, Section, Text, Whole


class TemplateSettings(Section):
    chat_template: Text | bool = "auto"
    template_kwargs: dict[str, Any] = {}


class MixedSet(Section):
    path: Text
    weight: Positive = 1.0


class DataSettings(TemplateSettings):
    train: Text | None = None
    mix: dict[Label, MixedSet] = {}
    prompt_key: Text | None = None
    answer_key: Text | None = None
    overlong: Literal["error", "drop"] = "error"
    shuffle: bool = True

    @model_validator(mode="after")
    def _check_files(self) -> Self:
        if (self.train is None) == (not self.mix):
            raise ValueError("give either 'train', a file, or 'mix', several with weights.")
        return self


class EvalSet(Section):
    path: Text
    source: Text | None = None
    limit: Count | None = None
    samples_per_prompt: Count = 1
    max_new_tokens: Count | None = None
    temperature: NonNegative | None = None
    top_k: Count | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0


class EvalSettings(Section):
    every: Whole = 10
    sets: dict[Label, EvalSet] = {}
