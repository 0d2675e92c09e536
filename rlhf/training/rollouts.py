"""The controller's side of generation: a step's episodes, the evaluations, and new weights."""

import asyncio
import math
import zlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace

import numpy as np

from rlhf.agents.runner import EpisodeRunner
from rlhf.algorithms.methods.base import Branch, Guide, Method
from rlhf.cluster.colocation import ColocationScheduler
from rlhf.cluster.router import Router
from rlhf.cluster.weight_sync import WeightSync
from rlhf.concurrency import all_of
from rlhf.data.prompts import Prompt
from rlhf.episode import Context, Episode, Reply, identities
from rlhf.errors import RunError
from rlhf.generation.interface import Request, Sampling
from rlhf.planning.workloads import Workload

# Keeps the random streams apart.
_TRAINING, _EVALUATION, _SELECTION, _PROBE, _REVISION, _GUIDING, _TRIAL = 1, 2, 4, 5, 6, 7, 8
_PROBE_TOKENS = 16
_ABORT_SECONDS = 15


@dataclass
class Rollouts:
    """The controller's side of generation: episodes for training and evaluation, and weight sync."""

    router: Router
    runner: EpisodeRunner
    weight_sync: WeightSync
    colocation: ColocationScheduler
    seed: int
    scoring_batch: int | None  # the episodes that are scored together, or None for all that start together
    methods: list[Method] = field(default_factory=list)
    _open_runs: int = 0

    def scored_together(self, groups: list[int], workload: Workload) -> list[list[int]]:
        """Splits groups into scoring batches as they start, since a model's rounding depends on its batch."""
        if not self.scoring_batch or any(each.needs_whole_batch for each in self.methods):
            return [groups]
        size = math.ceil(self.scoring_batch / workload.samples_per_prompt)
        return [groups[start : start + size] for start in range(0, len(groups), size)]

    async def for_training(
        self, workload: Workload, prompts: dict[int, Prompt], step: int, greedy_baseline: bool
    ) -> list[Episode]:
        """Samples and scores a group of episodes for each prompt."""
        revising = [each for each in self.methods if each.needs_whole_batch]

        async def revise(episodes: list[Episode], branch: Branch) -> list[Episode]:
            random = np.random.default_rng([self.seed, _REVISION, step, min(prompts)])
            for method in revising:
                episodes = await method.before_scoring(episodes, branch, random)
            return episodes

        how = workload.samples_per_prompt, workload.sampling, (self.seed, _TRAINING, step), greedy_baseline
        async with self._generating():
            episodes = await self.runner.run(
                prompts, *how, revise if revising else None, guides=self._guides(prompts)
            )
        for method in self.methods:
            method.after_scoring(episodes)
        return episodes

    async def reply_to(
        self, sampling: Sampling, contexts: list[Context], random: np.random.Generator
    ) -> list[Reply]:
        """One turn after each context, outside any episode."""

        async def reply(context: Context, seed: int) -> Reply:
            length = min(sampling.max_new_tokens, self.runner.max_episode_tokens - len(context.token_ids))
            request = Request(
                context.token_ids, replace(sampling, max_new_tokens=length), seed, True, context.media
            )
            return await self.router.generate_round_robin(request, zlib.crc32(identities(*context).tobytes()))

        await self.weight_sync.synced()
        return await all_of(map(reply, contexts, random.integers(2**63, size=len(contexts)).tolist()))

    async def for_evaluation(self, workload: Workload) -> list[Episode]:
        """Plays an evaluation set, always with the same random draws, so only the policy changes a score."""
        prompts, seed = dict(enumerate(workload.prompts.prompts)), (self.seed, _EVALUATION, 0)
        async with self._generating():
            how = workload.samples_per_prompt, workload.sampling, seed
            return await self.runner.run(
                prompts, *how, is_evaluation=True, guides=self._guides(prompts, True)
            )

    async def for_trial(
        self, workload: Workload, indices: list[int], guide: Guide, random: np.random.Generator
    ) -> list[Episode]:
        """One episode for each of those training tasks, under one guide, to compare it with others."""
        prompts = {index: workload.prompts.prompts[index] for index in indices}
        how = 1, workload.sampling, (self.seed, _TRIAL, int(random.integers(2**63)))
        async with self._generating():
            return await self.runner.run(prompts, *how, guides={index: [guide] for index in prompts})

    def _guides(self, prompts: dict[int, Prompt], is_evaluation: bool = False) -> dict[int, list[Guide]]:
        guides = {}
        for group, prompt in prompts.items() if self.methods else ():
            random = np.random.default_rng([self.seed, _GUIDING, is_evaluation, group])
            guides[group] = [
                g for each in self.methods if (g := each.guide(prompt.task, is_evaluation, random))
            ]
        return guides

    async def for_selection(
        self, workload: Workload, prompts: dict[int, Prompt], samples: int
    ) -> list[Episode]:
        """Samples each task before training, to find those that the policy can solve."""
        async with self._generating():
            return await self.runner.run(prompts, samples, workload.sampling, (self.seed, _SELECTION, 0))

    async def probe(self, text: Context, temperature: float, step: int) -> Episode:
        """One token from the present weights after each of the text's last prefixes, all in one pass."""
        await self.weight_sync.synced()
        ends = _probed_lengths(text)
        seeds = np.random.default_rng([self.seed, _PROBE, step]).integers(2**63, size=len(ends)).tolist()
        requests = [
            Request(text.token_ids[:end], Sampling(1, temperature), seed, urgent=True, media=text.media)
            for end, seed in zip(ends, seeds, strict=True)
        ]
        replies = await asyncio.gather(*(self.router.generate_round_robin(each, step) for each in requests))
        episode = Episode("probe", 0, 0)
        for request, reply in zip(requests, replies, strict=True):
            episode.add_turn(request.context, reply, text.media)
        return episode

    async def use_weights(self, version: int) -> None:
        """Runs the weight sync, so that sampling goes on with this version of the policy."""
        self.runner.scorer.step = version
        await self.colocation.to_generate(sync_follows=True)
        await self.weight_sync.send(version)
        self.router.forget_homes()

    async def abort(self) -> None:
        """Ends all sampling before a save. It gives up on slow generators, whose node may be gone."""
        try:
            async with asyncio.timeout(_ABORT_SECONDS):
                await self.weight_sync.synced()
                await self.router.abort()
                await self.colocation.to_learn()
        except (RunError, TimeoutError):
            await self.colocation.give_up_generators()

    @asynccontextmanager
    async def _generating(self) -> AsyncIterator[None]:
        self._open_runs += 1
        try:
            await self.weight_sync.synced()  # the window counts on a new group's version
            yield
        finally:
            self._open_runs -= 1
        # What is cached changes the rounding, and a resumed run starts with nothing cached.
        if not self._open_runs:
            await self.router.clear_caches()


def _probed_lengths(text: Context) -> range:
    length = len(text.token_ids)
    return range(length, max([length - _PROBE_TOKENS, 0, *(each.stop - 1 for each in text.media)]), -1)


def probed_places(text: Context) -> Episode:
    """An episode with an action wherever `Rollouts.probe` samples, from the last prefix back."""
    episode = Episode("probe", 0, 0)
    for end in _probed_lengths(text):
        placeholder = Reply(text.token_ids[:1], np.zeros(1, np.float32), np.zeros(1, np.int32), "length")
        episode.add_turn(text.token_ids[:end], placeholder, text.media)
    return episode


def opening(episode: Episode) -> Context:
    """A text to probe with: the prompt, and the start of the first reply."""
    sequence = episode.sequences[0]
    start = int(sequence.action_mask.argmax())
    images = (each.start for each in sequence.media if each.start > start)
    return sequence.before(min(start + _PROBE_TOKENS, len(sequence) - 1, *images))
