"""`rlhf eval`: a model on each of a recipe's evaluation sets."""

import dataclasses
import os
from collections import defaultdict
from collections.abc import Hashable
from pathlib import Path
from typing import Any

from rlhf import storage
from rlhf.checkpoint.checkpoints import Position
from rlhf.checkpoint.saved_models import SavedModel, saved_model
from rlhf.commands.export import check_new_folder, loadable
from rlhf.episode import Episode
from rlhf.errors import InputError, RunError
from rlhf.planning.plan import Plan, make_plan
from rlhf.planning.role_table import ROLES
from rlhf.planning.workloads import Workload
from rlhf.recipe.agent import agent_for
from rlhf.recipe.algorithm import AlgorithmSettings
from rlhf.recipe.experience import WriterSettings
from rlhf.recipe.loading import Source, load_recipe
from rlhf.recipe.models import LoraSettings, ReferenceSettings
from rlhf.recipe.paths import folder_or_hub_name
from rlhf.recipe.schema import Recipe
from rlhf.recipe.stored import RECIPE_FILE
from rlhf.tracking.console import Display
from rlhf.tracking.episode_lines import episode_line, write_images
from rlhf.tracking.estimates import Estimate
from rlhf.training.assembly import Assembly
from rlhf.training.launch import with_workers

Results = dict[str, dict[str, Any]]  # by set


def evaluate(
    source: Source,
    overrides: list[str],
    model: str | None,
    success: float,
    local: bool,
    display: Display,
    output: Path | None = None,
) -> Results:
    """Measures a model on each evaluation set, and prints and returns the results.

    `source` is a recipe, or a run's folder, which stands for its recipe and its latest model.
    """
    run = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    if run is not None and Path(run).name == "final" and Path(run).with_name(RECIPE_FILE).is_file():
        run, model = str(Path(run).parent), model or run
    is_run = run is not None and (Path(run) / RECIPE_FILE).is_file()
    recipe = load_recipe(Path(str(run), RECIPE_FILE) if is_run else source, overrides)
    if output is not None:
        check_new_folder(output)
    if not recipe.eval.sets:
        raise InputError(
            f"{run or 'The recipe'} has no evaluation set. Add one, as in eval.sets.test=test.jsonl."
        )
    if is_run and model is None and any(each.startswith(("model=", "model.path=")) for each in overrides):
        raise InputError("A run's folder stands for its own model. Name another with --model.")
    named = model or (run if is_run else None)
    saved = (
        saved_model(folder_or_hub_name(named, Path.cwd())) if named else SavedModel(recipe.model.path, None)
    )
    display.say(f"model      {saved}")
    has_pools = bool(recipe.cluster and recipe.cluster.pools)
    with loadable(saved, recipe.model.trust_remote_code, beside=has_pools) as path:
        plan = _without_unknown_losses(make_plan(_for_evaluation(recipe, path), local), display)
        results = with_workers(plan, local, display, lambda parts: _evaluate(parts, success, output))
    display.say("\n".join(_describe(name, result, success) for name, result in results.items()))
    return results


def _for_evaluation(recipe: Recipe, path: str) -> Recipe:
    """Without the roles and the optimiser state that only training needs."""
    own = recipe.model
    model = own if path == own.path else own.model_copy(update={"path": path, "revision": None})
    if recipe.algorithm.is_offline:  # its loss may compare with the model that the run began from
        start = {"path": own.path, "revision": own.revision} if recipe.reference.path is None else {}
        reference = recipe.reference.model_copy(update=start)
        return recipe.model_copy(update={"model": model, "reference": reference})
    if not (recipe.rewards or recipe.agents):
        raise InputError(
            "The recipe has no reward to measure a model by. Add one, as in rewards=[{name: math}]."
        )
    unused = dict.fromkeys(ROLES.keys() - {"reward"})
    cluster = recipe.cluster and recipe.cluster.model_copy(update=unused)
    adapted = model.model_copy(update={"lora": model.lora or LoraSettings()})  # a new adapter adds nothing
    rollout = recipe.rollout.model_copy(update={"max_staleness": 0})
    changes: dict[str, Any] = unused | {"model": adapted, "rollout": rollout, "cluster": cluster}
    guiding = {key: getattr(recipe.algorithm, key) for key in ("inspo", "methods", "options")}
    changes |= {
        "algorithm": AlgorithmSettings(name="grpo").model_copy(update=guiding),
        "reference": ReferenceSettings(),
        "writer": WriterSettings(max_new_tokens=recipe.writer.max_new_tokens),
    }
    return recipe.model_copy(update=changes)


def _without_unknown_losses(plan: Plan, display: Display) -> Plan:
    if not (plan.recipe.algorithm.trains_critic and plan.measured_sets):
        return plan
    reason = f"The loss of {plan.recipe.algorithm.name} needs the critic, which a saved model lacks."
    if not plan.sampled_sets:
        raise InputError(f"{reason} Add rewards, and an evaluation set of prompts.")
    display.warn(f"{reason} It is left out.")
    return dataclasses.replace(plan, measured_sets={})


async def _evaluate(parts: Assembly, success: float, output: Path | None) -> Results:
    plan = parts.plan
    roles = await parts.roles()
    scorer = parts.scorer(roles)
    rollouts = await parts.rollouts(roles, scorer)
    results = defaultdict[str, dict[str, Any]](dict)
    for key, value in (await parts.stage(roles, rollouts, scorer, Position()).evaluate()).items():
        _, name, measure = key.split("/", 2)
        results[name][measure] = value
    if rollouts is not None:
        await rollouts.use_weights(0)
        for name, workload in plan.sampled_sets.items():
            episodes = await rollouts.for_evaluation(workload)
            if output is not None:
                storage.make_folder(output)
                write_images(episodes, output)
                storage.write_whole(output / f"{name}.jsonl", "".join(map(episode_line, episodes)))
            results[name] |= _summarise(name, episodes, workload, plan, success)
    return dict(results)


def _summarise(
    name: str, episodes: list[Episode], workload: Workload, plan: Plan, success: float
) -> dict[str, Any]:
    def identity(episode: Episode) -> Hashable:
        """Files often repeat a question under several indices. An agent's task may lie in any column."""
        task = workload.prompts.prompts[episode.group].task
        has_agent = agent_for(plan.recipe.agents, task.source) is not None
        return task.id if has_agent else repr((task.prompt, task.answer, task.source))

    rewards = defaultdict[Hashable, list[float]](list)
    errors = [e.error for e in episodes if e.reward is None]
    for episode in episodes:
        if episode.evaluated_reward is not None:
            rewards[identity(episode)].append(episode.evaluated_reward)
    if len(errors) == len(episodes):
        raise RunError(f"No episode of '{name}' could be scored, because {errors[0]}. Fix that.")
    counts = {"tasks": len(rewards), "episodes": len(episodes), "unscored": len(errors)}
    counts["counted_as_wrong"] = sum(each.counts_as is not None for each in episodes)
    cut = {"truncated_share": sum(each.finish != "stop" for each in episodes) / len(episodes)}
    estimate = dataclasses.asdict(Estimate.of(list(rewards.values()), success))
    return estimate | counts | cut | ({"first_error": errors[0]} if errors else {})


def _describe(name: str, result: dict[str, Any], success: float) -> str:
    lines = [f"{key} {value:.3f}" for key, value in result.items() if "/" in key]
    if "reward" in result:
        interval = result["interval"]
        bounds = f"95% interval {interval[0]:.3f} to {interval[1]:.3f}" if interval else "no interval"
        passes = ", ".join(f"pass@{k} {value:.3f}" for k, value in result["pass_at"].items())
        lines += [
            f"reward {result['reward']:.3f} ({bounds}) over {result['tasks']} distinct tasks",
            f"{passes}, where a reward of {success:g} or more passes (--success)",
            f"{result['episodes']} episodes, {result['truncated_share']:.0%} of them cut at a limit",
        ]
    if result.get("unscored"):
        wrong = result["counted_as_wrong"]
        fate = f"{wrong} count as wrong and {result['unscored'] - wrong} are left out"
        lines.append(f"{result['unscored']} are unscored, of which {fate}: {result['first_error']}")
    return f"{name:<10} " + f"\n{'':<11}".join(lines)
