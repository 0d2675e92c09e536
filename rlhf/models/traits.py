"""Which way a model will take through the trainer, as far as its modules show without their weights."""

from dataclasses import dataclass
from typing import Literal

from rlhf.models.attention.interface import first_layers_config
from rlhf.models.description import ModelDescription, build_skeleton, describe_model
from rlhf.models.experts import fused_experts
from rlhf.models.recurrent.gated_delta import is_gated_delta
from rlhf.models.recurrent.mixers import find_mixers
from rlhf.models.verification import tree_obstacle
from rlhf.recipe.models import ModelSettings

_RECURRENT = {
    "segments": "its recurrent layers share prefixes too",
    "rows": "its recurrent layers compute a prefix once for each sample",
}


@dataclass(frozen=True)
class Traits:
    """What is expected of a model. The probe at start-up has the last word on the tree."""

    plain_rows_reason: str | None
    recurrent: Literal["segments", "rows"] | None
    takes_images: bool
    has_experts: bool

    @classmethod
    def of(cls, settings: ModelSettings, description: ModelDescription) -> "Traits":
        """Reads them from the model's modules."""
        model = build_skeleton(settings, description)
        reason = tree_obstacle(model)
        mixers = [] if reason else find_mixers(model)
        by_segments = settings.fast_paths and all(map(is_gated_delta, mixers))
        return cls(
            reason,
            None if not mixers else "segments" if by_segments else "rows",
            description.images is not None and reason is None,
            bool(fused_experts(model)),
        )

    def __str__(self) -> str:
        if self.plain_rows_reason:
            return f"plain rows with no prefix sharing, because {self.plain_rows_reason}"
        notes = [_RECURRENT[self.recurrent]] if self.recurrent else []
        return "; ".join(["a token tree", *notes, *["it takes images"] * self.takes_images])


def split_obstacle(settings: ModelSettings, ranks: int) -> str | None:
    """Why a pass of this model cannot be split over so many ranks."""
    traits = Traits.of(settings, description := describe_model(settings))
    if traits.plain_rows_reason:
        return traits.plain_rows_reason
    if traits.recurrent:
        return "its recurrent layers need each sequence whole"
    if traits.takes_images:
        return "it has a vision tower"
    heads = first_layers_config(description.config).num_attention_heads
    return f"its {heads} attention heads do not divide evenly over them" if heads % ranks else None
