"""Builds a run's parts around the loop, and takes them down again."""

import asyncio
from contextlib import AsyncExitStack
from pathlib import Path

from rlhf.agents.runner import EpisodeRunner
from rlhf.cluster.generator_client import GeneratorClient
from rlhf.cluster.group import Runtime
from rlhf.cluster.runtimes import open_runtime
from rlhf.errors import InputError, Interrupted
from rlhf.generation.generator import Generator
from rlhf.learning.learner import Learner
from rlhf.recipe.schema import Recipe
from rlhf.rewards.scorer import Scorer
from rlhf.tracking.console import Display
from rlhf.tracking.health import Health
from rlhf.tracking.tracker import Tracker
from rlhf.tracking.wandb_sink import WandbSink
from rlhf.training.checkpoints import Checkpoint, Progress
from rlhf.training.loop import Loop
from rlhf.training.plan import Plan, make_plan
from rlhf.training.resuming import find_start
from rlhf.training.rollouts import Rollouts
from rlhf.training.run_folder import RunFolder
from rlhf.training.stopping import StopRequested, StopSignal
from rlhf.training.updates import Updates

_NO_CLUSTER = "cluster: this version runs on one machine. Remove the section, or use --local."


def train(recipe: Recipe, local: bool) -> Path:
    if recipe.cluster and not local:
        raise InputError(_NO_CLUSTER)
    plan, display = make_plan(recipe), Display()
    fingerprint = plan.training.prompts.fingerprint()
    folder, stop = RunFolder(recipe, fingerprint), StopSignal()
    with folder.claimed():
        start = find_start(recipe, folder, fingerprint)
        display.say("\n".join([*plan.describe(), _describe_start(recipe, folder, start)]))
        if folder.final_step() != recipe.train.steps:
            # Ray installs a SIGTERM handler of its own when it starts, so ours comes after.
            with open_runtime(local, recipe.train.timeout_seconds) as runtime, stop.listening():
                try:
                    asyncio.run(_run(plan, runtime, folder, start, display, stop, local))
                except StopRequested as request:
                    raise Interrupted("Stopped. The same command goes on from here.", *request.args) from None
    display.say(f"The trained model is in {folder.final}")
    return folder.final


def check(recipe: Recipe) -> None:
    """All that `train` does before it loads weights, writing nothing."""
    plan = make_plan(recipe)
    fingerprint = plan.training.prompts.fingerprint()
    folder = RunFolder(recipe, fingerprint)
    try:
        start = _describe_start(recipe, folder, find_start(recipe, folder, fingerprint))
    except InputError as refusal:  # the recipe itself is sound
        start = f"start      refused: {refusal}"
    display = Display()
    display.say("\n".join([*plan.describe(), start]))
    if recipe.cluster:
        display.warn(_NO_CLUSTER)


def _describe_start(recipe: Recipe, folder: RunFolder, start: Checkpoint | None) -> str:
    if folder.final_step() == recipe.train.steps:
        return "start      this run has already finished; raise train.steps to go on"
    done = start.progress.step if start else 0
    lost = sum(line["step"] > done for line in folder.log.read_metrics())
    again = f"; {lost} steps that were logged but not saved are done again" if lost else ""
    return "start      " + (f"resuming from {start.path}" if start else "from the first step") + again


async def _run(
    plan: Plan,
    runtime: Runtime,
    folder: RunFolder,
    start: Checkpoint | None,
    display: Display,
    stop: StopSignal,
    local: bool,
) -> None:
    recipe, rollout, seed = plan.recipe, plan.recipe.rollout, plan.recipe.seed
    progress = start.progress if start else Progress(unlogged={})
    async with AsyncExitStack() as stack:
        stack.enter_context(display.live(progress.step, recipe.train.steps))
        learner, generator = await asyncio.gather(
            runtime.start(Learner, recipe.model, recipe.algorithm, recipe.train, rollout.temperature, seed),
            runtime.start(Generator, recipe.model, rollout.cache_tokens, rollout.max_running),
        )
        if start:
            await learner.call(Learner.load_state, start.path)
        summary = await learner.call(Learner.summary)
        display.say(f"learner    {summary}")

        folder.begin(progress)
        wandb = WandbSink(recipe.tracking, folder.path, recipe.model_dump(mode="json"), display.warn)
        stack.push(lambda error_type, *_: wandb.close(failed=error_type is not None))
        if wandb.location:
            display.say(f"W&B        {wandb.location}")
        steps_left = recipe.train.steps - progress.step
        health = Health(summary.dtype, recipe.train.max_unscored_share, steps_left, display.warn)
        tracker = Tracker(display, folder.log, wandb, health, recipe.tracking.episodes_per_step)

        scorer, client = Scorer(plan.rewards, inline=local), GeneratorClient(generator)
        stack.push_async_callback(scorer.close)
        runner = EpisodeRunner(client.generate, plan.renderer, scorer, rollout.max_episode_tokens)
        updates = Updates(learner, recipe.algorithm, recipe.train, rollout.max_new_tokens, seed)
        loop = Loop(plan, Rollouts(generator, client, runner, seed), updates, folder, tracker, stop, progress)
        stop.defer()
        await loop.run()
