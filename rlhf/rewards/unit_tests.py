"""The `unit_tests` reward: 1 if the response's code passes all of the row's tests, otherwise 0."""

import contextlib
import json
import math
import re
import secrets
import textwrap
from collections.abc import Awaitable, Callable
from typing import Any

from rlhf.errors import InputError, Unavailable
from rlhf.recipe.agent import SandboxSettings
from rlhf.recipe.rewards import RewardSettings
from rlhf.rewards.failures import RewardFailure, TransientError
from rlhf.rewards.row_tests import Calls, Case, read_tests
from rlhf.sandbox import runner

_SPARE_SECONDS = 3
_TOO_MUCH_OUTPUT = "expects more output than the sandbox allows. Raise 'sandbox.output_kib'"
_BLOCK = re.compile(r"^ *(`{3,})([^`\n]*)\n(.*?)(?:\1`*[ \t\r]*$|\Z)", re.DOTALL | re.MULTILINE)
_PYTHON = re.compile(r"py(thon)?3?\b")
_SOLVES = re.compile(r"^[ \t]*(async def|def|class) |=\s*lambda\b|\b(input\(|stdin\b|open\(0)", re.MULTILINE)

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
# The expected results stay outside the sandbox. LeetCode's signatures use `List` without importing it.
_TYPING = "import builtins, typing; vars(builtins).update({n: getattr(typing, n) for n in typing.__all__})\n"
_CALLS = """\
import json as _json
_function = getattr(Solution(), {name!r}) if "Solution" in globals() else globals()[{name!r}]
_results = [_function(*each) for each in _json.loads({arguments!r})]
print("\\n" + _json.dumps(_results, default=list), flush=True)
"""


def make_reward(settings: RewardSettings) -> Callable[..., Awaitable[float]]:
    """Makes the reward function that runs a reply's code against the row's tests in the sandbox."""
    sandbox = settings.sandbox
    if settings.timeout_seconds < sandbox.seconds + _SPARE_SECONDS:
        raise InputError(
            f"The reward '{settings.title}' would time out before its sandbox does, and leave an endless "
            f"loop unscored. Raise its 'timeout_seconds' to at least {sandbox.seconds + _SPARE_SECONDS:g}."
        )
    runner.check(sandbox)

    async def score(response: str, row: dict[str, Any], answer: Any = None) -> float:
        tests, code = read_tests(row, answer), _code_of(response)
        try:
            if isinstance(tests, str):
                return float(await _passes_asserts(sandbox, code, tests))
            if isinstance(tests, Calls):
                return float(await _passes_calls(sandbox, code, tests))
            return float(await _passes_cases(sandbox, code, tests))
        except Unavailable as error:
            raise TransientError(f"could not run the code: {error}") from None

    return score


async def _passes_asserts(sandbox: SandboxSettings, code: str, tests: str) -> bool:
    token = secrets.token_hex(16)
    result = await runner.run(sandbox, _HARNESS.format(code=code, tests=tests, token=token[::-1].encode()))
    return result.status == 0 and token in result.stdout


async def _passes_calls(sandbox: SandboxSettings, code: str, calls: Calls) -> bool:
    if len(json.dumps(calls.results)) >= sandbox.output_kib << 10:
        raise RewardFailure(_TOO_MUCH_OUTPUT)
    tests = _CALLS.format(name=calls.name, arguments=json.dumps(calls.arguments))
    result = await runner.run(sandbox, _TYPING + _HARNESS.format(code=code, tests=tests, token=b""))
    with contextlib.suppress(ValueError, RecursionError, OverflowError, TypeError):
        pairs = zip(json.loads(result.stdout.rstrip().rpartition("\n")[2]), calls.results, strict=True)
        # APPS wraps many results in a list.
        return result.status == 0 and all(_same(a, b) or _same([a], b) for a, b in pairs)
    return False


def _same(found: Any, expected: Any) -> bool:
    if isinstance(found, list) and isinstance(expected, list):
        return len(found) == len(expected) and all(map(_same, found, expected))
    if isinstance(expected, float) and isinstance(found, int | float):
        return math.isclose(found, expected, rel_tol=1e-6, abs_tol=1e-9)
    return found == expected


async def _passes_cases(sandbox: SandboxSettings, code: str, cases: list[Case]) -> bool:
    if any(len(case.stdout.encode()) >= sandbox.output_kib << 10 for case in cases):
        raise RewardFailure(_TOO_MUCH_OUTPUT)
    for case in cases:
        result = await runner.run(sandbox, code, case.stdin)
        if result.status != 0 or _lines(result.stdout) != _lines(case.stdout):
            return False
    return True


def _lines(output: str) -> list[str]:
    return [line.rstrip() for line in output.rstrip().splitlines()]


def _code_of(response: str) -> str:
    """The last block that is a solution. Replies often end with one that shows its use or its output."""
    blocks = [(tag.strip().lower(), textwrap.dedent(text)) for _, tag, text in _BLOCK.findall(response)]
    python = [text for tag, text in blocks if _PYTHON.match(tag)]
    solutions = [text for tag, text in blocks if (not tag or _PYTHON.match(tag)) and _SOLVES.search(text)]
    return (solutions or python or [text for _, text in blocks] or [textwrap.dedent(response)])[-1]
