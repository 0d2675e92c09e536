"""The recipe's `algorithm` section: the parts, and which of them go together."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from rlhf.errors import suggest
from rlhf.recipe.presets import OFFLINE, PRESETS
from rlhf.recipe.section import Count, NonNegative, Positive, Section, Share, Whole

Advantage = Literal[
    "grpo", "dr_grpo", "rloo", "reinforce_pp", "reinforce_pp_baseline", "remax", "gae", "dvpo"
]
Aggregation = Literal["token_mean", "seq_mean_token_mean", "seq_mean_token_sum", "fixed_length"]
KlEstimator = Literal["k1", "k2", "k3"]
Correction = Literal["token_truncated", "sequence_truncated", "token_masked", "sequence_masked", "none"]

CRITIC_ADVANTAGES = ("gae", "dvpo")
_GROUP_ADVANTAGES = ("grpo", "dr_grpo", "rloo", "reinforce_pp_baseline")
_KEYS_OF_OFFLINE_STAGES = {
    "sft": {"aggregation"},
    "reward_model": {"margin", "center_coef"},
    "hydra_sft": {"aggregation", "margin", "center_coef", "ranking_weight"},
    "value_model": {"aggregation", "gamma", "lam"},
    "dpo": {"beta", "label_smoothing"},
}


class AlgorithmSettings(Section):
    name: str

    advantage: Advantage = "grpo"
    whiten: bool = False
    gamma: Share = 1.0
    lam: Share = 0.95
    baseline_clip: Positive = 5.0
    final_value: Literal["last", "zero"] = "last"

    loss: Literal["clip", "gspo", "cispo", "reinforce"] = "clip"
    aggregation: Aggregation = "token_mean"
    ratio_per: Literal["token", "turn", "episode"] = "token"
    clip_low: Share = 0.2
    clip_high: NonNegative = 0.2
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    weight_min: Share = 0.0
    weight_max: Annotated[float, Field(ge=1)] = 1.2
    entropy_coef: NonNegative = 0.0
    covariance_clip: Share = 0.0

    kl_coef: NonNegative = 0.0
    kl_in: Literal["loss", "reward", "advantage"] = "loss"
    kl_estimator: KlEstimator | None = None
    kl_target: Positive | None = None
    kl_target_per: Literal["token", "episode"] = "token"
    kl_horizon: Count = 10000

    truncated: Literal["keep", "zero", "mask"] = "keep"
    overlong_penalty: NonNegative = 0.0
    overlong_share: Annotated[float, Field(gt=0, le=1)] = 0.2
    malformed_penalty: NonNegative = 0.0
    tool_bonus: NonNegative = 0.0
    ramp_steps: Count = 200
    dynamic_sampling: bool = False
    sampling_rounds: Count = 10
    min_advantage: NonNegative = 0.0
    select_tasks: Whole = 0

    replay: Literal["groups", "rescue", "imitate"] | None = None
    replay_tokens: Count = 10_000_000
    replay_age: Count | None = None
    replay_per_task: Count | None = None
    replay_prioritised: bool = False
    replay_share: Positive = 0.5
    replay_episodes: Count | None = None
    replay_weight: Positive = 1.0

    correction: Correction = "token_truncated"
    correction_cap: Annotated[float, Field(ge=1)] = 2.0
    correction_low: Share = 0.5
    correction_high: Annotated[float, Field(ge=1)] = 5.0

    beta: Positive = 0.1
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0
    margin: NonNegative = 0.0
    center_coef: NonNegative = 0.0
    ranking_weight: Positive = 0.1

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if name not in PRESETS:
            raise ValueError(f"unknown algorithm '{name}'. {suggest(name, PRESETS)}")
        return name

    @model_validator(mode="after")
    def _check_parts(self) -> Self:
        preset = PRESETS[self.name]["algorithm"]
        for key in sorted(self._unused_keys()):
            if getattr(self, key) not in (type(self).model_fields[key].default, preset.get(key)):
                parts = (
                    ""
                    if self.is_offline
                    else f" with advantage {self.advantage}, loss {self.loss} and kl_coef {self.kl_coef:g}"
                )
                raise ValueError(f"'{key}' has no effect in {self.name}{parts}. Remove it.")
        if self.kl_in == "loss" and self.kl_estimator == "k1":
            raise ValueError("k1 has no expected gradient in a loss. Use k2 or k3, or 'kl_in: reward'.")
        if self.advantage == "remax" and self.kl_in == "reward":
            raise ValueError("remax's greedy baseline has no KL term. Use 'kl_in: advantage' or 'loss'.")
        if self.replay and self.advantage not in _GROUP_ADVANTAGES:
            raise ValueError(f"replay needs an advantage out of {_GROUP_ADVANTAGES}. Remove it.")
        if self.replay == "rescue" and self.dynamic_sampling:
            raise ValueError("dynamic sampling discards the groups that replay would rescue. Remove one.")
        if self.replay == "groups" and self.correction == "none":
            raise ValueError("replayed groups would be taken for fresh ones. Remove 'correction'.")
        return self

    def _unused_keys(self) -> set[str]:
        if self.is_offline:
            return set(type(self).model_fields) - {"name"} - _KEYS_OF_OFFLINE_STAGES[self.name]
        in_use = {
            ("beta", "label_smoothing", "margin", "center_coef", "ranking_weight"): False,
            ("gamma",): self.advantage not in ("grpo", "dr_grpo", "rloo"),
            ("lam",): self.has_critic,
            ("baseline_clip",): self.advantage == "remax",
            ("final_value",): self.advantage == "dvpo",
            ("overlong_penalty", "malformed_penalty", "tool_bonus"): self.advantage != "dvpo",
            ("truncated",): self.advantage != "dvpo" or self.truncated == "mask",
            ("kl_target",): self.kl_coef > 0,
            ("clip_low", "clip_high", "dual_clip"): self.loss in ("clip", "gspo"),
            ("weight_min", "weight_max"): self.loss == "cispo",
            ("ratio_per", "covariance_clip"): self.loss == "clip",
            ("min_advantage",): not self.has_critic,
            ("ramp_steps",): self.tool_bonus > 0 or self.replay == "imitate",
            ("replay_tokens", "replay_age", "replay_per_task", "replay_prioritised"): self.replay is not None,
            ("replay_share",): self.replay == "groups",
            ("replay_episodes", "replay_weight"): self.replay == "imitate",
        }
        return {key for keys, used in in_use.items() if not used for key in keys}

    def departures_from_preset(self) -> dict[str, Any]:
        preset = AlgorithmSettings(name=self.name, **PRESETS[self.name]["algorithm"])
        return {key: value for key, value in self if value != getattr(preset, key)}

    @property
    def estimator(self) -> KlEstimator:
        return self.kl_estimator or ("k3" if self.kl_in == "loss" else "k1")

    @property
    def is_offline(self) -> bool:
        return self.name in OFFLINE

    @property
    def compares_samples(self) -> bool:
        return not self.is_offline and (self.advantage in _GROUP_ADVANTAGES or self.dynamic_sampling)

    @property
    def needs_old_logprobs_early(self) -> bool:
        """Otherwise a step's first update gives them for nothing."""
        in_reward = self.kl_coef > 0 and self.kl_in == "reward"
        return in_reward or self.covariance_clip > 0 or self.replay == "imitate"

    @property
    def has_critic(self) -> bool:
        return self.advantage in CRITIC_ADVANTAGES

    @property
    def has_reference(self) -> bool:
        return self.kl_coef > 0 or self.name == "dpo"
