"""Hands a starting `python -m rlhf` or Ray worker over to the fork server, which has imported the libraries.

The process that was started stays as a stand-in. It passes its signals on, and ends as the fork ends.
"""

import os
import sys

ADDRESS = "FORK_SERVER"
NAMESPACES = ("net", "pid", "mnt")
is_fork = False


def hand_over():
    """Returns only if this interpreter is to run its program itself."""
    words = sys.orig_argv[1:] or [""]
    is_heavy = words[:2] == ["-m", "rlhf"] or words[0].endswith("/ray/_private/workers/default_worker.py")
    if is_heavy and ADDRESS in os.environ and not is_fork:
        _stand_in(words)


def _stand_in(words):
    import json
    import signal
    import socket

    request = {
        "words": words,
        "environment": dict(os.environ),
        "folder": os.getcwd(),  # noqa: PTH109
        "path": sys.path,
        "unbuffered": sys.stdout.write_through,
    }
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(os.environ[ADDRESS])
        namespaces = [os.open(f"/proc/self/ns/{name}", os.O_RDONLY) for name in NAMESPACES]
        socket.send_fds(server, [b"."], [0, 1, 2, *namespaces])
        for each in namespaces:
            os.close(each)
        server.sendall(json.dumps(request).encode() + b"\n")
        if not server.recv(1):
            return
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM):
            signal.signal(number, lambda number, _: server.send(bytes([number])))
        server.send(b".")
        status = int(server.recv(16) or -signal.SIGKILL)
        if status < 0:
            if status != -signal.SIGKILL:
                signal.signal(-status, signal.SIG_DFL)
            signal.raise_signal(-status)
        os._exit(status)
