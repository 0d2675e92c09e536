"""The environment for reasoning-gym, which hands its scorers only answers that are safe to evaluate."""

import ast
import copy
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from rlhf.agents.suites.shared import OwnRandom, Step, after_reasoning, try_once
from rlhf.errors import InputError, suggest
from rlhf.user_code import import_extra

_ASK_FOR_ANSWER = "Give your final answer between <answer> and </answer>."
_FUNCTIONS = {"sin", "cos", "tan", "cot", "sec", "csc", "asin", "acos", "atan", "log", "ln", "sqrt", "Abs"}
_MAX_BITS = 100_000


class ReasoningGym:
    """One question and one answer, which the library scores."""

    def __init__(self, dataset: str, **config: Any) -> None:
        self._library, self._name, self._config = import_extra("reasoning_gym"), dataset, config
        if dataset not in (known := self._library.factory.DATASETS):
            raise InputError(f"reasoning-gym has no data set '{dataset}'. {suggest(dataset, known)}")
        if config.keys() & {"seed", "size"}:
            raise InputError("The rows of data give the seeds. Remove 'seed' and 'size' from agent.options.")
        try_once(self.reset, f"reasoning-gym's '{dataset}'", config)

    def reset(self, seed: int) -> str:
        """Generates the seed's problem."""
        with OwnRandom(seed).in_use():
            config = copy.deepcopy(self._config)
            self._dataset = self._library.create_dataset(self._name, seed=seed, size=1, **config)
            self._entry = self._dataset[0]
        return f"{self._entry['question'].strip()}\n\n{_ASK_FOR_ANSWER}"

    def step(self, action: str) -> Step:
        """Scores the answer, which ends the episode."""
        answer = self._library.utils.extract_answer(after_reasoning(action))
        score = self._dataset.score_answer
        with suppress(Exception):  # the scorers raise on answers that they cannot read
            if answer is not None and is_inert(answer, score):
                return "", float(score(answer, self._entry)), True, False, {}
        return "", 0.0, True, False, {"malformed": True}


def is_inert(answer: str, score: Callable[..., float]) -> bool:
    """Whether the answer is safe. Some scorers run it as Python, and get only data or formulas."""
    names = set(score.__code__.co_names)
    as_formula = bool(names & {"parse_expr", "sympify"})
    if not as_formula and "eval" not in names:
        return True
    try:
        tree = ast.parse(answer, mode="eval").body
    except SyntaxError:
        return not as_formula  # eval fails on it too, but sympy reads more than Python
    if as_formula:
        return _bits(tree) <= _MAX_BITS
    data = (ast.Constant, ast.List, ast.Tuple, ast.Name, ast.Load, ast.UnaryOp, ast.USub)
    return all(isinstance(node, data) for node in ast.walk(tree))


def _bits(node: ast.expr) -> float:
    """Bounds the numbers in a formula, since 9**9**9 would hang the process. Infinite for other code."""
    match node:
        case ast.Constant(value=int() | float() as value):
            return math.log2(max(value, 2))
        case ast.Name():
            return 1
        case ast.UnaryOp(op=ast.UAdd() | ast.USub()):
            return _bits(node.operand)
        case ast.BinOp(op=ast.Add() | ast.Sub() | ast.Mult() | ast.Div()):
            return _bits(node.left) + _bits(node.right)
        case ast.BinOp(op=ast.Pow()):
            return _bits(node.left) * 2 ** min(_bits(node.right), 64)
        case ast.Call(func=ast.Name(id="exp"), args=[argument], keywords=[]):
            return 2 ** min(_bits(argument), 64)
        case ast.Call(func=ast.Name(id=name), args=[argument], keywords=[]) if name in _FUNCTIONS:
            return _bits(argument)
    return math.inf
