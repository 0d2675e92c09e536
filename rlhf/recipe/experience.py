"""The recipe's `experience` and `writer` sections."""

from typing import Annotated, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from rlhf.recipe.rewards import check_key_variable, check_server_url
from rlhf.recipe.section import Count, Positive, Section, Share, Text

_USUAL_COUNT = {"rememberer": 2, "memento": 8, "reme": 5}


class ExperienceSettings(Section):
    """The recipe's settings for a store of earlier episodes, from which advice is added to prompts."""

    name: Literal["rememberer", "memento", "reme"]
    """What is written, retrieved, updated and pruned: see [the presets](experience.md#presets)."""
    embedder: Text = "sentence-transformers/all-MiniLM-L6-v2"
    """The hub name or folder of the model that says how similar two texts are. It runs in the
    controller, on the CPU."""
    retrieve: Count | None = None
    """How many are shown: by default 2 states, 8 cases or 5 lessons."""
    retriever: Literal["similarity", "learned", "random"] = "similarity"
    """Ranks by `similarity`, or in `memento` by a `learned` scorer. `random` is a control for experiments."""
    max_tokens: Count = 512
    """The most tokens of advice before one turn. Every prompt must leave this much room."""
    success_above: float = 0.5
    """An episode is a success if its reward is above this."""
    gamma: Share = 1.0
    """For `rememberer`: the discount per turn."""
    lookahead: Count | None = None
    """For `rememberer`: the turns of reward in a target, before the stored value. null is all."""
    max_states: Annotated[int, Field(ge=2)] = 500
    """For `rememberer`: the most states in the store."""
    max_actions: Count = 20
    """For `rememberer`: the most actions of one state."""
    retrain_every: Count = 10
    """For a `learned` retriever: the steps between its trainings."""

    @model_validator(mode="after")
    def _check_keys_in_use(self) -> Self:
        if self.name != "rememberer":
            self.refuse_changed("gamma", "lookahead", "max_states", "max_actions", because=f"in {self.name}")
        if self.retriever != "learned":
            self.refuse_changed("retrain_every", because="unless the retriever is learned")
        elif self.name != "memento":
            raise ValueError("only memento learns a retriever. Remove 'retriever'.")
        return self

    @property
    def count(self) -> int:
        return self.retrieve or _USUAL_COUNT[self.name]


class WriterSettings(Section):
    """The recipe's settings for the model that writes lessons and instructions."""

    url: Text | None = None
    """The base of an OpenAI-compatible API."""
    model: Text | None = None
    """The name of the model there."""
    api_key_env: Text | None = None
    """The name of the environment variable that holds the server's key."""
    max_new_tokens: Count = 128
    """For one text."""
    timeout_seconds: Positive = 120
    """For one request to the server."""

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str | None, info: ValidationInfo) -> str | None:
        return check_server_url(url, info)

    @field_validator("api_key_env")
    @classmethod
    def _check_variable(cls, name: str | None) -> str | None:
        return check_key_variable(name)

    @model_validator(mode="after")
    def _check_server(self) -> Self:
        if bool(self.url) != bool(self.model):
            raise ValueError("a server needs both 'url' and 'model'.")
        if not self.url:
            self.refuse_changed("api_key_env", "timeout_seconds", because="without a 'url'")
        return self
