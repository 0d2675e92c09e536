"""Reads a row's tests for the `unit_tests` reward, in the forms of MBPP, HumanEval, APPS and their kin."""

import ast
import contextlib
import json
from dataclasses import dataclass
from typing import Any

from rlhf.data.rows import parse_cell, plain_name
from rlhf.errors import InputError, describe
from rlhf.rewards.failures import RewardFailure

_COLUMNS = ("tests", "test_list", "test", "input_output")
_SETUP_COLUMNS = ("test_imports", "test_setup_code")  # MBPP's


@dataclass(frozen=True)
class Case:
    """A run of the whole program."""

    stdin: str
    stdout: str


@dataclass(frozen=True)
class Calls:
    """Calls of one function, or of that method of a class `Solution`."""

    name: str
    arguments: list[list[Any]]
    results: list[Any]


def read_tests(row: dict[str, Any], answer: Any) -> str | list[Case] | Calls:
    """A row's tests: Python source with asserts, cases on standard input, or calls of one function."""
    row = {plain_name(column): value for column, value in row.items()} | row
    match tests := _unpacked(next((row[column] for column in _COLUMNS if row.get(column)), answer)):
        case {"inputs": [_, *_] as inputs, "outputs": [*outputs]} if len(inputs) == len(outputs):
            if tests.get("fn_name"):
                return _calls(tests["fn_name"], inputs, outputs)
            return [_case_of({"input": a, "output": b}) for a, b in zip(inputs, outputs, strict=True)]
        case [dict(), *_]:
            return [_case_of(case) for case in tests]
        case str() | [str(), *_]:
            parts = [*(_unpacked(row.get(column)) or "" for column in _SETUP_COLUMNS), tests]
            source = "\n".join(part if isinstance(part, str) else "\n".join(part) for part in parts)
            return _runnable(source, row.get("entry_point"))
    raise RewardFailure(f"found no tests. Put them in one of the columns {', '.join(_COLUMNS)}")


def _unpacked(value: Any) -> Any:
    """A CSV cell holds a list as JSON, or as the Python literal that pandas writes."""
    with contextlib.suppress(ValueError, InputError):
        return parse_cell(value, "the row") if isinstance(value, str) else value
    return value


def _calls(name: str, inputs: list[Any], outputs: list[Any]) -> Calls:
    if all(isinstance(each, list) for each in inputs):
        return Calls(name, inputs, outputs)
    try:  # LiveCodeBench gives each argument as a line of JSON
        arguments = [[json.loads(line) for line in each.splitlines()] for each in inputs]
        return Calls(name, arguments, [json.loads(each) for each in outputs])
    except (ValueError, TypeError, AttributeError):
        raise RewardFailure(f"cannot read the inputs of '{name}'. Give each as a list of arguments") from None


def _text(value: Any) -> str:
    return "".join(f"{line}\n" for line in value) if isinstance(value, list) else str(value)


def _case_of(case: Any) -> Case:
    match case:
        case {"input": stdin, "output": stdout} | {"stdin": stdin, "stdout": stdout}:
            if None not in (stdin, stdout):
                return Case(_text(stdin), _text(stdout))
    raise RewardFailure(f"cannot read the case {case!r:.80}. Give it the strings 'input' and 'output'")


def _runnable(tests: str, entry_point: str | None) -> str:
    """Refuses tests that all code would pass, or none."""
    try:
        tree = ast.parse(tests)
    except (SyntaxError, ValueError) as error:
        raise RewardFailure(f"found tests that are not Python ({describe(error)}). Fix the row") from None
    if not any(map(_can_fail, ast.walk(tree))):
        raise RewardFailure(f"found no tests: {tests.strip()!r:.60} asserts nothing")
    uses = {node: {each.id for each in ast.walk(node) if isinstance(each, ast.Name)} for node in tree.body}
    uncalled = {
        node.name: node
        for node in tree.body
        if isinstance(node, ast.FunctionDef | ast.ClassDef)
        and not any(node.name in names for other, names in uses.items() if other is not node)
    }
    if entry_point and "check" in uncalled:
        uncalled["check"].name = "_run_checks"  # the task's own function may be called `check` too
        return f"{ast.unparse(tree)}\n_run_checks({entry_point})"
    if idle := sorted(name for name in uncalled if name == "check" or name.lower().startswith("test")):
        raise RewardFailure(f"found tests that define '{idle[0]}' and never call it. Add the call")
    return tests


def _can_fail(node: ast.AST) -> bool:
    """The word `assert` in a comment or a string checks nothing."""
    if isinstance(node, ast.Call):
        return "assert" in ast.unparse(node.func)
    return isinstance(node, ast.Assert | ast.Raise)
