"""The bubblewrap command line: what a program sees of this machine."""

import os
import shutil
import site
import sys
from pathlib import Path

from rlhf.errors import Unavailable

SCRATCH = "/tmp"
# The binary behind a virtual environment's link: no .pth file then leads it to an editable project.
INTERPRETER = Path(sys.executable).resolve()

# Not all of /usr: images keep projects in /usr/src, and /usr/local/etc holds settings.
_SYSTEM = ("/bin", "/lib", "/lib64", "/usr/bin", "/usr/lib", "/usr/lib64", "/etc/ld.so.cache")
_NOBODY = "65534"


def package_folders() -> list[str]:
    """The folders of installed packages, which a program may read."""
    return [str(Path(folder).resolve()) for folder in site.getsitepackages()]


def command(scratch_bytes: int) -> list[str]:
    """What goes before the interpreter's own command line."""
    bwrap, view = _find("bwrap", "bubblewrap"), _read_only_view()
    scratch = ["--size", str(scratch_bytes), "--tmpfs"]
    return [
        *(_leave_root(bwrap, view) if os.geteuid() == 0 else ()),
        *(bwrap, "--unshare-all", "--unshare-user", "--disable-userns", "--as-pid-1", "--die-with-parent"),
        *("--hostname", "sandbox", "--proc", "/proc", "--dev", "/dev"),
        *(*scratch, SCRATCH, *scratch, "/dev/shm", "--chdir", SCRATCH),
        *view,
        *("--remount-ro", "/dev", "--remount-ro", "/", "--"),
    ]


def _read_only_view() -> list[str]:
    """Libraries, never a whole prefix: that can be the home or the project folder itself."""
    prefixes = (Path(sys.base_prefix), Path(sys.base_prefix).resolve(), INTERPRETER.parent.parent)
    libraries = [str(prefix / name) for prefix in prefixes for name in ("lib", sys.platlibdir)]
    paths = sorted({*_SYSTEM, *libraries, *package_folders(), str(INTERPRETER)})
    outermost = [path for path in paths if not any(path.startswith(f"{other}/") for other in paths)]
    return _mounts(outermost)


def _mounts(paths: list[str]) -> list[str]:
    """The parents are made first, since those that a mount makes are closed to other users."""
    return [word for path in paths for word in ("--dir", str(Path(path).parent), "--ro-bind-try", path, path)]


def _leave_root(bwrap: str, view: list[str]) -> list[str]:
    """The kernel never limits root's processes, not even in a user namespace, so `nobody` builds the sandbox.

    An outer bubblewrap first mounts the view for it, since it could not reach an interpreter under /root.
    """
    setpriv = _find("setpriv", "util-linux")
    return [
        *(bwrap, "--die-with-parent", "--bind", "/proc", "/proc", "--dev", "/dev", "--dir", SCRATCH, *view),
        *(*_mounts([bwrap, setpriv]), "--"),
        *(setpriv, "--reuid", _NOBODY, "--regid", _NOBODY, "--clear-groups", "--inh-caps=-all", "--"),
    ]


def _find(program: str, package: str) -> str:
    if path := shutil.which(program):
        return str(Path(path).resolve())
    raise Unavailable(f"'{program}', of the package {package}, is not on the PATH")
