"""`rlhf submit`, `status` and `stop`: a run as a job on a Ray cluster. Each returns the exit status."""

import re
import shlex
import signal
import sys
import tempfile
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from rlhf import storage
from rlhf.cluster.jobs.secrets import seal
from rlhf.cluster.jobs.working_dir import pack
from rlhf.errors import InputError, Interrupted
from rlhf.recipe.loading import load_recipe
from rlhf.recipe.variables import variables_in
from rlhf.tracking.text import printable

if TYPE_CHECKING:
    from rlhf.cluster.jobs.client import Jobs, JobState


@dataclass(frozen=True)
class Extras:
    """What goes with the recipe."""

    variables: list[str]
    files: list[Path]
    requirements: list[str]  # each a requirement, or a file of them


def submit(
    path: str,
    overrides: list[str],
    address: str,
    extras: Extras,
    check: bool,
    detach: bool,
    resubmit: int = 0,
) -> int:
    """Packs the recipe with its files, starts it as a Ray job, and follows it unless `detach` is set."""
    if resubmit < 0 or (resubmit and detach):
        raise InputError("--resubmit takes a count, and needs this command to keep running. Remove --detach.")
    output = load_recipe(path, overrides, as_written=("output_dir",)).output_dir
    if not (storage.is_url(output) or Path(output).is_absolute()):
        raise InputError(
            f"output_dir: '{output}' would land in the job's temporary folder, which Ray deletes. "
            f"{storage.LASTING_OUTPUT}"
        )
    recipe = load_recipe(path, overrides)
    variables = seal(extras.variables)
    requirements = [line for each in extras.requirements for line in _read_requirements(each)]
    if any(re.search(r"https?://[^/@\s$]+@", line) for line in requirements):
        raise InputError("--pip: Ray would store a URL's credentials. Give the nodes a ~/.netrc instead.")
    for name in sorted({*variables_in(str(recipe.saved_form()))} - {*extras.variables}):
        _say(f"The recipe names the variable {name}. The cluster must have it, or else add --env {name}.")
    jobs = _connect(address)
    if check:
        from rlhf.planning.plan import make_plan

        try:
            make_plan(recipe)
        except InputError as error:
            raise InputError(f"{error}\nIf only the cluster has what is missing, add --no-check.") from None
    with tempfile.TemporaryDirectory() as folder:
        for file in pack(recipe, extras.files, Path(folder)):
            _say(f"{file} is too large to send, or not here. The cluster must have it at that path.")
        name = re.sub(r"[^A-Za-z0-9_-]", "_", Path(path).stem)
        job = jobs.submit(name, Path(folder), variables, requirements)
        if detach:
            print(job)
            _say(_next_steps(jobs, job))
            return 0
        _say(f"Submitted {job}")
        for number in range(1, resubmit + 1):
            if not (state := _follow(jobs, job)).was_killed:
                return _report(job, state)
            resuming = ["train.resume=auto"] if recipe.train.resume == "never" else []
            job = jobs.submit(name, Path(folder), variables, requirements, resuming)
            _say(f"The controller died. Submitted again as {job} ({number} of --resubmit={resubmit}).")
        return _report(job, _follow(jobs, job))


def status(job: str, address: str, follow: bool) -> int:
    """Reports a job's state, or follows its log to the end."""
    jobs = _connect(address)
    return _report(job, _follow(jobs, job) if follow else jobs.state(job))


def stop(job: str, address: str) -> int:
    """Asks a job to save and stop."""
    _report(job, _connect(address).stop(job))
    return 0


def _connect(address: str) -> "Jobs":
    if find_spec("opencensus") is None:  # Ray asks for all of ray[default]
        raise InputError("Talking to a cluster needs an extra: pip install 'rlhf[cluster]'")
    from rlhf.cluster.jobs.client import Jobs

    return Jobs(address)


def _follow(jobs: "Jobs", job: str) -> "JobState":
    try:
        return jobs.follow(job, lambda text: print(printable(text), end="", flush=True))
    except KeyboardInterrupt:
        raise Interrupted(f"The job goes on. {_next_steps(jobs, job)}", signal.SIGINT) from None


def _report(job: str, state: "JobState") -> int:
    print(printable(f"{job}: {state.status}. {state.detail}".strip()))
    return state.exit_status or 0


def _next_steps(jobs: "Jobs", job: str) -> str:
    which = shlex.join([job, "--address", jobs.address])
    return f"Follow it with `rlhf status {which} --follow`, and end it with `rlhf stop {which}`."


def _read_requirements(given: str) -> list[str]:
    if not given.endswith(".txt"):
        return [given]
    try:
        lines = [line.strip() for line in Path(given).read_text().splitlines()]
    except OSError as error:
        raise InputError(f"--pip {given}: {error.strerror}. Check the path.") from None
    return [line for line in lines if line and not line.startswith("#")]


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
