"""Loaded by every Python process of a drill. It changes no result, and only holds a process at a point.

A file POINT.armed in the folder TRAPS holds the next process to pass that point. It names itself in
POINT.held, and goes on when that file is removed. Each worker also names itself in ROLE.pid.
"""

import functools
import os
import time
from importlib.machinery import SourceFileLoader
from pathlib import Path

from fork_client import hand_over

hand_over()  # this file hides the one in tests/forks

TRAPS = Path(os.environ["TRAPS"])


def sign(file):
    partial = TRAPS / f"{file}.{os.urandom(4).hex()}"
    partial.write_text(f"{Path('/proc/self/ns/pid').readlink()} {os.getpid()}")
    partial.replace(TRAPS / file)


def passing(point):
    try:
        (TRAPS / f"{point}.armed").unlink()
    except FileNotFoundError:
        return
    sign(f"{point}.held")
    while (TRAPS / f"{point}.held").exists():
        time.sleep(0.05)


def before(owner, name, action):
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*arguments, **options):
        action(*arguments)
        return original(*arguments, **options)

    setattr(owner, name, wrapper)


def in_state_files(module):
    """A file's fragments are gone through several times, and are written in the last."""
    write_state = module.write_state

    def interrupted(file, fragments):
        for number, item in enumerate(fragments()):
            yield item
            if number == 20 and file.exists():
                passing("save")

    module.write_state = lambda file, role, fragments: write_state(
        file, role, lambda: interrupted(file, fragments)
    )


def in_learner(module):
    before(module.Learner, "__init__", lambda *_: sign("learner.pid"))
    before(module.Learner, "update", lambda *_: passing("update"))
    before(module.Learner, "weights", lambda *arguments: arguments[4] == 1 and passing("send"))


def in_generator(module):
    before(module, "load_generator", lambda *_: sign("generator.pid"))
    before(module.Generator, "load_weights", lambda _, bucket: bucket.index == 1 and passing("receive"))
    before(module.Generator, "collect", lambda *_: passing("generate"))


PATCHES = {
    "rlhf.learning.state_files": in_state_files,
    "rlhf.learning.learner": in_learner,
    "rlhf.generation.generator": in_generator,
    "rlhf.agents.worker": lambda module: before(module.AgentWorker, "__init__", lambda *_: sign("agent.pid")),
    "rlhf.training.launch": lambda module: before(module, "train", lambda *_: sign("controller.pid")),
}
execute = SourceFileLoader.exec_module


def execute_and_patch(loader, module):
    execute(loader, module)
    PATCHES.get(module.__name__, id)(module)


SourceFileLoader.exec_module = execute_and_patch
