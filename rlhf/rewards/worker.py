"""The program of a reward process: pickled calls come in on stdin, and results leave on stdout."""

import asyncio
import inspect
import math
import os
import pickle
import signal
import sys
from typing import Any, BinaryIO

from rlhf.errors import InputError
from rlhf.masking import masked_console, remember
from rlhf.rewards.call import Score
from rlhf.rewards.failures import RewardFailure, failure_of
from rlhf.rewards.functions import load_function
from rlhf.user_code import ending_forks, file_of

HEADER_BYTES = 8
_GRACE_SECONDS = 5


def frame(message: Any) -> bytes:
    """Pickles a message behind its length, for the pipe."""
    body = pickle.dumps(message)
    return len(body).to_bytes(HEADER_BYTES) + body


def _receive(stream: BinaryIO) -> Any:
    header = stream.read(HEADER_BYTES)
    return pickle.loads(stream.read(int.from_bytes(header))) if header else None


def main() -> None:
    """Loads the reward function, and answers calls until the pipe closes."""
    # The channel moves off the standard streams, so that a print or an input() cannot corrupt it.
    calls, results = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    def send(result: list[Score] | RewardFailure | None) -> None:
        sys.stdout.flush()
        results.write(frame(result))
        results.flush()

    settings, sys.path[:], secrets = _receive(calls)
    remember(secrets)
    try:
        function = load_function(settings)
    except InputError as error:
        send(RewardFailure(str(error)))
        return
    send(None)
    with asyncio.Runner() as runner:
        while (call := _receive(calls)) is not None:
            # The controller kills a call that is late. This ends one whose controller has died.
            signal.alarm(math.ceil(settings.timeout_seconds) + _GRACE_SECONDS)
            try:
                with ending_forks():
                    result = function(*call.args, **call.kwargs)
                    scores = call.read(runner.run(result) if inspect.iscoroutine(result) else result)
            except BaseException as error:  # SystemExit, CancelledError and some libraries' timeouts too
                scores = failure_of(error, file_of(settings.code))
            signal.alarm(0)
            send(scores)


if __name__ == "__main__":
    with masked_console():
        main()
