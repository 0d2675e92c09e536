"""Runs groups of episodes, each at its own pace. Each goes to the reward functions as soon as it ends."""

import asyncio
import dataclasses
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from itertools import count

from rlhf.agents.policy import Outcome
from rlhf.agents.recorder import Recorder
from rlhf.agents.turn import Ask
from rlhf.algorithms.methods.base import Branch
from rlhf.concurrency import all_of
from rlhf.data.chat import Renderer
from rlhf.data.prompts import Prompt
from rlhf.episode import AGENT, Episode, Reply, Task, Tokens, by_group
from rlhf.generation.interface import Request, Sampling
from rlhf.recipe.agent import AgentSettings, agent_for
from rlhf.rewards.scorer import Scorer

PlayWith = Callable[[int, Task, Ask], Awaitable[Outcome]]  # the agent of that index, wherever it runs
Revise = Callable[[list[Episode], Branch], Awaitable[list[Episode]]]
_TRIES = 3


class _Quarantine:
    """An episode that was lost twice may be what kills its workers. Its last try takes no other's with it."""

    def __init__(self) -> None:
        self._inside: list[int] = []
        self._emptied = asyncio.Event()

    @asynccontextmanager
    async def for_group(self, group: int) -> AsyncIterator[None]:
        while self._inside and group not in self._inside:
            await self._emptied.wait()
        self._emptied.clear()
        self._inside.append(group)
        try:
            yield
        finally:
            self._inside.pop()
            if not self._inside:
                self._emptied.set()


@dataclasses.dataclass
class EpisodeRunner:
    """Plays and scores groups of episodes concurrently."""

    generate: Callable[[Request, int], Awaitable[Reply]]  # also takes the group
    renderer: Renderer
    scorer: Scorer
    max_episode_tokens: int
    agents: list[AgentSettings]
    play: PlayWith

    def __post_init__(self) -> None:
        self._room = [asyncio.Semaphore(each.max_concurrent) for each in self.agents]
        self._quarantine = _Quarantine()

    async def run(
        self,
        prompts: dict[int, Prompt],
        samples_per_prompt: int,
        sampling: Sampling,
        seed: tuple[int, ...],
        greedy_baseline: bool = False,
        revise: Revise | None = None,
    ) -> list[Episode]:
        """`prompts` are keyed by group id. Episodes come back in that order, whichever finished first.

        A greedy baseline is one more member of its group, so it shares the batch and the prompt's tokens.
        With `revise`, scoring waits until all have ended, and covers the episodes that it returns.
        """
        ways = [sampling] * samples_per_prompt + [
            dataclasses.replace(sampling, temperature=0)
        ] * greedy_baseline
        responses: dict[Episode, str] = {}
        numbers = {group: count() for group in prompts}

        async def score(episode: Episode) -> None:
            if episode.error is None:
                await self.scorer.call_functions(episode, prompts[episode.group].task, responses[episode])

        async def play(group: int, way: Sampling, opening: Tokens | None = None) -> Episode:
            recorder = await self._sample(prompts[group], group, next(numbers[group]), way, seed, opening)
            responses[recorder.episode] = recorder.raw_response
            if revise is None:
                await score(recorder.episode)
            return recorder.episode

        episodes = scored = await all_of(play(group, way) for group in prompts for way in ways)
        if revise is not None:
            scored = await revise(
                episodes, lambda parent, kept: play(parent.group, sampling, parent.action_ids[:kept])
            )
            await all_of(map(score, scored))
            episodes = list(dict.fromkeys(episodes + scored))
        await self.scorer.finish({each: prompts[each.group].task for each in scored})
        groups = by_group(episodes)
        for members in groups if greedy_baseline else ():
            _attach_baseline(members.pop(), members)
        return [episode for members in groups for episode in members]

    async def _sample(
        self,
        prompt: Prompt,
        group: int,
        sample: int,
        sampling: Sampling,
        seed: tuple[int, ...],
        opening: Tokens | None,
    ) -> Recorder:
        task, index = prompt.task, agent_for(self.agents, prompt.task.source)
        for number in range(1, _TRIES + 1):
            episode = Episode(
                task.id, group, sample, source=task.source, action_limit=sampling.max_new_tokens
            )
            recorder = Recorder(
                episode, self.renderer, self.generate, sampling, seed, self.max_episode_tokens
            )
            if index is None:
                await recorder.answer_once(prompt, opening)
                break
            async with self._quarantine.for_group(group) if number == _TRIES else nullcontext():
                if not (await self._play(recorder, task, index)).was_lost:
                    break
        return recorder

    async def _play(self, recorder: Recorder, task: Task, index: int) -> Outcome:
        agent = self.agents[index]
        most = recorder.sampling.max_new_tokens * agent.max_turns
        recorder.episode.action_limit = min(most, self.max_episode_tokens)
        try:
            async with self._room[index]:
                outcome = await self.play(index, task, partial(recorder.ask, limits=agent))
            await recorder.settle()
        finally:
            recorder.abandon()
        apply_outcome(recorder.episode, outcome, agent)
        return outcome


def apply_outcome(episode: Episode, outcome: Outcome, agent: AgentSettings) -> None:
    """A failed episode keeps its messages for the log, and loses its tokens."""
    if outcome.error is not None or not episode.turn_ends:
        why = f"it reached its limit of {outcome.limit}" if outcome.limit else "the agent returned"
        episode.error = outcome.error or f"{why} before the policy's first turn"
        episode.reply_failed = outcome.reply_failed and bool(episode.turn_ends)
        episode.sequences, episode.turn_ends, episode.counts = [], [], {"failed": 1}
        return
    episode.finish, episode.counts = outcome.limit or episode.finish, dict(outcome.counts)
    episode.turn_rewards = outcome.turn_rewards
    parts = [
        *outcome.turn_rewards.values(),
        *([] if outcome.final_reward is None else [outcome.final_reward]),
    ]
    if (outcome.limit and agent.gives_rewards) or (episode.finish != "stop" and agent.limit_reward):
        parts.append(agent.limit_reward)
    if parts:
        episode.components[AGENT] = sum(parts)


def _attach_baseline(baseline: Episode, members: list[Episode]) -> None:
    for episode in members:
        episode.baseline = baseline
        if baseline.reward is None and episode.reward is not None:
            episode.reward, episode.components = None, {}
            episode.error = f"for its greedy baseline, {baseline.error}"
