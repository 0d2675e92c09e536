"""The recipe's `model`, `reference` and `critic` sections."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from rlhf.recipe.section import Count, NonNegative, Positive, Section, Text, Whole

Placement = Literal["auto", "backbone", "separate"]


class LoraSettings(Section):
    rank: Count = 16
    alpha: Count = 32
    target_modules: Annotated[list[Text], Field(min_length=1)] | None = None

    @field_validator("target_modules", mode="before")
    @classmethod
    def _accept_one_name(cls, value: Any) -> Any:
        if value == "all-linear":  # PEFT's name for what the default does
            return None
        return [value] if isinstance(value, str) else value


class ModelSettings(Section):
    path: Text
    revision: Text | None = None
    trust_remote_code: bool = False
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    lora: LoraSettings | None = LoraSettings()
    quantization: Literal["4bit", "8bit"] | None = None

    @model_validator(mode="after")
    def _check_quantization(self) -> Self:
        if self.quantization and self.lora is None:
            raise ValueError("quantized weights stay frozen, so 'quantization' needs 'lora'.")
        return self


class ReferenceSettings(Section):
    path: Text | None = None
    revision: Text | None = None
    placement: Placement = "auto"


class CriticSettings(Section):
    path: Text | None = None
    revision: Text | None = None
    placement: Literal[Placement, "joint"] = "auto"
    lora: LoraSettings | None = LoraSettings()
    learning_rate: NonNegative | None = None
    max_grad_norm: Positive | None = 1.0
    warmup_steps: Whole = 0
    value_clip: Positive | None = 0.5
    joint_weight: Positive = 0.1

    @model_validator(mode="after")
    def _check_joint(self) -> Self:
        if self.placement == "joint" and (self.warmup_steps or self.learning_rate is not None):
            raise ValueError(
                "a joint critic is trained with the policy, so remove its 'warmup_steps' and 'learning_rate'."
            )
        return self
