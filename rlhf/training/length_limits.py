"""How long a row may be, and which setting to change for one that is longer."""

import math
from dataclasses import dataclass

from rlhf.data.limits import Limits
from rlhf.recipe.schema import Recipe


@dataclass(frozen=True)
class LengthLimits:
    recipe: Recipe
    context_length: int | None
    embedding_count: int

    def of_examples(self) -> Limits:
        limits = [
            (self.context_length, "That is the model's context. Shorten the row"),
            (self.recipe.rollout.max_episode_tokens, "Raise rollout.max_episode_tokens"),
        ]
        return self._tightest(limits)

    def of_prompts(self, max_new_tokens: int) -> Limits:
        rollout = self.recipe.rollout
        limits = [(rollout.max_prompt_tokens, "Raise rollout.max_prompt_tokens")]
        if rollout.max_episode_tokens is not None:
            limits.append((rollout.max_episode_tokens - 1, "Raise rollout.max_episode_tokens"))
        capacities = {
            "The model's context": (self.context_length, "Shorten the prompt, lower max_new_tokens"),
            "The generator's cache": (rollout.longest_native_episode, "Raise rollout.cache_tokens"),
        }
        for name, (capacity, fix) in capacities.items():
            if capacity is not None and (rollout.max_episode_tokens or math.inf) > capacity:
                reason = f"{name} holds {capacity} tokens, and max_new_tokens takes {max_new_tokens} of them."
                limits.append((max(capacity - max_new_tokens, 0), f"{reason} {fix}"))
        return self._tightest(limits)

    def _tightest(self, limits: list[tuple[int | None, str]]) -> Limits:
        tokens, reason = min((math.inf if count is None else count, reason) for count, reason in limits)
        return Limits(tokens, reason, self.recipe.data.overlong == "drop", self.embedding_count)
