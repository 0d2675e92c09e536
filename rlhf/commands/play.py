"""`rlhf play`: a person takes the policy's place for one episode. No model is loaded."""

import asyncio
import json
import re
from dataclasses import replace

from rlhf.agents.agent import Agent
from rlhf.agents.calling import OwnThread
from rlhf.agents.forcing import fitted
from rlhf.agents.messages import Observations, as_turn, before_stops
from rlhf.agents.policy import Outcome
from rlhf.agents.runner import apply_outcome
from rlhf.agents.turn import Question, Turn
from rlhf.chat.format import ChatFormat
from rlhf.data.columns import read_training_table
from rlhf.data.layouts import read_tasks
from rlhf.episode import Episode, Finish, Task
from rlhf.errors import InputError, suggest
from rlhf.recipe.agent import AgentSettings, agent_for
from rlhf.recipe.schema import Recipe
from rlhf.rewards.scorer import Reward, Scorer
from rlhf.tracking.text import printable

_NO_SPECIALS = re.compile("(?!)")
_NO_TEMPLATE = ChatFormat(lambda *_: "", [], set())  # it reads the common formats


def play(recipe: Recipe, number: int, source: str | None) -> None:
    """Plays one task in the terminal, with the person's replies in place of the policy's."""
    task = _find_task(recipe, number, source)
    if (index := agent_for(recipe.agents, task.source)) is None:
        raise InputError(f"No agent applies to {task.origin}, so there is nothing to play. Add an 'agent'.")
    _say(f"{task.origin}. End a line with \\ to go on; call a tool as in [NAME(KEY=VALUE)]; Ctrl-D leaves.")
    asyncio.run(_play(recipe, Agent(recipe.agents[index]), task))


def _find_task(recipe: Recipe, number: int, source: str | None) -> Task:
    mix = recipe.data.mix
    if source is not None and source not in mix:
        raise InputError(f"data.mix has no '{source}'. {suggest(source, mix) if mix else 'Leave it out.'}")
    source = source or next(iter(mix), None)
    tasks, _ = read_tasks(read_training_table(recipe.data, source), source, needs_prompt=lambda _: False)
    if not 1 <= number <= len(tasks):
        raise InputError(f"--task should be from 1 to {len(tasks)}.")
    return tasks[number - 1]


async def _play(recipe: Recipe, agent: Agent, task: Task) -> None:
    episode = Episode(task.id, 0, 0, source=task.source)
    person = _Person(episode, agent.settings)
    outcome = await agent.play(task, person.ask)
    if person.has_left:
        return
    apply_outcome(episode, outcome, agent.settings)
    scorer = Scorer([Reward.load(each) for each in recipe.rewards if not each.model], True, {})
    try:
        if episode.error is None:
            await scorer.call_functions(episode, task, episode.messages[-1]["content"])
        await scorer.finish({episode: task})
    finally:
        await scorer.close()
    _report(episode, outcome, [each.title for each in recipe.rewards if each.model])


class _Person:
    def __init__(self, episode: Episode, limits: AgentSettings) -> None:
        self.has_left = False
        self._episode = episode
        self._limits = limits
        self._observations = Observations(limits.max_observation_chars, _NO_SPECIALS)

    async def ask(self, question: Question) -> Turn | Finish:
        episode, turns = self._episode, len(self._episode.turn_ends)
        messages = self._observations.shown(question)
        for tool in question.tools if not turns else ():
            _say(f"tool: {json.dumps(tool.get('function', tool))}")
        is_continued = messages[: len(episode.messages)] == episode.messages
        for message in messages[len(episode.messages) if is_continued else 0 :]:
            _say(f"{message['role']}: {message.get('content', '')}")
        if turns >= self._limits.max_turns:
            return "turns"
        try:
            with OwnThread() as thread:
                text = before_stops(await thread.call(_read_reply), question)
        except EOFError:
            self.has_left = True
            return "turns"
        reading, _ = fitted(_NO_TEMPLATE.read(text, question.tools), question)
        turn = replace(as_turn(reading, _NO_SPECIALS, turns, self._limits.answer_only), index=turns)
        episode.messages = [*messages, turn.message]
        episode.turn_ends.append(turns + 1)
        return turn


def _read_reply() -> str:
    lines = [input("> ")]
    while lines[-1].endswith("\\"):
        lines[-1:] = lines[-1].removesuffix("\\"), input("  ")
    return "\n".join(lines)


def _report(episode: Episode, outcome: Outcome, unasked: list[str]) -> None:
    for turn, reward in sorted(outcome.turn_rewards.items()):
        _say(f"turn {turn + 1}: reward {reward:g}")
    parts = ", ".join(f"{name} {value:g}" for name, value in episode.components.items())
    result = (
        f"reward {episode.reward:g} ({parts})" if episode.reward is not None else f"unscored: {episode.error}"
    )
    _say(f"{result}; finish: {episode.finish}" + "".join(f"; {title} was not asked" for title in unasked))


def _say(text: str) -> None:
    print(printable(text), flush=True)
