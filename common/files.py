"""Checking users' paths, writing files atomically, and locking files."""

import errno
import fcntl
import hashlib
import json
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from longtail.common.errors import UserError
from longtail.common.urls import was_url

AnyPath = str | os.PathLike[str]
UNFINISHED_SUFFIX = ".unfinished"
NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # These errors mean that the file system has no locks.
_held_locks: list[Path] = []  # This process holds a POSIX lock on each of these files.


def path_or_url(value: object, name: str) -> str:
    """Return the argument called `name` as a string, or raise if it is not a path."""
    if not isinstance(value, str | os.PathLike):
        raise UserError(f"{name} must be a path, not a {type(value).__name__}.")
    return os.fspath(value)


def local_path(value: object, name: str = "--out") -> Path:
    """Return the argument called `name` as a local path.

    A URL raises an error, because `Path("s3://a/b")` would mean a local folder called `s3:`.
    """
    if was_url(text := path_or_url(value, name)):
        shown = re.sub(":/+", "://", text, count=1)
        raise UserError(f"{name} must be a path on this machine or a mounted disk, and {shown} is a URL.")
    return Path(text)


def is_remote(path: Path) -> bool:
    """Return whether `path` is in an object store such as S3. Such paths are `UPath` objects, not `Path`s."""
    return not isinstance(path, Path)


def check_new(path: Path) -> None:
    """Raise if the --out file is a URL or already exists. Call this early, so that no work is wasted."""
    if os.path.lexists(local_path(path)):
        raise UserError(f"{path} exists already. Give a new file as --out.")


@contextmanager
def atomic_path(path: Path, new: bool = False) -> Iterator[Path]:
    """Yield an empty temporary file, which replaces the local `path` once it is complete and flushed to disk.

    With `new`, an existing file is never replaced, even if it appears in the meantime.
    """
    try:
        with _temporary_beside(path) as temporary:
            yield temporary
            with temporary.open("r+b") as file:
                os.fsync(file.fileno())
            if new:
                _link_new(temporary, path)
            else:
                temporary.replace(path)
    except OSError as error:
        if error.filename is None or str(error.filename).endswith(UNFINISHED_SUFFIX):
            error.filename = str(path)
        raise


@contextmanager
def _temporary_beside(path: Path) -> Iterator[Path]:
    """Yield a locked temporary file in the same folder as `path`.

    The names `.NAME.unfinished`, `.NAME.1.unfinished` and so on are tried in turn, skipping any that another writer has
    locked. The names are predictable so that a killed writer's leftover file can be found and removed without listing
    the folder.
    """
    taken = 0
    while True:
        temporary = path.with_name(f".{path.name[:60]}{f'.{taken}' if taken else ''}{UNFINISHED_SUFFIX}")
        with temporary.open("ab") as file:
            if not _try_lock(fcntl.flock, file):
                taken += 1
            elif _is_named(file, temporary):  # If this is false, the previous writer has just renamed the file.
                if (status := os.fstat(file.fileno())).st_size or status.st_nlink > 1:
                    temporary.unlink()
                    continue
                try:
                    yield temporary
                except BaseException:
                    temporary.unlink(missing_ok=True)
                    raise
                return


def _is_named(file: IO[bytes], path: Path) -> bool:
    """Return whether `path` still refers to the open `file`."""
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


def _link_new(temporary: Path, path: Path) -> None:
    try:
        os.link(temporary, path)  # Unlike a rename, this fails if `path` exists.
    except OSError:  # Either `path` exists, or the disk has no hard links, as on exFAT.
        check_new(path)
        temporary.replace(path)
    else:
        temporary.unlink()


@contextmanager
def atomic_writer(path: Path, new: bool = False) -> Iterator[IO[bytes]]:
    """Like `atomic_path`, but yield the temporary file opened for writing."""
    with atomic_path(path, new) as temporary, temporary.open("wb") as file:
        yield file


def write_atomically(path: Path, content: bytes | str, new: bool = False) -> None:
    with atomic_writer(path, new) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def write_new(path: Path, content: bytes | str) -> None:
    """Write a user's --out file and create its folder. An existing file is never replaced."""
    check_new(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content, new=True)


def write_json(path: Path, value: Any, indent: int | None = None) -> None:
    write_atomically(path, json.dumps(value, indent=indent) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is damaged: {error}") from None


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(value: Any) -> str:
    """Return a short, stable hash of any JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


@contextmanager
def locked(path: Path, busy: str, patience: float = 0, shared: bool = False) -> Iterator[None]:
    """Lock `path`, or raise a `UserError` with the message `busy` after waiting `patience` seconds.

    Any number of processes can hold a `shared` lock together. A POSIX lock is used because it works over NFS and is
    released when its process ends. It is also not inherited by data loader workers, which may outlive a killed parent.
    """
    deadline = time.monotonic() + patience
    with path.open("a+") as file:
        while not _try_lock(fcntl.lockf, file, fcntl.LOCK_SH if shared else fcntl.LOCK_EX):
            if time.monotonic() >= deadline:
                raise UserError(busy)
            time.sleep(0.1)
        _held_locks.append(resolved := path.resolve())
        try:
            yield
        finally:
            _held_locks.remove(resolved)


def is_locked(path: Path) -> bool:
    """Return whether any process holds `path` with `locked`, without taking the lock or writing anything."""
    if path.resolve() in _held_locks:  # Closing the file here would release this process's own lock.
        return True
    try:
        with path.open("rb") as file:
            try:
                os.lockf(file.fileno(), os.F_TEST, 0)
            except (BlockingIOError, PermissionError):
                return True
    except OSError as error:
        if error.errno not in (errno.ENOENT, *NO_LOCKS):
            raise
    return False


def _try_lock(lock: Callable[[IO[Any], int], object], file: IO[Any], kind: int = fcntl.LOCK_EX) -> bool:
    try:
        lock(file, kind | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError as error:
        if error.errno not in NO_LOCKS:
            raise
    return True
