"""The built-in `python` tool."""

from rlhf.agents.tools.functions import FunctionTool
from rlhf.recipe.agent import SandboxSettings
from rlhf.sandbox import runner
from rlhf.sandbox.result import Result


def python_tool(settings: SandboxSettings) -> FunctionTool:
    """Makes the tool, or raises InputError if no sandbox is usable. A later failure raises Unavailable."""
    runner.check(settings)

    async def python(code: str) -> str:
        """Runs a Python program and returns what it prints. No variable or file lasts until the next call.

        Args:
            code: The whole program. Use print() to see a value.
        """
        result = await runner.run(settings, code)
        # The verdict comes first, where cutting a long observation spares it.
        parts = (_verdict(result, settings), result.stdout.rstrip(), result.stderr.rstrip())
        return "\n".join(filter(None, parts)) or "The program printed nothing. Use print() to see a value."

    return FunctionTool(python, has_own_deadline=True)  # which leaves out its wait for a core


def _verdict(result: Result, settings: SandboxSettings) -> str:
    if result.stopped_by == "time":
        return f"Error: the program was stopped at the time limit of {settings.seconds:g} s."
    if result.stopped_by == "output":
        return f"Error: the program was stopped at the output limit of {settings.output_kib} KiB."
    if not result.status:
        return ""
    last_line = result.stderr.rstrip().rpartition("\n")[2]
    if "MemoryError" in last_line:
        return f"Error: the program reached the memory limit of {settings.memory_mib} MiB."
    if "No space left on device" in last_line or "File too large" in last_line:
        return f"Error: the program reached the limit of {settings.memory_mib} MiB for files."
    if "Resource temporarily unavailable" in last_line or "can't start new thread" in last_line:
        return f"Error: the program reached the limit of {settings.processes} processes and threads."
    if result.status < 0:
        return f"Error: the program was killed by signal {-result.status}."
    return f"Error: the program ended with exit status {result.status}."
