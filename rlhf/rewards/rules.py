"""The rules that need only the standard library: exact match, regex and length. Each gives 1 or 0."""

import math
import re
from collections.abc import Callable
from typing import Any

from rlhf.errors import InputError
from rlhf.recipe.rewards import LengthRewardSettings
from rlhf.rewards.failures import RewardFailure

_WORKED = re.compile(r"(?:^|\n)#### (-?[\d,.]+)\s*\Z")


def bare_answer(answer: Any) -> Any:
    """The number that ends a worked GSM8K solution, as verl prepares it: "...\\n#### 1,250" gives "1250"."""
    found = _WORKED.search(answer) if isinstance(answer, str) else None
    return found[1].replace(",", "") if found else answer


def exact_match(response: str, answer: Any) -> bool:
    """Whether the reply is the row's answer, or any in a list of them."""
    stated = answer if isinstance(answer, list) else [answer]
    # pandas may have turned 7 into 7.0.
    whole = [int(one) for one in stated if isinstance(one, float) and one.is_integer()]
    return response.strip() in [str(one).strip() for one in (*stated, *map(bare_answer, stated), *whole)]


def regex_rule(pattern: str, raw: bool, title: str) -> Callable[..., bool]:
    """Makes a reward function that searches the reply for a pattern."""
    try:
        search = re.compile(pattern).search
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(
            f"The reward '{title}' has a regex that does not compile: {error}. Fix it."
        ) from None
    if raw:
        return lambda prefill, raw_response: search(prefill + raw_response) is not None
    return lambda response: search(response) is not None


def length_rule(bounds: LengthRewardSettings) -> Callable[..., bool]:
    """Makes a reward function that checks the reply's length."""

    def fits(length: int | None) -> bool:
        if length is None:
            raise RewardFailure("counts tokens, and this episode has none. Use 'unit: words'")
        return bounds.min <= length <= (math.inf if bounds.max is None else bounds.max)

    if bounds.unit == "tokens":
        return lambda response_tokens: fits(response_tokens)
    return lambda response: fits(len(response.split() if bounds.unit == "words" else response))
