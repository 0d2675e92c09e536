"""How many tokens the KV cache holds when the recipe does not say, and how many recurrent states fit."""

from dataclasses import dataclass

from rlhf.device import free_gpu_bytes
from rlhf.models.attention.decoder import attention_calls
from rlhf.models.backbone import Backbone
from rlhf.recipe.rollout import DEFAULT_CACHE_TOKENS


@dataclass(frozen=True)
class AutomaticCache:
    """Sizes the cache from a GPU's free memory."""

    longest_episode: int
    overlaps: bool = False  # a learner works on the same GPU at the same time

    def tokens(self, backbone: Backbone, max_running: int, state_bytes: int = 0) -> int:
        """The size of the KV cache: on a GPU, what its free memory holds beside any recurrent states."""
        if backbone.device.type == "cpu" or not backbone.uses_tree:
            return DEFAULT_CACHE_TOKENS
        cached = [part[0] for _, (_, *parts), _ in attention_calls(backbone.model) for part in parts]
        token_bytes = sum(each.nbytes for each in cached) + backbone.width * backbone.model.dtype.itemsize
        return self.within(free_gpu_bytes(backbone.device) - state_bytes, token_bytes, max_running)

    def within(self, free_bytes: float, token_bytes: float, max_running: int) -> int:
        """Twice what the running samples can fill, since episodes between turns have prefixes too."""
        affordable = int((0.4 if self.overlaps else 0.8) * free_bytes / token_bytes)
        return max(self.longest_episode, min(2 * max_running * self.longest_episode, affordable))


def running_within(free_bytes: float, sample_bytes: float, max_running: int) -> int:
    """How many samples of a hybrid model run at once. Their states get at most 30% of the free memory."""
    return max(1, min(max_running, int(0.3 * free_bytes / max(sample_bytes, 1))))
