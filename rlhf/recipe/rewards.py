"""An entry of the recipe's `rewards`."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import parse_qs, urlsplit

from pydantic import Field, ValidationInfo, field_validator, model_validator

from rlhf.recipe.agent import SandboxSettings
from rlhf.recipe.models import Placement
from rlhf.recipe.section import Code, Count, Label, Positive, Section, Text, Whole
from rlhf.recipe.variables import FILLED_IN, variables_in
from rlhf.user_code import check_reference, name_of

_KINDS = ("name", "function", "factory", "model", "judge", "url", "regex", "json_schema", "length")
_SERVERS = ("judge", "url")
_SECRET_NAME = re.compile(
    r"(?i)(.*[_-])?((api|access|secret|subscription)[_-]?key|token|secret|password|authorization)|key"
)
_KINDS_OF_KEY = {
    **dict.fromkeys(("timeout_seconds", "workers"), tuple(kind for kind in _KINDS if kind != "model")),
    **dict.fromkeys(("label", "reads", "placement", "revision", "trust_remote_code"), ("model",)),
    **dict.fromkeys(("prompt", "scale", "rank"), ("judge",)),
    "options": ("function", "factory", "judge"),
    "written_for": ("function", "factory"),
    "api_key_env": _SERVERS,
    "raw": ("regex",),
}


def check_server_url(url: str | None, info: ValidationInfo) -> str | None:
    """Validates the address of a server."""
    if url is not None and not variables_in(url):
        parts = urlsplit(url)
        has_secret = "@" in parts.netloc or any(map(_SECRET_NAME.fullmatch, parse_qs(parts.query)))
        if has_secret and info.context != FILLED_IN:
            raise ValueError(
                "a password or key here would be saved with the run. Use 'api_key_env', or ${env:NAME}."
            )
        if re.search(r",\s*https?://", url):
            raise ValueError("give one address. Put several servers behind a load balancer.")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("should have the form http://HOST:PORT/PATH, or https://.")
    return url


def check_key_variable(name: str | None) -> str | None:
    """Validates an `api_key_env`."""
    # Strict, and the value is not repeated, since it may be the key itself.
    if name is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
        raise ValueError("should be a variable's name in capitals, as in JUDGE_KEY, and not the key.")
    return name


class LengthRewardSettings(Section):
    """The range of lengths that the `length` reward scores 1."""

    min: Whole = 0
    """The shortest reply that scores 1."""
    max: Whole | None = None
    """The longest reply that scores 1."""
    unit: Literal["tokens", "words", "characters"] = "tokens"
    """Tokens are all that the policy sampled in the episode. Words and characters are its last reply's."""

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if not self.min and self.max is None:
            raise ValueError("give 'min', 'max' or both.")
        if self.max is not None and self.min > self.max:
            raise ValueError("'min' is above 'max', so no reply would fit. Swap them.")
        return self


class RewardSettings(Section):
    """The recipe's settings for one reward.

    Each entry gives one of `name`, `function`, `factory`, `model`, `url`, `judge`, `regex`, `json_schema` and
    `length`. See [Rewards](rewards.md).
    """

    name: Literal["math", "exact_match", "unit_tests"] | None = None
    """A built-in rule that checks the reply against the row's answer or
    [tests](sandbox.md#the-unit_tests-reward)."""
    function: Code | None = None
    """`FILE.py:FUNCTION` or `MODULE:FUNCTION`, written for rlhf, verl, TRL or OpenRLHF."""
    factory: Code | None = None
    """A function or a class, named likewise, that is called with `options` and returns the function."""
    model: Text | None = None
    """The hub name or folder of a [reward model](rewards.md#reward-models)."""
    url: Text | None = None
    """A server that speaks OpenRLHF's reward protocol. With `judge`, the base of an OpenAI-compatible API."""
    judge: Text | None = None
    """The name of the model at `url` that grades each reply, as `prompt` tells it to."""
    regex: Text | None = None
    """A Python regular expression. The reward is 1 if it is found in the reply, otherwise 0."""
    json_schema: dict[str, Any] | Text | None = None
    """A JSON Schema, or the file of one. The reward is 1 if the reply is JSON that fits it, otherwise 0."""
    length: LengthRewardSettings | None = None
    """The reward is 1 if the reply's length is within these bounds, otherwise 0."""

    id: Label | None = None
    """Its label in metrics and episodes. By default, the rule's, function's or model's name, or the kind."""
    weight: float = 1.0
    """Its factor in the episode's reward, which is the sum of the entries that apply."""
    sources: Annotated[list[Text], Field(min_length=1)] | None = None
    """The data sources that it applies to. By default, all."""
    timeout_seconds: Positive = 30
    """For one call or request. Time spent waiting for a worker does not count."""
    workers: Count | None = None
    """Calls at once. By default, 1 process for a rule or function, and 16 requests to a server. Raise it
    for a function that waits on a network."""

    options: dict[str, Any] = {}
    """Keyword arguments for a factory, or for a function, as verl's `reward_kwargs`. For a judge, fields of
    the request."""
    written_for: Literal["rlhf", "verl", "trl", "openrlhf"] | None = None
    """Whose way of calling a function to use. By default, its signature decides."""
    prompt: Text | None = None
    """What a judge is asked. `{response}`, `{prompt}`, `{answer}` and `{COLUMN}` are filled in."""
    scale: Annotated[list[float], Field(min_length=2, max_length=2)] = [0, 10]
    """A judge's lowest and highest score. They become rewards of 0 and 1."""
    rank: bool = False
    """Has a judge order a group's replies, all in one request, where it would score each alone."""
    api_key_env: Text | None = None
    """The name of the environment variable that holds the server's key, which is sent as a bearer token."""
    raw: bool = False
    """Shows a regex the template's prefill and the reply's special tokens too."""
    sandbox: SandboxSettings = SandboxSettings()
    """Where `unit_tests` runs the reply's code: see [Sandbox](sandbox.md)."""
    label: Text | None = None
    """For a model with several outputs: the one whose probability is the reward."""
    reads: Literal["conversation", "response"] = "conversation"
    """`response` shows a model without a chat template only the reply."""
    placement: Placement = "auto"
    """Whether a model shares the policy's backbone: see [Roles](pipeline.md#where-the-roles-live)."""
    revision: Text | None = None
    """A model's branch, tag or commit on the hub. By default, `main`."""
    trust_remote_code: bool = False
    """Lets a model run the code that comes with it."""

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str | None, info: ValidationInfo) -> str | None:
        return check_server_url(url, info)

    @field_validator("api_key_env")
    @classmethod
    def _check_variable(cls, name: str | None) -> str | None:
        return check_key_variable(name)

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if self.judge and not (self.url and self.prompt):
            raise ValueError("a judge needs the 'url' of its server, and a 'prompt' with {response} in it.")
        if sum(getattr(self, kind) is not None for kind in _KINDS if kind != "judge") != 1:
            raise ValueError(f"give one of {', '.join(map(repr, _KINDS))}, as in 'name: math'.")
        unused = (key for key, kinds in _KINDS_OF_KEY.items() if self.kind not in kinds)
        self.refuse_changed(*unused, because="on this kind of reward")
        if self.name != "unit_tests" and self.sandbox != SandboxSettings():
            raise ValueError("'sandbox' is only for 'name: unit_tests'. Remove it.")
        self.refuse_changed(*["scale"] * self.rank, because="on a judge that ranks")
        if self.scale[0] >= self.scale[1]:
            raise ValueError("'scale' should be [LOWEST, HIGHEST].")
        check_reference(self.code, what="FUNCTION")
        return self

    @property
    def code(self) -> str | None:
        return self.function or self.factory

    @property
    def kind(self) -> str:
        return next(kind for kind in _KINDS if getattr(self, kind) is not None)

    @property
    def is_plain_rule(self) -> bool:
        """It gives 1 or 0 from the reply alone, and depends on nothing that could fail."""
        return self.name in ("math", "exact_match") or self.kind in ("regex", "json_schema", "length")

    @property
    def max_concurrent(self) -> int:
        return self.workers or (16 if self.url else 1)

    @property
    def title(self) -> str:
        if self.model is not None:
            return self.id or re.sub(r"[^\w.-]", "_", Path(self.model.removesuffix("/final")).name)
        return (
            self.id or self.name or name_of(self.code or self.kind).removeprefix("get_" * bool(self.factory))
        )
