"""The recipe's `algorithm` section: the parts, and which of them go together."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, ValidationInfo, field_validator, model_validator

from rlhf.errors import suggest
from rlhf.recipe.methods import (
    BranchSettings,
    DegenerateSettings,
    DistillSettings,
    InspoSettings,
    KtoSettings,
    OrealSettings,
    OrpoSettings,
    ProcessSettings,
    ReweightSettings,
    TextMixSettings,
)
from rlhf.recipe.presets import PRESETS
from rlhf.recipe.requirements import ADVANTAGES, OFFLINE_STAGES, Requirements, requirements_of
from rlhf.recipe.section import Code, Count, Decay, NonNegative, OrGiven, Positive, Section, Share, Whole
from rlhf.user_code import check_reference, is_reference

Advantage = Literal[*ADVANTAGES]  # type: ignore[valid-type]
PolicyLoss = Literal["clip", "gspo", "cispo", "reinforce"]
ReplayRule = Literal["groups", "rescue", "imitate", "turns"]
OwnPart = Annotated[str, Field(pattern=r":[\w.]+$"), OrGiven]
Aggregation = Literal["token_mean", "seq_mean_token_mean", "seq_mean_token_sum", "fixed_length"]
KlEstimator = Literal["k1", "k2", "k3"]
Correction = Literal["token_truncated", "sequence_truncated", "token_masked", "sequence_masked", "none"]

_ESTIMATOR_KEYS = {key for each in ADVANTAGES.values() for key in each.keys}
_OFFLINE_KEYS = {key for each in OFFLINE_STAGES.values() for key in each.keys} - {
    "aggregation",
    "loss",
    "options",
}
BUILT_IN_PARTS = {
    "advantage": get_args(Advantage),
    "loss": get_args(PolicyLoss),
    "replay": get_args(ReplayRule),
}


class AlgorithmSettings(Section):
    """The recipe's settings for advantages, losses, KL and replay.

    `name` picks a [preset](algorithms.md#presets), which changes some of the defaults, and any other key
    overrides that part. A key that the chosen parts would ignore is refused. [Algorithms](algorithms.md) has
    the formulas.
    """

    _heading = "algorithm"

    name: Annotated[str, Field(json_schema_extra={"enum": [*PRESETS]})]
    """The preset, or an offline stage."""

    advantage: Advantage | OwnPart = "grpo"
    """The [estimator](algorithms.md#advantages), or [your own](extending.md) `FILE.py:NAME`."""
    whiten: bool = False
    """Gives the step's advantages mean 0 and variance 1."""
    gamma: Share = 1.0
    """The discount per token; in `macro_gae` per run of tokens, and in `archer` per turn."""
    lam: Share = 0.95
    """GAE's lambda."""
    baseline_clip: Positive = 5.0
    """For `remax`: the bound on a score's lead over the greedy one."""
    final_value: Literal["last", "zero"] = "last"
    """For `dvpo`: the value after the last token is the `last` one before it, or `zero`."""
    macro_tokens: Count = 5
    """For `macro_gae`: the tokens of one macro action."""
    macro_pooling: Literal["mean", "sum"] = "mean"
    """For `macro_gae`: a macro action's reward is the `mean` of its tokens', or their `sum`, which is the
    default with an agent."""
    correct_above: float = 0.5
    """For `oreal`: a reply is right if it scores above this."""
    negative_weight: NonNegative = 0.5
    """For `oreal`: the weight of the wrong replies' loss."""
    oreal: OrealSettings = OrealSettings()
    """For `oreal`."""
    critic_updates: Count = 50
    """For `archer`: the critic's updates in a step."""
    policy_updates: Count = 3
    """For `archer`: the policy's updates in a step."""
    turns_per_update: Count = 32
    """For `archer`: the turns that each update draws from the buffer."""

    loss: PolicyLoss | OwnPart = "clip"
    """The [policy loss](algorithms.md#loss), or your own `FILE.py:NAME`. In `dpo`, your own loss on pairs."""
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
    reference_decay: Share = 1.0
    """Below 1, the reference is a [moving average](algorithms.md#a-moving-reference) of the policy, which
    keeps this share of itself at each step."""

    truncated: Literal["keep", "zero", "mask"] = "keep"
    """An episode that ends at a limit is scored as it stands (`keep`), scores 0 (`zero`), or carries no loss
    while its score stays in the baseline (`mask`)."""
    reward_clip: Positive | None = None
    """Rewards are clipped to this size, before any penalty."""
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
    drop_confident: Decay = 0.0
    """This share of the replies, the most confident, is [not scored or trained on](methods.md#esrl)."""
    branch: BranchSettings | None = None
    """Adds replies that begin as a sampled one did: see [CURE](methods.md#cure)."""
    process: ProcessSettings | None = None
    """Adds [rewards for the lines](methods.md#process-rewards) of a reply."""
    degenerate: DegenerateSettings | None = None
    """Gives a fixed reward to [degenerate replies](methods.md#t1)."""
    inspo: InspoSettings | None = None
    """[Evolves system instructions](methods.md#inspo) beside the weights."""
    methods: list[Code] = []
    """[Your own methods](extending.md#a-method), each as `FILE.py:CLASS`. They act after built-in ones."""
    distill: DistillSettings | None = None
    """Adds the reverse KL to the `teacher`: see [Distillation](distillation.md)."""
    text_mix: TextMixSettings | None = None
    """Text that every update also learns to predict, [against forgetting](methods.md#against-forgetting)."""
    reweight: ReweightSettings | None = None
    """[Shifts weight](methods.md#against-forgetting) among the rewards and the text mix."""

    replay: ReplayRule | OwnPart | None = None
    """The rule for [replay](algorithms.md#replay) of earlier episodes, or your own `FILE.py:NAME`."""
    replay_tokens: Count = 10_000_000
    """The most tokens in the buffer."""
    replay_age: Count | None = None
    """The most steps since an entry of the buffer was sampled. null is no bound."""
    replay_per_task: Count | None = None
    """The most entries of one task in the buffer. null is no bound."""
    replay_prioritized: bool = False
    """Draws in proportion to priority, with no weights to undo that."""
    replay_share: Positive = 0.5
    """For `groups`: replayed groups for each fresh one."""
    replay_episodes: Count | None = None
    """For `imitate`: episodes that are replayed at once. By default, a quarter of a step's."""
    replay_weight: Positive = 1.0
    """For `imitate`: the weight of its loss."""

    importance_correction: Correction = "token_truncated"
    """For the [mismatch](algorithms.md#sampler-mismatch) between sampler and learner."""
    correction_cap: Annotated[float, Field(ge=1)] = 2.0
    """For the truncated corrections: the largest weight."""
    correction_low: Share = 0.5
    """For the masked corrections: the smallest ratio that is kept."""
    correction_high: Annotated[float, Field(ge=1)] = 5.0
    """For the masked corrections: the largest ratio that is kept."""

    beta: Positive = 0.1
    """For the [preference losses](algorithms.md#preference-losses), `dqo` and `direct_advantage`: the factor
    on the log-ratios. Where there is a reference, a higher one holds the policy closer to it."""
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0
    """For `dpo` and `simpo`: the share of pairs that is taken to be labelled the wrong way round."""
    margin: NonNegative = 0.0
    """For `reward_model`, `hydra_sft` and `simpo`: the lead that the chosen reply should have."""
    center_coef: NonNegative = 0.0
    """For `reward_model` and `hydra_sft`: the weight of a term that centres scores on 0."""
    ranking_weight: Positive = 0.1
    """For `hydra_sft`: the weight of the reward model's loss."""
    kto: KtoSettings = KtoSettings()
    """For `kto`."""
    orpo: OrpoSettings = OrpoSettings()
    """For `orpo`."""
    importance_per: Literal["episode", "token", "none"] = "episode"
    """For `alol`: an importance weight for each `episode`, for each `token`, or `none`."""
    importance_clip: Share = 0.9
    """For `alol`: the weight stays within this distance of 1."""
    min_spread: NonNegative = 0.1
    """For `direct_advantage`: rival lines are left out unless their values differ by this much."""

    options: dict[str, Any] = {}
    """Anything, for [your own parts](extending.md) to read."""

    @field_validator(*BUILT_IN_PARTS, mode="before")
    @classmethod
    def _check_part(cls, value: Any, info: ValidationInfo) -> Any:
        if value is not None or info.field_name != "replay":
            check_reference(str(value), BUILT_IN_PARTS[str(info.field_name)])
        return value

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if name not in PRESETS:
            raise ValueError(f"unknown algorithm '{name}'. {suggest(name, PRESETS)}")
        return name

    @model_validator(mode="after")
    def _check_parts(self) -> Self:
        for reference in self.methods:
            check_reference(reference, what="CLASS")
        preset = PRESETS[self.name]["algorithm"]
        for key in sorted(unused_keys(self)):
            value = getattr(self, key)
            as_written = value.model_dump(exclude_defaults=True) if isinstance(value, Section) else value
            if value != type(self).model_fields[key].default and as_written != preset.get(key):
                parts = f" with advantage {self.advantage}, loss {self.loss} and kl_coef {self.kl_coef:g}"
                parts = "" if self.is_offline else parts
                raise ValueError(f"'{key}' has no effect in {self.name}{parts}. Remove it.")
        if conflict := next(conflicts(self), None):
            raise ValueError(conflict)
        return self

    def departures_from_preset(self) -> dict[str, Any]:
        """The keys whose values differ from the preset's."""
        defaults = {key: field.default for key, field in type(self).model_fields.items()}
        usual = defaults | PRESETS[self.name]["algorithm"] | {"name": self.name}
        stated = defaults | self.model_dump(exclude_defaults=True)
        return {key: value for key, value in stated.items() if value != usual[key]}

    @property
    def estimator(self) -> KlEstimator:
        return self.kl_estimator or ("k3" if self.kl_in == "loss" else "k1")

    @property
    def is_offline(self) -> bool:
        return self.name in OFFLINE_STAGES

    @property
    def requirements(self) -> Requirements:
        """What its estimator, or its offline stage, needs of the run."""
        return requirements_of(self.name, self.advantage)

    @property
    def compares_samples(self) -> bool:
        return self.requirements.compares_samples or self.dynamic_sampling

    @property
    def needs_old_logprobs_early(self) -> bool:
        """Whether they need a pass of their own. Otherwise a step's first update gives them."""
        in_reward = self.kl_coef > 0 and self.kl_in == "reward"
        return in_reward or self.covariance_clip > 0 or self.replay == "imitate"

    @property
    def trains_critic(self) -> bool:
        return self.requirements.critic in ("ppo", "custom")

    @property
    def is_anchored(self) -> bool:
        return self.text_mix is not None and self.text_mix.anchor_weight > 0

    @property
    def has_reference(self) -> bool:
        return self.kl_coef > 0 or self.is_anchored or self.requirements.reference

    @property
    def own_parts(self) -> list[str]:
        return [
            part
            for part in (self.advantage, self.loss, self.replay, *self.methods)
            if part and is_reference(part)
        ]


def unused_keys(settings: AlgorithmSettings) -> set[str]:
    """The keys that the chosen parts would ignore."""
    needs, loss, replay = settings.requirements, settings.loss, settings.replay
    if settings.is_offline:
        read = {"name", *needs.keys}
        if needs.reference:
            read.add("reference_decay")
        read -= {"label_smoothing"} if is_reference(loss) else {"loss", "options"}
        return set(type(settings).model_fields) - read
    own_loss = is_reference(loss)
    in_use = {
        ("replay_prioritized",): not needs.own_updates,
        ("overlong_penalty", "malformed_penalty", "tool_bonus", "reward_clip"): needs.shapes_scores,
        ("truncated",): needs.shapes_scores or (settings.truncated == "mask" and not needs.own_updates),
        ("degenerate",): needs.shapes_scores,
        ("kl_target", "reference_decay"): settings.kl_coef > 0,
        ("clip_low", "clip_high", "dual_clip"): loss in ("clip", "gspo") or own_loss,
        ("weight_min", "weight_max"): loss == "cispo" or own_loss,
        ("ratio_per",): loss == "clip",
        ("covariance_clip",): loss == "clip" and not needs.own_updates,
        ("min_advantage",): needs.critic is None and settings.distill is None,
        ("distill",): not needs.own_updates,
        ("ramp_steps",): settings.tool_bonus > 0 or replay == "imitate" or is_reference(replay),
        ("replay_tokens", "replay_age", "replay_per_task", "replay_prioritized"): replay is not None,
        ("replay_share",): replay == "groups" or is_reference(replay),
        ("replay_episodes", "replay_weight"): replay == "imitate" or is_reference(replay),
        ("options",): bool(settings.own_parts),
    }
    of_others = (_ESTIMATOR_KEYS | _OFFLINE_KEYS) - {*needs.keys}
    return of_others | {key for keys, used in in_use.items() if not used for key in keys}


def conflicts(settings: AlgorithmSettings) -> Iterator[str]:
    """Yields a message, with its fix, for each pair of parts that cannot work together."""
    advantage, replay = settings.advantage, settings.replay
    if settings.kl_in == "loss" and settings.kl_estimator == "k1":
        yield "k1 has no expected gradient in a loss. Use k2 or k3, or 'kl_in: reward'."
    if advantage == "remax" and settings.kl_in == "reward":
        yield "remax's greedy baseline has no KL term. Use 'kl_in: advantage' or 'loss'."
    if advantage in ("oreal", "oreal_unweighted") and settings.kl_in == "reward":
        yield "oreal's scores are only right or wrong. Use 'kl_in: loss'."
    if advantage == "remax" and (settings.branch or settings.drop_confident):
        yield "remax's greedy baseline cannot be branched or dropped. Use another advantage."
    if advantage == "frozen" and (settings.distill or settings.text_mix or settings.kl_coef):
        yield "the advantage 'frozen' changes no weights. Use 'none', or remove the other losses."
    if settings.reference_decay < 1 and settings.is_anchored:
        yield "the text mix's anchor needs a fixed reference. Set 'reference_decay: 1'."
    if settings.name == "inspo" and settings.inspo is None:
        yield "inspo needs its first instructions, as in 'inspo: {instructions: [Be brief.]}'."
    if advantage in ("none", "grpo_if_scored") and settings.kl_in == "reward" and settings.kl_coef:
        yield f"the advantage '{advantage}' may have no reward to put the KL term in. Use 'kl_in: loss'."
    if advantage == "archer" and settings.kl_coef:
        yield "archer has no KL term. Set 'kl_coef: 0'."
    if advantage in ("archer", "dvpo") and (settings.drop_confident or settings.branch):
        yield f"{advantage} cannot drop or branch replies. Set 'drop_confident: 0' and 'branch: null'."
    if settings.reweight and (advantage == "reinforce_pp_baseline" or settings.reward_clip):
        yield "'reweight' comes after the baseline of reinforce_pp and after 'reward_clip'. Remove one."
    if settings.process and settings.branch:
        yield "a branch has no actions in the lines that it inherits. Remove 'process' or 'branch'."
    if (advantage == "archer") != (replay == "turns"):
        yield "the advantage 'archer' and the replay 'turns' need each other. Set 'name: archer'."
    if replay not in (None, "turns") and not settings.requirements.replays:
        fitting = tuple(name for name, each in ADVANTAGES.items() if each.replays)
        yield f"replay needs an advantage out of {fitting}. Remove it."
    if replay and (settings.process or settings.reweight):
        yield "replayed episodes would lack what 'process' or 'reweight' adds. Remove 'replay'."
    if replay == "rescue" and settings.dynamic_sampling:
        yield "dynamic sampling discards the groups that replay would rescue. Remove one."
    if replay == "groups" and settings.importance_correction == "none":
        yield "replayed groups are off-policy, and need a correction. Remove 'importance_correction'."
