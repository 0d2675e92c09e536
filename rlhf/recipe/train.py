"""The recipe's `train` section: the optimiser, its batches and checkpoints."""

import math
from typing import Literal, Self

from pydantic import model_validator

from rlhf.recipe.section import Count, Decay, NonNegative, Positive, Section, Share, Text, Whole


class TrainSettings(Section):
    """The recipe's settings for the optimiser, its batches and checkpoints."""

    _heading = "train"

    steps: Count = 100
    """The length of the run. A step is one batch and all the optimiser updates made from it."""
    data_epochs: Positive | None = None
    """Instead of `steps`: passes over the training data, rounded up to whole steps. A step may span two."""
    learning_rate: NonNegative = 3e-5
    """Without LoRA the default is 1e-6. Offline it is 1e-4, or 1e-5 in `simpo` and the stages that have a
    reference, and a tenth of that without LoRA."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """`constant`, or `linear` or `cosine`, which decay over `steps`. Raising `steps` later moves the rest of
    the curve."""
    warmup_steps: Whole = 0
    """Steps of a linear rise in the rate, which starts above 0."""
    warmup_ratio: Share = 0.0
    """Instead of `warmup_steps`: their share of the run's steps, rounded up."""
    min_lr_ratio: Share = 0.0
    """The share of the rate that a decay heads for."""
    adam_beta1: Decay = 0.9
    """AdamW's decay of the gradient's mean."""
    adam_beta2: Decay = 0.999
    """AdamW's decay of the gradient's square."""
    adam_epsilon: Positive = 1e-8
    """Added to AdamW's denominator."""
    weight_decay: NonNegative = 0.0
    """AdamW's, on matrices only."""
    max_grad_norm: Positive | None = 1.0
    """The gradient is clipped to this norm. null turns clipping off."""
    epochs: Count = 1
    """Passes over a step's episodes. The offline stages make one update a step."""
    minibatch_episodes: Count | None = None
    """Episodes in one optimiser update, over all devices. null is all of the step's."""
    microbatch_tokens: Count | None = None
    """Distinct tokens in one forward pass. It sets the learner's memory and never changes the gradient. A
    longer episode runs alone. null is 1024 on a CPU. On a GPU it is a power of two up to 32768, chosen from
    the memory that is free at the first pass."""
    activation_checkpointing: bool = False
    """Less memory, for one more forward pass."""
    checkpoint_every: Whole = 10
    """Steps between checkpoints. 0 saves only at the end and on Ctrl-C."""
    checkpoint_minutes: Positive | None = None
    """Also saves after the first step that ends this long after the last save."""
    keep_checkpoints: Count | None = None
    """How many of the newest to keep. null keeps all."""
    keep_best: Whole = 1
    """Checkpoints that are kept beside the newest, for being the best."""
    best_by: Text | None = None
    """A metric. One that ends in `loss` or `kl` is best when low. null is the mean of the evaluation sets'
    rewards, or else of their losses or teacher's log-probabilities, or else `reward/mean`."""
    resume: Text = "auto"
    """`auto`, `never`, or a checkpoint's folder, which with another `output_dir` is
    [forked](recovery.md#forking)."""
    timeout_seconds: Positive = 3600
    """The longest wait for one call to a Ray actor, loading included."""

    @model_validator(mode="after")
    def _check_warmup(self) -> Self:
        if self.warmup_steps and self.warmup_ratio:
            raise ValueError("give 'warmup_steps' or 'warmup_ratio', not both.")
        return self

    @property
    def warmup(self) -> int:
        """The steps of warm-up, whichever key states them."""
        return self.warmup_steps or math.ceil(round(self.warmup_ratio * self.steps, 6))

    @classmethod
    def _advice_for_unknown(cls, key: str) -> str:
        if "epoch" in key.lower() and key.lower() not in ("epoch", "ppo_epochs"):
            return "Passes over the data are 'data_epochs'. 'epochs' are the passes over one step's episodes."
        return super()._advice_for_unknown(key)
