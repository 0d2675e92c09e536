"""The shared vocabulary. Read this file first.

A `Task` is one row of data. The policy attempts it several times; each attempt is an `Episode`,
and the attempts made together form a group. An episode is what flows through the whole system:
generators fill in its tokens, rewards its score, and the algorithm its advantages.

An *action* is a token that the policy sampled. Every other token is context and carries no loss.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Tokens = NDArray[np.int32]
Floats = NDArray[np.float32]
Message = dict[str, Any]
Finish = Literal["stop", "length", "turns", "time"]  # all but the first name a limit
AGENT = "agent"  # the component of a reward that comes from the agent or its environment
TURNS = "turns"  # in the `notes` of a guided episode: each turn's `observation` and `action`, as text
FILES, ENVIRONMENT = "files", "environment"  # an episode's artifacts
Identities = NDArray[Any]  # token ids, widened to int64 where there are media: see `identities`
_ID_BITS, _MEDIA_BITS = 21, 42
# What a role's model can compute for an episode.
Output = Literal[
    "logprobs",  # [actions], as are the next three
    "entropies",
    "top_probabilities",
    "values",
    "distributions",  # [actions, vocabulary]: every token's log-probability, so for a few actions only
    "top_tokens",  # [actions, 2, k]: the ids of the role's k likeliest tokens, and their log-probabilities
    "listed_logprobs",  # [actions, k]: of the episode's `listed_tokens`
    "score",  # [episodes], at the transcript's last token
    "head",  # [actions, head's width], just before each action
    "head_after",  # the same, at the action itself
    "hidden",  # [actions, model's width], just before each action
]


@dataclass(frozen=True)
class Media:
    """The content of an image or another medium, which many episodes may show."""

    data: bytes = field(repr=False)

    @cached_property
    def hash(self) -> str:
        return hashlib.blake2b(self.data, digest_size=16).hexdigest()


@dataclass(frozen=True, slots=True)
class MediaSpan:
    """The placeholder tokens from `start` up to `stop`, which stand for that medium."""

    start: int
    stop: int
    media: Media

    def moved(self, by: int) -> "MediaSpan":
        """The same span, shifted by that many tokens."""
        return replace(self, start=self.start + by, stop=self.stop + by)


class Context(NamedTuple):
    """Tokens that a model is given, with the media among them."""

    token_ids: Tokens
    media: Sequence[MediaSpan] = ()

    def up_to(self, end: int) -> "Context":
        """Its first tokens. `end` must not lie within a medium."""
        return Context(self.token_ids[:end], [span for span in self.media if span.start < end])


def identities(token_ids: Tokens, media: Sequence[MediaSpan]) -> Identities:
    """What the token tree and the prefix cache match on: a token's id, and above it its medium's hash."""
    if not media:
        return token_ids
    found = token_ids.astype(np.int64)
    for span in media:
        found[span.start : span.stop] += media_bits(span.media.hash)
    return found


def media_bits(media_hash: str) -> int:
    """What a medium adds to the identity of each of its tokens."""
    return (1 + int(media_hash, 16) % (2**_MEDIA_BITS - 1)) << _ID_BITS


def split_identities(tokens: Identities) -> tuple[Tokens, Identities]:
    """The token ids, and each token's `media_bits` or 0."""
    return ids_of(tokens).astype(np.int32), tokens - ids_of(tokens)


def ids_of(tokens: Identities) -> Identities:
    """The token ids in these identities."""
    return tokens & (2**_ID_BITS - 1)


@dataclass(frozen=True, slots=True)
class Task:
    """One row of the data: a prompt, its answer and its other columns."""

    id: str  # a hash of the row, so it survives shuffling and a change of file format
    prompt: str | list[Message]
    answer: Any
    source: str  # selects the rewards that apply
    row: dict[str, Any]
    origin: str  # "train.jsonl line 7", for messages
    system: str | None = None  # the recipe's system prompt, which also opens what an agent writes itself

    @property
    def messages(self) -> list[Message]:
        if isinstance(self.prompt, str):
            return [{"role": "user", "content": self.prompt}]
        return list(self.prompt)

    @property
    def prefill(self) -> str | None:
        """The start of the reply, if the prompt ends with the assistant's turn."""
        if isinstance(self.prompt, str) or not self.prompt or self.prompt[-1]["role"] != "assistant":
            return None
        return self.prompt[-1].get("content") or ""


@dataclass(frozen=True)
class Reply:
    """One turn as a generator sampled it. The arrays are equally long."""

    token_ids: Tokens
    logprobs: Floats
    versions: NDArray[np.int32]
    finish: Finish
    # Generators decode, since there are many of them and one controller.
    text: str | None = None  # without special tokens or the stop id
    raw_text: str | None = None  # with both
    arrays: dict[str, np.ndarray] = field(default_factory=dict)  # more for each token, such as expert routes
    media: list[MediaSpan] = field(default_factory=list)
    context_arrays: dict[str, np.ndarray] = field(default_factory=dict)  # the same arrays, for its context


@dataclass(frozen=True, slots=True)
class TokenSequence:
    """Tokens in the order that the model saw them. The arrays are equally long and unpadded."""

    token_ids: Tokens
    action_mask: NDArray[np.bool_]
    logprobs: Floats  # the sampler's; 0 on context
    versions: NDArray[np.int32]  # steps that the sampling policy had been trained for; -1 on context
    arrays: dict[str, np.ndarray] = field(default_factory=dict)  # the replies'; 0 where a token has none
    media: list[MediaSpan] = field(default_factory=list)

    @classmethod
    def of_turn(cls, context: Tokens, reply: Reply, media: Sequence[MediaSpan] = ()) -> "TokenSequence":
        """A context followed by its reply. `media` lie in the context."""

        def after_context(filling: float, values: NDArray[Any]) -> NDArray[Any]:
            return np.concatenate([np.full((len(context), *values.shape[1:]), filling, values.dtype), values])

        arrays = {name: after_context(0, values) for name, values in reply.arrays.items()}
        for name, values in reply.context_arrays.items():
            arrays[name][: len(context)] = values[len(values) - len(context) :]
        return cls(
            token_ids=np.concatenate([context, reply.token_ids], dtype=np.int32),
            action_mask=after_context(False, np.ones(len(reply.token_ids), np.bool_)),
            logprobs=after_context(0, reply.logprobs),
            versions=after_context(-1, reply.versions),
            arrays=arrays,
            media=[*media, *(span.moved(len(context)) for span in reply.media)],
        )

    def __len__(self) -> int:
        return len(self.token_ids)

    def before(self, end: int) -> Context:
        """What the model saw before that token."""
        return Context(self.token_ids, self.media).up_to(end)

    @property
    def identities(self) -> Identities:
        return identities(self.token_ids, self.media)

    def followed_by(self, other: "TokenSequence") -> "TokenSequence":
        """Joins two sequences. An array that only one has is padded with zeros."""

        def joined(name: str, like: np.ndarray) -> np.ndarray:
            zeros = [np.zeros((len(each), *like.shape[1:]), like.dtype) for each in (self, other)]
            return np.concatenate([self.arrays.get(name, zeros[0]), other.arrays.get(name, zeros[1])])

        return TokenSequence(
            np.concatenate([self.token_ids, other.token_ids]),
            np.concatenate([self.action_mask, other.action_mask]),
            np.concatenate([self.logprobs, other.logprobs]),
            np.concatenate([self.versions, other.versions]),
            {name: joined(name, like) for name, like in (self.arrays | other.arrays).items()},
            [*self.media, *(span.moved(len(self)) for span in other.media)],
        )


@dataclass(slots=True, eq=False)
class Episode:
    """One attempt at a task: its messages, tokens, reward, and what training works out for it."""

    task: str
    group: int  # no two groups of a run's training share an id
    sample: int  # position in the group
    messages: list[Message] = field(default_factory=list)
    sequences: list[TokenSequence] = field(default_factory=list)
    finish: Finish = "stop"
    source: str = ""  # its task's
    turn_ends: list[int] = field(default_factory=list)  # the number of actions up to each turn's end
    action_limit: int | None = None  # the most that it could have sampled
    inherited: int = 0  # the tokens that a branch took over from another reply; they are context
    counts: dict[str, int] = field(default_factory=dict)  # such as tool_turns, malformed and failed

    # Scoring. An episode whose reward is None stays out of every baseline and loss.
    reward: float | None = None
    components: dict[str, float] = field(default_factory=dict)
    turn_rewards: dict[int, float] = field(default_factory=dict)  # by turn; they are part of `reward`
    line_scores: list[float] | None = None  # for each line of the reply; they are no part of `reward`
    error: str | None = None
    baseline: "Episode | None" = None  # the greedy attempt at this task, which is never trained on

    # For reward models.
    transcript: Tokens | None = None  # the whole conversation; the score is read at its last token
    margin: float = 0.0  # by how much a chosen reply should outscore the rejected one

    # Annotations: one value per action, in order across the sequences.
    old_logprobs: Floats | None = None  # the learner's, before this step's first update
    reference_logprobs: Floats | None = None
    values: Floats | None = None  # the critic's, of the context just before each action
    returns: Floats | None = None  # what the critic should have said
    shaping: Floats | None = None  # rewards that a method adds
    advantages: Floats | None = None
    uncorrected: bool = False  # replayed as if the present policy had sampled it
    notes: dict[str, Any] = field(default_factory=dict)  # what a method passes to its own loss

    # Without a reward, an episode still counts in an evaluation if its reply caused the failure.
    reply_failed: bool = False
    counts_as: float | None = None

    # The fields above can be given by position, so new ones come last.
    turn_roles: dict[int, str] = field(default_factory=dict)  # by turn; the others have the role ""
    artifacts: dict[str, Any] = field(default_factory=dict)  # from its agent, until the rewards have run
    transcript_media: list[MediaSpan] = field(default_factory=list)
    answer: Any = None  # its task's
    side: Literal["chosen", "rejected"] | None = None  # in preference data
    # A teacher's: [actions], or [actions, k] for its likeliest tokens, which are then `listed_tokens`.
    teacher_logprobs: Floats | None = None
    listed_tokens: Tokens | None = None

    def add_turn(self, context: Tokens, reply: Reply, media: Sequence[MediaSpan] = ()) -> None:
        """Record that `reply` was sampled after exactly `context`, which shows these `media`.

        With actions in capitals:

            context a b,        reply C   ->  [a b C]
            context a b C d,    reply E   ->  [a b C d E]           extends, so it is appended
            context a b d E f,  reply G   ->  [a b C d E], [a b d e f G]     history was rewritten
        """
        last = self.sequences[-1] if self.sequences else None
        if last is not None and np.array_equal(identities(context, media)[: len(last)], last.identities):
            later = [span.moved(-len(last)) for span in media if span.start >= len(last)]
            self.sequences[-1] = last.followed_by(TokenSequence.of_turn(context[len(last) :], reply, later))
        else:
            self.sequences.append(TokenSequence.of_turn(context, reply, media))
        self.turn_ends.append(len(reply.token_ids) + (self.turn_ends[-1] if self.turn_ends else 0))
        self.finish = reply.finish

    def add_shaping(self, actions: list[int], rewards: ArrayLike) -> None:
        """Adds dense rewards at those actions."""
        if self.shaping is None:
            self.shaping = np.zeros(self.action_count, np.float32)
        np.add.at(self.shaping, np.array(actions, int), rewards)

    @property
    def roles(self) -> list[str]:
        return [self.turn_roles.get(turn, "") for turn in range(len(self.turn_ends))]

    def reward_of(self, role: str) -> float | None:
        """The reward without what the turns of other roles earned."""
        others = [value for turn, value in self.turn_rewards.items() if self.turn_roles.get(turn, "") != role]
        return None if self.reward is None else self.reward - sum(others)

    @property
    def rewards_by_role(self) -> dict[str, float | None]:
        return {role: self.reward_of(role) for role in self.roles} if self.turn_roles else {"": self.reward}

    @property
    def evaluated_reward(self) -> float | None:
        return self.counts_as if self.reward is None else self.reward

    @property
    def inputs(self) -> list[Identities]:
        """Every run of tokens that a model may be given for this episode."""
        transcripts = [] if self.transcript is None else [identities(self.transcript, self.transcript_media)]
        return [sequence.identities for sequence in self.sequences] + transcripts

    @property
    def action_count(self) -> int:
        return sum(int(np.count_nonzero(sequence.action_mask)) for sequence in self.sequences)

    @property
    def action_ids(self) -> Tokens:
        return np.concatenate([sequence.token_ids[sequence.action_mask] for sequence in self.sequences])

    @property
    def sampler_logprobs(self) -> Floats:
        return np.concatenate([sequence.logprobs[sequence.action_mask] for sequence in self.sequences])

    @property
    def sampler_versions(self) -> NDArray[np.int32]:
        return np.concatenate([sequence.versions[sequence.action_mask] for sequence in self.sequences])

    def action_array(self, name: str) -> np.ndarray:
        """The rows of that per-token array for the actions."""
        return np.concatenate([sequence.arrays[name][sequence.action_mask] for sequence in self.sequences])


def by_group(episodes: list[Episode]) -> list[list[Episode]]:
    """Episodes grouped by their group id, wherever they stand in the list."""
    groups: dict[int, list[Episode]] = {}
    for episode in episodes:
        groups.setdefault(episode.group, []).append(episode)
    return list(groups.values())


def rewards_differ(episodes: list[Episode]) -> bool:
    """Whether some role's reward is not the same in all of these that have one."""
    pairs = {pair for each in episodes if each.reward is not None for pair in each.rewards_by_role.items()}
    return len(pairs) > len(dict(pairs))
