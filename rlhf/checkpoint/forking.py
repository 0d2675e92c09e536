"""A fork goes on from another run's checkpoint, with any settings that its weights allow."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlhf.checkpoint.checkpoints import Checkpoint
from rlhf.checkpoint.setting_changes import Change, changes
from rlhf.errors import InputError
from rlhf.planning.plan import Plan
from rlhf.planning.role_table import main_role
from rlhf.recipe.loading import validate_saved
from rlhf.recipe.schema import Recipe

_OF_THE_MODEL = ("model.path", "model.revision", "model.lora", "model.quantization", "model.train_tower")
_OF_THE_CRITIC = tuple(f"critic.{key}" for key in ("path", "revision", "lora", "loss", "bins", "value_range"))


@dataclass(frozen=True)
class Fork:
    """How a run differs from the one whose checkpoint it starts from."""

    changes: list[Change]
    has_other_data: bool

    @classmethod
    def of(cls, checkpoint: Checkpoint, plan: Plan) -> "Fork":
        """Finds the differences, and refuses those under which the weights would mean something else."""
        earlier = validate_saved(checkpoint.recipe, checkpoint.path)
        different = changes(earlier, plan.recipe, plan.defaults)
        found = [each for each in different if each.key not in ("output_dir", "train.resume")]
        if obstacles := [*_obstacles(earlier, plan.recipe, found)]:
            heading = (
                f"The weights in {checkpoint.path} do not fit these settings. "
                "Restore them, or export that checkpoint and name it as the model of a new run."
            )
            raise InputError("\n  ".join([heading, *obstacles]))
        return cls(found, not plan.has_data_of(checkpoint.data_fingerprint))

    def has_changed(self, *prefixes: str) -> bool:
        """Whether any key with one of these prefixes has changed."""
        return any(each.key.startswith(prefixes) for each in self.changes)

    def describe(self) -> list[str]:
        """A line for each difference."""
        return [*map(str, self.changes), *["the training data has changed"] * self.has_other_data]

    def record(self, origin: Path, step: int, code: list[str]) -> dict[str, Any]:
        """The contents of `fork.json`."""
        settings = {each.key: {"before": each.before, "after": each.after} for each in self.changes}
        return {
            "from": str(origin),
            "step": step,
            "settings": settings,
            "data_changed": self.has_other_data,
            "code_changed": code,
        }


def _obstacles(earlier: Recipe, now: Recipe, found: list[Change]) -> Iterator[str]:
    yield from (str(each) for each in found if each.key.startswith(_OF_THE_MODEL))
    roles = [main_role(each) for each in (earlier, now)]
    kinds = [f"a {each.name} that gives {' and '.join(each.outputs)}" for each in roles]
    if kinds[0] != kinds[1]:
        yield f"the trained model: {kinds[0]} -> {kinds[1]}"
    elif earlier.algorithm.trains_critic and now.algorithm.trains_critic:
        yield from (str(each) for each in found if each.key.startswith(_OF_THE_CRITIC))
        if _critic_kind(earlier) != _critic_kind(now):
            yield f"the kind of critic: {_critic_kind(earlier)} -> {_critic_kind(now)}"


def _critic_kind(recipe: Recipe) -> str:
    algorithm = recipe.algorithm
    own = algorithm.name if algorithm.is_offline else algorithm.advantage
    return own if algorithm.requirements.critic == "custom" else "a value for each token"
