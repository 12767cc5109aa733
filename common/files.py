"""Writing that a kill or a full disk cannot leave half done, and locks."""

import errno
import fcntl
import hashlib
import json
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from longtail.common.errors import UserError

UNFINISHED_SUFFIX = ".unfinished"


@contextmanager
def atomic_writer(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is whole and on disk."""
    temporary = path.with_name(f".{path.name}{UNFINISHED_SUFFIX}")
    try:
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        if error.filename in (None, str(temporary)):
            error.filename = str(path)
        raise
    finally:
        temporary.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes | str) -> None:
    with atomic_writer(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def write_new(path: Path, content: bytes | str) -> None:
    """As `write_atomically`, but never over another file, even one that appears meanwhile."""
    private = path.with_name(f".{uuid.uuid4().hex}{UNFINISHED_SUFFIX}")
    try:
        write_atomically(private, content)
        path.touch(exist_ok=False)
        private.replace(path)
    except FileExistsError:
        raise UserError(f"{path} exists already. Give a new file as --out.") from None
    finally:
        private.unlink(missing_ok=True)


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
    """A short, stable name for any JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


@contextmanager
def locked(path: Path, busy: str, patience: float = 0) -> Iterator[None]:
    """Hold `path` against other processes, or fail with `busy` after `patience` seconds.

    A POSIX lock works over NFS, ends with its holder, and is not inherited by loader workers that outlive a kill.
    """
    deadline = time.monotonic() + patience
    with path.open("a") as file:
        while True:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except OSError as error:
                if error.errno == errno.ENOSYS:  # Lustre mounted without locks
                    break
                if error.errno not in (errno.EAGAIN, errno.EACCES):
                    raise
            if time.monotonic() >= deadline:
                raise UserError(busy)
            time.sleep(0.1)
        yield
