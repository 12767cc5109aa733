"""File operations that work alike on a local path and on a path in an object store, for `shard` and `predict`."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any, TypeVar, cast

from longtail.common.errors import UserError, require_extra
from longtail.common.files import atomic_path, file_sha256, is_remote, local_path, path_or_url
from longtail.common.urls import is_url, with_secrets
from longtail.data_prep.storage.storage import Storage

REQUESTS_AT_ONCE = 10  # botocore keeps this many connections open.
FIRST_CONTACT_ATTEMPTS = 3  # Few retries for the first request, because the URL may just be mistyped.
SEEKING_BLOCK_BYTES = 256 << 10
_VERSION_KEYS = ("ETag", "etag", "mtime", "last_modified")  # Each store names an object's version differently.
_CLIENT_PACKAGES = ("aiobotocore", "aiohttp", "azure", "botocore", "gcsfs", "google", "paramiko")

T = TypeVar("T")
R = TypeVar("R")


def is_web(location: str) -> bool:
    return location.lower().startswith(("http://", "https://"))


def path_at(value: object, name: str, writing: bool = False) -> Path:
    """Convert the argument called `name` to a path.

    A URL becomes a `UPath`, which has the same methods as a `Path`. One request is sent immediately, to report a wrong
    URL early and to find out whether the store needs credentials.
    """
    if hasattr(value, "storage_options"):
        return cast(Path, value)
    if not is_url(text := path_or_url(value, name)):
        return local_path(text, name)
    if text.startswith("file://"):
        return Path(text.removeprefix("file://"))
    if is_web(text):
        raise UserError(f"{name} is {text}, and HTTP cannot be listed or written. Give its store's URL, such as s3://.")
    require_extra("upath", "remote")
    from upath import UPath

    storage = Storage(text, FIRST_CONTACT_ATTEMPTS, try_anonymous=not writing)
    storage.info()
    return cast(Path, UPath(with_secrets(text), use_listings_cache=False, **storage.options))


@contextmanager
def explaining_stores() -> Iterator[None]:
    """Convert exceptions from object-store clients, such as botocore, into a `UserError`.

    Calling a `UPath` method directly can raise these, because it does not go through `Storage`.
    """
    try:
        yield
    except Exception as error:
        if type(error).__module__.partition(".")[0] not in _CLIENT_PACKAGES:
            raise
        raise UserError(f"The store failed: {error}. The same command continues.") from None


def is_folder(path: Path) -> bool:
    """Return whether `path` is a folder. Unlike `is_dir`, this does not list the whole of a remote folder."""
    if not is_remote(path):
        return path.is_dir()
    info = Storage(path).info()
    return info is not None and info["type"] == "directory"


def object_stamp(info: dict[str, Any]) -> str:
    """Return a text that changes whenever the object that `info` describes is replaced."""
    return f"{info['size']}:{next((info[key] for key in _VERSION_KEYS if key in info), '')}"


def remote_stamp(path: Path, name: str = "") -> str:
    """Return a string that changes whenever a remote file is replaced, or "missing" if it does not exist.

    The file is `path` itself or, if `name` is given, the file `name` in the folder `path`.
    """
    info = Storage(path).info(name)
    return object_stamp(info) if info and info["type"] == "file" else "missing"


def file_sizes(folder: Path) -> dict[str, int]:
    """Map the name of each file in `folder` to its size, and each subfolder to -1. A missing folder gives {}."""
    if is_remote(folder):
        listed = Storage(folder).list().items()
        return {name.rstrip("/"): -1 if name.endswith("/") else info["size"] for name, info in listed}
    sizes = {}
    for child in folder.glob("*"):
        with suppress(FileNotFoundError):  # Another process has just renamed it.
            sizes[child.name] = -1 if child.is_dir() else child.stat().st_size
    return sizes


def map_over(folder: Path, function: Callable[[T], R], items: Iterable[T], local_threads: int = 1) -> list[R]:
    """Return `function(item)` for each item, using many threads if `folder`, where the function does I/O, is remote."""
    threads = REQUESTS_AT_ONCE if is_remote(folder) else local_threads
    if threads == 1:
        return list(map(function, items))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, items))


def open_for_jumps(path: Path) -> IO[bytes]:
    """Open a file for random access. A remote file gets a small read-ahead, instead of tens of megabytes per seek."""
    return cast(Any, path).open("rb", block_size=SEEKING_BLOCK_BYTES) if is_remote(path) else path.open("rb")


def read_range(path: Path, start: int, length: int) -> bytes:
    if is_remote(path):
        return Storage(path).read("", start, start + length)
    with path.open("rb", buffering=0) as file:
        return os.pread(file.fileno(), length, start)


def sha256_of(path: Path) -> str:
    return Storage(path).sha256() if is_remote(path) else file_sha256(path)


@contextmanager
def on_disk(path: Path) -> Iterator[Path]:
    """Yield a local path as it is, or a temporary local copy of a remote file."""
    if not is_remote(path):
        yield path
        return
    with TemporaryDirectory(prefix="longtail-") as folder:
        with Path(folder, path.name).open("wb") as file:
            Storage(path).download("", file)
        yield Path(folder, path.name)


@contextmanager
def saving(path: Path, overwrite: bool = True) -> Iterator[Path]:
    """Yield a temporary local file to write, which becomes `path` once it is complete.

    If `overwrite` is false, an existing remote file is silently kept. A local file is always replaced.
    """
    if not is_remote(path):
        with atomic_path(path) as temporary:
            yield temporary
        return
    with TemporaryDirectory(prefix="longtail-") as folder:
        yield Path(folder, path.name)
        Storage(path).put("", Path(folder, path.name), overwrite)


def save(path: Path, content: bytes | str) -> None:
    """Write a whole local or remote file atomically."""
    with saving(path) as temporary:
        temporary.write_bytes(content.encode() if isinstance(content, str) else content)


def share_store(one: Path, other: Path) -> bool:
    """Return whether both paths are in the same object store, so that a server-side copy is possible."""
    return is_remote(one) and is_remote(other) and cast(Any, one).fs == cast(Any, other).fs


def copy_within_store(source: Path, target: Path) -> None:
    Storage(source).copy("", target)


def remove_file(path: Path) -> None:
    if is_remote(path):
        Storage(path).remove()
    else:
        path.unlink(missing_ok=True)


def remove_folder(folder: Path) -> None:
    if is_remote(folder):
        Storage(folder).remove(recursive=True)
    else:
        # On NFS, a deleted file that is still open lingers and can make this fail.
        shutil.rmtree(folder, ignore_errors=True)
