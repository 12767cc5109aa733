"""A cache of individual images on a node's disk, for a remote shard set that is too large to copy whole.

Each cached image has a fixed byte range, its *slot*, in one large file. A slot is filled when its image is first read.
Nothing is ever evicted, because with shuffled epochs eviction would only lower the hit rate. A slot counts as filled
only if its bytes match the image's checksum. So processes need no locks, and a killed process or a corrupt disk cannot
produce a wrong image.
"""

import os
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

import numpy as np

from longtail.common.files import atomic_writer
from longtail.data_prep.storage.storage import ByteRange, Storage

IMAGES = ".kept-images"
# This file holds the *slot table*, which says where each image goes in the IMAGES file. It has two rows: the images'
# checksums in ascending order, and their byte offsets.
SLOTS = ".kept-slots-{limit}.npy"
INHERITED = "inherited"  # Used as `limit` in the SLOTS file name, for a table taken from another version of the set.
SLOT_BYTES, TABLE_HEADER_BYTES = 16, 128
NO_SLOTS = np.empty((2, 0), np.uint64)
MIN_OCCUPANCY = 0.8  # A reused cache file is refilled from scratch if less than this fraction of it is still needed.


def owns(file: Path) -> bool:
    """Return whether `file`, in the folder of a cached set, is one of the image cache's own files."""
    return file.name.startswith(".kept-")


def slots_file(folder: Path) -> Path | None:
    return next(folder.glob(SLOTS.format(limit="*")), None)


def has_slots_for(folder: Path, limit: int | None) -> bool:
    """Return whether the image cache in `folder` was already laid out for a size limit of `limit` bytes.

    If `limit` is None, any existing layout is accepted. The size then depends on the free disk space, which keeps
    changing.
    """
    file = slots_file(folder)
    if file is None or file.name == SLOTS.format(limit=INHERITED) or not (folder / IMAGES).exists():
        return False
    return limit is None or file.name == SLOTS.format(limit=limit)


def read_slots(folder: Path) -> np.ndarray:
    with suppress(OSError, ValueError, EOFError):
        if file := slots_file(folder):
            return np.asarray(np.load(file, mmap_mode="r"))
    return NO_SLOTS


def offsets_in(slots: np.ndarray, checksums: np.ndarray) -> np.ndarray:
    """Return each image's byte offset in the cache file, or -1 if the table `slots` has no place for it."""
    if not slots.size:
        return np.full(len(checksums), -1)
    at = np.searchsorted(slots[0], checksums).clip(max=slots.shape[1] - 1)
    return np.where(slots[0, at] == checksums, slots[1, at].astype(np.int64), -1)


def planned_slots(checksums: np.ndarray, lengths: np.ndarray, room: int, earlier: np.ndarray) -> np.ndarray:
    """Choose which images to cache in `room` bytes, and return a table of their checksums and file offsets.

    The images are given in order of priority, and the table's own size counts towards `room`. Images in the `earlier`
    table keep their offsets, but those at the end of the file are dropped if higher-priority images need the space.
    """
    firsts = np.sort(np.unique(checksums, return_index=True)[1])
    checksums, lengths = checksums[firsts], lengths[firsts].astype(np.int64)
    count = int(np.searchsorted(np.cumsum(lengths + SLOT_BYTES), room, "right"))
    room -= count * SLOT_BYTES
    offsets = offsets_in(earlier, checksums)
    needed = lengths[:count][offsets[:count] < 0].sum()
    stays = (offsets >= 0) & (offsets + lengths <= room - needed)
    used = (offsets + lengths)[stays].max(initial=0)
    if lengths[stays].sum() < MIN_OCCUPANCY * used:
        stays[:], used = False, 0
    offsets[~stays] = used + np.cumsum(lengths[~stays]) - lengths[~stays]
    kept = np.flatnonzero(offsets + lengths <= room)[:count]
    kept = kept[np.argsort(checksums[kept])]
    return np.stack([checksums[kept], offsets[kept].astype(np.uint64)])


def allocate_slots(folder: Path, limit: int | None, checksums: np.ndarray, lengths: np.ndarray, room: int) -> int:
    """Lay out the image cache in `folder` to fit in `room` bytes, and return how many images it can hold."""
    room = max(0, room - TABLE_HEADER_BYTES)
    slots = planned_slots(checksums, lengths, room, read_slots(folder))
    if earlier := slots_file(folder):
        earlier.unlink()
    with (folder / IMAGES).open("ab") as images:
        images.truncate(min(images.tell(), room - slots.nbytes))
    with atomic_writer(folder / SLOTS.format(limit=limit)) as file:
        np.save(file, slots)
    return slots.shape[1]


def inherit(folder: Path, other: Path) -> None:
    """Reuse the cached images of another version of the set, by hard-linking them from the folder `other`.

    Call `allocate_slots` afterwards.
    """
    with suppress(OSError):  # `other` is being deleted, or the disk does not support hard links.
        if table := slots_file(other):
            os.link(other / IMAGES, folder / IMAGES)
            os.link(table, folder / SLOTS.format(limit=INHERITED))


def remove(folder: Path) -> None:
    for file in filter(owns, folder.iterdir()):
        file.unlink()


class AbsentTars:
    """Reads images from the tars that were not downloaded, using the local image cache or else range requests."""

    def __init__(self, folder: Path, storage: Storage) -> None:
        self.paths: set[Path] = set()
        self._folder, self._storage, self._slots = folder, storage, NO_SLOTS

    def open_slots(self) -> None:
        with suppress(FileNotFoundError):
            self._images = os.open(self._folder / IMAGES, os.O_RDWR)
            weakref.finalize(self, os.close, self._images)
            self._slots = read_slots(self._folder)

    def start_reading(self, ranges: Sequence[ByteRange]) -> Iterator[bytes]:
        """Start fetching `ranges` without waiting, and return an iterator over the images' bytes.

        If the iterator is garbage-collected, the outstanding requests are cancelled.
        """
        checksums = np.array([part.checksum for part in ranges], np.uint64)
        offsets = dict(zip(ranges, offsets_in(self._slots, checksums).tolist(), strict=True))
        cached = {part: data for part, offset in offsets.items() if (data := self._read_cached(part, offset))}
        if len(cached) == len(offsets):
            return map(cached.__getitem__, ranges)
        fetching = self._storage.read_ranges(offsets.keys() - cached.keys())
        images = self._merge_fetched(ranges, offsets, cached, fetching)
        weakref.finalize(images, fetching.cancel)
        return images

    def _read_cached(self, part: ByteRange, offset: int) -> bytes | None:
        data = os.pread(self._images, part.length, offset) if offset >= 0 else b""
        return data if part.matches(data) else None

    def _merge_fetched(
        self,
        ranges: Sequence[ByteRange],
        offsets: dict[ByteRange, int],
        cached: dict[ByteRange, bytes],
        fetching: Future,
    ) -> Iterator[bytes]:
        fetched = fetching.result()
        with suppress(OSError):  # The disk is full, so these images will be fetched again next time.
            for part, data in fetched.items():
                if offsets[part] >= 0:
                    os.pwrite(self._images, data, offsets[part])
        yield from map((cached | fetched).__getitem__, ranges)
