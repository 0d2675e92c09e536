"""What each framework passes to a reward function, and how a signature shows which one it is for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from rlhf.episode import ENVIRONMENT, FILES
from rlhf.images import images_in, read_image
from rlhf.rewards.arguments import BecomesEnvironment, BecomesImage, BecomesList, PromptOrChat, TextOrChat
from rlhf.rewards.attempt import Attempt
from rlhf.rewards.rules import bare_answer

Values = dict[str, Callable[[Attempt], Any]]


@dataclass(frozen=True, eq=False)
class Convention:
    """One framework's way of calling a reward function."""

    given: Values  # these win over a column of the same name, and all go to **kwargs
    unit: Literal["episode", "list of one", "group"]
    passes_columns: bool


def _ground_truth(attempt: Attempt) -> Any:
    stated = attempt.task.row.get("reward_model")
    truth = stated.get("ground_truth") if isinstance(stated, dict) else None
    return bare_answer(attempt.task.answer) if truth is None else truth


def _extra_info(attempt: Attempt) -> Any:
    info = attempt.task.row.get("extra_info") or {}
    turns = 2 * max(len(attempt.episode.turn_ends), 1)  # verl counts both sides
    return info | {"num_turns": turns, "rollout_reward_scores": {}} if isinstance(info, dict) else info


def _is_chat(attempt: Attempt) -> bool:
    return not isinstance(attempt.task.prompt, str)


def _completion(attempt: Attempt) -> Any:
    """`system` and `history` turn a text prompt into messages, but the function was written for text."""
    row = attempt.task.row
    has_messages = any(isinstance(each, list) and each and isinstance(each[0], dict) for each in row.values())
    was_text = (row.get("system") or row.get("history")) and not has_messages
    return attempt.turns if _is_chat(attempt) and not was_text else TextOrChat(attempt.response)


_OURS: Values = {
    "response": lambda each: each.response,
    "raw_response": lambda each: each.raw_response,
    "prompt": lambda each: each.task.prompt,
    "answer": lambda each: each.task.answer,
    "finish": lambda each: each.episode.finish,
    "row": lambda each: each.task.row,
}
_VERL: Values = {
    "data_source": lambda each: each.task.source,
    "solution_str": lambda each: each.response,
    "ground_truth": _ground_truth,
    "extra_info": _extra_info,
}
_TRL: Values = {
    "prompts": lambda each: each.task.prompt if _is_chat(each) else PromptOrChat(each.task.prompt),
    "completions": _completion,
    "completion_ids": lambda each: None if (ids := each.token_ids) is None else BecomesList(ids),
}
_OPENRLHF: Values = {
    "queries": lambda each: each.whole_text,
    "prompts": lambda each: each.templated_prompt,
    "labels": lambda each: "" if each.task.answer is None else each.task.answer,
}
# Any function may have these, but only by naming them, since some are costly.
ON_REQUEST: Values = {
    "raw_response": _OURS["raw_response"],
    "prefill": lambda each: each.run.prefill + (each.task.prefill or "").removeprefix(each.run.prefill),
    "response_tokens": lambda each: None if (ids := each.token_ids) is None else len(ids),
    "response_reasoning": lambda each: each.reading[0],
    "response_answer": lambda each: each.reading[1],
    "episode": lambda each: each.episode,
    "agent_files": lambda each: each.episode.artifacts.get(FILES, {}),
    "environments": lambda each: (
        (state := each.episode.artifacts.get(ENVIRONMENT)) and BecomesEnvironment(*state)
    ),
    "images": lambda each: [BecomesImage(read_image(one)[0]) for one in images_in(each.episode.messages)],
}
# For a required parameter that is no column of the row.
STAND_INS = _OURS | _VERL | {"solution": _OURS["answer"]}
ANSWER_NAMES = ("answer", "solution", "ground_truth")

OURS = Convention(_OURS, "episode", passes_columns=True)
RANKING = Convention(_OURS, "group", passes_columns=True)
VERL = Convention(_VERL, "episode", passes_columns=False)
VERL_BATCH = Convention({f"{name}s": value for name, value in _VERL.items()}, "group", passes_columns=False)
TRL = Convention(_TRL, "group", passes_columns=True)
OPENRLHF = Convention(_OPENRLHF, "list of one", passes_columns=False)


def recognise(names: list[str], function_name: str, written_for: str | None) -> Convention:
    """The convention that a function is written for. `names` are its parameters, in order."""
    if written_for in (None, "verl") and "solution_strs" in names:
        return VERL_BATCH
    if written_for is not None:
        return {"rlhf": OURS, "verl": VERL, "trl": TRL, "openrlhf": OPENRLHF}[written_for]
    if {"response", "finish", "episode"} & {*names} and not {"completions", "solution_str"} & {*names}:
        return OURS
    if {"completions", "completion_ids", "environments"} & {*names}:
        return TRL
    if names[:1] == ["queries"] or names[1:2] == ["prompts"]:
        return OPENRLHF
    if "prompts" in names:
        return TRL
    # verl's scorers call the reply model_output, predict_str or completion too.
    looks_like_verl = len(names) > 1 and (function_name == "compute_score" or "ground_truth" in names[1:3])
    is_ours = bool(names) and names[0] in _OURS | ON_REQUEST
    return VERL if "solution_str" in names or (looks_like_verl and not is_ours) else OURS


def positional_order(convention: Convention, names: list[str], required: list[str]) -> list[str]:
    """What the convention passes by position to a function with these parameters."""
    order = list(convention.given)
    if convention is not VERL:
        return order if convention is OPENRLHF else []
    if "solution_str" in names and all(name in _VERL | ON_REQUEST for name in required):
        return []
    # verl's scorers for one data set take no data_source, which moves the others up by one.
    shifts = [order.index(name) - place for place, name in enumerate(names[:4]) if name in order]
    has_no_source = shifts[0] == 1 if shifts else 2 in (len(names), len(required))
    return order[1:3] if has_no_source else order
