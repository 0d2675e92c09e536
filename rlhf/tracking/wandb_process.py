"""The program that makes a run's calls to W&B. Standard input is the spool of a `WandbSink`."""

import base64
import io
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

_POLL_SECONDS = 0.1


def main(parent: int) -> None:
    """Sends the spool's messages to W&B, and reports back to the process `parent`."""
    # The sink reads standard output, so nothing else may print there.
    news = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def tell(**fields: str) -> None:
        if os.getppid() == parent:
            os.write(news, json.dumps(fields).encode() + b"\n")

    messages = _follow_spool(parent)
    job = next(messages)
    threading.Thread(target=_end_after, args=(parent, job["closing_seconds"]), daemon=True).start()
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    # Tables wait there until they are uploaded, so an offline run needs it beside its other files.
    os.environ.setdefault("WANDB_DATA_DIR", str(Path(job["run"]["dir"], "wandb")))
    os.environ.pop("WANDB_SERVICE", None)  # that of a program that uses W&B itself
    try:
        _mirror(job, messages, tell)
    except Exception as error:
        tell(warning=f"W&B is off for the rest of this run ({_brief(error)}).")
    os._exit(0)  # W&B's exit hooks would wait for a service that may be gone


def _mirror(job: dict[str, Any], messages: Iterator[dict[str, Any]], tell: Callable[..., None]) -> None:
    import wandb

    options, seconds = job["run"], job["server_seconds"]
    # The code that W&B would save as the run's is this file.
    quiet: dict[str, Any] = {"silent": True, "console": "off", "save_code": False, "login_timeout": 1}
    run = None
    if options["mode"] == "online":
        try:
            deadlines = {"init_timeout": seconds, "finish_timeout": seconds, "finish_timeout_raises": True}
            run = wandb.init(**options, resume="allow", settings=quiet | deadlines)
            tell(url=str(run.url))
        except Exception as error:
            tell(warning=f"W&B goes on offline ({_brief(error)}). Upload it later with `wandb sync`.")
            wandb.teardown()
    if run is None:
        run = wandb.init(**options | {"mode": "offline"}, settings=quiet)
    # W&B's own step only moves forward, and would drop the steps that a resume does again.
    run.define_metric("step", hidden=True)
    run.define_metric("*", step_metric="step")
    for message in messages:
        if "metrics" in message:
            run.log({"step": message["step"], **message["metrics"]})
        elif rows := message.get("table"):
            for row in (each for each in rows if "images" in each):
                from PIL import Image

                files = (io.BytesIO(base64.b64decode(each.partition(",")[2])) for each in row["images"])
                row["images"] = [wandb.Image(Image.open(each)) for each in files]
            table = wandb.Table(columns=[*rows[0]], data=[[*row.values()] for row in rows])
            run.log({"step": message["step"], "episodes/sample": table})
        elif "exit_code" in message:
            try:
                run.finish(exit_code=message["exit_code"])
            except TimeoutError:
                tell(warning="W&B's server did not take the last steps. Upload them with `wandb sync`.")
            wandb.teardown()
            return


def _follow_spool(parent: int) -> Iterator[dict[str, Any]]:
    line = b""
    while True:
        orphaned = os.getppid() != parent  # asked first, so that all it wrote is still read
        line += sys.stdin.buffer.readline()
        if line.endswith(b"\n"):
            yield json.loads(line)
            line = b""
        elif orphaned:
            yield {"exit_code": 1}
        else:
            time.sleep(_POLL_SECONDS)


def _end_after(parent: int, seconds: float) -> None:
    """A run that was killed cannot enforce the deadline itself. W&B's service ends when this process does."""
    while os.getppid() == parent:
        time.sleep(_POLL_SECONDS)
    time.sleep(seconds)
    signal.raise_signal(signal.SIGKILL)


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0][:300]


if __name__ == "__main__":
    main(int(sys.argv[1]))
