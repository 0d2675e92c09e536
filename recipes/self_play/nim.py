"""Nim: two players take 1 or 2 stones in turn, and whoever takes the last wins. A wrong move loses."""

import random

import rlhf

RULES = "Whoever takes the last stone wins. Say 1 or 2 to take that many. Stones left: "
PILES = (4, 5, 7, 8)  # the first player can win each of these


async def play(task: rlhf.Task, policy: rlhf.Policy, rules: str = RULES) -> dict[str, float] | float:
    """In training the policy has both sides. An evaluation sets it against a random player."""
    seed = int(task.row["seed"])
    draw, stones = random.Random(f"{seed} {policy.sample}"), PILES[seed % len(PILES)]
    mover, other = "first", "second"
    while True:
        if policy.is_evaluation and mover == "second":
            taken = draw.randint(1, min(2, stones))
        else:
            turn = await policy.chat([{"role": "user", "content": f"{rules}{stones}"}], role=mover)
            taken = {"1": 1, "2": 2}.get(turn.answer[:1], 0)
        if not 0 < taken < stones:
            winner, loser = (mover, other) if taken == stones else (other, mover)
            return float(winner == "first") if policy.is_evaluation else {winner: 1.0, loser: -1.0}
        stones, mover, other = stones - taken, other, mover
