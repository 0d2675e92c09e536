"""Which of the `algorithm` section's keys have an effect, and which of its parts cannot go together."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from rlhf.user_code import is_reference

if TYPE_CHECKING:
    from rlhf.recipe.algorithm import AlgorithmSettings

GROUP_ADVANTAGES = ("grpo", "dr_grpo", "rloo", "reinforce_pp_baseline")
OREAL_ADVANTAGES = ("oreal", "oreal_unweighted")
_KEYS_OF_OFFLINE_STAGES = {
    "sft": {"aggregation"},
    "reward_model": {"margin", "center_coef"},
    "hydra_sft": {"aggregation", "margin", "center_coef", "ranking_weight"},
    "value_model": {"aggregation", "gamma", "lam"},
    "success_model": {"aggregation"},
    "dpo": {"beta", "label_smoothing"},
    "alol": {"importance_per", "importance_clip"},
    "dqo": {"beta", "lam"},
    "direct_advantage": {"beta", "min_spread"},
}
_ONLY_OFFLINE = set[str]().union(*_KEYS_OF_OFFLINE_STAGES.values()) - {"aggregation", "gamma", "lam"}


def unused_keys(settings: "AlgorithmSettings") -> set[str]:
    if settings.is_offline:
        return set(type(settings).model_fields) - {"name"} - _KEYS_OF_OFFLINE_STAGES[settings.name]
    advantage, loss, replay = settings.advantage, settings.loss, settings.replay
    own_loss = is_reference(loss)
    is_archer, uses_score = advantage == "archer", advantage not in ("dvpo", "archer")
    in_use = {
        ("gamma",): advantage not in ("grpo", "dr_grpo", "rloo", *OREAL_ADVANTAGES),
        ("lam",): advantage in ("gae", "macro_gae", "dvpo") or is_reference(advantage),
        ("baseline_clip",): advantage == "remax",
        ("final_value",): advantage == "dvpo",
        ("macro_tokens", "macro_pooling"): advantage == "macro_gae",
        ("correct_above", "negative_weight"): advantage in OREAL_ADVANTAGES,
        ("critic_updates", "policy_updates", "turns_per_update"): is_archer,
        ("whiten", "replay_prioritised"): not is_archer,
        ("overlong_penalty", "malformed_penalty", "tool_bonus", "reward_clip"): uses_score,
        ("process", "reweight"): uses_score and advantage not in ("remax", *OREAL_ADVANTAGES),
        ("truncated",): uses_score or (settings.truncated == "mask" and not is_archer),
        ("kl_target",): settings.kl_coef > 0,
        ("clip_low", "clip_high", "dual_clip"): loss in ("clip", "gspo") or own_loss,
        ("weight_min", "weight_max"): loss == "cispo" or own_loss,
        ("ratio_per",): loss == "clip",
        ("covariance_clip",): loss == "clip" and not is_archer,
        ("min_advantage",): settings.critic_kind is None,
        ("ramp_steps",): settings.tool_bonus > 0 or replay == "imitate" or is_reference(replay),
        ("replay_tokens", "replay_age", "replay_per_task", "replay_prioritised"): replay is not None,
        ("replay_share",): replay == "groups" or is_reference(replay),
        ("replay_episodes", "replay_weight"): replay == "imitate" or is_reference(replay),
        ("options",): bool(settings.own_parts),
    }
    return _ONLY_OFFLINE | {key for keys, used in in_use.items() if not used for key in keys}


def conflicts(settings: "AlgorithmSettings") -> Iterator[str]:
    advantage, replay = settings.advantage, settings.replay
    if settings.kl_in == "loss" and settings.kl_estimator == "k1":
        yield "k1 has no expected gradient in a loss. Use k2 or k3, or 'kl_in: reward'."
    if advantage == "remax" and settings.kl_in == "reward":
        yield "remax's greedy baseline has no KL term. Use 'kl_in: advantage' or 'loss'."
    if advantage in OREAL_ADVANTAGES and settings.kl_in == "reward":
        yield "oreal's scores are only right or wrong. Use 'kl_in: loss'."
    if advantage == "remax" and (settings.branch or settings.drop_confident):
        yield "remax's greedy baseline cannot be branched or dropped. Use another advantage."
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
    if replay not in (None, "turns") and not (advantage in GROUP_ADVANTAGES or is_reference(advantage)):
        yield f"replay needs an advantage out of {GROUP_ADVANTAGES}. Remove it."
    if replay and (settings.process or settings.reweight):
        yield "replayed episodes would lack what 'process' or 'reweight' adds. Remove 'replay'."
    if replay == "rescue" and settings.dynamic_sampling:
        yield "dynamic sampling discards the groups that replay would rescue. Remove one."
    if replay == "groups" and settings.correction == "none":
        yield "replayed groups would be taken for fresh ones. Remove 'correction'."
