"""The first process in a workspace. It is sent as text, so it may import only the standard library.

It reads a line of JSON and a command's input, runs the command, and writes a line of JSON and the output. It
ends when its input closes. As process 1 of its namespace it takes every other process with it, and none of
them can kill it.
"""

# ruff: noqa: PTH102, PTH211 (pathlib is slow to import)
import contextlib
import ctypes
import json
import os
import resource
import select
import signal
import sys
import time

_SET_DUMPABLE, _OPEN_FILES, _POLL_SECONDS = 4, 256, 0.005


def start(command: str, stdin: bytes) -> tuple[int, int]:
    """Starts bash within the limits, and returns its process and the pipe of its output."""
    feed, (output, writing) = os.memfd_create("stdin"), os.pipe()
    os.write(feed, stdin)
    os.lseek(feed, 0, os.SEEK_SET)
    if not (process := os.fork()):
        try:
            os.setsid()
            for source, target in ((feed, 0), (writing, 1), (writing, 2)):
                os.dup2(source, target)
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)
            limits = {"AS": int(sys.argv[1]), "NPROC": int(sys.argv[2]) + 1, "NOFILE": _OPEN_FILES, "CORE": 0}
            for name, value in limits.items():
                hard = resource.getrlimit(kind := getattr(resource, f"RLIMIT_{name}"))[1]
                resource.setrlimit(kind, (value if hard == resource.RLIM_INFINITY else min(value, hard),) * 2)
            os.chdir("/tmp/work")
            os.execvp("bash", ["bash", "-c", command])
        except (OSError, ValueError) as error:
            os.write(2, f"{error}\n".encode())
        finally:
            os._exit(127)
    os.close(feed)
    os.close(writing)
    return process, output


def reap(process: int) -> int | None:
    """Takes every process that has ended, and returns this one's status if it has."""
    status = None
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            status = os.waitstatus_to_exitcode(ended[1]) if ended[0] == process else status
    except ChildProcessError:
        pass
    return status


def end_session(leader: int) -> None:
    """Kills a command's session. Its process group would miss `timeout`, which makes one of its own."""
    os.killpg(leader, signal.SIGKILL)
    for process in [int(each.name) for each in os.scandir("/proc") if each.name.isdecimal()]:
        with contextlib.suppress(ProcessLookupError):
            if os.getsid(process) == leader:
                os.killpg(os.getpgid(process), signal.SIGKILL)


def run(command: str, stdin: bytes, seconds: float, max_bytes: int) -> tuple[int | None, bytes]:
    """Runs a command. It waits for the exit, since a process in the background may hold the pipe open."""
    reap(0)
    (process, pipe), output, deadline = start(command, stdin), bytearray(), time.monotonic() + seconds
    status, watched = None, [0, pipe]
    while len(output) <= max_bytes and time.monotonic() < deadline:
        status = reap(process) if status is None else status
        ready = select.select(watched, [], [], _POLL_SECONDS * (status is None))[0]
        if 0 in ready:  # the trainer has gone, or has given the episode up
            os._exit(0)
        if ready and (chunk := os.read(pipe, 1 << 16)):
            output += chunk
        elif status is not None:
            break
        elif ready:
            watched.remove(pipe)
    os.close(pipe)
    if status is None:
        end_session(process)
        os.waitpid(process, 0)
        time.sleep(10 * _POLL_SECONDS)  # for its children to end too
    return status if len(output) <= max_bytes else None, bytes(output)


def main() -> None:
    """Serves commands until its input closes."""
    # Otherwise a command could open this process's pipes, and forge a status.
    ctypes.CDLL(None).prctl(_SET_DUMPABLE, 0)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # process 1 receives only the signals that it handles
    os.mkdir("/tmp/work")
    os.mkdir("/tmp/.bin")
    for name in ("python", "python3"):
        os.symlink(sys.executable, f"/tmp/.bin/{name}")
    os.environ["PATH"] = f"/tmp/.bin:{os.environ['PATH']}"
    while line := sys.stdin.buffer.readline():
        command, size, seconds, max_bytes = json.loads(line)
        status, output = run(command, sys.stdin.buffer.read(size), seconds, max_bytes)
        sys.stdout.buffer.write(json.dumps([status, len(output)]).encode() + b"\n" + output)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
