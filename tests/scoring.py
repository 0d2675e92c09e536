"""Scores given replies as a run would."""

import asyncio
import textwrap

from rlhf.episode import Task
from rlhf.recipe.rewards import RewardSettings
from rlhf.rewards.scorer import Reward, Scorer, check_rewards
from tests.helpers import episode_of, reply_of

TASK = Task("id", "the prompt", "42", "sums", {"level": 3, "response": "a column"}, "rows.jsonl line 1")


def reward(tmp_path, source, name="score", **settings):
    (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
    return load(function=f"{tmp_path / name}.py:{name}", **settings)


def load(**settings):
    return Reward.load(RewardSettings(**settings))


def episodes_of(responses, task=TASK, renderer=None, group=0):
    episodes = []
    for sample, response in enumerate(responses):
        context, reply = (
            renderer.encode([renderer.render(task), f"{response}<end>"]) if renderer else ([1], [2])
        )
        episodes.append(episode_of(context, reply_of(reply), group, sample))
        episodes[-1].messages = [*task.messages, {"role": "assistant", "content": response}]
    return episodes


async def score_with(scorer, episodes, task=TASK):
    await asyncio.gather(
        *(scorer.call_functions(each, task, each.messages[-1]["content"] + "<end>") for each in episodes)
    )
    await scorer.finish(dict.fromkeys(episodes, task))
    return episodes


def score_episodes(rewards, episodes, inline=True, task=TASK, renderer=None):
    async def run():
        scorer = Scorer(rewards, inline, {}, renderer=renderer, steps=20)
        scorer.step = 7
        try:
            return await score_with(scorer, episodes, task)
        finally:
            await scorer.close()

    return asyncio.run(run())


def score(rewards, responses, inline=True, task=TASK, renderer=None):
    return score_episodes(rewards, episodes_of(responses, task, renderer), inline, task, renderer)


def rewards_of(one, responses, inline=True, task=TASK, renderer=None):
    """Each episode's reward, or else its error."""
    check_rewards([one], [[task]])
    return [each.error or each.reward for each in score([one], responses, inline, task, renderer)]
