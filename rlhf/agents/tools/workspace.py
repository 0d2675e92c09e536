"""The tools of a workspace, and its score: whether the task's hidden tests pass in the end."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from rlhf.agents.policy import Policy
from rlhf.agents.tools.functions import FunctionTool
from rlhf.agents.tools.loop import Toolbox
from rlhf.episode import FILES, Task
from rlhf.errors import InputError
from rlhf.recipe.agent import WorkspaceSettings
from rlhf.sandbox.task_files import check_files, check_python_tests, text_files
from rlhf.sandbox.workspace import Workspace, check_workspace


class WorkspaceTools:
    """Opens a workspace for an episode."""

    def __init__(self, settings: WorkspaceSettings) -> None:
        check_workspace(settings)
        self._settings = settings
        self._tools = [
            FunctionTool(getattr(_ToolFunctions(None), name), has_own_deadline=True)
            for name in _ToolFunctions.TOOLS
        ]

    @asynccontextmanager
    async def __call__(self, task: Task, policy: Policy) -> AsyncIterator[Toolbox]:
        files, tests = files_of(task, self._settings)
        async with Workspace.open(self._settings) as workspace:
            await workspace.put(files)

            async def score() -> float | None:
                protected = {path: files[path] for path in files.keys() & tests}
                if (archive := await workspace.archive(protected)) is None:
                    policy.outcome.counts["violations"] += 1
                    return 0.0
                policy.outcome.artifacts[FILES] = text_files(archive)
                await workspace.close()
                return float(await Workspace.passes(self._settings, archive, files, tests)) if tests else None

            functions = _ToolFunctions(workspace)
            yield Toolbox([each.bound(getattr(functions, each.name)) for each in self._tools], score)


def files_of(task: Task, settings: WorkspaceSettings) -> tuple[dict[str, str], dict[str, str]]:
    """The files that a task starts with, and its hidden tests."""

    def read(column: str) -> dict[str, str]:
        files: Any = task.row.get(column) or {}
        with suppress(ValueError, TypeError):  # a CSV's cell is text
            files = json.loads(files)
        try:
            return check_files(files)
        except ValueError as error:
            raise InputError(f"{task.origin}: '{column}' {error}.") from None

    files, tests = read(settings.files_key), read(settings.tests_key)
    try:
        check_python_tests({} if settings.test_command else tests)
    except ValueError as error:
        advice = "Correct it, or set agent.workspace.test_command, as to 'python -m pytest'"
        raise InputError(f"{task.origin}: '{settings.tests_key}' {error}. {advice}.") from None
    return files, tests


class _ToolFunctions:
    """The tools of one workspace. The policy is shown their docstrings."""

    TOOLS = ("shell", "read_file", "write_file", "edit_file")

    def __init__(self, workspace: Any) -> None:
        self._workspace: Workspace = workspace

    async def shell(self, command: str) -> str:
        """Runs a bash command. The folder and the variables last until the next one. There is no network."""
        return await self._workspace.shell(command)

    async def read_file(self, path: str) -> str:
        """Returns the text of a file, by its path from the project's folder."""
        return await self._workspace.read(path)

    async def write_file(self, path: str, content: str) -> str:
        """Creates or replaces a file."""
        await self._workspace.write(path, content)
        return f"Wrote {path}."

    async def edit_file(self, path: str, old: str, new: str) -> str:
        """Replaces a text that stands once in a file."""
        if (count := (text := await self._workspace.read(path)).count(old)) != 1:
            raise ValueError(f"'old' stands {count} times in {path}, and has to stand once.")
        await self._workspace.write(path, text.replace(old, new))
        return f"Edited {path}."
