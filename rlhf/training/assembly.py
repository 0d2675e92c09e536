"""Starts a run's workers, and builds its parts around the loop."""

import gc
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from rlhf.agents.runner import EpisodeRunner, PlayWith
from rlhf.agents.worker import AgentWorker
from rlhf.algorithms.methods.base import Guide, MethodContext
from rlhf.algorithms.methods.choice import offline_method, online_methods
from rlhf.algorithms.window import StalenessWindow
from rlhf.checkpoint.checkpoints import Position, Progress
from rlhf.checkpoint.lock import check_visible
from rlhf.checkpoint.method_files import load_methods, unused_guides
from rlhf.checkpoint.resuming import Start
from rlhf.checkpoint.run_folder import RunFolder
from rlhf.cluster.faults import RestartBudget
from rlhf.cluster.group import Runtime
from rlhf.cluster.remote_agents import RemoteAgents
from rlhf.cluster.router import Router
from rlhf.cluster.weight_links import WeightLinks
from rlhf.cluster.weight_sync import WeightSync
from rlhf.data.examples import ExampleSet
from rlhf.episode import AGENT, Context, Episode, Floats, Output, Reply
from rlhf.experience.method import ExperienceMethod
from rlhf.learning.learner import Learner
from rlhf.masking import known_secrets
from rlhf.planning.plan import Plan
from rlhf.planning.workloads import Workload
from rlhf.rewards.scorer import Scorer
from rlhf.tracking.console import Display
from rlhf.tracking.health import Health
from rlhf.tracking.tensorboard import tensorboard_callback
from rlhf.tracking.tracker import Callback, Tracker
from rlhf.tracking.wandb_sink import WandbSink
from rlhf.training.curriculum import Curriculum
from rlhf.training.loop import Loop
from rlhf.training.offline import OfflineStage
from rlhf.training.online import OnlineStage
from rlhf.training.remote_role import RemoteRole
from rlhf.training.roles import Roles, start_roles, supervise
from rlhf.training.rollouts import Rollouts
from rlhf.training.saving import Checkpointer
from rlhf.training.stage import Stage
from rlhf.training.stopping import StopSignal
from rlhf.training.stream import Stream
from rlhf.training.writer import Writer

_EPISODES_PER_CALL = 4096  # a call has a deadline, and a method may read a whole file
_CHECKED_ROWS = 256  # of the data, for tokens that cannot be learnt


@dataclass(frozen=True)
class Assembly:
    """Starts a run's workers, and wires them into the training loop."""

    plan: Plan
    runtime: Runtime
    restart_budget: RestartBudget
    display: Display
    local: bool
    stack: AsyncExitStack  # takes the parts down again

    async def loop(
        self, folder: RunFolder, start: Start | None, stop: StopSignal, callbacks: Sequence[Callback] = ()
    ) -> Loop:
        """Starts everything, restores the checkpoint if there is one, and returns the loop."""
        progress = start.progress if start else Progress(unlogged={})
        self.stack.enter_context(self.display.live(progress.step, self.plan.recipe.train.steps))
        roles = await self.roles()
        for workers in roles.learners if self.plan.placement.cluster.pools else ():
            await workers.call(check_visible, folder.lock)
        starting_points = await roles.starting_points()
        if start:
            start.check(starting_points)
            await roles.load_state(start.checkpoint.path)
        self.display.say("\n".join(await roles.describe()))
        for warning in await unlearnable_tokens(self.plan, roles.main):
            self.display.warn(warning)

        folder.begin(progress, starting_points)
        if start and start.fork:
            folder.record_fork(start.fork.record(start.checkpoint.path, progress.step, start.edited))
        tracker = await self._tracker(roles, folder, progress.step, callbacks)
        scorer = self.scorer(roles)
        rollouts = await self.rollouts(roles, scorer)
        stage = self.stage(roles, rollouts, scorer, progress.position)
        stage.state = progress.stage_state
        if start:
            stage.load(start.checkpoint.path, start.changed_keys)
        gc.freeze()  # or every full collection would walk all the libraries and all the rows
        self.stack.callback(gc.unfreeze)
        checkpointer = Checkpointer(folder, roles, stage)
        self.stack.push_async_callback(checkpointer.abandon)
        return Loop(self.plan, stage, roles, rollouts, scorer, folder, checkpointer, tracker, stop, progress)

    async def roles(self) -> Roles:
        """Starts the workers."""
        return await start_roles(self.plan, self.runtime, self.restart_budget, self.stack)

    def scorer(self, roles: Roles) -> Scorer:
        """Builds the scorer over the recipe's rewards and reward models."""
        plan, models = self.plan, roles.reward_callers(self.plan)
        optional = plan.recipe.algorithm.requirements.rewards == "optional" and not plan.rewards
        scorer = Scorer(plan.rewards, self.local, models, optional, plan.renderer, plan.recipe.train.steps)
        self.stack.push_async_callback(scorer.close)
        return scorer

    async def rollouts(self, roles: Roles, scorer: Scorer) -> Rollouts | None:
        """Builds what samples episodes, or returns None if the run samples nothing."""
        if not roles.generators:
            return None
        plan, recipe = self.plan, self.plan.recipe
        router = Router(roles.generators, roles.colocation)
        play = await self._agents()
        self.stack.callback(router.close)
        runner = EpisodeRunner(
            router.replica_for, plan.renderer, scorer, plan.max_episode_tokens, recipe.agents, play
        )
        weight_sync = self.weight_sync(roles)
        self.stack.push_async_callback(weight_sync.close)
        scoring_batch = roles.scoring_batch(plan)
        rollouts = Rollouts(router, runner, weight_sync, roles.colocation, recipe.seed, scoring_batch)
        writer = Writer(recipe.writer, plan, rollouts, self.display.warn)
        self.stack.push_async_callback(writer.close)
        context = replace(make_method_context(plan, roles, rollouts), write=writer.write)
        rollouts.methods = online_methods(context)
        rollouts.methods += [ExperienceMethod(context, recipe.experience)] if recipe.experience else []
        if (folder := Path(recipe.model.path)).is_absolute():
            load_methods([each for each in rollouts.methods if each.is_part_of_model], folder)
            for name in unused_guides(rollouts.methods, folder):
                self.display.warn(f"The model was saved with its {name}, which this recipe does not use.")
        return rollouts

    def weight_sync(self, roles: Roles) -> WeightSync:
        """Builds the weight sync on the route that the plan has chosen."""
        recipe, route, cluster = self.plan.recipe, self.plan.sync, self.plan.placement.cluster
        policy = roles.main
        links = None
        if route.is_direct:
            links = WeightLinks(
                policy.workers,
                ranks=self.plan.engine_spec.tensor_parallel,
                shares_memory=route.via == "CUDA IPC",
                timeout_seconds=recipe.train.timeout_seconds,
                warn=self.display.warn,
            )
            if not cluster.pools:
                scratch = TemporaryDirectory(prefix="rlhf-links-", ignore_cleanup_errors=True)
                links.folder = self.stack.enter_context(scratch)
        return WeightSync(
            learners=None if recipe.rollout.one_copy else policy.workers,
            role=policy.spec.name,
            colocation=policy.colocation,
            generators=roles.generators,
            bucket_bytes=int(cluster.bucket_mib * 2**20),
            form=route.form,
            links=links,
            in_background=recipe.rollout.max_staleness > 0 and route.form != "in_place",
            is_complete=route.is_complete,
        )

    def stage(self, roles: Roles, rollouts: Rollouts | None, scorer: Scorer, start: Position) -> Stage:
        """Builds the online or the offline stage."""
        plan, recipe = self.plan, self.plan.recipe
        algorithm, rollout, train = recipe.algorithm, recipe.rollout, recipe.train
        order = rollout.prompts_per_step, recipe.seed if recipe.data.shuffle else None
        if isinstance(plan.training, Workload):
            assert rollouts is not None
            curriculum = Curriculum(plan.training, *order, algorithm.select_tasks)
            window = StalenessWindow(rollout.prompts_per_step, rollout.max_staleness)
            stream = Stream(rollouts, curriculum, window, algorithm, start, train.steps)
            settings = algorithm, recipe.critic, train, recipe.max_actions, recipe.seed
            stage = OnlineStage(stream, roles.by_name, *settings, rollouts.methods)
            self.stack.push_async_callback(stage.close)
            return stage
        targets = scorer if algorithm.requirements.rewards == "targets" and plan.rewards else None
        method = offline_method(make_method_context(plan, roles, rollouts))
        return OfflineStage(plan.training, plan.measured_sets, roles.by_name, targets, method, *order, start)

    async def _agents(self) -> PlayWith:
        if (resources := self.plan.placement.agent_resources) is None:
            return lambda index, *episode: self.plan.agents[index].play(*episode)
        agents = self.plan.recipe.agents
        workers = await self.runtime.start("agent worker", resources, AgentWorker, agents, known_secrets())
        return RemoteAgents(supervise(workers, self.restart_budget, self.stack)).play

    async def _tracker(
        self, roles: Roles, folder: RunFolder, step: int, callbacks: Sequence[Callback]
    ) -> Tracker:
        recipe, display = self.plan.recipe, self.display
        wandb = WandbSink(recipe.tracking, folder.path, recipe.saved_form(), display.warn)
        self.stack.push(lambda error_type, *_: wandb.close(failed=error_type is not None))
        if wandb.location:
            display.say(f"W&B        {wandb.location}")
        is_exact = (await roles.main.workers.call(Learner.summary)).is_exact
        cuts_are_meant = recipe.rollout.ignore_eos and recipe.algorithm.truncated == "keep"
        logged = folder.log.read_metrics()
        health = Health(recipe.guards, is_exact, cuts_are_meant, logged, recipe.train.steps, display.warn)
        board = None
        if recipe.tracking.tensorboard:
            board = self.stack.enter_context(tensorboard_callback(folder.path, step))
        return Tracker(
            display, folder.log, wandb, health, recipe.tracking, self.plan.renderer, callbacks, board
        )


def make_method_context(plan: Plan, roles: Roles, rollouts: Rollouts | None) -> MethodContext:
    """Gives the methods what they may use of the run's workers."""

    async def read(role: str, episodes: list[Episode], output: Output) -> list[Floats]:
        found = []
        for start in range(0, len(episodes), _EPISODES_PER_CALL):
            found += await roles.by_name[role].read(episodes[start : start + _EPISODES_PER_CALL], output)
        return found

    async def reply_to(contexts: list[Context], random: np.random.Generator) -> list[Reply]:
        assert rollouts is not None and isinstance(plan.training, Workload)
        return await rollouts.reply_to(plan.training.sampling, contexts, random)

    async def play(indices: list[int], guide: Guide, random: np.random.Generator) -> list[Episode]:
        assert rollouts is not None and isinstance(plan.training, Workload)
        return await rollouts.for_trial(plan.training, indices, guide, random)

    @cache
    def text_of(token: int) -> str:
        return plan.renderer.decode(np.array([token]))

    texts = [row.episodes[0] for row in plan.mixed_texts.rows] if plan.mixed_texts else []
    return MethodContext(
        settings=plan.recipe.algorithm,
        max_length=plan.recipe.max_actions,
        read=read,
        reply_to=reply_to,
        text_of=text_of,
        texts=texts,
        reward_weights={AGENT: 1.0} | {each.title: each.weight for each in plan.recipe.rewards},
        context_length=plan.assignment.context_length,
        tasks=plan.training.tasks,
        play=play,
        count_tokens=plan.renderer.count_tokens,
    )


async def unlearnable_tokens(plan: Plan, policy: RemoteRole) -> list[str]:
    """A warning for each special token of the replies that the policy cannot learn to prefer."""
    if not (isinstance(plan.training, ExampleSet) and policy.spec.predicts_tokens):
        return []
    episodes = [each for row in plan.training.rows[:_CHECKED_ROWS] for each in row.episodes if each.sequences]
    added = plan.renderer.tokenizer.added_tokens_decoder
    taught = sorted(added.keys() & {token for each in episodes for token in each.action_ids.tolist()})
    twins = await policy.workers.call(Learner.count_twins, policy.spec.name, taught)
    return [
        f"{added[token].content} has the same output row as {count} other untrained tokens, so the model "
        "cannot learn to write it, and may never stop. Add the output layer (lm_head) to "
        "model.lora.modules_to_save or target_modules, set model.lora=null, or start from the instruct model."
        for token, count in zip(taught, twins, strict=True)
        if count
    ]
