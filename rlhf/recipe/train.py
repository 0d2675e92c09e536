"""The recipe's `train` section: the optimiser, its batches and checkpoints."""

from typing import Literal

from rlhf.recipe.section import Count, Decay, NonNegative, Positive, Section, Share, Text, Whole


class TrainSettings(Section):
    steps: Count = 100
    learning_rate: NonNegative = 3e-5
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: Whole = 0
    final_rate_share: Share = 0.0
    adam_beta1: Decay = 0.9
    adam_beta2: Decay = 0.999
    adam_epsilon: Positive = 1e-8
    weight_decay: NonNegative = 0.0
    max_grad_norm: Positive | None = 1.0
    epochs: Count = 1
    minibatch_episodes: Count | None = None
    microbatch_tokens: Count = 1024
    activation_checkpointing: bool = False
    checkpoint_every: Whole = 10
    checkpoint_minutes: Positive | None = None
    """Also saves after the first step that ends this long after the last save."""
    keep_checkpoints: Count | None = None
    keep_best: Whole = 1
    """Checkpoints that are kept beside the newest, for being the best."""
    best_by: Text | None = None
    """A metric. One that ends in `loss` is best when low. null is the mean of the evaluation sets' rewards,
    or else of their losses, or else `reward/mean`."""
    resume: Text = "auto"
    timeout_seconds: Positive = 3600
