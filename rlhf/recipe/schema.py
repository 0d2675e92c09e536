"""Every key of a recipe, with its type, its default and the combinations that are refused.

docs/recipes.md explains each key.
"""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from rlhf.errors import suggest
from rlhf.recipe.presets import PRESETS, merge

Count = Annotated[int, Field(ge=1)]
Whole = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]
Label = Annotated[str, Field(pattern=r"^[\w.-]+$")]  # becomes part of a metric's name

Aggregation = Literal["token_mean", "seq_mean_token_mean", "seq_mean_token_sum", "fixed_length"]
KlEstimator = Literal["k1", "k2", "k3"]
Correction = Literal["token_truncated", "sequence_truncated", "token_masked", "sequence_masked", "none"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key '{key}'. {cls._advice_for_unknown(str(key))}")
        return values

    @classmethod
    def _advice_for_unknown(cls, key: str) -> str:
        return suggest(key, cls.model_fields)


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


class DataSettings(Section):
    train: Text
    prompt_key: Text | None = None
    answer_key: Text | None = None
    chat_template: Text | bool = "auto"
    template_kwargs: dict[str, Any] = {}
    overlong: Literal["error", "drop"] = "error"
    shuffle: bool = True


class EvalSet(Section):
    path: Text
    limit: Count | None = None
    samples_per_prompt: Count = 1
    max_new_tokens: Count | None = None
    temperature: NonNegative | None = None
    top_k: Count | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0


class EvalSettings(Section):
    every: Whole = 10
    sets: dict[Label, EvalSet] = {}


class RewardSettings(Section):
    name: Literal["math"] | None = None
    function: Text | None = None
    id: Label | None = None
    weight: float = 1.0
    sources: Annotated[list[Text], Field(min_length=1)] | None = None
    timeout_seconds: Positive = 30
    workers: Count = 1

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if (self.name is None) == (self.function is None):
            raise ValueError("give either 'name: math' or 'function: FILE.py:FUNCTION'.")
        if self.function is not None:
            file, _, function = self.function.rpartition(":")
            if not file.endswith(".py") or not function.isidentifier():
                raise ValueError(f"'{self.function}' should have the form FILE.py:FUNCTION.")
        return self

    @property
    def label(self) -> str:
        return self.id or self.name or str(self.function).rpartition(":")[2]


class AlgorithmSettings(Section):
    name: str
    advantage: Literal["grpo", "rloo"] = "grpo"
    aggregation: Aggregation = "token_mean"
    clip_low: Share = 0.2
    clip_high: NonNegative = 0.2
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    kl_coef: NonNegative = 0.0
    kl_in: Literal["loss", "reward"] = "loss"
    kl_estimator: KlEstimator | None = None
    truncated: Literal["keep", "zero", "mask"] = "keep"
    correction: Correction = "token_truncated"
    correction_cap: Annotated[float, Field(ge=1)] = 2.0
    correction_low: Share = 0.5
    correction_high: Annotated[float, Field(ge=1)] = 5.0

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if name not in PRESETS:
            raise ValueError(f"unknown algorithm '{name}'. {suggest(name, PRESETS)}")
        return name

    @model_validator(mode="after")
    def _check_estimator(self) -> Self:
        if self.kl_in == "loss" and self.kl_estimator == "k1":
            raise ValueError("k1 has no expected gradient in a loss. Use k2 or k3, or 'kl_in: reward'.")
        return self

    def departures_from_preset(self) -> dict[str, Any]:
        preset = AlgorithmSettings(name=self.name, **PRESETS[self.name]["algorithm"])
        return {key: value for key, value in self if value != getattr(preset, key)}

    @property
    def estimator(self) -> KlEstimator:
        return self.kl_estimator or ("k3" if self.kl_in == "loss" else "k1")


class RolloutSettings(Section):
    engine: Literal["auto", "native"] = "auto"
    prompts_per_step: Count = 8
    samples_per_prompt: Count = 8
    max_new_tokens: Count = 256
    max_prompt_tokens: Count | None = None
    max_episode_tokens: Count | None = None
    temperature: Positive = 1.0
    stop: list[Text] = []
    stop_token_ids: list[Whole] = []
    ignore_eos: bool = False
    max_staleness: Literal[0] = 0
    max_running: Count = 256
    cache_tokens: Count = 32768

    @classmethod
    def _advice_for_unknown(cls, key: str) -> str:
        if key in ("top_k", "top_p"):
            return "Training has to sample from the whole distribution. Set it on an eval set instead."
        return super()._advice_for_unknown(key)

    @model_validator(mode="after")
    def _check_stops(self) -> Self:
        if self.ignore_eos and (self.stop or self.stop_token_ids):
            raise ValueError("'ignore_eos' gives fixed lengths, so remove 'stop' and 'stop_token_ids'.")
        return self

    @property
    def episodes_per_step(self) -> int:
        return self.prompts_per_step * self.samples_per_prompt


class TrainSettings(Section):
    steps: Count = 100
    learning_rate: NonNegative = 3e-5
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: Whole = 0
    final_rate_share: Share = 0.0
    adam_beta1: Decay = 0.9
    adam_beta2: Decay = 0.999
    adam_epsilon: Positive = 1e-8
    weight_decay: NonNegative = 0.0
    max_grad_norm: Positive | None = 1.0
    epochs: Count = 1
    minibatch_episodes: Count | None = None
    microbatch_tokens: Count = 1024
    activation_checkpointing: bool = False
    max_unscored_share: Share = 0.9
    checkpoint_every: Whole = 10
    keep_checkpoints: Count | None = None
    resume: Text = "auto"
    timeout_seconds: Positive = 3600


class TrackingSettings(Section):
    wandb: Literal["auto", "offline", "disabled"] = "auto"
    project: Text = "rlhf"
    entity: Text | None = None
    name: Text | None = None
    episodes_per_step: Whole = 256


class Recipe(Section):
    model: ModelSettings
    data: DataSettings
    rewards: Annotated[list[RewardSettings], Field(min_length=1)]
    algorithm: AlgorithmSettings
    agent: None = None
    eval: EvalSettings = EvalSettings()
    rollout: RolloutSettings = RolloutSettings()
    train: TrainSettings = TrainSettings()
    tracking: TrackingSettings = TrackingSettings()
    cluster: dict[str, Any] | None = None
    output_dir: Text = "runs/run"
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        algorithm, model = values.get("algorithm"), values.get("model")
        defaults = PRESETS.get(str(algorithm.get("name")), {}) if isinstance(algorithm, dict) else {}
        if isinstance(model, dict) and "lora" in model and model["lora"] is None:
            defaults = merge(defaults, {"train": {"learning_rate": 1e-6}})
        return merge(defaults, values)

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.rollout.samples_per_prompt < 2:
            raise ValueError(
                f"{self.algorithm.advantage} compares the samples of one prompt with each other, "
                "so rollout.samples_per_prompt must be at least 2."
            )
        if (self.train.minibatch_episodes or 0) > self.rollout.episodes_per_step:
            raise ValueError(
                f"train.minibatch_episodes is more than the {self.rollout.episodes_per_step} episodes "
                "of a step. Lower it, or leave it out for one update per epoch."
            )
        labels = [reward.label for reward in self.rewards]
        if repeated := [label for label in labels if labels.count(label) > 1]:
            raise ValueError(f"two rewards are both called '{repeated[0]}'. Give each its own 'id'.")
        return self

    @property
    def output_path(self) -> Path:
        return Path(self.output_dir)
