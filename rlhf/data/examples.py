"""A file's replies as the episodes that an offline stage trains on."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rlhf.data.chat import Renderer
from rlhf.data.columns import Table
from rlhf.data.example_lengths import measure_up_front
from rlhf.data.layouts import SWIFT_REJECTED, Columns
from rlhf.data.limits import Limits
from rlhf.data.messages import is_trained
from rlhf.data.replies import Demonstration, read_demonstrations, read_verdict, reply_columns
from rlhf.data.sampled_rows import fingerprint_of, sample_stride
from rlhf.data.scored import (
    check_tokenizer,
    holds_saved_episodes,
    only_scored,
    read_score,
    saved_episode,
    score_column,
)
from rlhf.data.transcripts import Transcriber
from rlhf.episode import Episode, Identities, Task
from rlhf.errors import InputError
from rlhf.recipe.data import ReadSettings
from rlhf.recipe.requirements import DataSpec

_SAMPLED = "sampled:"  # opens the fingerprint of a set that is tokenised as it is used


class EncodedRow:
    """One row of offline data, as the episodes that are trained on. They may be made when first used."""

    __slots__ = ("_episodes", "task")

    def __init__(self, task: Task, episodes: list[Episode] | Callable[[], list[Episode]]) -> None:
        self.task = task
        self._episodes = episodes

    @property
    def is_encoded(self) -> bool:
        return not callable(self._episodes)

    @property
    def episodes(self) -> list[Episode]:
        if callable(self._episodes):
            self._episodes = self._episodes()
        return self._episodes

    @property
    def inputs(self) -> list[Identities]:
        return [tokens for episode in self.episodes for tokens in episode.inputs]

    def as_group(self, group: int) -> list[Episode]:
        """Copies of its episodes with that group id, since a step writes its annotations on them."""
        return [dataclasses.replace(episode, group=group, components={}) for episode in self.episodes]


@dataclass(frozen=True)
class ExampleSet:
    """A data set of tokenised replies or pairs, for an offline stage."""

    path: Path
    prompt_column: str | None
    columns: list[str]
    rows: list[EncodedRow]
    left_out: dict[str, int]  # by reason
    renderer: Renderer

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def tasks(self) -> list[Task]:
        return [row.task for row in self.rows]

    @property
    def sample(self) -> list[EncodedRow]:
        """Rows spread evenly over the set, for statistics. In a small set, these are all."""
        return self.rows[:: sample_stride(len(self))]

    @property
    def encoded(self) -> list[EncodedRow]:
        """The rows that have been tokenised so far, which include the largest."""
        return [row for row in self.rows if row.is_encoded]

    def __str__(self) -> str:
        kind = "pairs" if len(self.rows[0].episodes) == 2 else "replies"
        encoded = self.encoded
        longest = max(len(tokens) for row in encoded for tokens in row.inputs)
        columns = " and ".join(f"'{column}'" for column in self.columns)
        if self.prompt_column not in (None, *self.columns):
            columns += f", prompt from '{self.prompt_column}'"
        left_out = "".join(f"; {count} left out as {why}" for why, count in self.left_out.items() if count)
        about = "about " if len(encoded) < len(self) else ""
        size = f"{len(self)} {kind} of up to {about}{longest} tokens"
        remark = self.renderer.remark_if_templated(row.task for row in self.sample)
        return f"{self.path.name}: {size} from {columns}{left_out}{remark}"

    def fingerprint(self, like: str = _SAMPLED) -> str:
        """A hash of the rows, by which a resume notices changed data.

        `like` is a stored fingerprint that this one will be compared with. Earlier releases hashed the
        tokens of every row, so a comparison with one of theirs tokenises the whole set.
        """
        if _SAMPLED in like and sample_stride(len(self)) > 1:
            return _SAMPLED + fingerprint_of(map(_with_token_bytes, self.sample), self.tasks, self.renderer)
        return fingerprint_of(map(_with_token_bytes, self.rows), [], self.renderer)


def _with_token_bytes(row: EncodedRow) -> tuple[Task, bytes]:
    return row.task, b"".join(tokens.tobytes() for tokens in row.inputs)


def load_examples(
    table: Table, settings: ReadSettings, spec: DataSpec, transcriber: Transcriber, limits: Limits
) -> ExampleSet:
    """Reads a table's replies as episodes, leaving out ties and rows that are too long."""
    table = dataclasses.replace(table, settings=table.settings.with_defaults(settings))
    verdicts = Columns.of(table).verdict if spec.verdicts and spec.num_completions == 1 else None
    if spec.num_completions == 1:  # every turn of the conversation is then imitated
        table = dataclasses.replace(table, names=[each for each in table.names if each not in SWIFT_REJECTED])
    rows_read = len(table.rows)
    if spec.scored:
        table = only_scored(table)
    columns = reply_columns(table)
    if spec.scored and holds_saved_episodes(table):
        rows = _saved_rows(table, transcriber.renderer)
        left_out = {"episodes that were saved without their tokens": len(table.rows) - len(rows)}
    else:
        demonstrations, left_out = read_demonstrations(
            table, transcriber.renderer.template is not None, spec.scored or spec.verdicts
        )
        if len(columns) < spec.num_completions:
            raise InputError(
                f"{table.path} has no preference pairs. Give it the columns 'chosen' and 'rejected'"
                + (", or 'prompt', 'completion' and a 'label' of true or false." if spec.verdicts else ".")
            )
        if verdicts and columns == [Columns.of(table).prompt]:
            demonstrations = list(map(_last_reply_only, demonstrations))
        scores = score_column(table) if spec.scored else None
        encode = partial(_encode, spec=spec, transcriber=transcriber, scores=scores)
        if scores or verdicts:  # each row's label is checked below
            rows = [EncodedRow(each.task, encode(each, group)) for group, each in enumerate(demonstrations)]
        else:
            rows = _rows_on_demand(demonstrations, encode, transcriber.renderer, limits)
    for row in rows if verdicts else ():
        is_good = read_verdict(row.task.row, row.task.origin, verdicts)
        row.episodes[0].side = "chosen" if is_good else "rejected"
    for row in rows if spec.chances else ():
        if not 0 <= (row.episodes[0].reward or 0) <= 1:
            raise InputError(f"{row.task.origin}: this stage needs scores from 0 to 1. Rescale them.")
    # A row that is not tokenised yet is known to be no tie, and to fit.
    distinct = [row for row in rows if not (row.is_encoded and _is_tie(row.episodes))]
    if not distinct:
        raise InputError(
            f"In every row of {table.path}, chosen and rejected are the same. Check the columns."
        )
    inputs = [row.inputs if row.is_encoded else [] for row in distinct]
    kept = [distinct[index] for index in limits.select([row.task for row in distinct], inputs, "example")]
    left_out |= {"ties": len(rows) - len(distinct), "too long": len(distinct) - len(kept)}
    left_out["unscored"] = rows_read - len(table.rows)
    read = columns[: spec.num_completions]
    return ExampleSet(table.path, Columns.of(table).prompt, read, kept, left_out, transcriber.renderer)


def _rows_on_demand(
    demonstrations: list[Demonstration],
    encode: Callable[[Demonstration, int], list[Episode]],
    renderer: Renderer,
    limits: Limits,
) -> list[EncodedRow]:
    """Tokenises the rows that may have to be left out. In a large set, the others wait for their step."""
    encoded: dict[int, EncodedRow] = {}

    def encode_row(index: int) -> EncodedRow:
        return EncodedRow(demonstrations[index].task, encode(demonstrations[index], index))

    def measure(index: int) -> int:
        encoded[index] = encode_row(index)
        return max(map(len, encoded[index].inputs))

    def encode_later(index: int) -> list[Episode]:
        row = encode_row(index)
        limits.select([row.task], [row.inputs], "example")  # raises if it does not fit after all
        return row.episodes

    closer = None if renderer.template is None else renderer.format.marks.thought.closer
    measure_up_front(demonstrations, measure, limits.tokens, closer)
    return [
        encoded.get(index) or EncodedRow(each.task, partial(encode_later, index))
        for index, each in enumerate(demonstrations)
    ]


def _last_reply_only(demonstration: Demonstration) -> Demonstration:
    """A conversation's label is for its last reply."""
    ((*earlier, last),) = demonstration.replies
    context = [each | {"train": False} if each["role"] == "assistant" else each for each in earlier]
    return dataclasses.replace(demonstration, replies=[[*context, last]])


def _saved_rows(table: Table, renderer: Renderer) -> list[EncodedRow]:
    rows = []
    column = score_column(table)
    for group, (origin, row) in enumerate(each for each in table.rows if each[1].get("sequences") != []):
        task, episode = saved_episode(row, origin, table.folder(origin), column)
        if group == 0 or origin.endswith(" line 1"):  # each file may come from another run
            check_tokenizer(row, task, episode, renderer)
        rows.append(EncodedRow(task, [dataclasses.replace(episode, group=group)]))
    return rows


def _encode(
    demonstration: Demonstration, group: int, spec: DataSpec, transcriber: Transcriber, scores: str | None
) -> list[Episode]:
    task = demonstration.task
    episodes = []
    if demonstration.is_bare_text and transcriber.renderer.template is not None:
        raise InputError(
            f"{task.origin} has no prompt to put in the chat template. "
            "Add one, or set data.chat_template=false to train on plain text."
        )
    for side, turns in enumerate(demonstration.replies[: spec.num_completions]):
        episode = Episode(task.id, group, side, [*task.messages, *turns], margin=demonstration.margin)
        if spec.num_completions == 2:
            episode.reward, episode.side = (-1.0, "rejected") if side else (1.0, "chosen")
        elif scores is not None:
            episode.reward = read_score(task.row, task.origin, scores)
        # Beside a ranking loss, only the chosen reply is imitated.
        if spec.actions and not (spec.transcripts and side):
            transcriber.replay(episode, task, turns)
        if spec.transcripts:
            episode.transcript, episode.transcript_media = transcriber.transcript(task, turns)
        episodes.append(episode)
    if len(episodes) == 2 and all(
        each.sequences and is_trained(reply[0])
        for each, reply in zip(episodes, demonstration.replies, strict=True)
    ):
        first, second = (each.sequences[0].action_mask.argmax() for each in episodes)
        if first != second:
            raise InputError(
                f"{task.origin}: only one side has reasoning, and the template's prompt allows none, so the "
                "sides would follow different prompts. Turn its reasoning on in data.template_kwargs."
            )
    return episodes


def _is_tie(episodes: list[Episode]) -> bool:
    return len(episodes) == 2 and episodes[0].inputs[-1].tobytes() == episodes[1].inputs[-1].tobytes()
