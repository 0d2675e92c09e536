"""An algorithm's name stands for these settings. Whatever the recipe states wins."""

from typing import Any

from rlhf.recipe.requirements import requirements_of


def merge(base: dict[str, Any], override: dict[str, Any]) -> dict[str, Any]:
    """Mappings merge key by key; any other value, a list too, replaces the one below it."""
    merged = dict(base)
    for key, value in override.items():
        below = merged.get(key)
        merged[key] = merge(below, value) if isinstance(below, dict) and isinstance(value, dict) else value
    return merged


def _online(samples_per_prompt: int, **parts: Any) -> dict[str, Any]:
    return {"algorithm": parts, "rollout": {"samples_per_prompt": samples_per_prompt}}


def _offline(learning_rate: float, **parts: Any) -> dict[str, Any]:
    rollout = {"prompts_per_step": 32, "samples_per_prompt": 1}
    return {"algorithm": parts, "rollout": rollout, "train": {"learning_rate": learning_rate}}


ONLINE: dict[str, dict[str, Any]] = {
    "grpo": _online(8, advantage="grpo", aggregation="seq_mean_token_mean", kl_coef=0.001),
    "rloo": _online(4, advantage="rloo", aggregation="seq_mean_token_sum", kl_in="reward"),
    "dr_grpo": _online(8, advantage="dr_grpo", aggregation="fixed_length", truncated="zero"),
    "dapo": _online(
        16, advantage="grpo", clip_high=0.28, dual_clip=10.0, dynamic_sampling=True, overlong_penalty=1.0
    ),
    "gspo": _online(
        8, advantage="grpo", loss="gspo", aggregation="seq_mean_token_mean", clip_low=3e-4, clip_high=4e-4
    ),
    "cispo": _online(8, advantage="grpo", loss="cispo"),
    "reinforce_pp": _online(1, advantage="reinforce_pp", whiten=True, kl_in="reward", kl_coef=0.01),
    "remax": _online(1, advantage="remax", loss="reinforce", kl_in="advantage", kl_coef=0.01),
    "ppo": _online(1, advantage="gae", whiten=True, dual_clip=3.0, kl_in="reward", kl_coef=0.01),
    "dvpo": _online(
        1, advantage="dvpo", whiten=True, kl_in="reward", kl_coef=0.2, kl_target=6.0, kl_target_per="episode"
    ),
    "distill": _online(4, advantage="grpo_if_scored", distill={}),
    "frozen": _online(1, advantage="frozen"),
    "loop": merge(
        _online(
            6,
            advantage="rloo",
            aggregation="seq_mean_token_mean",
            clip_low=1 - 1 / 1.1,
            clip_high=0.1,
            min_advantage=0.01,
        ),
        {
            "rollout": {"prompts_per_step": 40},
            "train": {"epochs": 2, "minibatch_episodes": 32, "max_grad_norm": 0.1},
        },
    ),
    "arpo": _online(
        8,
        advantage="grpo",
        aggregation="seq_mean_token_mean",
        clip_high=0.3,
        malformed_penalty=0.5,
        select_tasks=16,
        replay="rescue",
        replay_per_task=8,
    ),
    "spear": _online(
        8,
        advantage="dr_grpo",
        aggregation="fixed_length",
        clip_high=0.28,
        covariance_clip=0.02,
        tool_bonus=1.0,
        replay="imitate",
        replay_age=5,
    ),
}


def _variant(base: str, **parts: Any) -> dict[str, Any]:
    return merge(ONLINE[base], {"algorithm": parts})


METHODS: dict[str, dict[str, Any]] = {
    "ma_rlhf": _online(1, advantage="macro_gae", kl_in="reward", kl_coef=0.05, reward_clip=2.5)
    | {"critic": {"value_clip": 0.2}},
    "hl_gauss": ONLINE["ppo"] | {"critic": {"loss": "hl_gauss"}},
    "process_ppo": _variant("ppo", process={}),
    "oreal": _online(16, advantage="oreal", loss="reinforce", kl_coef=0.01, oreal={"min_weight": 0.5}),
    "archer": _online(
        1,
        advantage="archer",
        loss="reinforce",
        aggregation="seq_mean_token_sum",
        gamma=0.95,
        whiten=True,
        replay="turns",
        policy_updates=2,
        turns_per_update=64,
    )
    | {"critic": {"warmup_steps": 10}},
    "cure": _variant("dapo", branch={}) | {"rollout": {"samples_per_prompt": 4}},
    "esrl": _variant("ppo", drop_confident=0.3),
    "t1": merge(
        _variant(
            "rloo",
            aggregation="token_mean",
            kl_coef=0.001,
            reference_decay=0.99,
            entropy_coef=0.001,
            degenerate={},
        ),
        {"rollout": {"samples_per_prompt": 64, "temperature": 1.2}},
    ),
    "inspo": ONLINE["grpo"],
    "text_mix": _variant("grpo", text_mix={}),
    "gere": _variant("grpo", text_mix={"anchor_weight": 1.0}),
    "recap": _variant("grpo", kl_coef=0.0, reweight={}),
}
ONLINE |= METHODS
OFFLINE: dict[str, dict[str, Any]] = {
    "sft": _offline(1e-4),
    "reward_model": _offline(1e-4),
    "hydra_sft": _offline(1e-4),
    "value_model": _offline(1e-4),
    "success_model": _offline(1e-4),
    "dpo": _offline(1e-5),
    "ipo": _offline(1e-5),
    "simpo": _offline(1e-5, beta=2.0, margin=0.5),
    "orpo": _offline(1e-4),
    "kto": _offline(1e-5),
    "alol": _offline(1e-5),
    "dqo": _offline(1e-5, beta=0.3, lam=1.0),
    "direct_advantage": _offline(1e-5, beta=0.2),
}
PRESETS = ONLINE | OFFLINE


def with_preset(values: dict[str, Any]) -> dict[str, Any]:
    """A recipe as it is written, over the defaults that its algorithm and its other keys imply."""
    if values.get("experience") and "algorithm" not in values:
        values = values | {"algorithm": {"name": "frozen"}}
    algorithm, model, rollout = (
        section if isinstance(section := values.get(name), dict) else {}
        for name in ("algorithm", "model", "rollout")
    )
    name = str(algorithm.get("name"))
    lora = model.get("lora", {})
    defaults = PRESETS.get(name, {})
    if lora is None:
        rate = round(OFFLINE[name]["train"]["learning_rate"] / 10, 12) if name in OFFLINE else 1e-6
        defaults = merge(defaults, {"train": {"learning_rate": rate}})
    is_native = rollout.get("engine", "auto") in ("auto", "native")
    if name == "loop" and is_native and not (values.get("cluster") or rollout.get("max_staleness")):
        defaults = merge(defaults, {"rollout": {"one_copy": True}})
    advantage = str((defaults.get("algorithm", {}) | algorithm).get("advantage"))
    if advantage == "macro_gae" and values.get("agent"):  # a mean would dilute a turn's reward
        defaults = merge(defaults, {"algorithm": {"macro_pooling": "sum"}})
    if requirements_of(name, advantage).critic is None:
        return merge({key: each for key, each in defaults.items() if key != "critic"}, values)
    return merge(merge(defaults, {"critic": {"lora": lora}}), values | {"critic": values.get("critic") or {}})
