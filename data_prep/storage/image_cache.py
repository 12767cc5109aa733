"""A node's cache of single images, for a set that is larger than the node's disk.

Each cached image has a fixed slot in one large file. The slot is filled when the image is first read and is never
evicted, because with shuffled epochs eviction only lowers the hit rate. A slot counts as filled if its bytes have the
image's checksum. Processes therefore need no lock, and neither a kill nor disk damage can produce a wrong image.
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
# The slot table has two rows: the images' checksums in ascending order, and their slots' offsets.
SLOTS = ".kept-slots-{limit}.npy"
INHERITED = "inherited"  # This replaces the limit in the name of a table from another copy.
SLOT_BYTES, TABLE_HEADER_BYTES = 16, 128
NO_SLOTS = np.empty((2, 0), np.uint64)
MIN_OCCUPANCY = 0.8  # An inherited file is started again if less of it than this is still in use.


def owns(file: Path) -> bool:
    """Return whether a file in a copy's folder belongs to the image cache."""
    return file.name.startswith(".kept-")


def slots_file(folder: Path) -> Path | None:
    return next(folder.glob(SLOTS.format(limit="*")), None)


def has_slots_for(folder: Path, limit: int | None) -> bool:
    """Return whether the slots were allocated for `limit`.

    Without a limit, any slots are accepted, because the free space that would set their number keeps changing.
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
    """Return the offset of each image's slot, or -1 for an image that has none."""
    if not slots.size:
        return np.full(len(checksums), -1)
    at = np.searchsorted(slots[0], checksums).clip(max=slots.shape[1] - 1)
    return np.where(slots[0, at] == checksums, slots[1, at].astype(np.int64), -1)


def planned_slots(checksums: np.ndarray, lengths: np.ndarray, room: int, earlier: np.ndarray) -> np.ndarray:
    """Return a slot table for as many images as fit in `room` bytes, including the table itself.

    The images are given in order of priority. Slots in the `earlier` table keep their offsets, except that those at the
    end of the file are given up to make room for images of higher priority.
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
    """Replace the folder's slot table with one from `planned_slots`, and return the number of slots."""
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
    """Hard-link the image cache of the copy in `other`. Call `allocate_slots` afterwards."""
    with suppress(OSError):  # The other copy is being removed, or the disk has no hard links.
        if table := slots_file(other):
            os.link(other / IMAGES, folder / IMAGES)
            os.link(table, folder / SLOTS.format(limit=INHERITED))


def remove(folder: Path) -> None:
    for file in filter(owns, folder.iterdir()):
        file.unlink()


class AbsentTars:
    """The tars that were left in the store. Their images come from the cache, or else from range requests."""

    def __init__(self, folder: Path, storage: Storage) -> None:
        self.paths: set[Path] = set()
        self._folder, self._storage, self._slots = folder, storage, NO_SLOTS

    def open_slots(self) -> None:
        with suppress(FileNotFoundError):
            self._images = os.open(self._folder / IMAGES, os.O_RDWR)
            weakref.finalize(self, os.close, self._images)
            self._slots = read_slots(self._folder)

    def start_reading(self, ranges: Sequence[ByteRange]) -> Iterator[bytes]:
        """Start the requests now, and return an iterator over the images. Dropping the iterator cancels them."""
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
