"""A node's copy of a shard set: the whole set if it fits, and otherwise its index files and some of its images."""

import math
import os
import shutil
import threading
import time
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np

from longtail.common.errors import UserError
from longtail.common.files import UNFINISHED_SUFFIX, digest, file_sha256, write_json
from longtail.common.terminal import say
from longtail.data_prep.dataset.manifest import MANIFEST, Manifest, StoredFile, read_manifest
from longtail.data_prep.dataset.shard_set import ShardSet, Split
from longtail.data_prep.storage import image_cache
from longtail.data_prep.storage.cache_dir import CacheDir, copies
from longtail.data_prep.storage.storage import Storage

PARALLEL_COPIES = 8
WHOLE_COPY_FRACTION = 0.9  # A whole copy may take this fraction of the free disk space.
IMAGE_CACHE_FRACTION = 0.8  # The cached images of a set that does not fit may take this fraction.
SECONDS_BETWEEN_REPORTS = 60


class NoRoom(UserError):
    """The cache's disk is too small for the copy."""


class SetCopy(ShardSet):
    """A local cached copy of a shard set. Each split is downloaded when first needed.

    The copy cannot be deleted while this object is open. If the tars would exceed `limit_gb` or fill the disk, they are
    not downloaded, and individual images are fetched and cached instead.
    """

    def __init__(self, location: str, manifest: Manifest, cache: Path, limit_gb: float | None = None) -> None:
        folder = copy_folder(manifest, cache)
        self._origin, self._storage = location, Storage(location)
        self._limit = None if limit_gb is None else int(limit_gb * 1e9)
        self.cache_dir = CacheDir(folder)
        self.cache_dir.hold()
        with self.cache_dir.writing():
            self.cache_dir.record_origin(self._storage.shown)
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
        """Download damaged files again. If a file is damaged in the store too, raise a `UserError`."""
        for path in super().damaged_files():
            path.unlink(missing_ok=True)
        self.fetch(self.manifest.splits, whole=True)
        return []

    def fetch(self, splits: Collection[str], evict: bool = False, whole: bool = False) -> None:
        """Download what is needed to read `splits`.

        With `evict`, other cached sets that no process is using are deleted first. With `whole`, the tars are
        downloaded even if they exceed the cache's size limit.
        """
        wanted = [name for name in self.manifest.splits if name in splits and (whole or name not in self._fetched)]
        if not wanted:
            return
        with self.cache_dir.writing():
            missing = self._link_from_other_copies([file for name in wanted for file in self._missing_files(name)])
            all_tars = {shard.name for name in wanted for shard in self.manifest.splits[name].shards}
            tars = {file.name: file for file in missing if file.name in all_tars}
            if tars and "train" in wanted:
                self._inherit_cached_images(tars.values())
            if evict:
                for other in copies(self.folder.parent):
                    CacheDir(other).remove_if_unused()
            fits = self._fits(missing)
            if tars and not (whole or fits):
                self._download([file for file in missing if file.name not in tars])
                self._read_remotely(tars.values(), wanted)
            else:
                if fits and "train" in wanted:
                    image_cache.remove(self.folder)
                self._download(missing)
        self._fetched.update(wanted)

    def _fits(self, files: list[StoredFile]) -> bool:
        needed = self._bytes_left(files)
        if self.absent:  # Some tars are already read remotely, and the cache of their images has taken the free space.
            return False
        if self._limit is not None and self._copied_bytes() + needed > self._limit:
            return False
        return needed <= WHOLE_COPY_FRACTION * self._free_bytes()

    def _copied_bytes(self) -> int:
        """Return the bytes in this set's cache folder, not counting the cache of individual images."""
        return sum(status.st_size for file, status in self.cache_dir.files().items() if not image_cache.owns(file))

    def _free_bytes(self) -> int:
        """Return the free disk space, counting the image cache as free because it can be deleted."""
        blocks = sum(status.st_blocks for file, status in self.cache_dir.files().items() if image_cache.owns(file))
        return shutil.disk_usage(self.folder).free + 512 * blocks

    def _inherit_cached_images(self, tars: Iterable[StoredFile]) -> None:
        """Reuse the individually cached images of another version of this set, if that version shares a tar with it.

        The cache then stays warm after images are added to a set.
        """
        if self._limit == 0 or image_cache.slots_file(self.folder):
            return
        checksums = {tar.sha256 for tar in tars}
        with suppress(UserError, OSError):
            for other in filter(image_cache.slots_file, copies(self.folder.parent)):
                if any(file.sha256 in checksums for file in read_manifest(other).files):
                    return image_cache.inherit(self.folder, other)

    def _read_remotely(self, tars: Collection[StoredFile], splits: list[str]) -> None:
        """Read `tars` by range requests instead of downloading them, and set up a local cache of their images."""
        if self.manifest.storage == "ffcv":
            raise NoRoom(
                f"{self.folder.parent} has no room for the set's {sum(tar.bytes for tar in tars) / 1e9:.1f} GB, and "
                "FFCV needs its whole file. Give a larger --cache or --cache-gb, or shard the set as tars."
            )
        self.absent = self.absent or image_cache.AbsentTars(self.folder, self._storage)
        self.absent.paths.update(self.folder / tar.name for tar in tars)
        if "train" in splits and self._limit != 0 and not image_cache.has_slots_for(self.folder, self._limit):
            for tar in tars:
                self._partial_path(tar).unlink(missing_ok=True)
            room = IMAGE_CACHE_FRACTION * self._free_bytes()
            room = min(room, math.inf if self._limit is None else self._limit - self._copied_bytes())
            checksums, lengths = self._images_by_priority(splits, self.absent.paths)
            count = image_cache.allocate_slots(self.folder, self._limit, checksums, lengths, int(room))
            say(
                f"Keeping up to {count:,} of {len(checksums):,} images in {self.folder}, the rarest classes first. "
                f"The others are read from {self._storage.shown} each time."
            )
        self.absent.open_slots()

    def _images_by_priority(self, splits: list[str], absent: set[Path]) -> tuple[np.ndarray, np.ndarray]:
        """Return the checksums and lengths of the images in `absent` tars, in the order in which to cache them.

        The rarest training classes come first, because every built-in sampler draws each of their images at least as
        often as any other image.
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

    def _missing_files(self, split: str) -> list[StoredFile]:
        """Return the split's files that are missing or damaged in the local copy.

        Tars are checked only by size, because each image's checksum is verified when it is read.
        """
        record = self.manifest.splits[split]
        shards = {shard.name for shard in record.shards}
        return [
            file
            for file in record.files
            if _size(self.folder / file.name) != file.bytes
            or (file.name not in shards and file_sha256(self.folder / file.name) != file.sha256)
        ]

    def _link_from_other_copies(self, files: list[StoredFile]) -> list[StoredFile]:
        """Hard-link each of `files` that another cached set has. Return the files that still need downloading."""
        known: dict[str, list[Path]] = {}
        for other in copies(self.folder.parent) if files else ():
            with suppress(UserError, OSError):
                for file in read_manifest(other).files:
                    known.setdefault(file.sha256, []).append(other / file.name)

        def link(file: StoredFile) -> bool:
            (self.folder / file.name).unlink(missing_ok=True)
            for path in known.get(file.sha256, ()):
                with suppress(OSError):  # The other copy lacks the file, or the disk has no hard links.
                    if file_sha256(path) == file.sha256:
                        os.link(path, self.folder / file.name)
                        return True
            return False

        with ThreadPoolExecutor(PARALLEL_COPIES) as pool:
            return [file for file, linked in zip(files, pool.map(link, files), strict=True) if not linked]

    def _bytes_left(self, files: list[StoredFile]) -> int:
        return sum(
            file.bytes - max(0, _size(self._partial_path(file)), _size(self.folder / file.name)) for file in files
        )

    def _download(self, files: list[StoredFile]) -> None:
        if not files:
            return
        if (needed := self._bytes_left(files)) > WHOLE_COPY_FRACTION * shutil.disk_usage(self.folder).free:
            raise NoRoom(
                f"{self.folder.parent} has no room for the set's {needed / 1e9:.1f} GB. "
                "Give another --cache, or make room with `longtail cache --clear`."
            )
        say(f"Copying {needed / 1e6:,.0f} MB from {self._storage.shown} to {self.folder}")
        waiting, cancel = iter(files), threading.Event()
        errors: list[Exception] = []

        def copy_files() -> None:
            try:
                while not cancel.is_set() and (file := next(waiting, None)):
                    self._copy(file, cancel)
            except Exception as error:
                errors.append(error)
                cancel.set()

        # Use daemon threads and not an executor, which would block the program's exit until an unresponsive server
        # answers.
        threads = [threading.Thread(target=copy_files, daemon=True) for _ in files[:PARALLEL_COPIES]]
        try:
            for thread in threads:
                thread.start()
            while not _join_within(threads, SECONDS_BETWEEN_REPORTS):
                say(f"{self._bytes_left(files) / 1e6:,.0f} MB left to copy")
        finally:
            cancel.set()  # Partial downloads stay on disk, so that the next run resumes them.
            _join_within(threads, seconds=1)
        if errors:
            raise errors[0]

    def _copy(self, file: StoredFile, cancel: threading.Event) -> None:
        unfinished = self._partial_path(file)
        continued = unfinished.exists()
        with unfinished.open("ab") as target:
            self._storage.download(file.name, target, file.bytes, cancel=cancel)
            os.fsync(target.fileno())
        if cancel.is_set():
            return
        if file_sha256(unfinished) == file.sha256:
            unfinished.replace(self.folder / file.name)
            return
        unfinished.unlink()
        if not continued:
            raise UserError(f"{file.name} in {self._storage.shown} is damaged: it does not match its checksum.")
        # Retry from scratch, since the damage may be in the part that an earlier run downloaded.
        self._copy(file, cancel)

    def _partial_path(self, file: StoredFile) -> Path:
        return self.folder / f".{file.name}{UNFINISHED_SUFFIX}"


def _join_within(threads: list[threading.Thread], seconds: float) -> bool:
    """Wait up to `seconds` for the threads, and return whether they have all ended."""
    deadline = time.monotonic() + seconds
    for thread in filter(threading.Thread.is_alive, threads):
        thread.join(max(0, deadline - time.monotonic()))
    return not any(thread.is_alive() for thread in threads)


def copy_folder(manifest: Manifest, cache: Path) -> Path:
    """Return the folder for this version of a set. Its name is a hash of the manifest."""
    return cache / digest(manifest.model_dump())


def is_whole_copy(folder: Path, splits: Collection[str] | None) -> bool:
    """Return whether the cached set in `folder` has every file of `splits`, which defaults to all splits.

    Splits that the set does not have are ignored, but at least one split must be complete.
    """
    try:
        records = read_manifest(folder).splits
    except (UserError, OSError):
        return False
    whole = {name for name in records if all(_size(folder / file.name) == file.bytes for file in records[name].files)}
    return bool(whole) and whole >= records.keys() & set(records if splits is None else splits)


def _size(path: Path) -> int:
    """Return the file's size, or -1 if it does not exist."""
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return -1
