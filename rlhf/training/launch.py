"""Builds a run's parts around the loop, and takes them down again."""

import asyncio
from contextlib import AsyncExitStack
from pathlib import Path

from rlhf.agents.runner import EpisodeRunner, PlayWith
from rlhf.agents.worker import AgentWorker
from rlhf.cluster.group import Runtime
from rlhf.cluster.remote_agents import RemoteAgents
from rlhf.cluster.router import Router
from rlhf.cluster.runtimes import open_runtime
from rlhf.cluster.transfer import Transfer
from rlhf.errors import InputError, Interrupted
from rlhf.learning.learner import Learner
from rlhf.recipe.schema import Recipe
from rlhf.rewards.scorer import Scorer
from rlhf.tracking.console import Display
from rlhf.tracking.health import Health
from rlhf.tracking.tracker import Tracker
from rlhf.tracking.wandb_sink import WandbSink
from rlhf.training.checkpoints import Checkpoint, Progress
from rlhf.training.loop import Loop
from rlhf.training.memory.report import describe_memory
from rlhf.training.offline import OfflineStage
from rlhf.training.online import OnlineStage
from rlhf.training.placement import REFERENCE
from rlhf.training.plan import Plan, make_plan
from rlhf.training.resuming import check_starting_points, find_start
from rlhf.training.roles import Roles, start_roles
from rlhf.training.rollouts import Rollouts
from rlhf.training.run_folder import RunFolder, check_visible
from rlhf.training.sampler import Sampler
from rlhf.training.stage import Stage
from rlhf.training.stopping import StopRequested, StopSignal
from rlhf.training.workloads import Workload


def train(recipe: Recipe, local: bool) -> Path:
    plan, display = make_plan(recipe, local), Display()
    cluster, seats = None if local else plan.layout.cluster, list(plan.layout.seats.values())
    fingerprint = plan.data.fingerprint()
    folder, stop = RunFolder(recipe, fingerprint), StopSignal()
    with folder.claimed():
        start = find_start(recipe, folder, fingerprint)
        display.say("\n".join([*plan.describe(), _describe_start(recipe, folder, start)]))
        if folder.final_step() != recipe.train.steps:
            # Ray installs a SIGTERM handler of its own when it starts, so ours comes after.
            with (
                open_runtime(cluster, seats, recipe.train.timeout_seconds, display.say) as runtime,
                stop.listening(),
            ):
                try:
                    asyncio.run(_run(plan, runtime, folder, start, display, stop, local))
                except StopRequested as request:
                    raise Interrupted("Stopped. The same command goes on from here.", *request.args) from None
    display.say(f"The trained model is in {folder.final}")
    return folder.final


def check(recipe: Recipe) -> None:
    """All that `train` does before it loads weights, writing nothing."""
    plan = make_plan(recipe)
    fingerprint = plan.data.fingerprint()
    folder = RunFolder(recipe, fingerprint)
    try:
        start = _describe_start(recipe, folder, find_start(recipe, folder, fingerprint))
    except InputError as refusal:  # the recipe itself is sound
        start = f"start      refused: {refusal}"
    Display().say("\n".join([*plan.describe(), start, "", *describe_memory(plan)]))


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
    recipe, progress = plan.recipe, start.progress if start else Progress(unlogged={})
    async with AsyncExitStack() as stack:
        stack.enter_context(display.live(progress.step, recipe.train.steps))
        roles = await start_roles(plan, runtime, stack)
        for workers in roles.learners if plan.layout.cluster.pools else ():
            await workers.call(check_visible, folder.path, folder.claim)
        starting_points = await roles.starting_points()
        if start:
            check_starting_points(start, starting_points)
            await roles.load_state(start.path)
        display.say("\n".join(await roles.describe()))

        folder.begin(progress, starting_points)
        wandb = WandbSink(recipe.tracking, folder.path, recipe.model_dump(mode="json"), display.warn)
        stack.push(lambda error_type, *_: wandb.close(failed=error_type is not None))
        if wandb.location:
            display.say(f"W&B        {wandb.location}")
        exact = (await roles.main.workers.call(Learner.summary)).is_exact
        steps_left, scores_truncated = (
            recipe.train.steps - progress.step,
            recipe.algorithm.truncated == "keep",
        )
        health = Health(exact, scores_truncated, recipe.train.max_unscored_share, steps_left, display.warn)
        tracker = Tracker(display, folder.log, wandb, health, recipe.tracking, plan.renderer)

        optional = recipe.algorithm.advantage == "dvpo" and not plan.rewards
        scorer = Scorer(
            plan.rewards, local, roles.reward_callers(plan), optional, plan.renderer, recipe.train.steps
        )
        stack.push_async_callback(scorer.close)
        rollouts = _make_rollouts(plan, roles, scorer, await _start_agents(plan, runtime))
        stage = _make_stage(plan, roles, rollouts, scorer)
        stage.state = progress.stage_state
        if start:
            stage.load(start.path)
        stop.defer()
        await Loop(plan, stage, roles, rollouts, folder, tracker, stop, progress).run()


async def _start_agents(plan: Plan, runtime: Runtime) -> PlayWith:
    if (seats := plan.layout.agent_seats) is None:
        return lambda index, task, ask: plan.agents[index].play(task, ask)
    return RemoteAgents(await runtime.start("agent", seats, AgentWorker, plan.recipe.agents)).play


def _make_rollouts(plan: Plan, roles: Roles, scorer: Scorer, play: PlayWith) -> Rollouts | None:
    if roles.generator is None:
        return None
    rollout, layout, policy = plan.recipe.rollout, plan.layout, roles.main
    router = Router(roles.generator, roles.turns)
    runner = EpisodeRunner(
        router.generate, plan.renderer, scorer, plan.max_episode_tokens, plan.recipe.agents, play
    )
    transfer = Transfer(
        None if rollout.one_copy else policy.workers,
        policy.spec.name,
        roles.generator,
        int(layout.cluster.bucket_mib * 2**20),
        saved_form=layout.engine == "vllm" and policy.spec.model.lora is None,
    )
    return Rollouts(router, runner, transfer, roles.turns, plan.recipe.seed)


def _make_stage(plan: Plan, roles: Roles, rollouts: Rollouts | None, scorer: Scorer) -> Stage:
    recipe, algorithm, rollout = plan.recipe, plan.recipe.algorithm, plan.recipe.rollout
    order = rollout.prompts_per_step, recipe.seed if recipe.data.shuffle else None
    if isinstance(plan.training, Workload):
        assert rollouts is not None
        sampler = Sampler(rollouts, plan.training, *order)
        return OnlineStage(
            sampler,
            roles.by_name,
            algorithm,
            recipe.critic,
            recipe.train,
            recipe.max_actions,
            recipe.seed,
        )
    reference = roles.by_name.get(REFERENCE)
    targets = scorer if algorithm.name == "value_model" and plan.rewards else None
    return OfflineStage(
        plan.training,
        plan.measured_sets,
        roles.main,
        reference,
        targets,
        algorithm,
        *order,
        rollout.max_new_tokens,
    )
