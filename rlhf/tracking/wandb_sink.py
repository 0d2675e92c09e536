"""Mirrors a run to W&B: online with a login, offline without one, and never asking.

    WandbSink ── appends to a spool file ──> wandb_process ──> W&B's service ──> server
              <───── warnings, the URL ─────

Any call into W&B can block for good, so all of them are made by another process, which can be killed.
The spool is a file because a pipe would fill up: training then neither waits nor holds a backlog in memory.
"""

import json
import netrc
import os
import secrets
import select
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from rlhf import storage
from rlhf.episode import Episode
from rlhf.errors import describe
from rlhf.images import images_in, read_image, thumbnail
from rlhf.masking import masked_values
from rlhf.recipe.monitoring import TrackingSettings
from rlhf.recipe.secrets import without_secrets
from rlhf.tracking.episode_lines import first_groups, mean_advantage
from rlhf.tracking.metrics import Metrics
from rlhf.tracking.text import conversation, printable, reply_start, shortened

_URL_SECONDS, _SERVER_SECONDS, _CLOSING_SECONDS = 5.0, 20.0, 30.0
_RUN_ID = "wandb/run-id"
_IMAGES = 4  # the table shows this many of an episode's last images
_ROWS, _CELL_LENGTH = 32, 4000


class WandbSink:
    """Sends a run to W&B. `metrics.jsonl` is the record, so trouble here is only a warning."""

    def __init__(
        self, settings: TrackingSettings, folder: Path, config: dict[str, Any], warn: Callable[[str], None]
    ) -> None:
        self._table_every, self._warn = settings.table_every, warn
        self._process: subprocess.Popen[bytes] | None = None
        self.location: str | None = None
        if (mode := choose_mode(settings)) != "disabled":
            try:
                self._open(settings, mode, folder, config)
            except Exception as error:  # each object store has errors of its own
                warn(f"W&B is off for this run ({describe(error)}). Set tracking.wandb=disabled to skip it.")

    def _open(self, settings: TrackingSettings, mode: str, folder: Path, config: dict[str, Any]) -> None:
        run_id = _run_id(folder)
        files = Path(tempfile.mkdtemp(prefix="rlhf-wandb-")) if storage.is_url(folder) else folder
        names: dict[str, Any] = {
            "project": settings.project,
            "entity": settings.entity,
            "name": settings.name or folder.name,
        }
        stated = {"group": settings.group, "tags": settings.tags}  # where they are not, W&B's variables count
        names |= {key: value for key, value in stated.items() if value}
        shown = without_secrets(config, if_in_doubt=True)
        run = {"id": run_id, "mode": mode, "dir": str(files), "config": shown, **names}
        with tempfile.NamedTemporaryFile(buffering=0) as spool:  # lives on, nameless, while it is open
            self._spool = Path(spool.name).open("ab", buffering=0)  # noqa: SIM115
            self._process = subprocess.Popen(
                [sys.executable, "-P", str(Path(__file__).with_name("wandb_process.py")), str(os.getpid())],
                bufsize=0,  # or select would miss lines that were read ahead
                stdin=spool,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the run, which then closes this
            )
        self._send({"run": run, "server_seconds": _SERVER_SECONDS, "closing_seconds": _CLOSING_SECONDS})
        if mode == "offline":
            self.location = f"offline, in {files / 'wandb'}"
        else:
            self.location = f"connecting, as run {run_id} of the project {settings.project}"
            self._listen(_URL_SECONDS)

    def log(self, step: int, metrics: Metrics) -> None:
        """Sends a step's metrics."""
        self._send({"step": step, "metrics": {printable(name): value for name, value in metrics.items()}})

    def log_episodes(self, step: int, episodes: list[Episode]) -> None:
        """Sends a table of episodes, in the steps that are due one."""
        if self._process and self._table_every and (step == 1 or step % self._table_every == 0):
            self._send({"step": step, "table": episode_table(step, episodes)})

    def close(self, failed: bool) -> None:
        """Ends the W&B run, and waits a limited time for its upload."""
        self._send({"exit_code": int(failed)}, listen=False)
        if self._process is None:
            return
        try:
            self._process.wait(_CLOSING_SECONDS)
            self._listen(0)
        except subprocess.TimeoutExpired:
            self._warn(f"W&B did not finish in {_CLOSING_SECONDS:g} s, and may lack the last steps.")
        finally:
            self._stop()

    def _send(self, message: dict[str, Any], listen: bool = True) -> None:
        if self._process is None:
            return
        try:
            self._spool.write(json.dumps(masked_values(message), default=float).encode() + b"\n")
        except OSError as error:
            self._warn(f"W&B is off for the rest of this run ({describe(error)}).")
            self._stop()
        if listen:
            self._listen(0)

    def _listen(self, seconds: float) -> None:
        """Takes what the process has said, waiting for it no longer than `seconds`."""
        while self._process and (pipe := self._process.stdout) and select.select([pipe], [], [], seconds)[0]:
            seconds = 0
            if not (line := pipe.readline()):
                if status := self._stop():
                    self._warn(
                        f"W&B is off for the rest of this run (its process ended with status {status})."
                    )
            elif "url" in (news := json.loads(line)):
                self.location = news["url"]
            else:
                self._warn(news["warning"])

    def _stop(self) -> int | None:
        process, self._process = self._process, None
        if process is None:
            return None
        with process, self._spool:
            if process.poll() is None:
                with suppress(psutil.Error):
                    for child in psutil.Process(process.pid).children(recursive=True):
                        child.kill()
                process.kill()
        return process.returncode


def _run_id(folder: Path) -> str:
    """It stays with the folder, so that a resumed run goes on in the same W&B run."""
    file = folder / _RUN_ID
    if not (file.exists() and file.read_text().strip()):
        storage.make_folder(file.parent)
        storage.write_whole(file, sweep_trial() or secrets.token_hex(6))
    return file.read_text().strip()


def sweep_trial() -> str | None:
    """The id that W&B's agent has given this run, if one has started it."""
    return os.environ.get("WANDB_RUN_ID") if os.environ.get("WANDB_SWEEP_ID") else None


def part_from_original(folder: Path, original: Path) -> None:
    """Drops the W&B id of a copied run, so that it gets a new one. A run that was moved keeps its id."""
    ours, theirs = folder / _RUN_ID, original / _RUN_ID
    if not storage.is_url(folder) and ours.is_file() and theirs.is_file() and not ours.samefile(theirs):
        ours.unlink()


def choose_mode(settings: TrackingSettings) -> str:
    """The W&B mode, from the recipe, `WANDB_MODE` and whether there is a login."""
    if settings.wandb != "auto":
        return settings.wandb
    asked = os.environ.get("WANDB_MODE", "online")
    if asked == "disabled":
        return asked
    return "online" if asked == "online" and has_login() else "offline"


def has_login() -> bool:
    """Whether W&B has credentials, in the environment or in `.netrc`."""
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    host = os.environ.get("WANDB_BASE_URL", "api.wandb.ai").split("://")[-1].strip("/")
    try:
        return host in netrc.netrc(os.environ.get("NETRC")).hosts
    except (OSError, netrc.NetrcParseError):
        return False


def episode_table(step: int, episodes: list[Episode]) -> list[dict[str, Any]]:
    """The rows of a step's W&B table. Its cells are numbers, plain strings and images, never HTML."""
    shown = first_groups(episodes, _ROWS)
    images = [images_in(each.messages)[-_IMAGES:] for each in shown]
    small = {each: thumbnail(read_image(each)[0]) for each in set().union(*images)}
    return [
        _row(step, episode) | ({"images": [small[each] for each in own]} if small else {})
        for episode, own in zip(shown, images, strict=True)
    ]


def _row(step: int, episode: Episode) -> dict[str, Any]:
    start = reply_start(episode.messages, len(episode.turn_ends))
    return {
        "step": step,
        "group": episode.group,
        "sample": episode.sample,
        "prompt": shortened(conversation(episode.messages[:start]), _CELL_LENGTH),
        "reply": shortened(conversation(episode.messages[start:]), _CELL_LENGTH),
        "reward": episode.reward,
        "advantage": mean_advantage(episode),
        "components": json.dumps(episode.components),
        "finish": episode.finish,
        "tokens": episode.action_count,
        "error": shortened(episode.error or "", _CELL_LENGTH),
        "source": printable(episode.source),
        "task": episode.task,
    }
