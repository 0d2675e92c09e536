"""Tells whether a model's answer is safe to hand to one of reasoning-gym's scorers."""

import ast
import math
from collections.abc import Callable

_FUNCTIONS = {"sin", "cos", "tan", "cot", "sec", "csc", "asin", "acos", "atan", "log", "ln", "sqrt", "Abs"}
_MAX_BITS = 100_000


def is_inert(answer: str, score: Callable[..., float]) -> bool:
    """Some scorers run the answer as Python, outside any sandbox. Those get only data or a formula."""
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
