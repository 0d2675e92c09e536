"""Loaded by every Python process of a benchmarked run of rlhf.

It writes the start and length of each call that computes with the model to the file BENCHMARK_BUSY.
With BENCHMARK_UNSHARED set, it also keeps the engine and the learner from finding common prefixes.
"""

import functools
import itertools
import os
import time
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any


def log_calls(owner: type, name: str) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def timed(*arguments: Any, **named: Any) -> Any:
        start = time.time()
        result = original(*arguments, **named)
        with Path(os.environ["BENCHMARK_BUSY"]).open("a") as file:
            file.write(f"{name} {start} {time.time() - start}\n")
        return result

    setattr(owner, name, timed)


def give_each_path_its_own_root(module: Any) -> None:
    hold, unused = module.PrefixCache.hold, itertools.count(-1, -1)
    module.PrefixCache.hold = lambda cache, parent, token: hold(
        cache, parent, next(unused) if parent is None else token
    )


PATCHES = {
    "rlhf.generation.native.engine": lambda module: log_calls(module.NativeEngine, "_advance"),
    "rlhf.learning.learner": lambda module: log_calls(module.Learner, "update"),
}
if os.environ.get("BENCHMARK_UNSHARED"):
    PATCHES["rlhf.generation.native.prefix_cache"] = give_each_path_its_own_root
    PATCHES["rlhf.models.attention.tree"] = lambda module: setattr(
        module, "common_prefix_length", lambda *_: 0
    )
execute = SourceFileLoader.exec_module


def execute_and_patch(loader: SourceFileLoader, module: ModuleType) -> None:
    execute(loader, module)
    if patch := PATCHES.get(module.__name__):
        patch(module)


SourceFileLoader.exec_module = execute_and_patch  # type: ignore[method-assign, assignment]
