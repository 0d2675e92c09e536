"""Mirrors metrics to W&B: online with a login, offline without one, and never asking."""

import netrc
import os
import secrets
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, cast

from rlhf import storage
from rlhf.errors import describe
from rlhf.recipe.tracking import TrackingSettings
from rlhf.tracking.metrics import Metrics


class WandbSink:
    """metrics.jsonl is the record, so trouble with W&B is a warning and training goes on."""

    def __init__(
        self, settings: TrackingSettings, folder: Path, config: dict[str, Any], warn: Callable[[str], None]
    ) -> None:
        self._warn = warn
        self._run: Any = None
        self._owns_service = False
        self.location: str | None = None
        mode = choose_mode(settings)
        if mode != "disabled":
            try:
                self._open(settings, mode, folder, config)
            except Exception as error:
                warn(f"W&B is off for this run ({describe(error)}). Set tracking.wandb=disabled to skip it.")

    def _open(self, settings: TrackingSettings, mode: str, folder: Path, config: dict[str, Any]) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self._owns_service = wandb.run is None
        id_file = folder / "wandb" / "run-id"
        if not id_file.exists():
            storage.make_folder(id_file.parent)
            id_file.write_text(secrets.token_hex(6))
        files = Path(tempfile.mkdtemp(prefix="rlhf-wandb-")) if storage.is_url(folder) else folder
        self._run = wandb.init(
            id=id_file.read_text(),
            resume="allow" if mode == "online" else None,
            reinit="create_new",
            mode=cast(Literal["online", "offline"], mode),
            project=settings.project,
            entity=settings.entity,
            name=settings.name or folder.name,
            dir=files,
            config=config,
            settings=wandb.Settings(silent=True, console="off", init_timeout=30, login_timeout=1),
        )
        # W&B's own step only moves forward, and would drop the steps that a resume does again.
        self._run.define_metric("*", step_metric="step")
        self.location = self._run.url if mode == "online" else f"offline, in {files / 'wandb'}"

    def log(self, step: int, metrics: Metrics) -> None:
        try:
            if self._run is not None:
                self._run.log({"step": step, **metrics})
        except Exception as error:
            self._warn(f"W&B missed step {step} ({describe(error)}).")

    def close(self, failed: bool) -> None:
        try:
            if self._run is not None:
                self._run.finish(exit_code=int(failed))
            if self._owns_service:
                import wandb

                wandb.teardown()
        except Exception as error:
            self._warn(f"W&B did not close cleanly ({describe(error)}).")


def choose_mode(settings: TrackingSettings) -> str:
    if settings.wandb != "auto":
        return settings.wandb
    asked = os.environ.get("WANDB_MODE", "online")
    if asked == "disabled":
        return asked
    return "online" if asked == "online" and _has_login() else "offline"


def _has_login() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    host = os.environ.get("WANDB_BASE_URL", "api.wandb.ai").split("://")[-1].strip("/")
    try:
        return host in netrc.netrc(os.environ.get("NETRC")).hosts
    except (OSError, netrc.NetrcParseError):
        return False
