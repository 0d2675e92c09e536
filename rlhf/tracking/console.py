"""The console: a line per step, and on a terminal a live progress bar with the latest reply."""

import os
import pdb
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.panel import Panel
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    SpinnerColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)
from rich.text import Text

from rlhf.episode import Episode, Message
from rlhf.tracking.metrics import OFFLINE_OBJECTIVES, Metrics
from rlhf.tracking.text import excerpt, printable

_COLUMNS = {
    "reward/mean": "reward {:6.3f}",
    **{f"{name}/loss": "loss {:6.3f}" for name in OFFLINE_OBJECTIVES if name not in ("ranking", "orpo")},
    "orpo/loss": "odds loss {:6.3f}",
    **{f"{name}/accuracy": "accuracy {:4.0%}" for name in ("dpo", "ipo", "simpo", "orpo")},
    "distill/kl": "teacher kl {:6.3f}",
    "ranking/loss": "ranking loss {:6.3f}",
    "ranking/accuracy": "accuracy {:4.0%}",
    "rollout/response_tokens": "tokens {:5.1f}",
    "rollout/truncated_share": "cut {:4.0%}",
    "policy/grad_norm": "grad {:7.2e}",
    "critic/loss": "critic {:7.2e}",
    "policy/kl": "kl {:7.1e}",
    "policy/logprob_gap": "gap {:7.1e}",
    "rollout/staleness": "stale {:3.1f}",
    "time/step": "{:.1f} s",
}


class Display:
    """The console output of a run: its messages, its steps and the progress bar."""

    def __init__(self) -> None:
        # A notebook claims to be a terminal, but cannot redraw the progress bar.
        plain: dict[str, Any] = (
            {"force_jupyter": False, "force_terminal": False} if Console().is_jupyter else {}
        )
        self._console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, **plain)
        self._progress = Progress(
            SpinnerColumn(),
            TextColumn("{task.description:<10}"),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TimeRemainingColumn(),
            console=self._console,
            speed_estimate_period=3600,
        )
        self._task = self._progress.add_task("starting")
        self._sample: list[Text] = []

    @contextmanager
    def live(self, step: int, steps: int) -> Iterator[None]:
        """Shows the progress bar for the body, if this is a terminal."""
        self._progress.reset(self._task, total=steps, completed=step)
        if not self._console.is_terminal:
            yield
            return
        live = Live(get_renderable=self._render, console=self._console, refresh_per_second=2, transient=True)
        hook = sys.breakpointhook

        def debug_on_a_quiet_terminal() -> None:
            live.stop()  # redrawing would wipe out the prompt
            pdb.Pdb().set_trace(sys._getframe(1))

        if hook is sys.__breakpointhook__ and "PYTHONBREAKPOINT" not in os.environ:
            sys.breakpointhook = debug_on_a_quiet_terminal
        try:
            with live:
                yield
        finally:
            sys.breakpointhook = hook

    def phase(self, name: str) -> None:
        """Names what the run is doing now."""
        self._progress.update(self._task, description=name)

    def say(self, text: str, style: str = "") -> None:
        """Prints text literally, with secrets masked."""
        self._console.print(Text(printable(text), style=style))

    def warn(self, text: str) -> None:
        """Prints a warning."""
        self.say(f"warning: {text}", style="yellow")

    def show_episode(self, episode: Episode) -> None:
        """Makes this episode the sample that is shown."""
        *_, prompt, reply = [Message(), Message(), *episode.messages]  # an agent may have failed at once
        rows = {
            "prompt": excerpt(str(prompt.get("content", "")), 160),
            "reply": excerpt(reply.get("content", ""), 320),
        }
        if episode.reward is not None or episode.error:
            reward = "unscored" if episode.reward is None else f"{episode.reward:g}"
            rows["reward"] = f"{reward} ({episode.finish})"
        self._sample = [Text.assemble((f"{name:<7}", "dim"), value) for name, value in rows.items()]

    def show_step(self, step: int, metrics: Metrics) -> None:
        """Prints a step's line of metrics."""
        self._progress.update(self._task, completed=step)
        if columns := [layout.format(metrics[name]) for name, layout in _COLUMNS.items() if name in metrics]:
            self.say("  ".join([f"step {step:>4}", *columns]))
        for name, value in metrics.items():
            is_result = (
                name.endswith(("/reward", "/loss", "/accuracy", "/teacher_logprob")) or "/component/" in name
            )
            if name.startswith("eval/") and is_result:
                self.say(f"step {step:>4}  {name} {value:.3f}", style="bold")

    def print_sample(self) -> None:
        """Prints the sample that is shown."""
        for row in self._sample:
            self._console.print(Text(" " * 11) + row)

    def _render(self) -> Group:
        sample = [Panel(Group(*self._sample), border_style="dim")] if self._sample else []
        return Group(*sample, self._progress)
