"""A run's folder may be a path or an fsspec URL. These are the operations that differ between the two.

An object store has no folders, no appending and no renaming, but an object appears whole or not at all.
"""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

from rlhf.errors import InputError

LASTING_OUTPUT = "Give an absolute path that every node shares, or a URL such as s3://BUCKET/RUN."
_RAY_JOB_FOLDER = "/runtime_resources/working_dir_files/"


def is_url(path: str | Path) -> bool:
    """Whether the path is an fsspec URL."""
    return "://" in str(path)


def in_ray_job_folder(path: str | Path) -> bool:
    """Ray unpacks a job there, and deletes it later."""
    return _RAY_JOB_FOLDER in f"{path}/"


def as_path(text: str) -> Path:
    """A `Path`, or for a URL an object with the same methods."""
    if not is_url(text):
        return Path(text)
    import fsspec
    from upath import UPath

    try:
        fsspec.get_filesystem_class(text.partition("://")[0])
        # Other processes write here too, so listings must not be remembered.
        return cast(Path, UPath(text, use_listings_cache=False))
    except (ImportError, ValueError) as error:
        raise InputError(f"Cannot open {text}: {error}.") from None


def make_folder(folder: Path) -> None:
    """Creates a folder and its parents."""
    if not is_url(folder):
        folder.mkdir(parents=True, exist_ok=True)
    else:
        remote: Any = folder
        remote.fs.makedirs(remote.path, exist_ok=True)


def remove_folder(folder: Path) -> None:
    """Removes a folder with all that it holds, if it exists."""
    if not is_url(folder):
        shutil.rmtree(folder, ignore_errors=True)
    elif folder.exists():
        remote: Any = folder
        remote.fs.rm(remote.path, recursive=True)


def write_whole(file: Path, content: str | bytes) -> None:
    """Writes a file atomically, so that a reader finds the old content or the new."""
    data = content.encode() if isinstance(content, str) else content
    if is_url(file):
        file.write_bytes(data)
    else:
        partial = file.with_name(f"{file.name}.partial")
        partial.write_bytes(data)
        _flush(partial)
        partial.replace(file)
        _flush(file.parent)


def append(file: Path, text: str) -> None:
    """Adds text to a file. A file at a URL is written again whole."""
    if is_url(file):
        file.write_text((file.read_text() if file.exists() else "") + text)
    else:
        with file.open("a") as stream:
            stream.write(text)
        _flush(file)


def checksums(files: Iterable[Path]) -> dict[str, str]:
    """The SHA-256 of each, by its name."""

    def of(file: Path) -> tuple[str, str]:
        digest = hashlib.sha256()
        with file.open("rb") as stream:
            while chunk := stream.read(2**23):
                digest.update(chunk)
        return file.name, digest.hexdigest()

    with ThreadPoolExecutor(8) as threads:
        return dict(threads.map(of, sorted(files)))


def verify(folder: Path, expected: dict[str, str]) -> None:
    """Raises ValueError for a file that has changed, and OSError for one that is gone."""
    for name, found in checksums(folder / name for name in expected).items():
        if found != expected.get(name):
            raise ValueError(f"{name} does not match its checksum")


def flush_to_disk(folder: Path) -> None:
    """Makes a local folder's files durable."""
    for path in () if is_url(folder) else (*folder.iterdir(), folder):
        _flush(path)


@contextmanager
def removed_if_unwritable(folder: Path) -> Iterator[None]:
    """Removes the folder if writing it fails, since it may be what fills the disk."""
    try:
        yield
    except OSError:
        with suppress(OSError):
            remove_folder(folder)
        raise


@contextmanager
def local_stand_in(folder: Path) -> Iterator[Path]:
    """For libraries that write only to a disk. The files are in `folder` afterwards."""
    if not is_url(folder):
        yield folder
        return
    remote: Any = folder
    with tempfile.TemporaryDirectory() as scratch:
        yield Path(scratch)
        remote.fs.put(f"{scratch}/", f"{remote.path}/", recursive=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
