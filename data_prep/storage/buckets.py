"""Paths in an object store, which `shard` reads and writes as it does those on a disk."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any, TypeVar, cast

from longtail.common.errors import UserError, require_extra
from longtail.common.files import is_remote, local_path, path_or_url
from longtail.common.urls import is_url
from longtail.data_prep.storage.remote import UNSIGNED, refuses_credentials, with_secrets

REQUESTS_AT_ONCE = 10  # as many connections as botocore keeps
JUMP_BLOCK_BYTES = 256 << 10
_VERSION_KEYS = ("ETag", "etag", "mtime", "last_modified")  # each back end has its own
_CLIENT_PACKAGES = ("aiobotocore", "aiohttp", "azure", "botocore", "gcsfs", "google", "paramiko")

T = TypeVar("T")
R = TypeVar("R")


def is_web(location: str) -> bool:
    return location.lower().startswith(("http://", "https://"))


def path_at(value: object, name: str, writing: bool = False) -> Path:
    """The argument `name` as a path. For a URL that is a `UPath`, which has a path's methods but is not on a disk."""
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

    text = with_secrets(text)
    attempts: list[dict[str, Any]] = [{}, UNSIGNED] if text.startswith("s3://") and not writing else [{}]
    errors: list[Exception] = []
    for options in attempts:
        try:
            path = UPath(text, use_listings_cache=False, **options)
            with suppress(FileNotFoundError):
                path.fs.info(path.path)
            return cast(Path, path)
        except Exception as error:  # each back end has errors of its own
            errors.append(error)
            if not refuses_credentials(error):
                break
    raise UserError(f"Cannot reach {text}, given as {name}: {type(errors[0]).__name__}: {errors[0]}")


def in_store(path: Path) -> tuple[Any, str]:
    """A remote path's fsspec file system, and its name there."""
    return cast(Any, path).fs, cast(Any, path).path.rstrip("/")


@contextmanager
def explaining_stores() -> Iterator[None]:
    """A store's client raises errors of its own once it has given up retrying."""
    try:
        yield
    except Exception as error:
        if type(error).__module__.partition(".")[0] not in _CLIENT_PACKAGES:
            raise
        raise UserError(f"The store failed: {error}. The same command continues.") from None


def is_folder(path: Path) -> bool:
    """`is_dir` would list all of a store's folder."""
    if not is_remote(path):
        return path.is_dir()
    system, name = in_store(path)
    try:
        return system.info(name)["type"] == "directory"
    except FileNotFoundError:
        return False


def object_stamp(info: dict[str, Any]) -> str:
    return f"{info['size']}:{next((info[key] for key in _VERSION_KEYS if key in info), '')}"


def children(system: Any, folder: str) -> dict[str, dict[str, Any]]:
    """What a store knows of each file and folder in `folder`, by name. A folder's name ends in a slash."""
    found = {}
    with suppress(FileNotFoundError):
        for info in system.ls(folder, detail=True):
            # A console's "create folder" leaves an empty object with the folder's own name.
            if name := info["name"].removeprefix(folder).strip("/"):
                found[name + "/" * (info["type"] == "directory")] = info
    return found


def file_sizes(folder: Path) -> dict[str, int]:
    """By name, from one listing. A folder in it has the size -1, and a missing `folder` is empty."""
    if is_remote(folder):
        listed = children(*in_store(folder)).items()
        return {name.rstrip("/"): -1 if name.endswith("/") else info["size"] for name, info in listed}
    sizes = {}
    for child in folder.glob("*"):
        with suppress(FileNotFoundError):  # another part has just renamed it
            sizes[child.name] = -1 if child.is_dir() else child.stat().st_size
    return sizes


def map_over(folder: Path, function: Callable[[T], R], items: Iterable[T], local_threads: int = 1) -> list[R]:
    """`function` of each item. It works on files in `folder`, so with a store many calls wait at a time."""
    threads = REQUESTS_AT_ONCE if is_remote(folder) else local_threads
    if threads == 1:
        return list(map(function, items))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, items))


def open_for_jumps(path: Path) -> IO[bytes]:
    """A store's client otherwise reads tens of megabytes ahead at each place."""
    return cast(Any, path).open("rb", block_size=JUMP_BLOCK_BYTES) if is_remote(path) else path.open("rb")


def read_range(path: Path, start: int, length: int) -> bytes:
    if is_remote(path):
        system, name = in_store(path)
        return system.cat_file(name, start=start, end=start + length)
    with path.open("rb", buffering=0) as file:
        return os.pread(file.fileno(), length, start)


@contextmanager
def on_disk(path: Path) -> Iterator[Path]:
    """`path` itself, or a temporary copy of a remote file."""
    if not is_remote(path):
        yield path
        return
    with TemporaryDirectory(prefix="longtail-") as folder:
        system, name = in_store(path)
        system.get_file(name, f"{folder}/{path.name}")
        yield Path(folder, path.name)


def share_store(one: Path, other: Path) -> bool:
    return is_remote(one) and is_remote(other) and in_store(one)[0] == in_store(other)[0]


def copy_within_store(source: Path, target: Path) -> None:
    """The bytes do not pass through this machine."""
    system, name = in_store(source)
    system.cp_file(name, in_store(target)[1])


def move(source: Path, target: Path) -> None:
    if is_remote(source):
        copy_within_store(source, target)
        source.unlink()
    else:
        source.replace(target)


def remove_files(folder: Path, names: Iterable[str]) -> None:
    map_over(folder, lambda name: (folder / name).unlink(missing_ok=True), names)


def remove_folder(folder: Path) -> None:
    if is_remote(folder):
        system, name = in_store(folder)
        with suppress(FileNotFoundError):
            system.rm(name, recursive=True)
    else:
        shutil.rmtree(folder, ignore_errors=True)  # NFS keeps an open file for a moment
