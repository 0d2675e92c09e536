"""Loads the code that a recipe names, and keeps what it does to the process apart from training.

A reference is `FILE.py:NAME`, `MODULE:NAME`, or an object that was given in Python.
"""

import hashlib
import importlib
import inspect
import os
import pkgutil
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from rlhf.errors import InputError, describe, suggest
from rlhf.given import PREFIX, Given, value_of
from rlhf.torch_state import State, current_state, with_state

_RELATIVE_IMPORT = re.compile(rb"^[ \t]*from[ \t]+(\.+)", re.MULTILINE)
_torch_states: dict[Path, State] = {}  # the switches that each file's code has changed


def is_reference(value: str | None) -> bool:
    """Whether a value names code, and no built-in part."""
    return ".py:" in (value or "") or needs_no_file(value or "")


def needs_no_file(reference: str) -> bool:
    """True for `MODULE:NAME`, and for an object that was given in Python."""
    return ".py:" not in reference and bool(re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", reference))


def file_of(reference: str | None) -> Path:
    """The file in `FILE.py:NAME`, or the one that a given function was written in."""
    if isinstance(reference, Given) and inspect.isfunction(reference.value):
        return Path(reference.value.__code__.co_filename)
    return Path((reference or "").rpartition(":")[0])


def name_of(reference: str) -> str:
    """The name in a reference."""
    return reference.rpartition(":")[2]


def check_reference(reference: str | None, built_in: tuple[str, ...] = (), what: str = "NAME") -> None:
    """Checks only the form, and raises ValueError, as a recipe's validators do."""
    if reference is None or reference in built_in or needs_no_file(reference):
        return
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        advice = f" Or is it built in? {suggest(reference.rpartition('/')[2], built_in)}" if built_in else ""
        raise ValueError(f"'{reference}' should have the form FILE.py:{what} or MODULE:{what}.{advice}")


def load_named(reference: str, kind: str) -> Callable[..., Any]:
    """The function or class that a reference names. `kind` says what it is for, in messages."""
    if reference.startswith(PREFIX):
        return value_of(reference)
    if needs_no_file(reference):
        return _import_named(reference, kind)
    file, _, name = reference.rpartition(":")
    module = _import_file(Path(file), kind)
    found = getattr(module, name, None)
    if not callable(found):
        defined = [k for k, each in vars(module).items() if inspect.isfunction(each) or inspect.isclass(each)]
        advice = suggest(name, defined) if defined else "Define it there."
        raise InputError(f"The {kind} file {file} has no function or class '{name}'. {advice}")
    return found


def instance_of(code: Callable[..., Any], kind: str, **options: Any) -> Any:
    """Calls a user's class or factory."""
    try:
        return code(**options)
    except (Exception, SystemExit) as error:
        name = getattr(code, "__name__", code)
        raise InputError(f"Making the {kind} with {name} failed: {describe(error)}. Fix that call.") from None


def _import_named(reference: str, kind: str) -> Callable[..., Any]:
    try:
        with running(file_of(reference)):
            found = pkgutil.resolve_name(reference)
    except (Exception, SystemExit) as error:
        raise InputError(
            f"The {kind} {reference} does not import: {describe(error)}. "
            "Install its package, or name a file, as in FILE.py:NAME."
        ) from None
    if not callable(found):
        raise InputError(f"The {kind} {reference} is no function or class. Name one.")
    return found


def import_extra(module: str, user: str = "This agent") -> ModuleType:
    """Imports a library, or says which extra installs it. The extra has the library's name."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        extra = module.partition(".")[0].replace("_", "-")
        raise InputError(f"{user} needs an extra: pip install 'rlhf[{extra}]' ({error})") from None


def _import_file(path: Path, kind: str) -> ModuleType:
    if not path.is_file():
        raise InputError(f"The {kind} file {path} does not exist. Check the path.")
    source = path.read_bytes()
    name = f"rlhf_user_{hashlib.blake2b(bytes(path) + source, digest_size=8).hexdigest()}"
    if name in sys.modules:
        return sys.modules[name]
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    root = package_root(path)
    # For the modules beside it, and for its own package by name. They come last, to hide no library.
    for folder in (path.parent, *([root.parent] if (root / "__init__.py").is_file() else [])):
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
    _torch_states.pop(path, None)
    try:
        with running(path):
            if _RELATIVE_IMPORT.search(source):
                module.__package__ = _register_packages(f"{name}_package", root, path.parent)
            exec(compile(source, path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        raise InputError(f"The {kind} file {path} does not import: {explain(error, path)}. Fix it.") from None
    return module


def package_root(file: Path) -> Path:
    """The outermost folder that its relative imports can reach."""
    levels = map(len, _RELATIVE_IMPORT.findall(file.read_bytes() if file.is_file() else b""))
    if not (depth := max(levels, default=0)):
        return file.parent
    root = file.parents[min(depth, len(file.parents)) - 1]
    while (root.parent / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    return root


def _register_packages(name: str, root: Path, folder: Path) -> str:
    """Those from `root` down to `folder`, under a name of ours, since their own may be a library's."""
    if folder != root:
        name = f"{_register_packages(name, root, folder.parent)}.{folder.name}"
    package = sys.modules[name] = ModuleType(name)
    opening = folder / "__init__.py"

    def run_opening(attribute: str) -> Any:
        """Only once it is needed, since it may import far more than the user's file does."""
        is_module = (folder / attribute).is_dir() or (folder / f"{attribute}.py").is_file()
        if is_module or (attribute.startswith("_") and attribute != "__version__") or not opening.is_file():
            raise AttributeError(attribute)
        del vars(package)["__getattr__"]
        exec(compile(opening.read_bytes(), opening, "exec"), vars(package))
        return getattr(sys.modules[name], attribute)

    vars(package).update(
        __path__=[str(folder)], __package__=name, __file__=str(opening), __getattr__=run_opening
    )
    return name


@contextmanager
def running(file: Path) -> Iterator[None]:
    """Surrounds a call of that file's code. What it sets in torch holds for its own calls only."""
    ours = current_state()
    with ending_forks(), with_state(_torch_states.get(file, {})):
        try:
            yield
        finally:
            _torch_states[file] = {k: v for k, v in current_state().items() if ours.get(k, v) != v}


@contextmanager
def ending_forks() -> Iterator[None]:
    """A child that users' code has forked ends here, or it would go on as a second copy of this process."""
    parent, status = os.getpid(), 0
    try:
        yield
    except BaseException as error:
        code = error.code if isinstance(error, SystemExit) else 1
        status = code if isinstance(code, int) else int(code is not None)
        raise
    finally:
        if os.getpid() != parent:
            os._exit(status)


def explain(error: BaseException, file: Path | None) -> str:
    """The error, and the last line of the user's file that it passed through."""
    lines = [each.lineno for each in traceback.extract_tb(error.__traceback__) if Path(each.filename) == file]
    return describe(error) + (f" ({file.name}, line {lines[-1]})" if file and lines else "")
