"""The first process in the sandbox. It is sent as text, so it may import only the standard library.

It forks the program, and writes two lines to a socket: "started", and then the exit status. It ends when
the program does or the socket closes, so a program cannot outlive even a trainer that was killed. As
process 1 of its namespace it takes every other process with it, and none of them can kill it.
"""

import os
import resource
import select
import signal
import site
import sys

_OPEN_FILES = 256


def supervise(program: int, channel: int, wakeups: int) -> None:
    """Reaps children and reports the program's exit status, until the channel closes."""
    try:
        while channel not in select.select([channel, wakeups], [], [])[0]:
            os.read(wakeups, 4096)
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == program:
                    os.write(channel, b"%d\n" % os.waitstatus_to_exitcode(ended[1]))
                    return
    finally:
        if os.getpid() != 1:  # without a namespace, the process group is all there is to end
            os.killpg(0, signal.SIGKILL)
        os._exit(0)


def restrict(memory_bytes: int, processes: int) -> None:
    """Limits this process's memory, files and children."""
    limits = {
        resource.RLIMIT_CORE: 0,
        resource.RLIMIT_FSIZE: memory_bytes,
        resource.RLIMIT_NOFILE: _OPEN_FILES,
    }
    if sys.platform == "linux":  # macOS refuses this one
        limits[resource.RLIMIT_AS] = memory_bytes
    if os.getppid() == 1:  # outside a namespace, it would count all of the user's processes
        limits[resource.RLIMIT_NPROC] = processes + 1
    for kind, value in limits.items():
        hard = resource.getrlimit(kind)[1]
        allowed = value if hard == resource.RLIM_INFINITY else min(value, hard)
        resource.setrlimit(kind, (allowed, allowed))


def execute(source: bytes, packages: list[str]) -> None:
    """As `python main.py` would, without the cost of a second interpreter."""
    sys.argv, sys.path = ["main.py"], ["", *sys.path, *packages]
    site.setquit()
    module = sys.modules["__main__"] = type(sys)("__main__")
    module.__file__ = "main.py"
    try:
        exec(compile(source, "main.py", "exec"), vars(module))
    except Exception as error:
        frames = error.__traceback__ and error.__traceback__.tb_next  # leaves this function out
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(1)


def main() -> None:
    """Starts the program within its limits, and supervises it."""
    channel, code, memory_bytes, processes = map(int, sys.argv[1:5])
    source = os.read(code, os.fstat(code).st_size)
    with open("main.py", "wb") as file:  # noqa: PTH123 (pathlib is slow to import)
        file.write(source)
    wakeups, waker = os.pipe()
    os.set_blocking(waker, False)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # process 1 receives only the signals that it handles
    if program := os.fork():
        supervise(program, channel, wakeups)
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    restrict(memory_bytes, processes)
    os.write(channel, b"started\n")
    for descriptor in (channel, code, wakeups, waker):
        os.close(descriptor)
    execute(source, sys.argv[5:])


if __name__ == "__main__":
    main()
