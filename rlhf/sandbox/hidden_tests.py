"""Runs hidden tests in a workspace. It is sent as text, so it may import only the standard library.

Its input is a proof and the tests' sources. It runs each file, its `test*` functions and its unittest cases,
and prints the proof only if all of them passed.
"""

import ctypes
import json
import os
import sys
import unittest

_SET_DUMPABLE = 4


def main() -> None:
    """Exits with 1 unless every test passes."""
    ctypes.CDLL(None).prctl(_SET_DUMPABLE, 0)  # the programs that a test starts cannot read this one's memory
    proof, sources = json.load(sys.stdin)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sys.path.append(".")  # last, so that no file of the policy's stands in for a library
    suite = unittest.TestSuite()
    for number, (path, source) in enumerate(sources.items()):
        module = sys.modules[f"hidden_{number}"] = type(sys)(f"hidden_{number}")
        module.__file__ = path
        exec(compile(source, path, "exec"), vars(module))
        suite.addTests(unittest.defaultTestLoader.loadTestsFromModule(module))
        own = {
            name: each
            for name, each in vars(module).items()
            if getattr(each, "__module__", "") == module.__name__
        }
        suite.addTests(
            unittest.FunctionTestCase(each) for name, each in own.items() if name.startswith("test")
        )
    result = suite.run(unittest.TestResult())
    if not result.wasSuccessful() or result.skipped:
        sys.exit(1)
    os.write(1, proof.encode())
    os._exit(0)


if __name__ == "__main__":
    main()
