"""Runs groups of episodes, each at its own pace. Each goes to the reward functions as soon as it ends."""

import asyncio
import dataclasses
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from itertools import count

from rlhf.agents.policy import Outcome
from rlhf.agents.recorder import Recorder
from rlhf.agents.turn import Ask, Occasion
from rlhf.algorithms.methods.base import Branch, Guide
from rlhf.concurrency import all_of, task_group
from rlhf.data.chat import Renderer
from rlhf.data.prompts import Prompt
from rlhf.episode import AGENT, Episode, Task, Tokens, by_group
from rlhf.generation.interface import Replica, Sampling
from rlhf.recipe.agent import AgentSettings, agent_for
from rlhf.rewards.scorer import Scorer

# Plays an episode with the agent of that index, wherever it runs.
PlayWith = Callable[[int, Task, Ask, Occasion], Awaitable[Outcome]]
Revise = Callable[[list[Episode], Branch], Awaitable[list[Episode]]]
_MAX_ATTEMPTS = 3


class _Quarantine:
    """Lets one group at a time make last attempts, since an episode lost twice may be what kills workers."""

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

    replica_for: Callable[[int], Replica]  # takes the group
    renderer: Renderer
    scorer: Scorer
    max_episode_tokens: int
    agents: list[AgentSettings]
    play: PlayWith

    def __post_init__(self) -> None:
        self._slots = [asyncio.Semaphore(each.max_concurrent) for each in self.agents]
        self._quarantine = _Quarantine()

    async def run(
        self,
        prompts: dict[int, Prompt],
        samples_per_prompt: int,
        sampling: Sampling,
        seed: tuple[int, ...],
        greedy_baseline: bool = False,
        revise: Revise | None = None,
        is_evaluation: bool = False,
        guides: Mapping[int, list[Guide]] | None = None,
    ) -> list[Episode]:
        """`prompts` and `guides` are keyed by group id. Episodes come back in the order of the ids.

        A greedy baseline is one more member of its group, so it shares the batch and the prompt's tokens.
        With `revise`, scoring waits until all have ended, and covers the episodes that it returns.
        """
        greedy = [dataclasses.replace(sampling, temperature=0)] if greedy_baseline else []
        ways = [sampling] * samples_per_prompt + greedy
        responses: dict[Episode, str] = {}
        numbers = {group: count() for group in prompts}

        async def score(episode: Episode) -> None:
            if episode.error is None:
                await self.scorer.call_functions(episode, prompts[episode.group].task, responses[episode])

        async def play(group: int, way: Sampling, opening: Tokens | None = None) -> Episode:
            prompt = prompts[group]
            occasion = Occasion(self.scorer.step, next(numbers[group]), is_evaluation)
            new_recorder = partial(
                self._recorder,
                prompt.task,
                group,
                occasion.sample,
                way,
                seed,
                guides[group] if guides else [],
            )
            if (index := agent_for(self.agents, prompt.task.source)) is None:
                recorder = new_recorder()
                await recorder.answer_once(prompt, opening)
            else:
                recorder = await self._play_with_retry(new_recorder, prompt.task, index, occasion)
            responses[recorder.episode] = recorder.raw_response
            if revise is None:
                await score(recorder.episode)
            return recorder.episode

        async with task_group() as tasks:
            playing = [tasks.create_task(play(group, way)) for group in prompts for way in ways]
        episodes = scored = [each.result() for each in playing]
        if revise is not None:
            scored = await revise(
                episodes, lambda parent, kept: play(parent.group, sampling, parent.action_ids[:kept])
            )
            await all_of(map(score, scored))
            episodes = list(dict.fromkeys(episodes + scored))
        await self.scorer.finish({each: prompts[each.group].task for each in scored})
        groups = by_group(episodes)
        if greedy_baseline:
            for members in groups:
                _attach_baseline(members.pop(), members)
        return [episode for members in groups for episode in members]

    def _recorder(
        self, task: Task, group: int, sample: int, way: Sampling, seed: tuple[int, ...], guides: list[Guide]
    ) -> Recorder:
        episode = Episode(task.id, group, sample, source=task.source, action_limit=way.max_new_tokens)
        episode.answer = task.answer
        limit = self.max_episode_tokens
        return Recorder(episode, self.renderer, self.replica_for, way, seed, limit, task.system, guides)

    async def _play_with_retry(
        self, new_recorder: Callable[[], Recorder], task: Task, index: int, occasion: Occasion
    ) -> Recorder:
        for number in range(1, _MAX_ATTEMPTS + 1):
            recorder = new_recorder()
            async with (
                self._quarantine.for_group(recorder.episode.group)
                if number == _MAX_ATTEMPTS
                else nullcontext()
            ):
                if not (await self._play(recorder, task, index, occasion)).was_lost:
                    break
        return recorder

    async def _play(self, recorder: Recorder, task: Task, index: int, occasion: Occasion) -> Outcome:
        agent = self.agents[index]
        most = recorder.sampling.max_new_tokens * agent.max_turns
        recorder.episode.action_limit = min(most, self.max_episode_tokens)
        try:
            async with self._slots[index]:
                outcome = await self.play(index, task, partial(recorder.ask, limits=agent), occasion)
            await recorder.settle()
        finally:
            recorder.abandon()
        apply_outcome(recorder.episode, outcome, agent)
        return outcome


def apply_outcome(episode: Episode, outcome: Outcome, agent: AgentSettings) -> None:
    """Copies an agent's outcome to its episode. A failed one loses its tokens, and keeps its messages."""
    if outcome.error is not None or not episode.turn_ends:
        why = f"it reached its limit of {outcome.limit}" if outcome.limit else "the agent returned"
        episode.error = outcome.error or f"{why} before the policy's first turn"
        episode.reply_failed = outcome.reply_failed and bool(episode.turn_ends)
        episode.sequences, episode.turn_ends, episode.turn_roles, episode.counts = [], [], {}, {"failed": 1}
        return
    episode.finish, episode.counts = outcome.limit or episode.finish, dict(outcome.counts)
    episode.turn_rewards, episode.artifacts = outcome.turn_rewards, outcome.artifacts
    parts = [each for each in (*outcome.turn_rewards.values(), outcome.final_reward) if each is not None]
    if (outcome.limit and agent.may_give_rewards) or (episode.finish != "stop" and agent.limit_reward):
        parts.append(agent.limit_reward)
    if parts:
        episode.components[AGENT] = sum(parts)


def _attach_baseline(baseline: Episode, members: list[Episode]) -> None:
    for episode in members:
        episode.baseline = baseline
        if baseline.reward is None and episode.reward is not None:
            episode.reward, episode.components = None, {}
            episode.error = f"for its greedy baseline, {baseline.error}"
