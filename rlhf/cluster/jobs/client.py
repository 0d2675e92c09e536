"""Ray's Jobs API, with a deadline on every request and one plain message for each way that it fails."""

import asyncio
import logging
import os
import secrets
import shlex
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import ray
import requests
from ray.exceptions import AuthenticationError
from ray.job_submission import JobStatus, JobSubmissionClient

from rlhf.cluster.jobs.secrets import cluster_token
from rlhf.cluster.jobs.working_dir import RECIPE_FILE
from rlhf.errors import InputError, RunError, describe

_CONNECT_SECONDS, _ANSWER_SECONDS, _SAVING_SECONDS = 10, 120, 3600
_OLDEST_RAY = (2, 58)
_STOPPED = 143


@dataclass(frozen=True)
class JobState:
    """What Ray reports of a submitted job."""

    status: str
    detail: str
    exit_status: int | None  # None until it has ended
    was_killed: bool  # its controller ended without a word, so the same job may well go on


class _Client(JobSubmissionClient):
    """Ray's client, with deadlines, and with exactly the token that it is given."""

    def __init__(self, address: str, token: str | None) -> None:
        self._own_headers = {"authorization": f"Bearer {token}"} if token else {}
        # Given no such header, Ray would ask for a token before it has tried the address.
        super().__init__(address, headers={"authorization": ""})

    def _do_request(self, method: str, endpoint: str, **options: Any) -> requests.Response:
        self._headers = self._own_headers  # the log's web socket reads these too
        return super()._do_request(method, endpoint, timeout=(_CONNECT_SECONDS, _ANSWER_SECONDS), **options)


def _connect(address: str, token: str | None) -> _Client:
    """A cluster with authentication off refuses every token, such as one that another Ray left here."""
    try:
        return _Client(address, token)
    except AuthenticationError:
        if not token:
            raise
    client = _Client(address, None)
    print(f"warning: the cluster at {address} has authentication off, so no token is used.", file=sys.stderr)
    return client


class Jobs:
    """The jobs of the cluster whose dashboard is at an address."""

    def __init__(self, address: str) -> None:
        if not address.startswith(("http://", "https://")):
            raise InputError(
                f"--address {address} should be the URL of Ray's dashboard, as in http://HEAD:8265."
            )
        for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):
            os.environ.pop(name, None)  # Ray would prefer these to the address that was asked for
        for name in ("ray", "ray.dashboard.modules.dashboard_sdk", "ray.dashboard.modules.job.sdk"):
            logging.getLogger(name).setLevel(logging.ERROR)
        self.address, token = address, cluster_token()
        with self._explained():
            self._client = _connect(address, token)
            theirs = str(self._client._server_ray_version)
        if tuple(map(int, theirs.split(".")[:2])) < _OLDEST_RAY:
            raise InputError(
                f"The cluster at {address} runs Ray {theirs}, and rlhf needs "
                f"{'.'.join(map(str, _OLDEST_RAY))} or later (here: {ray.__version__}). Upgrade the cluster."
            )

    def submit(
        self,
        name: str,
        working_dir: Path,
        variables: dict[str, str],
        requirements: list[str],
        overrides: Sequence[str] = (),
    ) -> str:
        """Uploads the folder and starts the job."""
        environment = {
            "working_dir": str(working_dir),
            "env_vars": {
                "RAY_JOB_STOP_WAIT_TIME_S": str(_SAVING_SECONDS),
                "PYTHONUNBUFFERED": "1",
                "RAY_COLOR_PREFIX": "0",
                "RAY_DEDUP_LOGS": "0",  # its note on repeated lines is always coloured
                **variables,
            },
            **({"pip": requirements} if requirements else {}),
        }
        with self._explained():
            return self._client.submit_job(
                entrypoint=shlex.join(["exec", "python", "-m", "rlhf", "train", RECIPE_FILE, *overrides]),
                submission_id=f"{name}-{secrets.token_hex(4)}",
                runtime_env=environment,
            )

    def state(self, job: str) -> JobState:
        """The job's state, with the exit status that it stands for."""
        with self._explained(job):
            info = self._client.get_job_info(job)
        failure = info.driver_exit_code or 1  # negative after a signal
        codes = {JobStatus.SUCCEEDED: 0, JobStatus.STOPPED: _STOPPED, JobStatus.FAILED: max(failure, 1)}
        # Where the controller ran, its own words are in the log, which Ray would repeat here.
        detail = "" if info.driver_exit_code is not None or info.status != JobStatus.FAILED else info.message
        killed = failure < 0 or info.error_type == "JOB_SUPERVISOR_ACTOR_DIED"
        if failure < 0 and info.status == JobStatus.FAILED:
            detail = f"Its controller died of signal {-failure}. Submit it again to resume."
        was_killed = killed and info.status == JobStatus.FAILED
        return JobState(info.status.value.lower(), detail or "", codes.get(info.status), was_killed)

    def follow(self, job: str, write: Callable[[str], None]) -> JobState:
        """Writes the job's log from its start, until it ends."""

        async def tail() -> None:
            async for text in self._client.tail_job_logs(job):
                write(text)

        self.state(job)
        # Ray sends no log for a job that never started.
        with self._explained(job), suppress(aiohttp.WSServerHandshakeError):
            asyncio.run(tail())
        return self._wait_for_end(job)

    def stop(self, job: str) -> JobState:
        """Asks the job to stop, and waits until it has."""
        with self._explained(job):
            self._client.stop_job(job)
        return self._wait_for_end(job)

    def _wait_for_end(self, job: str) -> JobState:
        deadline = time.monotonic() + _SAVING_SECONDS + _ANSWER_SECONDS
        while (state := self.state(job)).exit_status is None:
            if time.monotonic() > deadline:
                raise RunError(f"The job {job} is still {state.status}. Ask again with: rlhf status {job}")
            time.sleep(0.5)
        return state

    @contextmanager
    def _explained(self, job: str | None = None) -> Iterator[None]:
        goes_on = f" The job {job} may still be running." if job else ""
        try:
            yield
        except BrokenPipeError:
            raise
        except AuthenticationError:
            problem = "refused the token" if cluster_token() else "wants a token"
            raise InputError(
                f"The cluster at {self.address} {problem}. "
                "Set RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH to its own."
            ) from None
        except (ConnectionError, requests.Timeout, requests.ConnectionError, aiohttp.ClientError):
            raise RunError(
                f"No Ray dashboard answers at {self.address}. Check the address, its port (8265 by default) "
                f"and any tunnel.{goes_on}"
            ) from None
        except (RuntimeError, ValueError, KeyError, requests.RequestException) as error:
            if job and "does not exist" in str(error):
                raise InputError(f"The cluster at {self.address} has no job '{job}'. Check the id.") from None
            raise RunError(
                f"{self.address} did not answer as Ray does: {describe(error):.300}.{goes_on}"
            ) from None
