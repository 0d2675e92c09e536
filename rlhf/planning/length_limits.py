"""How long a row may be, and which setting to change for one that is longer."""

import math
from dataclasses import dataclass

from rlhf.data.limits import Limits
from rlhf.recipe.rollout import RolloutSettings
from rlhf.recipe.schema import Recipe


def engine_capacity(rollout: RolloutSettings, engine: str) -> tuple[int | None, str]:
    """The longest episode that the recipe lets its engine hold, if it says, and the setting that does."""
    if engine == "native":
        return rollout.longest_native_episode, "rollout.cache_tokens"
    stated = rollout.vllm.get("max_model_len")  # -1 leaves it to vLLM
    return stated if isinstance(stated, int) and stated > 0 else None, "rollout.vllm.max_model_len"


@dataclass(frozen=True)
class LengthLimits:
    """Gives the limits that rows are read with."""

    recipe: Recipe
    engine: str
    context_length: int | None
    embedding_count: int

    def of_examples(self) -> Limits:
        """The limit on an offline example."""
        limits = [
            (self.context_length, "That is the model's context. Shorten the row"),
            (self.recipe.rollout.max_episode_tokens, "Raise rollout.max_episode_tokens"),
        ]
        return self._tightest(limits)

    def of_prompts(self, max_new_tokens: int) -> Limits:
        """The limit on a prompt, which must leave room for the reply."""
        rollout = self.recipe.rollout
        limits = [(rollout.max_prompt_tokens, "Raise rollout.max_prompt_tokens")]
        if rollout.max_episode_tokens is not None:
            limits.append((rollout.max_episode_tokens - 1, "Raise rollout.max_episode_tokens"))
        held, setting = engine_capacity(rollout, self.engine)
        capacities = {
            "The model's context": (self.context_length, "Shorten the prompt, lower max_new_tokens"),
            "The generator's cache": (held, f"Raise {setting}"),
        }
        for name, (capacity, fix) in capacities.items():
            if capacity is not None and (rollout.max_episode_tokens or math.inf) > capacity:
                reason = f"{name} holds {capacity} tokens, and max_new_tokens takes {max_new_tokens} of them."
                limits.append((max(capacity - max_new_tokens, 0), f"{reason} {fix}"))
        return self._tightest(limits)

    def _tightest(self, limits: list[tuple[int | None, str]]) -> Limits:
        tokens, reason = min((math.inf if count is None else count, reason) for count, reason in limits)
        return Limits(tokens, reason, self.recipe.data.overlong == "drop", self.embedding_count)
