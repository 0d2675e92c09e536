"""The one loop.

    rows ──> collect ────────────────> learn ──────────────────────────────> evaluate, log, save
             generate and score,       annotate, advantages, update    │
             or read from a file                                       │
                 ^                                                     │
                 └──────────────── weights, version = step ────────────┘

A step waits for a batch of scored groups, then for each update, then for the generators to hold the new
weights. With a staleness above 0, the groups of later steps are generated and scored all that time,
and the weights arrive while the next step learns.
A signal abandons a rollout or an evaluation, but lets an update finish, so what is saved is a whole step.
"""

import asyncio
import dataclasses
import math
import time
from contextlib import nullcontext

from rlhf.checkpoint.checkpoints import Progress
from rlhf.checkpoint.method_files import save_methods
from rlhf.checkpoint.model_card import write_card
from rlhf.checkpoint.run_folder import RunFolder
from rlhf.errors import Unhealthy
from rlhf.planning.plan import Plan
from rlhf.rewards.scorer import Scorer
from rlhf.tracking.metrics import Metrics, evaluation_metrics
from rlhf.tracking.timing import Stopwatch
from rlhf.tracking.tracker import Tracker
from rlhf.training.profiling import profiled
from rlhf.training.roles import Roles
from rlhf.training.rollouts import Rollouts
from rlhf.training.saving import Checkpointer
from rlhf.training.stage import Stage
from rlhf.training.stopping import StopRequested, StopSignal


@dataclasses.dataclass
class Loop:
    """The training loop: collect a batch, learn from it, sync weights, evaluate and save."""

    plan: Plan
    stage: Stage
    roles: Roles
    rollouts: Rollouts | None  # None if nothing is sampled
    scorer: Scorer
    folder: RunFolder
    checkpointer: Checkpointer
    tracker: Tracker
    stop: StopSignal
    progress: Progress
    saved_at: float = dataclasses.field(default_factory=time.monotonic)

    async def run(self) -> None:
        """Runs steps until the last, or until the run is asked to stop."""
        await self._publish_weights(self.progress.step)
        clock = Stopwatch()
        recipe = self.plan.recipe
        traced = min(self.progress.step + 2, recipe.train.steps) if recipe.tracking.profile else None
        try:
            has_ended = await self._close_step(clock)
            while not has_ended:
                is_traced = self.progress.step + 1 == traced  # the first step warms up
                async with (
                    profiled(self.roles, self.folder.path, clock, self.tracker.display)
                    if is_traced
                    else nullcontext()
                ):
                    await self._step(clock)
                has_ended = await self._close_step(clock)
        except (StopRequested, Unhealthy):
            await self._save_and_stop()
            raise
        if self.progress.step < recipe.train.steps:  # a callback has ended the run early
            await self._save_and_stop()
        else:
            await self.checkpointer.finish()
        with self.folder.new_final(self.progress.step, self.tracker.display.warn) as path:
            await self.roles.main.save_model(path, self.plan.renderer)
            methods = self.rollouts.methods if self.rollouts else []
            save_methods([each for each in methods if each.is_part_of_model], path)
            write_card(path, self.folder.path, self.progress.step)

    async def _save_and_stop(self) -> None:
        await self.stage.close()
        if self.rollouts is not None:
            await self.rollouts.abort()
        await self._save_checkpoint()
        await self.checkpointer.finish()

    async def _step(self, clock: Stopwatch) -> None:
        step = self.progress.step + 1
        self.tracker.display.phase("collecting")
        with clock.phase("rollout"):
            async with self.stop.interruptible():
                batch = await self.stage.collect(step)
        self.tracker.display.phase("learning")
        with clock.phase("update"):
            generating, learned = await asyncio.gather(
                self.roles.generators_usage(), self.stage.learn(batch.kept, step, batch.episodes)
            )
            metrics = batch.metrics | learned
        with clock.phase("transfer"):
            usage, _ = await asyncio.gather(self.roles.usage(), self._publish_weights(step))
        self.folder.lock.confirm()
        self.checkpointer.check()
        self.tracker.record_episodes(step, batch.episodes)
        self.progress = Progress(
            step,
            batch.position,
            self.stage.state,
            metrics | generating | usage | self.scorer.times.lap() | clock.lap(),
        )
        self.tracker.health.check_step(step, metrics, batch.episodes)

    async def _close_step(self, clock: Stopwatch) -> bool:
        """Evaluates, logs and saves, and returns whether the run ends here. Step 0 is only evaluated."""
        recipe, step, metrics = self.plan.recipe, self.progress.step, self.progress.unlogged
        if metrics is not None:
            if recipe.eval.sets and (
                self._is_due(recipe.eval.every) if step else recipe.eval.before_training
            ):
                with clock.paused():
                    async with self.stop.interruptible():
                        metrics = metrics | await self._evaluate()
            if metrics:
                self.tracker.record_metrics(step, metrics)
            self.progress = dataclasses.replace(self.progress, unlogged=None)
        train, minutes = recipe.train, (time.monotonic() - self.saved_at) / 60
        if self._is_due(train.checkpoint_every) or minutes >= (train.checkpoint_minutes or math.inf):
            with clock.paused():
                await self._save_checkpoint()
        try:
            with clock.paused():
                return bool(step and metrics and self.tracker.call_back(step, metrics)) or step == train.steps
        except Exception:  # a mistake in a callback must not cost the steps since the last checkpoint
            await self._save_and_stop()
            raise

    def _is_due(self, every: int) -> bool:
        step = self.progress.step
        return step == self.plan.recipe.train.steps or (every > 0 and step % every == 0)

    async def _evaluate(self) -> Metrics:
        self.tracker.display.phase("evaluating")
        start = time.perf_counter()
        metrics = await self.stage.evaluate()
        for name, workload in self.plan.sampled_sets.items():
            assert self.rollouts is not None
            episodes = await self.rollouts.for_evaluation(workload)
            self.tracker.health.check_scored(self.progress.step, f"'{name}'", episodes)
            self.tracker.record_evaluation(self.progress.step, name, episodes)
            metrics |= evaluation_metrics(name, episodes)
            for method in self.rollouts.methods:
                metrics |= {f"eval/{name}/{key}": n for key, n in (await method.evaluate(episodes)).items()}
        self.scorer.times.lap()  # these belong to no step
        return metrics | {"time/eval": time.perf_counter() - start}

    async def _publish_weights(self, version: int) -> None:
        if self.rollouts is not None:
            await self.rollouts.use_weights(version)

    async def _save_checkpoint(self) -> None:
        self.tracker.display.phase("saving")
        await self.checkpointer.save(self.progress)
        self.saved_at = time.monotonic()
