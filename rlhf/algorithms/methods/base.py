"""The hooks of a method, and what it is given.

  guide ─> sample ─> before_scoring ─> score ─> after_scoring ─> learn_from ─> before_advantages
                                                                                        │ advantages
  after_step <─ updates, each with extra_objectives <─ policy_updates <─ critic_updates <─ after_advantages

A method that only estimates advantages, or only has a loss, needs none of this: it is an entry in
`ESTIMATORS`, `SURROGATES` or `CRITICS`.
"""

from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from numpy.random import Generator

from rlhf.algorithms.buffer import ReplayBuffer
from rlhf.algorithms.objective import Objective
from rlhf.episode import Context, Episode, Floats, Output, Reply, Task
from rlhf.recipe.algorithm import AlgorithmSettings

Updates = list[list[Objective]]  # each inner list is summed into one optimiser update
# From an episode and how many of its actions to keep as context, to a new member of its group.
Branch = Callable[[Episode, int], Coroutine[Any, Any, Episode]]


@dataclass(frozen=True)
class Guide:
    """Text that a method adds to the prompts of one group. It carries no loss, and rewards do not see it."""

    instruction: str = ""  # joins the system message
    # From the task's text, the latest observation and the turn's number, to the text before that observation.
    advice: Callable[[str, str, int], str] | None = None
    notes: dict[str, Any] = field(default_factory=dict)  # become part of each episode's `notes`


async def _unavailable(*_: object) -> Any:
    raise NotImplementedError("this run samples nothing")


@dataclass(frozen=True)
class MethodContext:
    """What a method may use of the run: its settings, its roles and its tokenizer."""

    settings: AlgorithmSettings
    max_length: int  # the most actions in an episode
    read: Callable[[str, list[Episode], Output], Awaitable[list[Floats]]]  # by role; no gradient
    reply_to: Callable[[list[Context], Generator], Awaitable[list[Reply]]]  # a turn after each context
    text_of: Callable[[int], str]  # of a token; "" for a special one
    texts: list[Episode] = field(default_factory=list)  # of `algorithm.text_mix`
    reward_weights: dict[str, float] = field(default_factory=dict)  # by component
    context_length: int | None = None  # of the models that read the policy's tokens
    tasks: Sequence[Task] = ()  # of training
    # The writer's answer to each request, or None where it failed.
    write: Callable[[list[str], Generator], Awaitable[list[str | None]]] = _unavailable
    # One scored episode for each of those `tasks`, by its index, under this guide alone.
    play: Callable[[list[int], Guide, Generator], Awaitable[list[Episode]]] = _unavailable
    count_tokens: Callable[[str], int] = len


@dataclass(frozen=True)
class Step:
    """The training step under way, as a method's hooks see it."""

    number: int
    settings: AlgorithmSettings  # with its schedules applied
    random: Generator
    buffer: ReplayBuffer
    loss_weights: dict[str, float] = field(default_factory=dict)  # further factors on extra objectives
    metrics: dict[str, float] = field(default_factory=dict)
    minibatches: list[list[Episode]] = field(default_factory=list)  # of the planned updates, once it is split


class Method:
    """The base class of methods that act within an online step. A subclass overrides the hooks it needs."""

    name: ClassVar[str]  # of its state in a checkpoint
    needs_whole_batch: ClassVar[bool] = False  # `before_scoring` is called only if this is set
    is_part_of_model: ClassVar[bool] = False  # its files also go into `final/`, and are read from the model

    def __init__(self, context: MethodContext) -> None:
        self.context = context
        self.state: dict[str, Any] = {}  # saved in checkpoints, as JSON

    def files(self) -> dict[str, bytes]:
        """What a checkpoint holds beside `state`, by the ending of each file's name."""
        return {}

    def restore(self, files: dict[str, bytes]) -> None:
        """Takes back what `files` gave. `state` has been restored already."""

    def guide(self, task: Task, is_evaluation: bool, random: Generator) -> Guide | None:
        """The text to add to a group's prompts, before it is played. It must not change any state."""
        return None

    async def before_scoring(
        self, episodes: list[Episode], branch: Branch, random: Generator
    ) -> list[Episode]:
        """The episodes to score. The others are logged, and not trained on."""
        return episodes

    def after_scoring(self, episodes: list[Episode]) -> None:
        """May change the rewards. It is given whole groups."""

    async def learn_from(self, episodes: list[Episode], step: Step) -> None:
        """Sees all of the step's scored episodes, also those that are not trained on."""

    def before_advantages(self, episodes: list[Episode], step: Step) -> None:
        """Sees the step's scored episodes, before any are replayed beside them."""

    async def after_advantages(self, batch: list[Episode], replayed: list[Episode], step: Step) -> None:
        """May change the advantages, of the batch and of the episodes that are replayed beside it."""

    async def critic_updates(self, planned: Updates, step: Step) -> Updates:
        """May change or replace the critic's planned updates."""
        return planned

    async def policy_updates(self, planned: Updates, step: Step) -> Updates:
        """May change or replace the policy's planned updates. A separate critic has made its own by now."""
        return planned

    async def extra_objectives(self, step: Step) -> list[Objective]:
        """Further objectives for one of the policy's updates. It is called just before each."""
        return []

    def after_step(self, step: Step) -> None:
        """Sees the step once `step.metrics` are complete."""

    async def evaluate(self, episodes: list[Episode]) -> dict[str, float]:
        """Further metrics of one evaluation set."""
        return {}


class OfflineMethod:
    """The base class of the offline stages. A group is the episodes of one row, or what `select` made."""

    selects: ClassVar[bool] = False  # `select` and `odds` are called only if this is set, and read every row
    if_none_selected: ClassVar[str] = ""  # the cause and the fix

    def __init__(self, context: MethodContext) -> None:
        self.context = context

    async def select(self, groups: list[list[Episode]]) -> list[list[Episode]]:
        """What to train on. Called again on a resume, so it must read only frozen roles."""
        return groups

    def odds(self, groups: list[list[Episode]]) -> np.ndarray | None:
        """The weights by which each step's groups are drawn. With None they are taken in order."""
        return None

    async def objectives(self, episodes: list[Episode]) -> tuple[list[Objective], list[Objective]]:
        """The trained role's objectives, and the critic's. Any reference has annotated the episodes."""
        raise NotImplementedError
