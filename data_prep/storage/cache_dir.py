"""The cache's folders: one copy for each version of a set, and the features. Listing and clearing them."""

import fcntl
import os
import re
import shutil
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from longtail.common.errors import UserError, suggest
from longtail.common.files import NO_LOCKS
from longtail.common.machine import cache_folder

FEATURES = "features"
COPY_LOCK = ".lock"  # held by the one process that is adding files
USE_LOCK = ".in-use"  # shared by all that read the copy
ORIGIN = ".origin"


@dataclass(frozen=True)
class CacheEntry:
    folder: Path
    origin: str
    bytes: int
    last_used: datetime


def copies(cache: Path) -> list[Path]:
    """The copies of sets in `cache`, which may be a folder that holds other things too."""
    named = (folder for folder in cache.glob("*") if re.fullmatch("[0-9a-f]{16}", folder.name))
    return sorted(folder for folder in named if (folder / COPY_LOCK).exists() and not folder.is_symlink())


def cache_entries(cache: Path | None = None, names: Collection[str] = ()) -> list[CacheEntry]:
    """What `cache` holds, or only `names`, the last used first. A file that copies share counts once."""
    cache = cache or cache_folder()
    origins = {folder: origin_of(folder) for folder in copies(cache)}
    if cache.resolve() == cache_folder().resolve() and (cache / FEATURES).is_dir():
        origins[cache / FEATURES] = "computed features"
    known = [folder.name for folder in origins]
    for name in names:
        if name not in known:
            raise UserError(f"{cache} has no entry '{name}'. {suggest(name, known)}")
    origins = {folder: origin for folder, origin in origins.items() if not names or folder.name in names}
    entries: list[CacheEntry] = []
    counted: set[int] = set()
    for folder in sorted(origins, key=lambda folder: folder.stat().st_mtime, reverse=True):
        sizes = {}
        for file in folder.rglob("*"):
            with suppress(FileNotFoundError):  # a run may be renaming it
                if file.is_file() and (status := file.stat()).st_ino not in counted:
                    sizes[status.st_ino] = status.st_size
        counted |= sizes.keys()
        last_used = datetime.fromtimestamp(folder.stat().st_mtime)
        entries.append(CacheEntry(folder, origins[folder], sum(sizes.values()), last_used))
    return entries


def clear_cache(cache: Path | None = None, names: Collection[str] = ()) -> tuple[int, list[Path]]:
    """Delete what `cache_entries` lists. Returns the bytes freed, and the copies that were kept for being in use."""
    before = sum(entry.bytes for entry in cache_entries(cache))
    in_use = remove_unused(entry.folder for entry in cache_entries(cache, names))
    return max(0, before - sum(entry.bytes for entry in cache_entries(cache))), in_use


def origin_of(folder: Path) -> str:
    return os.fsdecode((folder / ORIGIN).read_bytes()) if (folder / ORIGIN).exists() else "unknown"


def hold(folder: Path) -> int:
    """Make the copy's folder if need be, and keep it from removal until the returned descriptor is closed."""
    while True:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)  # a node's scratch disk is shared with other people
        with suppress(FileNotFoundError):  # it was removed meanwhile
            descriptor = _lock(folder, fcntl.LOCK_SH)
            if os.fstat(descriptor).st_nlink:
                os.utime(folder)
                return descriptor
            os.close(descriptor)


def remove_unused(folders: Iterable[Path]) -> list[Path]:
    """Remove those of the cache's `folders` that no process holds. Returns the others."""
    in_use = []
    for folder in folders:
        try:
            descriptor = _lock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            in_use.append(folder)
        except FileNotFoundError:
            continue  # another process of the node was quicker
        else:
            _remove(folder, descriptor)
    return in_use


def _remove(folder: Path, lock: int) -> None:
    try:
        # The lock goes last, so that nobody begins a new copy among files that are being deleted.
        for item in sorted(folder.glob("*"), key=lambda item: (item.name == USE_LOCK, item.name == COPY_LOCK)):
            if item.is_dir() and not item.is_symlink():
                shutil.rmtree(item)
            else:
                item.unlink(missing_ok=True)
    finally:
        os.close(lock)
    with suppress(OSError):  # a new copy has begun
        folder.rmdir()


def _lock(folder: Path, kind: int) -> int:
    descriptor = os.open(folder / USE_LOCK, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, kind)
    except OSError as error:
        if error.errno not in NO_LOCKS:
            os.close(descriptor)
            raise
    return descriptor
