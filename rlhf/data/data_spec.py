"""What each offline stage takes from a row."""

from dataclasses import dataclass, replace

from rlhf.data.columns import Table
from rlhf.data.replies import reply_columns
from rlhf.data.scored import score_column


@dataclass(frozen=True)
class Needs:
    sides: int  # replies; 2 is a chosen and a rejected one
    actions: bool = True
    transcripts: bool = False
    scored: bool = False
    chances: bool = False  # the scores lie between 0 and 1


_SCORED = Needs(sides=1, scored=True)
_NEEDS = {
    "sft": Needs(sides=1),
    "dpo": Needs(sides=2),
    "value_model": Needs(sides=2),
    "reward_model": Needs(sides=2, actions=False, transcripts=True),
    "hydra_sft": Needs(sides=2, transcripts=True),
    **dict.fromkeys(("alol", "dqo"), _SCORED),
    **dict.fromkeys(("success_model", "direct_advantage"), replace(_SCORED, chances=True)),
}


def needs_of(stage: str, table: Table, has_rewards: bool = False) -> Needs:
    """A value model takes its targets from rewards, or else from pairs, or else from a column."""
    if stage == "value_model" and has_rewards:
        return replace(_NEEDS[stage], sides=len(reply_columns(table)))
    if stage == "value_model" and len(reply_columns(table)) < 2 and score_column(table):
        return _SCORED
    return _NEEDS[stage]
