"""The recipe's `data` and `eval` sections."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from rlhf.recipe.section import Count, DataSource, Label, NonNegative, Positive, Section, Text, Whole


class TemplateSettings(Section):
    """The recipe's settings for the chat template."""

    chat_template: Text | bool = "auto"
    """`auto` is the model's template if it has one, or for an earlier stage's `final/` what that stage
    used. Or false for raw text, or a Jinja file."""
    template_kwargs: dict[str, Any] = {}
    """Passed to the template, as in `{enable_thinking: false}`."""


class ReadSettings(Section):
    """The recipe's settings for a data set's split, columns and encoding.

    A set takes all that it lacks from `data`, except `split` and `subset`.
    """

    split: Text | None = None
    """Of a hub or saved data set, or a workbook's sheet. By default `train`, or for evaluation `test`, then
    `validation`."""
    subset: Text | None = None
    """Of a hub data set that has several."""
    image_key: Text | Literal[False] | None = None
    """The column of [images](models.md#images). By default `images` or `image`. false ignores those."""
    encoding: Text | None = None
    """The encoding of text files, as in `cp1251`. By default it is detected."""
    prompt_key: Text | None = None
    """The column of the prompt. By default it is found by name. `a.b.c` is a field inside the column `a`."""
    answer_key: Text | None = None
    """The column of the answer, or in `sft` of the reply. By default it is found by name."""
    source_key: Text | None = None
    """The column that selects rewards and agents. By default `data_source` or `datasource`."""
    chosen_key: Text | None = None
    """The column of the preferred reply. By default `chosen`."""
    rejected_key: Text | None = None
    """The column of the other reply. By default `rejected`."""
    reward_key: Text | None = None
    """The column of a reply's score, in the stages that learn from scores. By default `reward` or `score`."""
    last_turn: Literal["continue", "answer"] | None = None
    """For prompts that end with the assistant: the reply continues that turn, or it is a finished reply,
    which becomes the answer. By default [the file decides](data.md#prompts-that-end-with-the-assistant)."""
    system_prompt: Text | None = None
    """A system message for every conversation that has none of its own."""

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")
        except LookupError:
            raise ValueError(f"'{name}' is no text encoding. Give one such as cp1252 or shift_jis.") from None
        return name

    def with_defaults(self, data: "ReadSettings") -> Self:
        """These settings, with what they leave open taken from `data`."""
        shared = ReadSettings.model_fields.keys() - {"split", "subset"}
        return self.model_copy(
            update={key: getattr(data if getattr(self, key) is None else self, key) for key in shared}
        )


class MixedSet(ReadSettings):
    """The recipe's settings for one of several training sets that are mixed."""

    path: DataSource
    """Anything that `data.train` takes."""
    weight: Positive = 1.0
    """The sets' rows are interleaved in proportion to their weights."""


class DataSettings(TemplateSettings, ReadSettings):
    """The recipe's settings for the training data."""

    train: DataSource | None = None
    """A file, a glob, a saved data set, a hub name, or a list of those. Or `seeds:0..999` for rows that hold
    only a `seed`, or [rows in Python](api.md#objects-in-a-recipe)."""
    mix: dict[Label, MixedSet] = {}
    """Several sets by name, instead of `train`. The name is the source of rows that name none."""
    limit: Count | None = None
    """Use only this many rows, the first, of `train` or of each part of `mix`, held-out rows included."""
    overlong: Literal["error", "drop"] = "error"
    """`drop` leaves out rows that are too long, and counts them. Rows are never cut."""
    shuffle: bool = True
    """A new order for every pass over the data."""

    @model_validator(mode="after")
    def _check_files(self) -> Self:
        if (self.train is None) == (not self.mix):
            raise ValueError("give either 'train', a file, or 'mix', several with weights.")
        if self.mix and (self.split or self.subset):
            raise ValueError("'split' and 'subset' belong to 'train'. Move them into each part of 'mix'.")
        return self


class EvalSet(ReadSettings):
    """The recipe's settings for one evaluation set."""

    path: DataSource | None = None
    """Anything that `data.train` takes."""
    held_out: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Instead of `path`: about this share of the training data, which is then not trained on."""
    source: Text | None = None
    """The source of rows that name none. By default the file's name."""
    limit: Count | None = None
    """Use only this many rows, the first."""
    samples_per_prompt: Count = 1
    """Replies to each prompt."""
    max_new_tokens: Count | None = None
    """By default the rollout's."""
    temperature: NonNegative | None = None
    """By default the rollout's. 0 is greedy."""
    top_k: Count | None = None
    """Sample from only this many of the likeliest tokens."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample from only the likeliest tokens that add up to this probability. Applied after `top_k`."""

    @model_validator(mode="after")
    def _check_rows(self) -> Self:
        if (self.path is None) == (self.held_out is None):
            raise ValueError("give either 'path', a file, or 'held_out', a share of the training data.")
        for key in (*ReadSettings.model_fields, "source") if self.held_out else ():
            if getattr(self, key) is not None:
                raise ValueError(f"held-out rows are read as the training data is. Remove '{key}'.")
        return self


class EvalSettings(Section):
    """The recipe's settings for when and on what a run is evaluated."""

    every: Whole = 10
    """Steps between evaluations. 0 evaluates only before the first step and after the last."""
    before_training: bool = True
    """Whether the starting model is evaluated too, as step 0."""
    sets: dict[Label, EvalSet] = {}
    """The evaluation sets, by the name that their metrics get."""

    @field_validator("sets")
    @classmethod
    def _check_names(cls, sets: dict[str, EvalSet]) -> dict[str, EvalSet]:
        if sets.keys() & {".", ".."}:
            raise ValueError("a set's name is also that of its folder. Give it letters or digits.")
        return sets
