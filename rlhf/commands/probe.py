"""`rlhf check --probe`: one tiny step with the real model and workers. Nothing is written."""

import dataclasses
from collections.abc import Iterator
from itertools import groupby

import numpy as np

from rlhf.algorithms.filters import mixed_groups
from rlhf.algorithms.objective import Forward, Loss, Minibatch, Objective
from rlhf.checkpoint.checkpoints import Position
from rlhf.data.chat import Renderer
from rlhf.episode import Context, Episode, by_group
from rlhf.errors import RunError
from rlhf.learning.learner import Learner
from rlhf.planning.plan import make_plan
from rlhf.recipe.schema import Recipe
from rlhf.tracking.console import Display
from rlhf.tracking.health import gap_limit
from rlhf.tracking.metrics import Metrics
from rlhf.tracking.text import excerpt
from rlhf.training.assembly import Assembly
from rlhf.training.launch import with_workers
from rlhf.training.remote_role import RemoteRole
from rlhf.training.rollouts import Rollouts, opening

_PROMPTS, _SAMPLES = 4, 4
_RATES = (1e-5, 1e-4, 1e-3, 1e-2, 1e-1)  # tried in order, until the policy has clearly moved
_CLEARLY = 5  # times the gap that is allowed

Finding = tuple[str, bool | None, str]  # its name; passed, failed or None for a warning; the words


def probe(recipe: Recipe, local: bool) -> None:
    """Tries a tiny step of the recipe, and reports each check."""
    display = Display()
    findings = with_workers(make_plan(_tiny(recipe), local), local, display, _probe)
    marks = {True: "ok", False: "FAILED", None: "warning"}
    display.say("\n".join(f"{name:<10} {marks[passed]}: {words}" for name, passed, words in findings))
    if failed := [name for name, passed, _ in findings if passed is False]:
        raise RunError(f"The probe failed on: {', '.join(failed)}. Fix that before you train.")


def _tiny(recipe: Recipe) -> Recipe:
    samples = 1 if recipe.algorithm.is_offline else _SAMPLES
    sections = {
        "rollout": {"prompts_per_step": _PROMPTS, "samples_per_prompt": samples, "max_staleness": 0},
        "algorithm": {"dynamic_sampling": False, "select_tasks": 0},
        "train": {"epochs": 1, "minibatch_episodes": None, "schedule": "constant", "warmup_steps": 0}
        | {"warmup_ratio": 0.0, "data_epochs": None},
        **({"critic": {"warmup_steps": 0}} if recipe.critic else {}),
    }
    changed = {name: getattr(recipe, name).model_copy(update=keys) for name, keys in sections.items()}
    return recipe.model_copy(update=changed)


async def _probe(parts: Assembly) -> list[Finding]:
    recipe = parts.plan.recipe
    say = parts.display.say
    roles = await parts.roles()
    say("\n".join(["", *await roles.describe()]))
    scorer = parts.scorer(roles)
    rollouts = await parts.rollouts(roles, scorer)
    stage = parts.stage(roles, rollouts, scorer, Position())
    if rollouts is not None:
        await rollouts.use_weights(0)
    episodes = (await stage.collect(1)).episodes
    played = next((each for each in episodes if each.action_count), None)
    say("\n".join(_show_mask(played or episodes[0], parts.plan.renderer)))
    if recipe.algorithm.is_offline:
        return [_judge_update(await stage.learn(episodes, 1))]
    say("\n".join(_show_replies(episodes)))
    metrics = await stage.learn(episodes, 1)
    findings = list(_judge_rewards(episodes))
    if recipe.algorithm.requirements.changes_weights:
        findings.append(_judge_update(metrics))
    if played is not None and rollouts is not None:
        max_gap = gap_limit(recipe.guards, (await roles.main.workers.call(Learner.summary)).is_exact)
        gap = metrics["policy/logprob_gap"]
        words = f"sampler and learner differ by {gap:.1e} per token, of {max_gap:g} allowed"
        findings.append(("gap", gap <= max_gap, words))
        temperature = recipe.rollout.temperature
        findings.append(await _judge_weight_sync(roles.main, rollouts, opening(played), temperature, max_gap))
    return findings


def _show_mask(episode: Episode, renderer: Renderer) -> Iterator[str]:
    yield "\nmask       the first episode as the model sees it; only what is marked 'loss' is trained on"
    if not episode.sequences and episode.transcript is not None:
        yield f"  scored   {excerpt(renderer.decode(episode.transcript, keep_special=True), 1500)}"
    for sequence in episode.sequences:
        pairs = zip(sequence.action_mask, sequence.token_ids, strict=True)
        for is_action, run in groupby(pairs, key=lambda pair: bool(pair[0])):
            text = renderer.decode(np.array([token for _, token in run]), keep_special=True)
            yield f"  {'loss' if is_action else 'context':<8} {excerpt(text, 1500)}"


def _show_replies(episodes: list[Episode]) -> Iterator[str]:
    for group in by_group(episodes):
        asked = next((each for each in group[0].messages if each["role"] == "user"), {})
        yield f"\nprompt     {excerpt(str(asked.get('content', '')), 200)}"
        for each in group:
            reward = "unscored" if each.reward is None else f"{each.reward:.3g}"
            reply = str(each.messages[-1].get("content", "")) if each.messages else ""
            notes = [] if each.finish == "stop" else [f"cut: {each.finish}"]
            notes += [
                f"{name} {part:.3g}" for name, part in each.components.items() if len(each.components) > 1
            ]
            yield f"  {reward:<8} {excerpt(reply, 200)}" + (f" [{', '.join(notes)}]" if notes else "")
    yield ""


def _judge_rewards(episodes: list[Episode]) -> Iterator[Finding]:
    if errors := [each.error for each in episodes if each.error]:
        passed = False if len(errors) == len(episodes) else None
        cause = f"{len(errors)} of {len(episodes)} episodes are unscored, because {errors[0]}"
        yield "scoring", passed, cause
    if any(each.reward is not None for each in episodes):
        varied = len(mixed_groups(episodes))
        advice = "" if varied else ". The task may be too hard or too easy, or the reward broken"
        yield "rewards", bool(varied) or None, f"they vary within {varied} of {_PROMPTS} groups{advice}"


def _judge_update(metrics: Metrics) -> Finding:
    norms = {name: value for name, value in metrics.items() if name.endswith("/grad_norm")}
    if not all(np.isfinite(list(norms.values()))):
        return "update", False, "a gradient is not finite"
    if not any(norms.values()):
        return "update", None, "there was no gradient, so this step taught nothing"
    return "update", True, ", ".join(f"{name} {value:.2g}" for name, value in norms.items())


async def _judge_weight_sync(
    policy: RemoteRole, rollouts: Rollouts, text: Context, temperature: float, max_gap: float
) -> Finding:
    """Checks that the sampler follows the learner's weights.

    A real step moves the policy too little to tell, so it is pushed away from what it has just said.
    """
    assert policy.spec.training is not None
    before = await rollouts.probe(text, temperature, 1)
    moved = 0.0
    push = Minibatch([Objective("push", frozenset({"logprobs"}), _likelihood, {(before,): 1.0})])
    for rate in _RATES:
        training = policy.spec.training.model_copy(update={"learning_rate": rate})
        spec = dataclasses.replace(policy.spec, training=training)
        await dataclasses.replace(policy, spec=spec).update(push, 1)
        if (moved := await policy.gap(before)) > max(_CLEARLY * max_gap, 0.1):
            break
    await rollouts.use_weights(1)
    left = await policy.gap(await rollouts.probe(text, temperature, 2))
    words = f"the learner moved by {moved:.1e} per token, and the sampler followed to within {left:.1e}"
    if left > max_gap:
        return "transfer", False, f"{words}. It is not sampling from the weights that it was sent"
    return "transfer", moved > max_gap or None, words


def _likelihood(forward: Forward) -> Loss:
    return Loss(forward.by_episode.sum(forward.outputs["logprobs"]))
