"""Compares a recipe with the one that a run was trained with."""

import filecmp
import os
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from rlhf.recipe.paths import file_of
from rlhf.recipe.schema import Recipe
from rlhf.recipe.secrets import without_secrets
from rlhf.recipe.stored import flattened
from rlhf.storage import in_ray_job_folder

# These do not change what is learnt. The data is compared by its contents, so it may move.
MAY_CHANGE = (
    "output_dir",
    "data.train*",
    "data.mix.*.path*",
    "data.limit",
    "data.*encoding",
    "data.*split",
    "data.*subset",
    "data.*last_turn",
    "data.overlong",
    "algorithm.text_mix.path*",
    "model.fast_paths",
    "agent.*.max_running",
    "agent.*timeout_seconds",
    "*.sandbox.url",
    "agent.*.mcp.*.url",
    "agent.*.python",
    "eval.*",
    "tracking.*",
    "guards.*",
    "recovery.*",
    "cluster*",
    "rewards.*.timeout_seconds",
    "rewards.*.workers",
    "rewards.*.url",
    "rewards.*.api_key_env",
    "rewards.*.placement",
    "reference.placement",
    "teacher.placement",
    "writer.url",
    "writer.api_key_env",
    "writer.timeout_seconds",
    "algorithm.sampling_rounds",
    "rollout.engine",
    "rollout.max_prompt_tokens",
    "rollout.vllm*",
    "rollout.one_copy",
    "rollout.cache_tokens",
    "rollout.max_running",
    "train.steps",
    "train.data_epochs",
    "train.resume",
    "train.checkpoint_every",
    "train.checkpoint_minutes",
    "train.keep_checkpoints",
    "train.keep_best",
    "train.best_by",
    "train.microbatch_tokens",
    "train.activation_checkpointing",
    "train.timeout_seconds",
)
_AUTOMATIC = ("model.dtype", "data.chat_template")
_UNORDERED = (".target_modules", ".sources", ".stop", ".stop_token_ids")


@dataclass(frozen=True)
class Change:
    """A setting that differs from the one that the run was trained with."""

    key: str
    before: Any
    after: Any

    def __str__(self) -> str:
        return f"{self.key}: {self.before} -> {self.after}"

    @property
    def affects_learning(self) -> bool:
        return not any(fnmatchcase(self.key, each) for each in MAY_CHANGE)


def changes(earlier: Recipe, now: Recipe, defaults: dict[str, Any]) -> list[Change]:
    """The settings that differ. `defaults` has what `auto` and null stand for in this run."""
    before, after = (_settings(each, defaults) for each in (earlier, now))
    return [
        Change(key, before.get(key), after.get(key))
        for key in before | after
        if before.get(key) != after.get(key)
        and not _is_same_file(before.get(key), earlier.output_dir, after.get(key), now.output_dir)
    ]


def _settings(recipe: Recipe, defaults: dict[str, Any]) -> dict[str, Any]:
    """The recipe by dotted key, with every default written out and no secret."""
    values = flattened(without_secrets(recipe.saved_form()))
    for key, default in (_defaults(recipe) | defaults).items():
        if key in values and values[key] == ("auto" if key in _AUTOMATIC else None):
            values[key] = default
    for index, reward in enumerate(recipe.rewards):  # an id is a label, but reweighting keeps state by it
        values[f"rewards.{index}.id"] = reward.title if recipe.algorithm.reweight else None
    return values | {key: sorted(each) for key, each in values.items() if each and key.endswith(_UNORDERED)}


def _defaults(recipe: Recipe) -> dict[str, Any]:
    """What the keys that default to null stand for, as far as the recipe itself says."""
    model, algorithm, episodes = recipe.model, recipe.algorithm, recipe.rollout.episodes_per_step
    defaults = {
        "model.revision": "main",
        "teacher.revision": "main",
        "algorithm.kl_estimator": algorithm.estimator,
        "algorithm.replay_episodes": max(episodes // 4, 1),
        "train.minibatch_episodes": episodes,
        "critic.learning_rate": recipe.train.learning_rate,
        **{f"rewards.{index}.revision": "main" for index in range(len(recipe.rewards))},
    }
    for name, role in {"reference": recipe.reference, "critic": recipe.critic}.items():
        has_own = role is not None and role.path not in (None, model.path)
        defaults[f"{name}.path"] = model.path
        defaults[f"{name}.revision"] = (not has_own and model.revision) or "main"
    return defaults


def _is_same_file(before: Any, earlier_run: str, after: Any, run: str) -> bool:
    """True for a path (or FILE.py:FUNCTION) of a project that has been moved, copied or submitted again."""
    if not all(isinstance(each, str) and each.startswith("/") for each in (before, after)):
        return False
    old, new = file_of(before), file_of(after)
    return Path(before).name == Path(after).name and (
        in_ray_job_folder(old)
        or not old.exists()
        or os.path.relpath(old, earlier_run) == os.path.relpath(new, run)
        or (new.is_file() and filecmp.cmp(old, new, shallow=False))
    )
