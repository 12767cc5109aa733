"""The images that a node keeps of a set that is larger than its disk.

Each has a fixed slot in one file, which is filled when the image is first read and never given to another: with
shuffled epochs, evicting only lowers the share of hits. A slot is full if its bytes have the image's checksum. So
processes need no lock, and neither a kill nor damage can give a wrong image.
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
SLOTS = ".kept-slots-{limit}.npy"  # 2 × images: the checksums in ascending order, and where each slot begins
INHERITED = "inherited"  # in place of the limit
SLOT_BYTES, TABLE_HEADER_BYTES = 16, 128
NO_SLOTS = np.empty((2, 0), np.uint64)
LEAST_USED_SHARE = 0.8  # of a file that an earlier version of the set filled; with more holes it is laid out anew


def is_kept_file(file: Path) -> bool:
    return file.name.startswith(".kept-")


def slots_file(folder: Path) -> Path | None:
    return next(folder.glob(SLOTS.format(limit="*")), None)


def has_slots_for(folder: Path, limit: int | None) -> bool:
    """Without a limit any will do, for the free space differs each time that it is measured."""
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
    """Where each image's slot begins, or -1."""
    if not slots.size:
        return np.full(len(checksums), -1)
    at = np.searchsorted(slots[0], checksums).clip(max=slots.shape[1] - 1)
    return np.where(slots[0, at] == checksums, slots[1, at].astype(np.int64), -1)


def planned_slots(checksums: np.ndarray, lengths: np.ndarray, room: int, earlier: np.ndarray) -> np.ndarray:
    """Slots for images that come most wanted first, which with their table take at most `room` bytes.

    The `earlier` slots stay, but for the last ones, which make way for wanted images that had none.
    """
    firsts = np.sort(np.unique(checksums, return_index=True)[1])
    checksums, lengths = checksums[firsts], lengths[firsts].astype(np.int64)
    count = int(np.searchsorted(np.cumsum(lengths + SLOT_BYTES), room, "right"))
    room -= count * SLOT_BYTES
    offsets = offsets_in(earlier, checksums)
    needed = lengths[:count][offsets[:count] < 0].sum()
    stays = (offsets >= 0) & (offsets + lengths <= room - needed)
    used = (offsets + lengths)[stays].max(initial=0)
    if lengths[stays].sum() < LEAST_USED_SHARE * used:
        stays[:], used = False, 0
    offsets[~stays] = used + np.cumsum(lengths[~stays]) - lengths[~stays]
    kept = np.flatnonzero(offsets + lengths <= room)[:count]
    kept = kept[np.argsort(checksums[kept])]
    return np.stack([checksums[kept], offsets[kept].astype(np.uint64)])


def lay_out(folder: Path, limit: int | None, checksums: np.ndarray, lengths: np.ndarray, room: int) -> int:
    """Replace the `folder`'s slots by `planned_slots`, in a table that is named after `limit`. Returns their number."""
    room = max(0, room - TABLE_HEADER_BYTES)
    slots = planned_slots(checksums, lengths, room, read_slots(folder))
    if earlier := slots_file(folder):
        earlier.unlink()
    with (folder / IMAGES).open("ab") as images:
        images.truncate(min(images.tell(), room - slots.nbytes))
    with atomic_writer(folder / SLOTS.format(limit=limit)) as file:
        np.save(file, slots)
    return slots.shape[1]


def take_over(folder: Path, other: Path) -> None:
    """Share the images that the copy in `other` has kept. `lay_out` must follow."""
    with suppress(OSError):  # it is being removed, or this file system has no hard links
        if table := slots_file(other):
            os.link(other / IMAGES, folder / IMAGES)
            os.link(table, folder / SLOTS.format(limit=INHERITED))


def remove_kept(folder: Path) -> None:
    for file in filter(is_kept_file, folder.iterdir()):
        file.unlink()


class AbsentTars:
    """The tars that a copy lacks. Their images come from its slots, or else by ranges from the store."""

    def __init__(self, folder: Path, storage: Storage) -> None:
        self.paths: set[Path] = set()
        self._folder, self._storage, self._slots = folder, storage, NO_SLOTS

    def open_slots(self) -> None:
        with suppress(FileNotFoundError):
            self._images = os.open(self._folder / IMAGES, os.O_RDWR)
            weakref.finalize(self, os.close, self._images)
            self._slots = read_slots(self._folder)

    def start_reading(self, places: Sequence[ByteRange]) -> Iterator[bytes]:
        """The reads begin now, and end early if what is returned is dropped."""
        checksums = np.array([place.checksum for place in places], np.uint64)
        offsets = dict(zip(places, offsets_in(self._slots, checksums).tolist(), strict=True))
        kept = {place: data for place, offset in offsets.items() if (data := self._kept(place, offset))}
        if len(kept) == len(offsets):
            return map(kept.__getitem__, places)
        fetching = self._storage.read_ranges(offsets.keys() - kept.keys())
        images = self._arriving(places, offsets, kept, fetching)
        weakref.finalize(images, fetching.cancel)
        return images

    def _kept(self, place: ByteRange, offset: int) -> bytes | None:
        data = os.pread(self._images, place.length, offset) if offset >= 0 else b""
        return data if place.matches(data) else None

    def _arriving(
        self, places: Sequence[ByteRange], offsets: dict[ByteRange, int], kept: dict[ByteRange, bytes], fetching: Future
    ) -> Iterator[bytes]:
        fetched = fetching.result()
        with suppress(OSError):  # the disk is full, so these are fetched again next time
            for place, data in fetched.items():
                if offsets[place] >= 0:
                    os.pwrite(self._images, data, offsets[place])
        yield from map((kept | fetched).__getitem__, places)
