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
    """`name` picks a [preset](algorithms.md#presets), which changes some of the defaults, and any other key
    overrides that part. A key that the chosen parts would ignore is refused. [Algorithms](algorithms.md) has
    the formulas."""

    name: Annotated[str, Field(json_schema_extra={"enum": [*PRESETS]})]
    """The preset, or an offline stage."""

    advantage: Advantage = "grpo"
    """How rewards become [advantages](algorithms.md#advantages)."""
    whiten: bool = False
    """Gives the step's advantages mean 0 and variance 1."""
    gamma: Share = 1.0
    """The discount per token."""
    lam: Share = 0.95
    """GAE's lambda."""
    baseline_clip: Positive = 5.0
    """For `remax`: the bound on a score's lead over the greedy one."""
    final_value: Literal["last", "zero"] = "last"
    """For `dvpo`: the value after the last token is the `last` one before it, or `zero`."""

    loss: Literal["clip", "gspo", "cispo", "reinforce"] = "clip"
    """The [policy loss](algorithms.md#loss)."""
    aggregation: Aggregation = "token_mean"
    """How the tokens' losses [become one number](algorithms.md#aggregation)."""
    ratio_per: Literal["token", "turn", "episode"] = "token"
    """For `clip`: whether each `token`, `turn` or `episode` has one ratio."""
    clip_low: Share = 0.2
    """The ratio is clipped from below at 1 less this."""
    clip_high: NonNegative = 0.2
    """The ratio is clipped from above at 1 plus this."""
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    """A bound above 1 on the ratio where the advantage is negative."""
    weight_min: Share = 0.0
    """For `cispo`: the lower bound on the ratio that weighs a token."""
    weight_max: Annotated[float, Field(ge=1)] = 1.2
    """For `cispo`: the upper bound on the ratio that weighs a token."""
    entropy_coef: NonNegative = 0.0
    """A bonus on the exact entropy at each sampled token."""
    covariance_clip: Share = 0.0
    """For `clip`: the largest share of tokens that is left out."""

    kl_coef: NonNegative = 0.0
    """The weight of the [KL term](algorithms.md#kl). At 0 there is no reference."""
    kl_in: Literal["loss", "reward", "advantage"] = "loss"
    """Whether the KL term enters the `loss`, the `reward` or the `advantage`."""
    kl_estimator: KlEstimator | None = None
    """`k1`, `k2` or `k3`. By default `k3` in the loss, and otherwise `k1`."""
    kl_target: Positive | None = None
    """Makes `kl_coef` adaptive, so that the KL heads for this value."""
    kl_target_per: Literal["token", "episode"] = "token"
    """Whether the target counts per `token` or per `episode`."""
    kl_horizon: Count = 10000
    """In episodes. A longer one adapts `kl_coef` more slowly."""

    truncated: Literal["keep", "zero", "mask"] = "keep"
    """An episode that ends at a limit is scored as it stands (`keep`), scores 0 (`zero`), or carries no loss
    while its score stays in the baseline (`mask`)."""
    overlong_penalty: NonNegative = 0.0
    """A penalty that rises to this size over the last tokens that an episode may sample."""
    overlong_share: Annotated[float, Field(gt=0, le=1)] = 0.2
    """The share of those tokens over which `overlong_penalty` rises."""
    malformed_penalty: NonNegative = 0.0
    """Taken from an episode with an action that could not be read."""
    tool_bonus: NonNegative = 0.0
    """A bonus for using tools."""
    ramp_steps: Count = 200
    """The steps over which `tool_bonus` fades and the loss of `imitate` rises."""
    dynamic_sampling: bool = False
    """Samples until `rollout.prompts_per_step` groups have rewards that differ."""
    sampling_rounds: Count = 10
    """The most rounds of dynamic sampling in a step. If they run out, the run saves and stops."""
    min_advantage: NonNegative = 0.0
    """Episodes whose advantage is smaller in size leave the batch."""
    select_tasks: Whole = 0
    """Samples of each task before the first step. Above 0, only tasks with a success are trained on."""

    replay: Literal["groups", "rescue", "imitate"] | None = None
    """The rule for [replay](algorithms.md#replay) of earlier episodes."""
    replay_tokens: Count = 10_000_000
    """The most tokens in the buffer."""
    replay_age: Count | None = None
    """The most steps since an entry of the buffer was sampled. null is no bound."""
    replay_per_task: Count | None = None
    """The most entries of one task in the buffer. null is no bound."""
    replay_prioritised: bool = False
    """Draws in proportion to priority, with no weights to undo that."""
    replay_share: Positive = 0.5
    """For `groups`: replayed groups for each fresh one."""
    replay_episodes: Count | None = None
    """For `imitate`: episodes that are replayed at once. By default, a quarter of a step's."""
    replay_weight: Positive = 1.0
    """For `imitate`: the weight of its loss."""

    correction: Correction = "token_truncated"
    """For the [mismatch](algorithms.md#sampler-mismatch) between sampler and learner."""
    correction_cap: Annotated[float, Field(ge=1)] = 2.0
    """For the truncated corrections: the largest weight."""
    correction_low: Share = 0.5
    """For the masked corrections: the smallest ratio that is kept."""
    correction_high: Annotated[float, Field(ge=1)] = 5.0
    """For the masked corrections: the largest ratio that is kept."""

    beta: Positive = 0.1
    """For `dpo`: the factor on the log-ratios. A higher one holds the policy closer to the reference."""
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0
    """For `dpo`: the share of pairs that is taken to be labelled the wrong way round."""
    margin: NonNegative = 0.0
    """For `reward_model` and `hydra_sft`: the lead that the chosen reply should have."""
    center_coef: NonNegative = 0.0
    """For `reward_model` and `hydra_sft`: the weight of a term that centres scores on 0."""
    ranking_weight: Positive = 0.1
    """For `hydra_sft`: the weight of the reward model's loss."""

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
