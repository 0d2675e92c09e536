"""INSPO (arXiv 2512.01945): a population of system instructions evolves while the weights are trained."""

import math
from statistics import fmean
from typing import Any

import numpy as np
from numpy.random import Generator

from rlhf.algorithms.methods.base import Guide, Method, MethodContext, Step
from rlhf.algorithms.methods.excerpts import dialogue_text
from rlhf.episode import Episode, Task

Member = dict[str, Any]  # its `id`, its `text`, and its `weight`, which is None until it has been used
_FAILURES = 4  # of a step's worst episodes, which the writer is shown
_FAILURE_LENGTH = 600  # in characters
_REQUEST = """An assistant was given this instruction:

{instruction}

These attempts scored badly:

{failures}

Write a better instruction for the assistant. Answer with the instruction alone."""


def chances(population: list[Member], temperature: float) -> np.ndarray:
    """A softmax over the weights. One that has none yet counts as the best, so that it is soon tried."""
    best = max((each["weight"] for each in population if each["weight"] is not None), default=0.0)
    odds = np.exp(
        [0.0 if each["weight"] is None else (each["weight"] - best) / temperature for each in population]
    )
    return odds / odds.sum()


def _ranked(population: list[Member]) -> list[Member]:
    return sorted(population, key=lambda each: math.inf if each["weight"] is None else -each["weight"])


class Inspo(Method):
    """INSPO: each group draws one instruction. Evaluation and the saved model use the best one."""

    name = "inspo"
    is_part_of_model = True

    def __init__(self, context: MethodContext) -> None:
        super().__init__(context)
        assert context.settings.inspo is not None
        self._settings = context.settings.inspo
        self._start()

    def _start(self) -> None:
        seeds = list(dict.fromkeys(self._settings.instructions))
        population = [{"id": n, "text": text, "weight": None} for n, text in enumerate(seeds)]
        self.state = {"seeds": seeds, "population": population, "made": len(seeds), "failures": []}
        self.state["instruction"] = seeds[0]

    def restore(self, files: dict[str, bytes]) -> None:
        """A recipe with other first instructions starts a new population."""
        if set(self.state["seeds"]) != set(self._settings.instructions):
            self._start()

    def guide(self, task: Task, is_evaluation: bool, random: Generator) -> Guide:
        if is_evaluation:
            return Guide(self.state["instruction"])
        population = self.state["population"]
        drawn = population[random.choice(len(population), p=chances(population, self._settings.temperature))]
        return Guide(drawn["text"], notes={self.name: drawn["id"]})

    async def learn_from(self, episodes: list[Episode], step: Step) -> None:
        settings, state = self._settings, self.state
        for member in state["population"]:
            if rewards := [e.reward or 0.0 for e in episodes if e.notes.get(self.name) == member["id"]]:
                earlier = fmean(rewards) if member["weight"] is None else member["weight"]
                member["weight"] = earlier + settings.rate * (fmean(rewards) - earlier)
        worst = sorted(episodes, key=lambda each: each.reward or 0.0)[:_FAILURES]
        state["failures"] = [_failure_text(each) for each in worst] or state["failures"]
        if settings.evolve_every and step.number % settings.evolve_every == 0:
            state["population"] = _ranked(state["population"])[: math.ceil(len(state["population"]) / 2)]
            state["population"] += await self._offspring(step.random)
        state["instruction"] = _ranked(state["population"])[0]["text"]
        for member, chance in zip(
            state["population"], chances(state["population"], settings.temperature), strict=True
        ):
            member["chance"] = step.metrics[f"inspo/chance/{member['id']}"] = float(chance)

    async def _offspring(self, random: Generator) -> list[Member]:
        """The rewrites of one survivor that do at least as well as it, on the same tasks and draws."""
        settings, context, population = self._settings, self.context, self.state["population"]
        parent = population[random.choice(len(population), p=chances(population, settings.temperature))]
        request = _REQUEST.format(instruction=parent["text"], failures="\n\n".join(self.state["failures"]))
        written = [
            (each or "").strip() for each in await context.write([request] * settings.proposals, random)
        ]
        texts = [e for e in dict.fromkeys(written) if e and e not in [each["text"] for each in population]]
        tasks = random.permutation(len(context.tasks))[: settings.test_tasks].tolist()
        seed = int(random.integers(2**63))
        scores = {}
        for text in [parent["text"], *texts] if texts else ():
            played = await context.play(tasks, Guide(text), np.random.default_rng(seed))
            rewards = [each.evaluated_reward for each in played if each.evaluated_reward is not None]
            scores[text] = fmean(rewards) if rewards else math.nan
        admitted = sorted((e for e in texts if scores[e] >= scores[parent["text"]]), key=lambda e: -scores[e])
        admitted = admitted[: max(settings.max_population - len(population), 0)]
        first = self.state["made"]
        self.state["made"] += len(admitted)
        return [{"id": n, "text": text, "weight": parent["weight"]} for n, text in enumerate(admitted, first)]


def _failure_text(episode: Episode) -> str:
    return f"{dialogue_text(episode)[-_FAILURE_LENGTH:]}\nScore: {episode.reward:g}"
