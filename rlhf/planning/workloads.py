"""Reads a recipe's data files into prompts to sample for, and examples to learn from."""

import dataclasses
from dataclasses import dataclass, field

from rlhf.data.chat import Renderer
from rlhf.data.columns import Table, read_training_table
from rlhf.data.examples import ExampleSet, load_examples
from rlhf.data.held_out import HeldOut
from rlhf.data.layouts import Columns, read_tasks
from rlhf.data.prompts import PromptMix, PromptSet, encode_prompts
from rlhf.data.replies import read_demonstrations, reply_columns
from rlhf.data.scored import has_scores, only_scored, score_column
from rlhf.data.transcripts import Transcriber
from rlhf.episode import Task
from rlhf.errors import InputError
from rlhf.generation.interface import Sampling
from rlhf.models.description import ModelDescription
from rlhf.planning.length_limits import LengthLimits
from rlhf.recipe.agent import agent_for
from rlhf.recipe.data import EvalSet, ReadSettings, TemplateSettings
from rlhf.recipe.requirements import SCORED_ROWS, DataSpec
from rlhf.recipe.schema import Recipe
from rlhf.rewards.scorer import Reward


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
    """Reads a recipe's training and evaluation sets."""

    recipe: Recipe
    model: ModelDescription
    renderer: Renderer
    context_length: int | None
    engine: str
    notes: list[str] = field(default_factory=list)  # on how the files were read
    defaults: dict[str, str] = field(default_factory=dict)  # the columns that open keys stand for
    _held_out: dict[str | None, HeldOut] = field(default_factory=dict)  # by part of the mix

    def training_prompts(self) -> Workload:
        """Reads the prompts of a run that samples."""
        sampling, parts = self._sampling(), dict[str | None, PromptSet]()
        for part in list[str | None](self.recipe.data.mix) or [None]:
            table = read_training_table(self.recipe.data, part)
            tasks, columns = self._tasks(table, part)
            parts[part] = self._prompts(table, self._hold_out(part, table, tasks), columns, sampling)
            self._note(table, part)
        return Workload(self._joined(parts), self.recipe.rollout.samples_per_prompt, sampling)

    def training_examples(self) -> ExampleSet:
        """Reads the replies of an offline stage."""
        table = read_training_table(self.recipe.data, None)
        if self._held_out_share:
            spec = self._data_spec(table)
            table, keeps_bad = only_scored(table) if spec.scored else table, spec.scored or spec.verdicts
            tasks = [each.task for each in read_demonstrations(table, self._chats, keeps_bad)[0]]
            self._hold_out(None, table, tasks)
            held = {id(row) for _, row in self._held_out[None].table.rows}
            table = table.with_rows([each for each in table.rows if id(each[1]) not in held])
        examples = self._examples(table)
        self._note(table, None)
        return examples

    def _note(self, table: Table, part: str | None) -> None:
        self.notes.extend(table.notes)
        section = "data" if part is None else f"data.mix.{part}"
        for key, found in table.defaults.items():
            if len(columns := {each for each in found if each}) == 1:
                self.defaults[f"{section}.{key}"] = columns.pop()

    def mixed_texts(self) -> ExampleSet | None:
        """Reads the text of `algorithm.text_mix`, if there is one."""
        if (mix := self.recipe.algorithm.text_mix) is None:
            return None
        settings = ReadSettings(encoding=self.recipe.data.encoding)
        table, renderer = Table.read(mix.path, settings), self.renderer
        if Columns.of(table).prompt is None:
            renderer = Renderer(renderer.tokenizer, TemplateSettings(chat_template=False))
        self.notes.extend(table.notes)
        return self._load(table, settings, DataSpec(num_completions=1), renderer)

    def evaluation(
        self, settings: EvalSet, rewards: list[Reward]
    ) -> tuple[ExampleSet | None, Workload | None]:
        """A held-out set comes from the training data, so that is read first."""
        if settings.held_out:
            tables = {part: each.share(settings.held_out) for part, each in self._held_out.items()}
        else:
            table = Table.read(settings.path or [], settings.with_defaults(self.recipe.data))
            tables = {settings.source: table}
        keys = {"max_new_tokens", "temperature", "top_k", "top_p"}
        stated = settings.model_dump(include=keys, exclude_none=True)
        sampling, examples, parts = dataclasses.replace(self._sampling(), **stated), None, {}
        for source, table in tables.items():
            table = table.with_rows(table.rows[: settings.limit])
            examples, sampled = self._evaluated(table, source, rewards)
            if sampled:
                parts[source] = self._prompts(table, *sampled, sampling)
            self.notes.extend(table.notes)
        if not parts:
            return examples, None
        prompts = self._joined(parts) if settings.held_out else parts[settings.source]
        return examples, Workload(prompts, settings.samples_per_prompt, sampling)

    def _evaluated(
        self, table: Table, source: str | None, rewards: list[Reward]
    ) -> tuple[ExampleSet | None, tuple[list[Task], Columns] | None]:
        """Offline, a set gives a loss if it has replies, and is sampled if a reward applies to it."""
        algorithm = self.recipe.algorithm
        if not algorithm.is_offline:
            return None, self._tasks(table, source)
        can_sample = bool(rewards or self.recipe.agents) and "logprobs" in algorithm.requirements.outputs
        spec = self._data_spec(table)
        lacks_scores = spec.scored and not has_scores(table)
        if can_sample and (len(reply_columns(table)) < spec.num_completions or lacks_scores):
            return None, self._tasks(table, source)
        examples = self._examples(table)
        tasks, columns = examples.tasks, Columns.of(table)
        applies = any(reward.applies_to(task) for reward in rewards for task in tasks)
        if not (can_sample and applies and all(task.prompt for task in tasks)):
            return examples, None
        is_conversation = examples.columns == [columns.prompt]  # whose last turn is the answer
        if spec.scored and (is_conversation or columns.answer in examples.columns):
            return examples, None  # a scored reply may be wrong, so it cannot serve as the answer
        return examples, self._tasks(table, source) if is_conversation else (tasks, columns)

    @property
    def _held_out_share(self) -> float:
        return max((each.held_out or 0 for each in self.recipe.eval.sets.values()), default=0)

    @property
    def _limits(self) -> LengthLimits:
        return LengthLimits(self.recipe, self.engine, self.context_length, self.model.embedding_count)

    @property
    def _chats(self) -> bool:
        return self.renderer.template is not None

    def _hold_out(self, part: str | None, table: Table, tasks: list[Task]) -> list[Task]:
        """Returns the tasks that are left to train on."""
        if self._held_out_share:
            tasks, self._held_out[part] = HeldOut.split(table, tasks, self._held_out_share)
        return tasks

    def _joined(self, parts: dict[str | None, PromptSet]) -> PromptSet | PromptMix:
        mix = self.recipe.data.mix
        return PromptMix({name: (mix[name].weight, parts[name]) for name in mix}) if mix else parts[None]

    def _data_spec(self, table: Table) -> DataSpec:
        """A stage with targets takes them from rewards, or else from pairs, or else from a column."""
        needs, replies = self.recipe.algorithm.requirements, len(reply_columns(table))
        if needs.rewards == "targets" and self.recipe.rewards:
            return dataclasses.replace(needs.data, num_completions=replies)
        if needs.data.verdicts and replies < 2 and Columns.of(table).verdict:
            return dataclasses.replace(needs.data, num_completions=1)
        has_column = needs.rewards == "targets" and replies < 2 and score_column(table)
        return SCORED_ROWS if has_column else needs.data

    def _examples(self, table: Table) -> ExampleSet:
        return self._load(table, self.recipe.data, self._data_spec(table), self.renderer)

    def _load(self, table: Table, settings: ReadSettings, spec: DataSpec, renderer: Renderer) -> ExampleSet:
        transcriber = Transcriber(renderer, self._stop_ids())
        return load_examples(table, settings, spec, transcriber, self._limits.of_examples())

    def _tasks(self, table: Table, source: str | None) -> tuple[list[Task], Columns]:
        agents = self.recipe.agents

        def needs_prompt(source: str) -> bool:
            index = agent_for(agents, source)
            return index is None or agents[index].needs_prompt

        return read_tasks(table, source, needs_prompt, self._chats, can_continue=not agents)

    def _prompts(self, table: Table, tasks: list[Task], columns: Columns, sampling: Sampling) -> PromptSet:
        limits = self._limits.of_prompts(sampling.max_new_tokens + self.recipe.guide_tokens)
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
