"""Copying a shard set, or what fits of it, from a URL or a shared file system to a node's own disk."""

import errno
import json
import math
import os
import shutil
import threading
import time
import weakref
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from longtail.common.errors import UserError
from longtail.common.files import (
    UNFINISHED_SUFFIX,
    AnyPath,
    digest,
    file_sha256,
    local_path,
    locked,
    write_atomically,
    write_json,
)
from longtail.common.machine import cache_folder
from longtail.common.terminal import say
from longtail.common.urls import is_url, without_secrets
from longtail.data_prep.dataset.manifest import MANIFEST, Manifest, StoredFile, parse_manifest, read_manifest
from longtail.data_prep.dataset.shard_set import ShardSet, Split
from longtail.data_prep.storage import image_cache
from longtail.data_prep.storage.cache_dir import COPY_LOCK, ORIGIN, copies, hold, origin_of, remove_unused
from longtail.data_prep.storage.retries import NotFound, Unavailable
from longtail.data_prep.storage.storage import Storage

# Set by a batch script: where to copy the set if there is room.
SCRATCH_VARIABLE = "LONGTAIL_SCRATCH"
TRAINING_SPLITS = ("train", "val", "test")
PARALLEL_COPIES = 8
FREE_SHARE = 0.9  # a copy may take this much of the free space
KEPT_SHARE = 0.8  # and the images of a set that does not fit this much
SECONDS_BETWEEN_REPORTS = 60
LARGEST_MANIFEST_BYTES = 256 << 20
MANIFEST_ATTEMPTS = 5  # fewer than for the other files, since the URL may be mistyped
ATTEMPTS_WITH_A_COPY, SILENCE_WITH_A_COPY_SECONDS = 2, 10


class NoRoom(UserError):
    """The cache's disk is too small for the copy."""


class SetCopy(ShardSet):
    """A set's copy in a cache. It fetches the files that a split lacks, and is not cleared while it is open.

    If the tars would pass `limit_gb` or fill the disk, they stay in the store, and the copy keeps single images.
    """

    def __init__(self, location: str, manifest: Manifest, cache: Path, limit_gb: float | None = None) -> None:
        folder = _folder_of(manifest, cache)
        self._origin, self._store = location, Storage(location)
        self._limit = None if limit_gb is None else round(limit_gb * 1e9)
        self.release = weakref.finalize(self, os.close, hold(folder))
        with locked(folder / COPY_LOCK, busy="", patience=math.inf):
            write_atomically(folder / ORIGIN, os.fsencode(self._store.shown))
            write_json(folder / MANIFEST, manifest.model_dump())
        super().__init__(folder)
        self._fetched: set[str] = set()

    @property
    def location(self) -> str:
        return self._origin

    def split(self, name: str) -> Split:
        self.fetch([name])
        return super().split(name)

    def damaged_files(self) -> list[Path]:
        """Damage to the copy alone is mended. Damage at the source raises a `UserError`."""
        for path in super().damaged_files():
            path.unlink(missing_ok=True)
        self.fetch(self.manifest.splits, whole=True)
        return []

    def fetch(self, splits: Collection[str], evict: bool = False, whole: bool = False) -> None:
        """Make `splits` readable, or `whole`. With `evict`, copies of other sets that nobody is using make way."""
        wanted = [name for name in self.manifest.splits if name in splits and (whole or name not in self._fetched)]
        if not wanted:
            return
        with locked(self.folder / COPY_LOCK, busy="", patience=math.inf):
            missing = self._link_from_other_copies([file for name in wanted for file in self._missing(name)])
            all_tars = {shard.name for name in wanted for shard in self.manifest.splits[name].shards}
            tars = {file.name: file for file in missing if file.name in all_tars}
            if tars and "train" in wanted:
                self._take_over_kept_images(tars.values())
            if evict:
                remove_unused(copies(self.folder.parent))
            fits = self._fits(missing)
            if tars and not (whole or fits):
                self._download([file for file in missing if file.name not in tars])
                self._leave_in_store(tars.values(), wanted)
            else:
                if fits and "train" in wanted:
                    image_cache.remove_kept(self.folder)
                self._download(missing)
        self._fetched.update(wanted)

    def _fits(self, files: list[StoredFile]) -> bool:
        needed = self._bytes_left(files)
        if self.absent:  # the kept images have all the room
            return False
        if self._limit is not None and self._own_bytes() + needed > self._limit:
            return False
        return needed <= FREE_SHARE * self._free_bytes()

    def _own_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.folder.iterdir() if not image_cache.is_kept_file(file))

    def _free_bytes(self) -> int:
        """Including what kept images take, since they can make way."""
        blocks = sum(file.stat().st_blocks for file in self.folder.iterdir() if image_cache.is_kept_file(file))
        return shutil.disk_usage(self.folder).free + 512 * blocks

    def _take_over_kept_images(self, tars: Iterable[StoredFile]) -> None:
        """From the version of the set that was used last, so that a grown set does not fetch them again."""
        if self._limit == 0 or image_cache.slots_file(self.folder):
            return
        checksums = {tar.sha256 for tar in tars}
        with suppress(UserError, OSError):
            others = filter(image_cache.slots_file, copies(self.folder.parent))
            for other in sorted(others, key=lambda other: other.stat().st_mtime, reverse=True):
                if any(file.sha256 in checksums for file in read_manifest(other).files):
                    return image_cache.take_over(self.folder, other)

    def _leave_in_store(self, tars: Collection[StoredFile], splits: list[str]) -> None:
        if self.manifest.storage == "ffcv":
            raise NoRoom(
                f"{self.folder.parent} has no room for the set's {sum(tar.bytes for tar in tars) / 1e9:.1f} GB, and "
                "FFCV needs its whole file. Give a larger --cache or --cache-gb, or shard the set as tars."
            )
        self.absent = self.absent or image_cache.AbsentTars(self.folder, self._store)
        self.absent.paths.update(self.folder / tar.name for tar in tars)
        if "train" in splits and self._limit != 0 and not image_cache.has_slots_for(self.folder, self._limit):
            for tar in tars:
                self._unfinished(tar).unlink(missing_ok=True)
            room = KEPT_SHARE * self._free_bytes()
            room = min(room, math.inf if self._limit is None else self._limit - self._own_bytes())
            checksums, lengths = self._most_drawn_first(splits, self.absent.paths)
            count = image_cache.lay_out(self.folder, self._limit, checksums, lengths, int(room))
            say(
                f"Keeping up to {count:,} of {len(checksums):,} images in {self.folder}, the rarest classes first. "
                f"The others are read from {self._store.shown} each time."
            )
        self.absent.open_slots()

    def _most_drawn_first(self, splits: list[str], absent: set[Path]) -> tuple[np.ndarray, np.ndarray]:
        """The checksum and length of each image in `absent` tars.

        No built-in sampler draws an image of a larger class more often than one of a smaller, so one order suits all.
        """
        checksums, lengths = [], []
        for name in sorted(splits, key=lambda name: (name != "train", name != "val")):
            record = self.manifest.splits[name]
            index = np.load(self.folder / record.index.name, mmap_mode="r")
            is_absent = np.array([self.folder / shard.name in absent for shard in record.shards], bool)
            rows = np.flatnonzero(is_absent[index["shard"]])
            if name == "train":
                rows = rows[np.argsort(np.array(record.counts)[index["label"][rows]], kind="stable")]
            checksums.append(index["checksum"][rows])
            lengths.append(index["length"][rows])
        return np.concatenate(checksums), np.concatenate(lengths)

    def _missing(self, split: str) -> list[StoredFile]:
        """Shards are told by their size, since each image is checked as it is read."""
        record = self.manifest.splits[split]
        shards = {shard.name for shard in record.shards}
        return [
            file
            for file in record.files
            if _size(self.folder / file.name) != file.bytes
            or (file.name not in shards and file_sha256(self.folder / file.name) != file.sha256)
        ]

    def _link_from_other_copies(self, files: list[StoredFile]) -> list[StoredFile]:
        """Share the files that another version of the set has already brought. Returns the rest."""
        known: dict[str, list[Path]] = {}
        for other in copies(self.folder.parent) if files else ():
            with suppress(UserError, OSError):
                for file in read_manifest(other).files:
                    known.setdefault(file.sha256, []).append(other / file.name)

        def link(file: StoredFile) -> bool:
            (self.folder / file.name).unlink(missing_ok=True)
            for path in known.get(file.sha256, ()):
                with suppress(OSError):  # it was never fetched, or this file system has no hard links
                    if file_sha256(path) == file.sha256:
                        os.link(path, self.folder / file.name)
                        return True
            return False

        with ThreadPoolExecutor(PARALLEL_COPIES) as pool:
            return [file for file, linked in zip(files, pool.map(link, files), strict=True) if not linked]

    def _bytes_left(self, files: list[StoredFile]) -> int:
        return sum(file.bytes - max(0, _size(self._unfinished(file)), _size(self.folder / file.name)) for file in files)

    def _download(self, files: list[StoredFile]) -> None:
        if not files:
            return
        if (needed := self._bytes_left(files)) > FREE_SHARE * shutil.disk_usage(self.folder).free:
            raise NoRoom(
                f"{self.folder.parent} has no room for the set's {needed / 1e9:.1f} GB. "
                "Give another --cache, or make room with `longtail cache --clear`."
            )
        say(f"Copying {needed / 1e6:,.0f} MB from {self._store.shown} to {self.folder}")
        waiting, cancel = iter(files), threading.Event()
        errors: list[Exception] = []

        def copy_files() -> None:
            try:
                while not cancel.is_set() and (file := next(waiting, None)):
                    self._copy(file, cancel)
            except Exception as error:
                errors.append(error)
                cancel.set()

        # Not a ThreadPoolExecutor, which would keep a stopped command waiting for a silent server.
        threads = [threading.Thread(target=copy_files, daemon=True) for _ in files[:PARALLEL_COPIES]]
        try:
            for thread in threads:
                thread.start()
            while not _have_ended(threads, SECONDS_BETWEEN_REPORTS):
                say(f"{self._bytes_left(files) / 1e6:,.0f} MB left to copy")
        finally:
            cancel.set()  # each file stays as far as it has got
            _have_ended(threads, seconds=1)
        if errors:
            raise errors[0]

    def _copy(self, file: StoredFile, cancel: threading.Event) -> None:
        unfinished = self._unfinished(file)
        continued = unfinished.exists()
        with unfinished.open("ab") as target:
            self._store.download(file.name, target, file.bytes, cancel=cancel)
            os.fsync(target.fileno())
        if cancel.is_set():
            return
        if file_sha256(unfinished) == file.sha256:
            unfinished.replace(self.folder / file.name)
            return
        unfinished.unlink()
        if not continued:
            raise UserError(f"{file.name} in {self._store.shown} is damaged: it does not match its checksum.")
        self._copy(file, cancel)  # the fault may lie in what an earlier start left

    def _unfinished(self, file: StoredFile) -> Path:
        return self.folder / f".{file.name}{UNFINISHED_SUFFIX}"


def _have_ended(threads: list[threading.Thread], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    for thread in filter(threading.Thread.is_alive, threads):
        thread.join(max(0, deadline - time.monotonic()))
    return not any(thread.is_alive() for thread in threads)


def _folder_of(manifest: Manifest, cache: Path) -> Path:
    return cache / digest(manifest.model_dump())


def _holds(folder: Path, splits: Collection[str] | None) -> bool:
    """Whether a copy has every file of those `splits` that its set has, and of one split at least."""
    try:
        records = read_manifest(folder).splits
    except (UserError, OSError):
        return False
    whole = {name for name in records if all(_size(folder / file.name) == file.bytes for file in records[name].files)}
    return bool(whole) and whole >= records.keys() & set(records if splits is None else splits)


def _size(path: Path) -> int:
    """-1 where there is no such file."""
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return -1


@dataclass(frozen=True)
class DataSource:
    """Where a shard set is and how this machine may cache it. Pass this around in place of the three options.

    Attributes:
        location: The set's folder, or its `http(s)://`, `s3://` or other fsspec URL.
        cache: The folder that holds copies of sets. Without it a local set is read in place, and a remote set is
            copied to the user's cache folder.
        cache_gb: The most that the copy may take. The default is what fits on the disk. Images that do not fit are
            read from `location`.
    """

    location: str
    cache: Path | None = None
    cache_gb: float | None = None

    @classmethod
    def of(cls, data: object, cache: AnyPath | None = None, cache_gb: float | None = None) -> Self:
        """Check and convert a user's arguments. `data` is a path, a URL or an open `ShardSet`."""
        return cls(set_location(data), None if cache is None else local_path(cache, "--cache"), cache_gb)

    def open(self, splits: Collection[str] | None = None) -> ShardSet:
        """Open the set and copy `splits` now (by default all). Any other split is copied when it is first read."""
        return open_set(self.location, self.cache, splits, self.cache_gb)

    def manifest(self) -> Manifest:
        """Return the manifest to train on, without copying any images. See `checked_manifest`."""
        return checked_manifest(self.location, self.cache)

    def open_for_training(self, manifest: Manifest | None = None) -> ShardSet:
        """Open the version of the set that `manifest` describes, on a batch job's scratch disk if it has one."""
        return open_job_set(self.location, self.cache, manifest, self.cache_gb)


def set_location(data: object) -> str:
    """The folder or URL of what a caller gave as `data`."""
    if isinstance(data, ShardSet):
        return data.location
    if not isinstance(data, str | os.PathLike):
        raise UserError(
            f"data must be a shard set, or its folder or URL, not a {type(data).__name__}. Make one with "
            "longtail.shard(SOURCE, out=FOLDER), from class folders or a table of paths and labels."
        )
    return os.fspath(data)


def open_set(
    location: str, cache: AnyPath | None = None, splits: Collection[str] | None = None, cache_gb: float | None = None
) -> ShardSet:
    """The set at a path or a URL, through a checked copy in `cache` if that is given. A URL is always copied.

    Args:
        location: A set's folder, or its `http(s)://`, `s3://` or other fsspec URL.
        cache: Where copies are kept. For a URL the default is `cache_folder()`.
        splits: The splits to copy now, if the set has them; by default all. Another is copied when it is first read.
        cache_gb: The most that the copy may take; by default what fits. The other images are read from `location`.

    Raises:
        UserError: The set cannot be reached or is damaged, or not even its index fits in the cache.
    """
    if cache is None and not is_url(location):
        return ShardSet(location)
    folder = local_path(cache or cache_folder(), "--cache")
    copy = SetCopy(location, _current_manifest(location, [folder], splits), folder, cache_gb)
    copy.fetch(copy.manifest.splits if splits is None else splits)
    return copy


def open_job_set(
    data: str, cache: Path | None, manifest: Manifest | None = None, cache_gb: float | None = None
) -> ShardSet:
    """The splits that training reads. Given the set's `manifest`, a whole copy is opened without asking the store.

    Without `cache`, a batch job uses its node's scratch disk, where it replaces the copies of earlier jobs.
    """
    scratch = None if cache else os.environ.get(SCRATCH_VARIABLE)
    if not (cache or scratch or cache_gb or is_url(data)):
        return ShardSet(data)
    manifest, copy = manifest or checked_manifest(data, cache), None
    if scratch and is_url(data) and _holds(at_home := _folder_of(manifest, cache_folder()), TRAINING_SPLITS):
        data = str(at_home)  # the node may have no way to the store
    try:
        copy = SetCopy(data, manifest, local_path(cache or scratch or cache_folder(), "--cache"), cache_gb)
        copy.fetch(TRAINING_SPLITS, evict=bool(scratch))
    except (NoRoom, OSError) as error:  # a disk quota shows only when a write fails
        is_full = isinstance(error, NoRoom) or error.errno in (errno.ENOSPC, errno.EDQUOT)
        if is_url(data) or not (scratch and is_full):
            raise
        if copy is not None:
            copy.release()
            remove_unused([copy.folder])
        say(f"{scratch} has no room for the set, so it is read where it lies.")
        return ShardSet(data)
    return copy


def fetch_manifest(location: str, attempts: int = MANIFEST_ATTEMPTS, silence: float | None = None) -> Manifest:
    if not is_url(location):
        return read_manifest(Path(location))
    store = Storage(location, attempts, silence)
    content = store.read(MANIFEST, end=LARGEST_MANIFEST_BYTES + 1)
    if len(content) > LARGEST_MANIFEST_BYTES:
        raise UserError(f"{store.shown} is not a shard set: its {MANIFEST} is over {LARGEST_MANIFEST_BYTES >> 20} MiB.")
    try:
        stored = json.loads(content)
    except (ValueError, RecursionError):
        raise UserError(f"{store.shown} is not a shard set: its {MANIFEST} is not JSON. Is it a login page?") from None
    return parse_manifest(stored, store.shown)


def _current_manifest(location: str, caches: list[Path], splits: Collection[str] | None) -> Manifest:
    """The store's manifest or, if the store fails, that of the whole copy from it that was used last."""
    origin = without_secrets(location).rstrip("/")
    known = [copy for cache in caches for copy in copies(cache) if origin_of(copy).rstrip("/") == origin]
    known.sort(key=lambda copy: copy.stat().st_mtime, reverse=True)
    whole = next((copy for copy in known if _holds(copy, splits)), None) if is_url(location) else None
    if whole is None:
        return fetch_manifest(location)
    try:
        return fetch_manifest(location, ATTEMPTS_WITH_A_COPY, SILENCE_WITH_A_COPY_SECONDS)
    except NotFound:
        for copy in known:  # These must not stand in for the deleted set during a later outage either.
            write_atomically(copy / ORIGIN, os.fsencode(f"{origin} (deleted)"))
        raise
    except Unavailable as error:
        say(f"warning: {error} Using the copy in {whole}, which lacks any later change to the set.")
        return read_manifest(whole)


def checked_manifest(data: str, cache: Path | None = None) -> Manifest:
    """The manifest to train on, once it is seen that no file of a local set is missing or cut short."""
    if is_url(data):
        scratch = [Path(os.environ[SCRATCH_VARIABLE])] if os.environ.get(SCRATCH_VARIABLE) else []
        return _current_manifest(data, [cache] if cache else [*scratch, cache_folder()], TRAINING_SPLITS)
    shard_set = ShardSet(data)
    for split in shard_set.manifest.splits:
        shard_set.split(split)
    return shard_set.manifest
