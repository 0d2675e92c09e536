"""Runs groups of single-turn episodes. Each is scored as soon as its reply is in."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable

import numpy as np

from rlhf.data.chat import Renderer
from rlhf.data.prompts import Prompt
from rlhf.episode import Episode, Reply
from rlhf.generation.interface import Request, Sampling
from rlhf.rewards.scorer import Scorer


@dataclasses.dataclass(frozen=True)
class EpisodeRunner:
    generate: Callable[[Request], Awaitable[Reply]]
    renderer: Renderer
    scorer: Scorer
    max_episode_tokens: int | None

    async def run(
        self, prompts: dict[int, Prompt], samples_per_prompt: int, sampling: Sampling, seed: tuple[int, ...]
    ) -> list[Episode]:
        """`prompts` are keyed by group id. Episodes come back in that order, whichever finished first."""
        try:
            async with asyncio.TaskGroup() as tasks:
                running = [
                    tasks.create_task(
                        self._play(Episode(prompt.task.id, group, sample), prompt, sampling, seed)
                    )
                    for group, prompt in prompts.items()
                    for sample in range(samples_per_prompt)
                ]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [task.result() for task in running]

    async def _play(
        self, episode: Episode, prompt: Prompt, sampling: Sampling, seed: tuple[int, ...]
    ) -> Episode:
        if self.max_episode_tokens is not None:
            room = self.max_episode_tokens - len(prompt.token_ids)
            sampling = dataclasses.replace(sampling, max_new_tokens=min(sampling.max_new_tokens, room))
        reply = await self.generate(Request(prompt.token_ids, sampling, _turn_seed(seed, episode, turn=0)))
        episode.add_turn(prompt.token_ids, reply)
        # A stop id is an action to train on, but no part of the text, whether or not it is special.
        spoken = reply.token_ids[:-1] if reply.token_ids[-1] in sampling.stop_ids else reply.token_ids
        episode.messages = [
            *prompt.task.messages,
            {"role": "assistant", "content": self.renderer.decode(spoken)},
        ]
        await self.scorer.score(
            episode, prompt.task, self.renderer.decode(reply.token_ids, keep_special=True)
        )
        return episode


def _turn_seed(seed: tuple[int, ...], episode: Episode, turn: int) -> int:
    entropy = np.random.SeedSequence([*seed, episode.group, episode.sample, turn])
    return int(entropy.generate_state(1, np.uint64)[0])
