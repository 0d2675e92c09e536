"""The `unit_tests` reward: 1 if the response's code passes all of the row's tests, otherwise 0."""

import ast
import contextlib
import json
import re
import secrets
import textwrap
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from rlhf.data.rows import plain_name
from rlhf.errors import InputError, Unavailable, describe
from rlhf.recipe.agent import SandboxSettings
from rlhf.recipe.rewards import RewardSettings
from rlhf.rewards.failures import PassingFailure, RewardFailure
from rlhf.sandbox import runner

_COLUMNS = ("tests", "test_list", "test")
_SETUP_COLUMNS = ("test_imports", "test_setup_code")  # MBPP's
_SPARE_SECONDS = 3
_BLOCK = re.compile(r"^ *(`{3,})[^`\n]*\n(.*?)(?:\1`*[ \t\r]*$|\Z)", re.DOTALL | re.MULTILINE)

# An exit status proves nothing, since the code can exit with 0. Only reaching the last line prints the
# token, and it is stored backwards so that printing this source does not.
_HARNESS = """\
import os, sys, types
def run(code, tests, token, write=os.write, leave=os._exit, exec=exec):
    code, tests = compile(code, "solution.py", "exec"), compile(tests, "tests.py", "exec")
    module = sys.modules["solution"] = types.ModuleType("solution")
    names = vars(module)
    exec(code, names)
    names["__name__"] = "__main__"
    exec(tests, names)
    write(1, token[::-1])
    leave(0)
run({code!r}, {tests!r}, {token!r})
"""


@dataclass(frozen=True)
class _Case:
    stdin: str
    stdout: str


def make_reward(settings: RewardSettings) -> Callable[..., Awaitable[float]]:
    sandbox = settings.sandbox
    if settings.timeout_seconds < sandbox.seconds + _SPARE_SECONDS:
        raise InputError(
            f"The reward '{settings.title}' would time out before its sandbox does, and leave an endless "
            f"loop unscored. Raise its 'timeout_seconds' to at least {sandbox.seconds + _SPARE_SECONDS:g}."
        )
    runner.check(sandbox)

    async def score(response: str, row: dict[str, Any], answer: Any = None) -> float:
        tests, code = _tests_of(row, answer), _code_of(response)
        try:
            if isinstance(tests, str):
                return float(await _passes_asserts(sandbox, code, tests))
            return float(await _passes_cases(sandbox, code, tests))
        except Unavailable as error:
            raise PassingFailure(f"could not run the code: {error}") from None

    return score


async def _passes_asserts(sandbox: SandboxSettings, code: str, tests: str) -> bool:
    token = secrets.token_hex(16)
    result = await runner.run(sandbox, _HARNESS.format(code=code, tests=tests, token=token[::-1].encode()))
    return result.status == 0 and token in result.stdout


async def _passes_cases(sandbox: SandboxSettings, code: str, cases: list[_Case]) -> bool:
    if any(len(case.stdout.encode()) >= sandbox.output_kib << 10 for case in cases):
        raise RewardFailure("expects more output than the sandbox allows. Raise 'sandbox.output_kib'")
    for case in cases:
        result = await runner.run(sandbox, code, case.stdin)
        if result.status != 0 or _lines(result.stdout) != _lines(case.stdout):
            return False
    return True


def _lines(output: str) -> list[str]:
    return [line.rstrip() for line in output.rstrip().splitlines()]


def _code_of(response: str) -> str:
    blocks = _BLOCK.findall(response)
    return textwrap.dedent(blocks[-1][1] if blocks else response)


def _tests_of(row: dict[str, Any], answer: Any) -> str | list[_Case]:
    row = {plain_name(column): value for column, value in row.items()} | row
    match tests := _unpacked(next((row[column] for column in _COLUMNS if row.get(column)), answer)):
        case {"fn_name": str()}:
            raise RewardFailure("cannot read cases with a 'fn_name'. Write them as asserts")
        case {"inputs": [_, *_] as inputs, "outputs": [*outputs]} if len(inputs) == len(outputs):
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
    for parse in (json.loads, ast.literal_eval) if isinstance(value, str) else ():
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            return parse(value)
    return value


def _case_of(case: Any) -> _Case:
    match case:
        case {"input": str(stdin), "output": str(stdout)} | {"stdin": str(stdin), "stdout": str(stdout)}:
            return _Case(stdin, stdout)
    raise RewardFailure(f"cannot read the case {case!r:.80}. Give it the strings 'input' and 'output'")


def _runnable(tests: str, entry_point: str | None) -> str:
    """Refuses tests that all code would pass, or none."""
    try:
        tree = ast.parse(tests)
    except (SyntaxError, ValueError) as error:
        raise RewardFailure(f"found tests that are not Python ({describe(error)}). Fix the row") from None
    if not any(map(_can_fail, ast.walk(tree))):
        raise RewardFailure(f"found no tests: {tests.strip()!r:.60} asserts nothing")
    defined = {node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    unused = defined - {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    if entry_point and "check" in unused:
        return f"{tests}\ncheck({entry_point})"
    if idle := sorted(name for name in unused if name == "check" or name.lower().startswith("test")):
        raise RewardFailure(f"found tests that define '{idle[0]}' and never call it. Add the call")
    return tests


def _can_fail(node: ast.AST) -> bool:
    """The word `assert` in a comment or a string checks nothing."""
    if isinstance(node, ast.Call):
        return "assert" in ast.unparse(node.func)
    return isinstance(node, ast.Assert | ast.Raise)
