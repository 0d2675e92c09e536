"""What each offline stage takes from a row."""

from dataclasses import dataclass, replace

from rlhf.data.columns import Table
from rlhf.data.replies import reply_columns
from rlhf.data.scored import score_column


@dataclass(frozen=True)
class DataSpec:
    """What an offline stage needs from each row of its data."""

    num_completions: int  # 2 is a chosen and a rejected one
    actions: bool = True
    transcripts: bool = False
    scored: bool = False
    chances: bool = False  # the scores lie between 0 and 1


_SCORED = DataSpec(num_completions=1, scored=True)
_SPECS = {
    "sft": DataSpec(num_completions=1),
    "dpo": DataSpec(num_completions=2),
    "value_model": DataSpec(num_completions=2),
    "reward_model": DataSpec(num_completions=2, actions=False, transcripts=True),
    "hydra_sft": DataSpec(num_completions=2, transcripts=True),
    **dict.fromkeys(("alol", "dqo"), _SCORED),
    **dict.fromkeys(("success_model", "direct_advantage"), replace(_SCORED, chances=True)),
}


def data_spec_of(stage: str, table: Table, has_rewards: bool = False) -> DataSpec:
    """A value model takes its targets from rewards, or else from pairs, or else from a column."""
    if stage == "value_model" and has_rewards:
        return replace(_SPECS[stage], num_completions=len(reply_columns(table)))
    if stage == "value_model" and len(reply_columns(table)) < 2 and score_column(table):
        return _SCORED
    return _SPECS[stage]
