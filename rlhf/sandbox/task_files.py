"""The files of a workspace's task: which are sound, which are tests, and which may not count."""

import ast
import io
import os
import re
import shlex
import sys
import tarfile
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any

# pytest and Python read these unasked, so a policy could make any test pass with one.
_SETTINGS = (
    "conftest.py",
    "pytest.ini",
    ".pytest.ini",
    "pytest.toml",
    "pyproject.toml",
    "tox.ini",
    "setup.cfg",
)
_TEST_RUNNER_MODULES = {
    "pytest",
    "_pytest",
    "pluggy",
    "py",
    "iniconfig",
    "packaging",
    "pygments",
    "sitecustomize",
}
_TEST_NAME = re.compile(r"(.*/)?(test[^/]*|[^/]*_test)\.py")


def check_files(files: Any) -> dict[str, str]:
    """Raises ValueError unless these are texts, by their paths within a folder."""
    if not isinstance(files, dict) or not all(isinstance(each, str) for each in (*files, *files.values())):
        raise ValueError(f"should give each file's text by its path, unlike {files!r:.60}")
    for path in files:
        if not (parts := PurePosixPath(path).parts) or path.startswith("/") or ".." in parts or "\0" in path:
            raise ValueError(f"has the path {path!r:.60}, which is not inside the folder. Make it relative")
    return {os.path.normpath(path): text for path, text in files.items()}


def python_tests(tests: dict[str, str]) -> dict[str, str]:
    """The files that are named like tests, or else all in Python. The others support them."""
    named = {path: text for path, text in tests.items() if _TEST_NAME.fullmatch(path)}
    return named or {path: text for path, text in tests.items() if path.endswith(".py")}


def check_python_tests(tests: dict[str, str]) -> None:
    """Raises ValueError for tests that our own runner would pass or fail whatever the policy did."""
    if tests and not python_tests(tests):
        raise ValueError("has no test in Python")
    for path, source in python_tests(tests).items():
        try:
            tree = ast.parse(source)
        except (SyntaxError, ValueError) as error:
            raise ValueError(f"has {path}, which does not parse ({error})") from None
        guarded = [e for e in tree.body if isinstance(e, ast.If) and "__main__" in ast.unparse(e.test)]
        functions = [e for e in ast.walk(tree) if isinstance(e, ast.FunctionDef | ast.AsyncFunctionDef)]
        tested = [each for each in functions if each.name.startswith("test")]
        takes_fixtures = any({a.arg for a in e.args.args} - {"self"} and not e.decorator_list for e in tested)
        if takes_fixtures or re.search(r"(?m)^\s*(import|from) pytest\b|def (setup|teardown)_", source):
            raise ValueError(f"has {path}, which needs pytest")
        running = (each for each in tree.body if each not in (*guarded, *functions))
        if not tested and not any(re.search(r"assert|raise|check", ast.unparse(each)) for each in running):
            raise ValueError(f"has {path}, in which no test would run")


def removal_of_hooks(seeded: dict[str, str]) -> str:
    """A command that removes what would change how tests are run, even the task's own settings."""
    own = {PurePosixPath(path).parts[0].removesuffix(".py") for path in seeded}
    libraries = "|".join(sorted({*sys.stdlib_module_names, *_TEST_RUNNER_MODULES} - own))
    names = " -o ".join(f"-name {shlex.quote(each)}" for each in (*_SETTINGS, "*.dist-info", "*.egg-info"))
    shadows = f'for f in *; do case "${{f%%.*}}" in {libraries}) case "$f" in *.py*|*.so) rm -rf -- "$f";;'
    shadows += ' *) rm -f -- "$f"/__init__.*;; esac;; esac; done 2>/dev/null'
    return f"find . \\( {names} \\) -prune -exec rm -rf {{}} + && {{ {shadows}; true; }}"


def settings_among(files: dict[str, str]) -> dict[str, str]:
    """The files that configure a test runner."""
    return {path: text for path, text in files.items() if PurePosixPath(path).name in _SETTINGS}


def text_files(archive: bytes) -> dict[str, str]:
    """The plain files of an archive, by path. Nothing is written to this machine."""
    with suppress(tarfile.TarError), tarfile.open(fileobj=io.BytesIO(archive), mode="r:") as tar:
        plain = [each for each in tar if each.isfile() and not each.issparse()]
        data = {e.name.removeprefix("./"): archive[e.offset_data : e.offset_data + e.size] for e in plain}
        return {path: content.decode(errors="replace") for path, content in data.items()}
    return {}
