"""Runs hidden tests in a workspace. It is sent as text, so it may import only the standard library.

Its input is a proof and the tests' sources. It runs each file, its `test*` functions, its `Test*` classes and
its unittest cases, and prints the proof only if all of them passed.
"""

import ctypes
import json
import os
import sys
import unittest
from collections.abc import Callable, Iterator
from types import CoroutineType, ModuleType
from typing import Any

_SET_DUMPABLE = 4


def plain_tests(module: ModuleType, before: set[int]) -> Iterator[Callable[[], Any]]:
    """Those that unittest does not find. `before` has the ids of what the file only imported."""
    for name, each in list(vars(module).items()):
        if id(each) in before or not callable(each):
            continue
        if not isinstance(each, type) and name.startswith("test"):
            yield each
        elif isinstance(each, type) and name.startswith("Test") and not issubclass(each, unittest.TestCase):
            yield from (getattr(each(), method) for method in dir(each) if method.startswith("test"))


def main() -> None:
    """Exits with an error unless every test passes."""
    ctypes.CDLL(None).prctl(_SET_DUMPABLE, 0)  # a program that a test starts cannot read this one's memory
    proof, sources = json.load(sys.stdin)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for number, (path, source) in enumerate(sources.items()):
        sys.path[:0] = folders = [os.path.dirname(path) or ".", "."]  # noqa: PTH120 (pathlib is slow to import)
        for file in (each for folder in folders for each in os.scandir(folder)) if not number else ():
            sys.modules.pop(file.name.removesuffix(".py"), None)  # the task's bisect.py, and not Python's
        module = sys.modules[f"hidden_{number}"] = ModuleType(f"hidden_{number}")
        module.__file__ = path
        exec(compile(source, path, "exec"), vars(module))
        others = (each for each in list(sys.modules.values()) if each is not module)
        imported = {id(value) for each in others for value in getattr(each, "__dict__", {}).values()}
        for test in plain_tests(module, imported):
            if not getattr(test, "__unittest_skip__", False) and isinstance(found := test(), CoroutineType):
                __import__("asyncio").run(found)
        result = unittest.defaultTestLoader.loadTestsFromModule(module).run(unittest.TestResult())
        # Only a decorator may skip a test, since the code under test could raise SkipTest too.
        skipped = (getattr(case, case.id().rpartition(".")[2], None) or case for case, _ in result.skipped)
        holders = ((each, getattr(each, "__self__", None)) for each in skipped)
        if not result.wasSuccessful() or not all(
            any(hasattr(e, "__unittest_skip__") for e in both) for both in holders
        ):
            sys.exit(1)
    os.write(1, proof.encode())
    os._exit(0)


if __name__ == "__main__":
    main()
