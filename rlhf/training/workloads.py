"""Reads a recipe's data files into prompts to sample for, and examples to learn from."""

import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path

from rlhf.data.chat import Renderer
from rlhf.data.columns import Table
from rlhf.data.examples import ExampleSet, Needs, load_examples
from rlhf.data.layouts import Columns, read_tasks
from rlhf.data.limits import Limits
from rlhf.data.prompts import PromptMix, PromptSet, encode_prompts
from rlhf.data.replies import reply_columns
from rlhf.data.transcripts import Transcriber
from rlhf.episode import Task
from rlhf.errors import InputError
from rlhf.generation.interface import Sampling
from rlhf.models.description import ModelDescription
from rlhf.recipe.agent import agent_for
from rlhf.recipe.data import EvalSet
from rlhf.recipe.schema import Recipe
from rlhf.rewards.scorer import Reward

_NEEDS = {
    "sft": Needs(sides=1, actions=True, transcripts=False),
    "dpo": Needs(sides=2, actions=True, transcripts=False),
    "value_model": Needs(sides=2, actions=True, transcripts=False),
    "reward_model": Needs(sides=2, actions=False, transcripts=True),
    "hydra_sft": Needs(sides=2, actions=True, transcripts=True),
}


@dataclass(frozen=True)
class Workload:
    """Prompts, and how to sample for them."""

    prompts: PromptSet | PromptMix
    samples_per_prompt: int
    sampling: Sampling

    @property
    def tasks(self) -> list[Task]:
        return [prompt.task for prompt in self.prompts.prompts]


@dataclass(frozen=True)
class DataLoader:
    recipe: Recipe
    model: ModelDescription
    renderer: Renderer
    context_length: int | None

    def training_prompts(self) -> Workload:
        data, sampling = self.recipe.data, self._sampling()

        def read(path: str, source: str | None) -> PromptSet:
            table = Table.read(Path(path))
            return self._prompts(table, *self._tasks(table, source), sampling)

        mix = PromptMix({name: (each.weight, read(each.path, name)) for name, each in data.mix.items()})
        prompts = read(data.train, None) if data.train else mix
        return Workload(prompts, self.recipe.rollout.samples_per_prompt, sampling)

    def training_examples(self) -> ExampleSet:
        return self._examples(Table.read(Path(str(self.recipe.data.train))))

    def evaluation(
        self, settings: EvalSet, rewards: list[Reward]
    ) -> tuple[ExampleSet | None, Workload | None]:
        """Offline, a set gives a loss if it has replies, and is sampled if a reward applies to it."""
        table, data, algorithm = Table.read(Path(settings.path)), self.recipe.data, self.recipe.algorithm
        table, keys = (
            dataclasses.replace(table, rows=table.rows[: settings.limit]),
            (data.prompt_key, data.answer_key),
        )
        can_sample = bool(rewards or self.recipe.agents) and algorithm.name != "value_model"
        examples = None
        if algorithm.is_offline and (
            not can_sample or len(reply_columns(table, *keys)) >= self._needs(table).sides
        ):
            examples = self._examples(table)
            tasks, columns = [row.task for row in examples.rows], Columns.of(table, *keys)
            applies = any(reward.applies_to(task) for reward in rewards for task in tasks)
            if not (can_sample and applies and all(task.prompt for task in tasks)):
                return examples, None
            if examples.columns == [columns.prompt]:  # a conversation, whose last turn is the answer
                tasks, columns = self._tasks(table, settings.source)
        else:
            tasks, columns = self._tasks(table, settings.source)
        stated = settings.model_dump(
            include={"max_new_tokens", "temperature", "top_k", "top_p"}, exclude_none=True
        )
        sampling = dataclasses.replace(self._sampling(), **stated)
        return examples, Workload(
            self._prompts(table, tasks, columns, sampling), settings.samples_per_prompt, sampling
        )

    def _needs(self, table: Table) -> Needs:
        needs, data = _NEEDS[self.recipe.algorithm.name], self.recipe.data
        if self.recipe.algorithm.name == "value_model" and self.recipe.rewards:  # which score any reply
            return dataclasses.replace(
                needs, sides=len(reply_columns(table, data.prompt_key, data.answer_key))
            )
        return needs

    def _examples(self, table: Table) -> ExampleSet:
        limits = [
            (self.context_length, "That is the model's context. Shorten the row"),
            (self.recipe.rollout.max_episode_tokens, "Raise rollout.max_episode_tokens"),
        ]
        transcriber = Transcriber(self.renderer, self._stop_ids())
        return load_examples(table, self.recipe.data, self._needs(table), transcriber, self._tightest(limits))

    def _tasks(self, table: Table, source: str | None) -> tuple[list[Task], Columns]:
        data, agents = self.recipe.data, self.recipe.agents

        def needs_prompt(source: str) -> bool:
            index = agent_for(agents, source)
            return index is None or bool(agents[index].tools) or "{prompt}" in "".join(agents[index].args)

        return read_tasks(table, data.prompt_key, data.answer_key, source, needs_prompt)

    def _prompts(self, table: Table, tasks: list[Task], columns: Columns, sampling: Sampling) -> PromptSet:
        limits = self._prompt_limits(sampling.max_new_tokens)
        return encode_prompts(table.path, tasks, columns, self.renderer, limits)

    def _sampling(self) -> Sampling:
        rollout = self.recipe.rollout
        stop_ids = frozenset() if rollout.ignore_eos else self._stop_ids()
        return Sampling(rollout.max_new_tokens, rollout.temperature, None, 1.0, stop_ids, tuple(rollout.stop))

    def _stop_ids(self) -> frozenset[int]:
        added, size = self.recipe.rollout.stop_token_ids, self.model.vocabulary_size
        if unknown := [token for token in added if token >= size]:
            raise InputError(f"rollout.stop_token_ids: {unknown[0]} is past the model's {size} ids.")
        return self.model.stop_ids | frozenset(added)

    def _prompt_limits(self, max_new_tokens: int) -> Limits:
        rollout = self.recipe.rollout
        limits = [(rollout.max_prompt_tokens, "Raise rollout.max_prompt_tokens")]
        if rollout.max_episode_tokens is not None:
            limits.append((rollout.max_episode_tokens - 1, "Raise rollout.max_episode_tokens"))
        capacities = {
            "The model's context": (self.context_length, "Shorten the prompt, lower max_new_tokens"),
            "The generator's cache": (rollout.cache_tokens, "Raise rollout.cache_tokens"),
        }
        for name, (capacity, fix) in capacities.items():
            if capacity is not None and (rollout.max_episode_tokens or math.inf) > capacity:
                reason = f"{name} holds {capacity} tokens, and max_new_tokens takes {max_new_tokens} of them."
                limits.append((max(capacity - max_new_tokens, 0), f"{reason} {fix}"))
        return self._tightest(limits)

    def _tightest(self, limits: list[tuple[int | None, str]]) -> Limits:
        tokens, reason = min((math.inf if count is None else count, reason) for count, reason in limits)
        return Limits(tokens, reason, self.recipe.data.overlong == "drop", self.model.embedding_count)
