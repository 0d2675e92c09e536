"""Imports torch, transformers and peft once, and runs the programs of fork_client.py in forks of itself.

A fork has its client's arguments, environment, folder, streams and namespaces, and imports rlhf and Ray for
itself. It differs from a new interpreter in its parent, its process group and a shared hash seed.
A test that is about those, or about what is imported, takes the fixture `new_interpreters`.
"""

import ctypes
import functools
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import fork_client

LIBRARIES = (
    "peft",
    "torch._inductor.compile_fx",  # bitsandbytes brings it in
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
)
# A client that differs from us in one of these is sent back, to import the libraries itself.
READ_AT_IMPORT = ("HF_", "MKL_", "OMP_", "PYTHONHASHSEED", "TORCH_", "TRANSFORMERS_", "TRITON_INTERPRET")


def read_at_import(environment):
    return {name: value for name, value in environment.items() if name.startswith(READ_AT_IMPORT)}


@functools.cache
def import_libraries():
    """At the first request, so that tests which start nothing pay nothing."""
    gc.disable()
    for name in LIBRARIES:
        importlib.import_module(name)
    gc.freeze()  # or a fork's collections would copy every page
    gc.enable()


def serve(listener):
    """Ends when the standard input does. Returns in a child, with a client, its request and its files."""
    ours = read_at_import(os.environ)
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        client, files = listener.accept()[0], []
        with suppress(ConnectionError, json.JSONDecodeError):  # it may be killed at any moment
            files = socket.recv_fds(client, 1, 3 + len(fork_client.NAMESPACES))[1]
            with client.makefile("rb") as lines:
                request = json.loads(lines.readline())
            if read_at_import(request["environment"]) == ours:
                import_libraries()
                signal.signal(signal.SIGCHLD, reap)
                if os.fork() == 0:
                    return client, request, files
        client.close()
        for each in files:
            os.close(each)
    os._exit(0)


def reap(*_):
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def enter(namespaces):
    """That of process ids takes effect at the next fork."""
    for name, file in zip(fork_client.NAMESPACES, namespaces, strict=True):
        is_ours = os.path.samestat(os.fstat(file), Path("/proc/self/ns", name).stat())
        if not is_ours and ctypes.CDLL(None).setns(file, 0) != 0:
            os._exit(1)
        os.close(file)


def fork_and_watch(client):
    """Returns in the fork. Its parent sends it the client's signals, and the client its status."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        client.send(b".")
        client.recv(1)  # from now on it passes its signals on
    except ConnectionError:
        os._exit(0)
    if (fork := os.fork()) == 0:
        return
    ended = os.pidfd_open(fork)
    try:
        while ended not in select.select([ended, client], [], [])[0]:
            os.kill(fork, client.recv(1)[0])
    except (ConnectionError, IndexError):  # the client was killed
        os.kill(fork, signal.SIGKILL)
    with suppress(ConnectionError):
        client.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1]))
    os._exit(0)


def run(request, streams):
    os.setpgid(0, 0)
    os.chdir(request["folder"])
    for number, file in enumerate(streams):
        os.dup2(file, number)
        os.close(file)
    sys.stdout.reconfigure(write_through=request["unbuffered"])
    os.environ.clear()
    os.environ.update(request["environment"])
    tempfile.tempdir = None
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].default_generator.seed()

    sys.path[:], fork_client.is_fork = request["path"], True
    sys.path_importer_cache.clear()
    sys.modules.pop("sitecustomize", None)
    importlib.import_module("sitecustomize")  # the client may have another
    if request["words"][0] == "-m":
        sys.argv[:], sys.path[:0] = request["words"][1:], [request["folder"]]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv[:], sys.path[:0] = request["words"], [str(Path(request["words"][0]).parent)]
        runpy.run_path(sys.argv[0], run_name="__main__")


def main():
    with socket.socket(fileno=int(sys.argv[1])) as listener:
        client, request, files = serve(listener)
    with client:
        enter(files[3:])
        fork_and_watch(client)
    run(request, files[:3])


if __name__ == "__main__":
    main()
