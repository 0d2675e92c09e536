"""A file's replies as the episodes that an offline stage trains on."""

import dataclasses
import hashlib
from dataclasses import dataclass
from pathlib import Path

from rlhf.data.chat import Renderer
from rlhf.data.columns import Table
from rlhf.data.layouts import SWIFT_REJECTED, Columns
from rlhf.data.limits import Limits
from rlhf.data.messages import is_trained
from rlhf.data.replies import Demonstration, read_demonstrations, read_verdict, reply_columns
from rlhf.data.scored import (
    check_tokenizer,
    holds_saved_episodes,
    only_scored,
    read_score,
    saved_episode,
    score_column,
)
from rlhf.data.transcripts import Transcriber
from rlhf.episode import Episode, Task
from rlhf.errors import InputError
from rlhf.recipe.data import ReadSettings
from rlhf.recipe.requirements import DataSpec


@dataclass(frozen=True, slots=True)
class EncodedRow:
    """One row of offline data, as the episodes that are trained on."""

    task: Task
    episodes: list[Episode]

    def as_group(self, group: int) -> list[Episode]:
        """Copies, since a step writes its annotations on them."""
        return [dataclasses.replace(episode, group=group, components={}) for episode in self.episodes]


@dataclass(frozen=True)
class ExampleSet:
    """A data set of tokenised replies or pairs, for an offline stage."""

    path: Path
    prompt_column: str | None
    columns: list[str]
    rows: list[EncodedRow]
    left_out: dict[str, int]  # by reason
    remark: str = ""

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def tasks(self) -> list[Task]:
        return [row.task for row in self.rows]

    def __str__(self) -> str:
        kind = "pairs" if len(self.rows[0].episodes) == 2 else "replies"
        longest = max(len(tokens) for row in self.rows for each in row.episodes for tokens in each.inputs)
        columns = " and ".join(f"'{column}'" for column in self.columns)
        if self.prompt_column not in (None, *self.columns):
            columns += f", prompt from '{self.prompt_column}'"
        left_out = "".join(f"; {count} left out as {why}" for why, count in self.left_out.items() if count)
        size = f"{len(self)} {kind} of up to {longest} tokens"
        return f"{self.path.name}: {size} from {columns}{left_out}{self.remark}"

    def fingerprint(self) -> str:
        """A hash of the rows, by which a resume notices changed data."""
        digest = hashlib.blake2b(digest_size=16)
        for row in self.rows:
            tokens = b"".join(each.tobytes() for episode in row.episodes for each in episode.inputs)
            digest.update(row.task.id.encode() + tokens)
        return digest.hexdigest()


def load_examples(
    table: Table, settings: ReadSettings, spec: DataSpec, transcriber: Transcriber, limits: Limits
) -> ExampleSet:
    """Reads and tokenises a table's replies, leaving out ties and rows that are too long."""
    table = dataclasses.replace(table, settings=table.settings.with_defaults(settings))
    verdicts = Columns.of(table).verdict if spec.verdicts and spec.num_completions == 1 else None
    if spec.num_completions == 1:  # every turn of the conversation is then imitated
        table = dataclasses.replace(table, names=[each for each in table.names if each not in SWIFT_REJECTED])
    size, table = len(table.rows), only_scored(table) if spec.scored else table
    columns = reply_columns(table)
    if spec.scored and holds_saved_episodes(table):
        rows, left_out = _saved_rows(table, transcriber.renderer), dict[str, int]()
        left_out["episodes that were saved without their tokens"] = len(table.rows) - len(rows)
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
        rows = [_encode(each, group, spec, transcriber, scores) for group, each in enumerate(demonstrations)]
    for row in rows if verdicts else ():
        row.episodes[0].side = (
            "chosen" if read_verdict(row.task.row, row.task.origin, verdicts) else "rejected"
        )
    for row in rows if spec.chances else ():
        if not 0 <= (row.episodes[0].reward or 0) <= 1:
            raise InputError(f"{row.task.origin}: this stage needs scores from 0 to 1. Rescale them.")
    distinct = [row for row in rows if not _is_tie(row.episodes)]
    if not distinct:
        raise InputError(
            f"In every row of {table.path}, chosen and rejected are the same. Check the columns."
        )
    inputs = [[tokens for episode in row.episodes for tokens in episode.inputs] for row in distinct]
    kept = [distinct[index] for index in limits.select([row.task for row in distinct], inputs, "example")]
    left_out |= {"ties": len(rows) - len(distinct), "too long": len(distinct) - len(kept)}
    left_out["unscored"] = size - len(table.rows)
    remark = transcriber.renderer.on_markup(row.task for row in kept)
    read = columns[: spec.num_completions]
    return ExampleSet(table.path, Columns.of(table).prompt, read, kept, left_out, remark)


def _last_reply_only(demonstration: Demonstration) -> Demonstration:
    """A conversation's label is for its last reply."""
    ((*earlier, last),) = demonstration.replies
    context = [each | {"train": False} if each["role"] == "assistant" else each for each in earlier]
    return dataclasses.replace(demonstration, replies=[[*context, last]])


def _saved_rows(table: Table, renderer: Renderer) -> list[EncodedRow]:
    rows, column = [], score_column(table)
    for group, (origin, row) in enumerate(each for each in table.rows if each[1].get("sequences") != []):
        task, episode = saved_episode(row, origin, table.folder(origin), column)
        if group == 0 or origin.endswith(" line 1"):  # each file may come from another run
            check_tokenizer(row, task, episode, renderer)
        rows.append(EncodedRow(task, [dataclasses.replace(episode, group=group)]))
    return rows


def _encode(
    demonstration: Demonstration, group: int, spec: DataSpec, transcriber: Transcriber, scores: str | None
) -> EncodedRow:
    task, episodes = demonstration.task, []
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
        e.sequences and is_trained(t[0]) for e, t in zip(episodes, demonstration.replies, strict=True)
    ):
        first, second = (each.sequences[0].action_mask.argmax() for each in episodes)
        if first != second:
            raise InputError(
                f"{task.origin}: only one side has reasoning, and the template's prompt allows none, so the "
                "sides would follow different prompts. Turn its reasoning on in data.template_kwargs."
            )
    return EncodedRow(task, episodes)


def _is_tie(episodes: list[Episode]) -> bool:
    return len(episodes) == 2 and episodes[0].inputs[-1].tobytes() == episodes[1].inputs[-1].tobytes()
