"""Loads what a recipe names as FILE.py:NAME."""

import hashlib
import inspect
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from rlhf.errors import InputError, describe, suggest


def is_reference(value: str | None) -> bool:
    return ".py:" in (value or "")


def check_reference(reference: str | None, built_in: tuple[str, ...] = (), what: str = "NAME") -> None:
    """Checks only the form, and raises ValueError, as a recipe's validators do."""
    if reference is None or reference in built_in:
        return
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        advice = f" Or is it built in? {suggest(reference.rpartition('/')[2], built_in)}" if built_in else ""
        raise ValueError(f"'{reference}' should have the form FILE.py:{what}.{advice}")


def load_named(reference: str, kind: str) -> Callable[..., Any]:
    """`kind` says what the file is for, in messages."""
    file, _, name = reference.rpartition(":")
    module = _import_file(Path(file), kind)
    found = getattr(module, name, None)
    if not callable(found):
        defined = [
            k for k, value in vars(module).items() if inspect.isfunction(value) or inspect.isclass(value)
        ]
        advice = suggest(name, defined) if defined else "Define it there."
        raise InputError(f"The {kind} file {file} has no function or class '{name}'. {advice}")
    return found


def _import_file(path: Path, kind: str) -> ModuleType:
    if not path.is_file():
        raise InputError(f"The {kind} file {path} does not exist. Check the path.")
    source = path.read_bytes()
    name = f"rlhf_user_{hashlib.blake2b(bytes(path) + source, digest_size=8).hexdigest()}"
    if name in sys.modules:
        return sys.modules[name]
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for modules beside it; last, so that they hide no library
    try:
        exec(compile(source, path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        raise InputError(f"The {kind} file {path} does not import: {explain(error, path)}. Fix it.") from None
    return module


def explain(error: BaseException, file: Path | None) -> str:
    """The error, and the last line of the user's file that it passed through."""
    lines = [
        frame.lineno for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename) == file
    ]
    return describe(error) + (f" ({file.name}, line {lines[-1]})" if file and lines else "")
