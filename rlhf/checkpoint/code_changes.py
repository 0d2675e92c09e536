"""Fingerprints of the user's code, by which a resume notices an edit. Comments and layout do not count."""

import ast
import hashlib
import inspect
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any

from rlhf.given import Given
from rlhf.recipe.paths import CODE_KEYS, file_of, values_at
from rlhf.recipe.schema import Recipe
from rlhf.user_code import name_of, needs_no_file

_Parts = Iterator[str]


def code_fingerprints(recipe: Recipe) -> dict[str, str]:
    """A hash for each file, module or given object. Call it after loading the code, before it runs."""
    values = recipe.model_dump()
    parts = defaultdict[str, list[str]](list)
    for pattern in CODE_KEYS:
        for reference in (parent[key] for parent, key in values_at(values, pattern.split("."))):
            if isinstance(reference, Given):
                parts[name_of(reference)] += _of_object(reference.value, set())
            elif needs_no_file(str(reference)):
                module = sys.modules.get(name := reference.partition(":")[0])
                parts[name] = [*_of_file(Path(getattr(module, "__file__", None) or ""), set())]
            elif str(reference).startswith("/") and (file := file_of(reference)).is_file():
                parts[file.name] = [*_of_file(file, set())]
    return {
        name: hashlib.blake2b(ascii(each).encode(), digest_size=8).hexdigest() for name, each in parts.items()
    }


def _of_file(file: Path, seen: set[Path]) -> _Parts:
    """The file's code, and that of the files beside it that it imports."""
    if file in seen or not file.is_file():
        return
    seen.add(file)
    try:
        tree = ast.parse(source := file.read_bytes())
    except (SyntaxError, ValueError):  # a script in another language
        yield source.hex()
        return
    yield ast.unparse(tree)
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            folder = file.parents[min(max(getattr(node, "level", 0), 1), len(file.parents)) - 1]
            package = folder / (getattr(node, "module", None) or "").replace(".", "/")
            for module in (package, *(package / each.name.replace(".", "/") for each in node.names)):
                yield from _of_file(Path(f"{module}.py"), seen)


def _of_object(value: Any, seen: set[int], module: str | None = None) -> _Parts:
    """Its code and constants, and those that it uses of its own module. Lists may be mere state."""
    if isinstance(value, str | bytes | int | float | None):
        yield repr(value)
    elif isinstance(value, tuple | frozenset):
        parts = ["".join(_of_object(each, seen, module)) for each in value]
        yield from parts if isinstance(value, tuple) else sorted(parts)
    elif id(value) not in seen:
        seen.add(id(value))
        module = module or getattr(getattr(value, "func", value), "__module__", None)
        yield from (part for each in _contents(value, module) for part in _of_object(each, seen, module))


def _contents(value: Any, module: str | None) -> Iterator[Any]:
    if isinstance(value, CodeType):
        yield from (value.co_code, *value.co_names, *value.co_consts)
    elif isinstance(value, partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif inspect.ismethod(value):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, staticmethod | classmethod):
        yield value.__func__
    elif isinstance(value, property):
        yield value.fget
    elif isinstance(value, re.Pattern):
        yield value.pattern
    elif getattr(value, "__module__", None) != module:
        return
    elif inspect.isfunction(value):
        yield from (value.__code__, value.__defaults__, *(value.__kwdefaults__ or {}).values())
        yield from (value.__globals__.get(name) for name in _names(value.__code__))
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # it has no value yet
                yield cell.cell_contents
    elif inspect.isclass(value):
        yield from value.__bases__
        yield from (each for name, each in vars(value).items() if callable(each) or not name.startswith("_"))
    else:
        yield from (type(value), *getattr(value, "__dict__", {}).values())


def _names(code: CodeType) -> _Parts:
    yield from code.co_names
    yield from (name for each in code.co_consts if isinstance(each, CodeType) for name in _names(each))
