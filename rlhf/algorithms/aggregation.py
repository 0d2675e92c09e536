"""How token losses become one number.

Every mode is a weighted sum of per-episode sums. The weights are fixed before the batch is split,
so no split into micro-batches or ranks can change the gradient.
"""

from rlhf.recipe.algorithm import Aggregation


def episode_weights(action_counts: list[int], mode: Aggregation, max_length: int) -> list[float]:
    """With 1 and 3 actions, token_mean gives [1/4, 1/4] and seq_mean_token_mean gives [1/2, 1/6]."""
    tokens, non_empty = sum(action_counts), sum(count > 0 for count in action_counts)

    def denominator(count: int) -> int:
        match mode:
            case "token_mean":
                return tokens
            case "seq_mean_token_mean":
                return count * non_empty
            case "seq_mean_token_sum":
                return non_empty
            case "fixed_length":
                return len(action_counts) * max_length

    return [1 / denominator(count) if count else 0.0 for count in action_counts]
