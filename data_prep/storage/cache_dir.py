"""The folders of a cache: one for each version of a set, and one for computed features."""

import fcntl
import math
import os
import re
import shutil
import weakref
from collections.abc import Collection
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from longtail.common.errors import UserError, suggest
from longtail.common.files import NO_LOCKS, locked, write_atomically
from longtail.common.machine import cache_folder

FEATURES = "features"
WRITE_LOCK = ".lock"
USE_LOCK = ".in-use"
ORIGIN = ".origin"


class CacheDir:
    """One folder of a cache, which the processes of a node share. It provides locking, sizes and eviction."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._unlock: weakref.finalize | None = None

    def hold(self) -> None:
        """Create the folder if needed, and stop other processes from deleting it.

        The protection lasts until `release` is called or this object is garbage-collected.
        """
        while True:
            self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.folder.mkdir(mode=0o700, exist_ok=True)  # Private, because other users may share the scratch disk.
            with suppress(FileNotFoundError):  # Another process has just removed the folder, so start again.
                descriptor = self._lock_for_use(fcntl.LOCK_SH)
                if os.fstat(descriptor).st_nlink:
                    self._unlock = weakref.finalize(self, os.close, descriptor)
                    os.utime(self.folder)
                    return
                os.close(descriptor)

    def release(self) -> None:
        if self._unlock:
            self._unlock()

    def writing(self) -> AbstractContextManager[None]:
        """Return a context manager that holds the folder's exclusive write lock, waiting for it as long as needed."""
        return locked(self.folder / WRITE_LOCK, busy="", patience=math.inf)

    @property
    def origin(self) -> str:
        """The folder or URL from which the contents were copied."""
        file = self.folder / ORIGIN
        return os.fsdecode(file.read_bytes()) if file.exists() else "unknown"

    def record_origin(self, origin: str) -> None:
        write_atomically(self.folder / ORIGIN, os.fsencode(origin))

    @property
    def last_used(self) -> float:
        return self.folder.stat().st_mtime

    def files(self) -> dict[Path, os.stat_result]:
        """Return the status of every file in the folder and its subfolders."""
        found = {}
        for file in self.folder.rglob("*"):
            with suppress(FileNotFoundError):  # Another process has just renamed or deleted it.
                if file.is_file():
                    found[file] = file.stat()
        return found

    def evict_to(self, limit: float, smallest_file: int = 0) -> None:
        """Delete the least recently used files until the rest take at most `limit` bytes.

        Every file counts as at least `smallest_file` bytes, which also bounds the number of files.
        """
        total = 0
        for file, status in sorted(self.files().items(), key=lambda item: item[1].st_mtime_ns, reverse=True):
            if file.name != USE_LOCK:
                total += max(status.st_size, smallest_file)
                if total > limit:
                    file.unlink(missing_ok=True)

    def remove_if_unused(self) -> bool:
        """Delete the folder unless a process is using it (see `hold`). Return whether it is gone."""
        try:
            descriptor = self._lock_for_use(fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except FileNotFoundError:
            return True
        try:
            # Delete the lock files last, so that no process starts caching a set here while the old files are being
            # deleted.
            for item in sorted(
                self.folder.glob("*"), key=lambda item: (item.name == USE_LOCK, item.name == WRITE_LOCK)
            ):
                if item.is_dir() and not item.is_symlink():
                    shutil.rmtree(item)
                else:
                    item.unlink(missing_ok=True)
        finally:
            os.close(descriptor)
        with suppress(OSError):  # Another process has already started a new copy in the folder.
            self.folder.rmdir()
        return True

    def _lock_for_use(self, kind: int) -> int:
        """Lock the folder's `.in-use` file and return its open descriptor.

        Readers take a shared lock, and a process that deletes the folder takes an exclusive lock.
        """
        descriptor = os.open(self.folder / USE_LOCK, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, kind)
        except OSError as error:
            if error.errno not in NO_LOCKS:
                os.close(descriptor)
                raise
        return descriptor


@dataclass(frozen=True)
class CacheEntry:
    """One folder of the cache, as the `longtail cache` command lists it."""

    folder: Path
    origin: str
    bytes: int
    last_used: datetime


def copies(cache: Path) -> list[Path]:
    """Return the folders in `cache` that hold cached shard sets, most recently used first.

    Any other folder there may belong to the user, and is ignored.
    """
    last_used = {}
    for folder in cache.glob("*"):
        if re.fullmatch("[0-9a-f]{16}", folder.name) and (folder / WRITE_LOCK).exists() and not folder.is_symlink():
            with suppress(FileNotFoundError):  # Another process has just removed it.
                last_used[folder] = CacheDir(folder).last_used
    return sorted(last_used, key=last_used.__getitem__, reverse=True)


def cache_entries(cache: Path | None = None, names: Collection[str] = ()) -> list[CacheEntry]:
    """List the cache's folders, or only those in `names`, the most recently used first.

    A file that is hard-linked into several folders counts towards the size of only the first.
    """
    cache = cache or cache_folder()
    origins = {folder: CacheDir(folder).origin for folder in copies(cache)}
    if cache.resolve() == cache_folder().resolve() and (cache / FEATURES).is_dir():
        origins[cache / FEATURES] = "computed features"
    known = [folder.name for folder in origins]
    for name in names:
        if name not in known:
            raise UserError(f"{cache} has no entry '{name}'. {suggest(name, known)}")
    chosen = [CacheDir(folder) for folder in origins if not names or folder.name in names]
    entries: list[CacheEntry] = []
    counted: set[int] = set()
    for entry in sorted(chosen, key=lambda entry: entry.last_used, reverse=True):
        sizes = {status.st_ino: status.st_size for status in entry.files().values() if status.st_ino not in counted}
        counted |= sizes.keys()
        last_used = datetime.fromtimestamp(entry.last_used)
        entries.append(CacheEntry(entry.folder, origins[entry.folder], sum(sizes.values()), last_used))
    return entries


def clear_cache(cache: Path | None = None, names: Collection[str] = ()) -> tuple[int, list[Path]]:
    """Delete what `cache_entries` lists. Return the bytes freed, and the folders that stay because they are in use."""
    before = sum(entry.bytes for entry in cache_entries(cache))
    in_use = [entry.folder for entry in cache_entries(cache, names) if not CacheDir(entry.folder).remove_if_unused()]
    return max(0, before - sum(entry.bytes for entry in cache_entries(cache))), in_use
