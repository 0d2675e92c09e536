"""`rlhf sample`: plays each training task with the starting model, and saves the scored episodes."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import TextIO

from rlhf.errors import InputError, RunError
from rlhf.planning.plan import make_plan
from rlhf.planning.workloads import Workload
from rlhf.recipe.schema import Recipe
from rlhf.tracking.console import Display
from rlhf.tracking.episode_lines import episode_line, write_images
from rlhf.tracking.token_texts import TokenTexts
from rlhf.training.assembly import Assembly
from rlhf.training.launch import with_workers


def sample(recipe: Recipe, file: Path, greedy: bool, limit: int | None, local: bool) -> None:
    """Samples and scores the training tasks, and writes the episodes to a file."""
    if recipe.algorithm.is_offline:
        raise InputError(f"{recipe.algorithm.name} samples nothing. Add algorithm=grpo, and rewards.")
    if limit is not None and limit < 1:
        raise InputError("--limit should be at least 1.")
    # Of the methods, only branching makes data. The others would leave episodes unscored, or change a score.
    plain: dict[str, float | None] = {"drop_confident": 0.0, "process": None, "degenerate": None}
    if greedy:
        plain["branch"] = None
    recipe = recipe.model_copy(update={"algorithm": recipe.algorithm.model_copy(update=plain)})
    plan = make_plan(recipe, local)
    display = Display()
    workload = plan.training
    assert isinstance(workload, Workload)
    if greedy:
        workload = Workload(workload.prompts, 1, dataclasses.replace(workload.sampling, temperature=0))
    with _created(file) as output:
        rewards = with_workers(plan, local, display, lambda parts: _play(parts, workload, limit, output))
    if not rewards:
        raise RunError(f"No episode could be scored. Their 'error' in {file} says why.")
    display.say(f"Wrote {len(rewards)} scored episodes to {file}, with a mean reward of {fmean(rewards):.3g}")


@contextmanager
def _created(file: Path) -> Iterator[TextIO]:
    """Opens a new file, which gets its name once it is whole, since a part would pass for a data set."""
    if file.exists():
        raise InputError(f"{file} already exists. Choose another file.")
    partial = file.with_name(f"{file.name}.partial")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        output = partial.open("w", encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot create {file}: {error.strerror}. Choose another file.") from None
    with output:
        yield output
    partial.rename(file)


async def _play(parts: Assembly, workload: Workload, limit: int | None, output: TextIO) -> list[float]:
    roles = await parts.roles()
    texts = TokenTexts(parts.plan.renderer.tokenizer)
    rollouts = await parts.rollouts(roles, parts.scorer(roles))
    assert rollouts is not None
    await rollouts.use_weights(0)
    prompts = workload.prompts.prompts[:limit]
    size = parts.plan.recipe.rollout.prompts_per_step
    rewards: list[float] = []
    for start in range(0, len(prompts), size):
        some = dict(enumerate(prompts[start : start + size], start))
        episodes = await rollouts.for_training(workload, some, step=0, greedy_baseline=False)
        write_images(episodes, Path(output.name).parent)
        output.writelines(episode_line(each, texts) for each in episodes)
        rewards += [each.reward for each in episodes if each.reward is not None]
    return rewards
