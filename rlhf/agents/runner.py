"""Runs groups of single-turn episodes. Each goes to the reward functions as soon as its reply is in."""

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
    generate: Callable[[Request, int], Awaitable[Reply]]  # also takes the group
    renderer: Renderer
    scorer: Scorer
    max_episode_tokens: int | None

    async def run(
        self,
        prompts: dict[int, Prompt],
        samples_per_prompt: int,
        sampling: Sampling,
        seed: tuple[int, ...],
        greedy_baseline: bool = False,
    ) -> list[Episode]:
        """`prompts` are keyed by group id. Episodes come back in that order, whichever finished first.

        A greedy baseline is one more member of its group, so it shares the batch and the prompt's tokens.
        """
        ways = [sampling] * samples_per_prompt + [
            dataclasses.replace(sampling, temperature=0)
        ] * greedy_baseline
        groups = {
            group: [Episode(prompt.task.id, group, sample) for sample in range(len(ways))]
            for group, prompt in prompts.items()
        }
        try:
            async with asyncio.TaskGroup() as tasks:
                for group, members in groups.items():
                    for episode, way in zip(members, ways, strict=True):
                        tasks.create_task(self._play(episode, prompts[group], way, seed))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        await self.scorer.finish({e: prompts[e.group].task for members in groups.values() for e in members})
        for members in groups.values() if greedy_baseline else ():
            _attach_baseline(members.pop(), members)
        return [episode for members in groups.values() for episode in members]

    async def _play(
        self, episode: Episode, prompt: Prompt, sampling: Sampling, seed: tuple[int, ...]
    ) -> None:
        if self.max_episode_tokens is not None:
            room = self.max_episode_tokens - len(prompt.token_ids)
            sampling = dataclasses.replace(sampling, max_new_tokens=min(sampling.max_new_tokens, room))
        request = Request(prompt.token_ids, sampling, _turn_seed(seed, episode, turn=0))
        reply = await self.generate(request, episode.group)
        episode.add_turn(prompt.token_ids, reply)
        # A stop id is an action to train on, but no part of the text, whether or not it is special.
        spoken = reply.token_ids[:-1] if reply.token_ids[-1] in sampling.stop_ids else reply.token_ids
        episode.messages = [
            *prompt.task.messages,
            {"role": "assistant", "content": self.renderer.decode(spoken)},
        ]
        await self.scorer.call_functions(
            episode, prompt.task, self.renderer.decode(reply.token_ids, keep_special=True)
        )


def _attach_baseline(baseline: Episode, members: list[Episode]) -> None:
    for episode in members:
        episode.baseline = baseline
        if baseline.reward is None and episode.reward is not None:
            episode.reward, episode.components = None, {}
            episode.error = f"for its greedy baseline, {baseline.error}"


def _turn_seed(seed: tuple[int, ...], episode: Episode, turn: int) -> int:
    entropy = np.random.SeedSequence([*seed, episode.group, episode.sample, turn])
    return int(entropy.generate_state(1, np.uint64)[0])
