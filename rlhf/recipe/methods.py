"""The sections under `algorithm` that each switch on one method."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from rlhf.recipe.section import Count, DataSource, NonNegative, Positive, Section, Share, Text, Whole


class ProcessSettings(Section):
    """The recipe's settings for process rewards, which score a reply line by line."""

    clip: bool = True
    """A line can only lose reward, by how far its score is under the threshold."""
    threshold: float | None = None
    """For `clip`. By default, the mean score of the group's lines."""
    delta: bool = True
    """A line gets its score less the next one's, so that the sum does not grow with their number."""
    weight: Positive = 1.0
    """The factor on the lines' rewards."""

    @model_validator(mode="after")
    def _check_keys_in_use(self) -> Self:
        if not self.clip:
            self.refuse_changed("threshold", because="without 'clip'")
        return self


class BranchSettings(Section):
    """The recipe's settings for branching new replies off sampled ones."""

    at: Literal["uncertain", "lines"] = "uncertain"
    """At one of the reply's most `uncertain` words, or after each of its `lines`."""
    count: Count = 3
    """Replies from each such place."""
    candidates: Count = 20
    """For `uncertain`: the place is drawn from this many."""

    @model_validator(mode="after")
    def _check_keys_in_use(self) -> Self:
        if self.at == "lines":
            self.refuse_changed("candidates", because="at lines")
        return self


class TextMixSettings(Section):
    """The recipe's settings for pretraining text that is mixed into every update."""

    path: DataSource
    """A file with a `text` column, which is read without the chat template, or with anything that `sft`
    takes."""
    weight: Positive = 0.05
    """The factor on its mean cross-entropy, and on the anchor."""
    texts_per_update: Count = 8
    """Drawn at random."""
    anchor_weight: NonNegative = 0.0
    """Above 0, GeRe's loss holds the texts' final activations near where they began."""
    anchor_texts: Count = 1000
    """With an anchor, only this many of the file's first texts are used."""

    @model_validator(mode="after")
    def _check_keys_in_use(self) -> Self:
        if not self.anchor_weight:
            self.refuse_changed("anchor_texts", because="without an 'anchor_weight'")
        return self


class ReweightSettings(Section):
    """The recipe's settings for shifting weight among rewards and losses, as RECAP does."""

    window: Count = 10
    """The last so many steps are compared with as many before them."""
    temperature: Positive = 5.0
    """A lower one shifts more weight."""
    decline_share: Share = 0.5
    """The share of the weight that follows decline. The rest follows unsteadiness."""


class DistillSettings(Section):
    """The recipe's settings for on-policy distillation from the `teacher`."""

    weight: Positive = 1.0
    """The factor on the reverse KL per token, beside the policy's own loss."""
    top_k: Count | None = 16
    """The KL is summed over this many of the teacher's likeliest tokens, with all others as one. null
    estimates it from the sampled token."""


class KtoSettings(Section):
    """The recipe's settings for KTO, which learns from replies that are each labelled good or bad."""

    desirable_weight: Positive = 1.0
    """The factor on the good replies' loss."""
    undesirable_weight: Positive = 1.0
    """The factor on the bad replies' loss."""


class OrpoSettings(Section):
    """The recipe's settings for ORPO."""

    prompt_loss: bool = True
    """Its SFT term covers the prompt too, as in TRL. false covers only the chosen reply."""


class OrealSettings(Section):
    """The recipe's settings for OREAL's scorer of tokens."""

    min_weight: Share = 0.0
    """A token's weight while the scorer is unsure, or wrong. It rises to 1 as the scorer becomes sure."""


class DegenerateSettings(Section):
    """The recipe's settings for replies that are cut off, undecodable or repetitive, as T1 treats them."""

    reward: float = -1.0
    """Replaces their reward in training."""
    span: Count = 20
    """A reply is repetitive if so many tokens in a row occur `repeats` times."""
    repeats: Annotated[int, Field(ge=2)] = 4
    """How often that span must occur."""


class InspoSettings(Section):
    """The recipe's settings for a population of system instructions that evolves during training."""

    instructions: Annotated[list[Text], Field(min_length=1)]
    """The first population. A group's instruction is added to its system message."""
    temperature: Positive = 0.2
    """Of the softmax over their weights, from which each group draws one."""
    rate: Share = 0.1
    """How far a weight moves towards the step's mean reward under that instruction."""
    evolve_every: Whole = 15
    """Steps between two rounds of dropping the worse half, and asking the `writer` for more. 0 never does."""
    proposals: Count = 6
    """Rewrites of one survivor in a round."""
    test_tasks: Count = 32
    """The training tasks on which they and their parent are compared."""
    max_population: Count = 7
    """No more are admitted at this size."""
