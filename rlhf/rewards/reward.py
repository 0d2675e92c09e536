"""A recipe's reward once it is loaded, and the checks of it against the data."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from rlhf.data.rows import plain_name
from rlhf.episode import Task
from rlhf.errors import InputError, suggest
from rlhf.recipe.rewards import RewardSettings
from rlhf.rewards import conventions, judge
from rlhf.rewards.binding import Binding
from rlhf.rewards.functions import RewardFunction, load_function
from rlhf.rewards.servers import server_of
from rlhf.rewards.signature import Signature


@dataclass(frozen=True)
class Reward:
    """An entry of the recipe's `rewards`, loaded and ready to call."""

    settings: RewardSettings
    binding: Binding | None  # None for a model
    function: RewardFunction | None = None

    @classmethod
    def load(cls, settings: RewardSettings) -> "Reward":
        """Imports a reward's function, or checks its server's settings."""
        if settings.model:
            return cls(settings, None)
        if not settings.url:
            function = load_function(settings)
            return cls(settings, Binding.of(function, settings), function)
        server_of(settings)
        convention = conventions.OURS if settings.judge else conventions.OPENRLHF
        convention = conventions.RANKING if settings.rank else convention
        names = judge.fields_of(settings) if settings.judge else tuple(convention.given)
        return cls(settings, Binding(convention, [], Signature(names, (), takes_everything=False)))

    def applies_to(self, task: Task) -> bool:
        """Whether the reward scores tasks of this one's source."""
        return self.settings.sources is None or task.source in self.settings.sources


def check_rewards(
    rewards: list[Reward],
    task_sets: list[list[Task]],
    scored_by_agent: Callable[[Task], bool] = lambda _: False,
) -> None:
    """Refuses what would fail on every episode of some task."""
    one_of_each = [{task.source: task for task in reversed(tasks)} for tasks in task_sets]
    sources = {source for firsts in one_of_each for source in firsts}
    for reward in rewards:
        for source in set(reward.settings.sources or ()) - sources:
            label = reward.settings.title
            raise InputError(
                f"The reward '{label}' names the source '{source}', which no row has. "
                f"{suggest(source, sources)}"
            )
    for tasks, firsts in zip(task_sets, one_of_each, strict=True):
        bare = {source for source, task in firsts.items() if not any(e.applies_to(task) for e in rewards)}
        for task in tasks if bare else ():
            if task.source in bare and not scored_by_agent(task):
                raise InputError(f"No reward applies to {task.origin}. Add '{task.source}' to one's sources.")
        for reward in rewards:
            if reward.binding and any(map(reward.applies_to, firsts.values())):
                _check_columns(reward, reward.binding, tasks)
                _check_answers(reward, reward.binding, tasks)


def _covered(reward: Reward, tasks: list[Task]) -> Iterator[Task]:
    return iter(tasks) if reward.settings.sources is None else filter(reward.applies_to, tasks)


def _check_columns(reward: Reward, binding: Binding, tasks: list[Task]) -> None:
    known = binding.offered
    missing = [name for name in binding.by_name.required if name not in known]
    for task in _covered(reward, tasks):
        if not missing:
            return
        if not known.issuperset(task.row):
            known |= {*task.row, *map(plain_name, task.row)}
            missing = [name for name in missing if name not in known]
    if missing:
        settings, advice = reward.settings, suggest(missing[0], known)
        if settings.code and not settings.written_for and binding.convention is conventions.OURS:
            advice += " For a function that takes its arguments by position, set 'written_for'."
        raise InputError(
            f"The reward '{settings.title}' takes '{missing[0]}', which is neither provided nor a column "
            f"of any row, such as {next(_covered(reward, tasks)).origin}. {advice}"
        )


def _check_answers(reward: Reward, binding: Binding, tasks: list[Task]) -> None:
    wanted = {*binding.by_name.required} & {*conventions.ANSWER_NAMES} - {*binding.options}
    # A verl function has to take ground_truth, even if it has no use for one.
    if not wanted or binding.convention is conventions.VERL:
        return
    # A user's function may skip the rows without an answer, by returning None.
    if reward.settings.code and not all(map(_lacks_answer, _covered(reward, tasks))):
        return
    if lacking := next(filter(_lacks_answer, _covered(reward, tasks)), None):
        raise InputError(
            f"The reward '{reward.settings.title}' needs an answer, and {lacking.origin} has none. "
            "Add it, or name its column with data.answer_key."
        )
    for task in _covered(reward, tasks) if reward.settings.name else ():
        if isinstance(task.answer, dict):
            raise InputError(
                f"The reward '{reward.settings.title}' compares text, and the answer in {task.origin} is "
                f"{task.answer!r:.60}. Name one of its fields with data.answer_key=COLUMN.FIELD."
            )


def _lacks_answer(task: Task) -> bool:
    return task.answer in (None, "", [])
