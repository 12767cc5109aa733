"""A temporary file of byte arrays, which all processes on a node fill and read without locking.

Each array has a fixed slot, and is stored behind a checksum. A slot that is empty, half written or damaged fails the
checksum and counts as a miss, so nothing that happens to the file can change what a reader gets. The file is read
with `pread`, not mapped: a mapped file raises SIGBUS when the disk is full or the file is truncated.
"""

import fcntl
import math
import os
import socket
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

import numpy as np
import xxhash

HEADER_BYTES = 8


class ArrayCache:
    """Caches one uint8 array for each image (row) of an `ImageStore`, up to `limit` bytes in total.

    The kernel's page cache keeps the file in memory and gives that memory back under pressure. Writing stops once half
    of the disk space that was free at the start is gone. The last process to close the file deletes it.

    Args:
        name: Identifies the contents. Processes that give the same name, shapes and order share one file.
        shapes: The shape of each row's array.
        keys: A 64-bit key for each row. A slot is valid only for the key that it was written with.
        order: The rows, sorted by priority. They get cache slots in this order until `limit` is reached.
        limit: The most bytes that the file may hold.

    Raises:
        OSError: The file cannot be created.
    """

    def __init__(self, name: str, shapes: np.ndarray, keys: np.ndarray, order: np.ndarray, limit: int) -> None:
        self._shapes, self._keys = shapes, keys
        lengths = HEADER_BYTES + shapes[order].prod(axis=1, dtype=np.int64)
        ends = lengths.cumsum()
        self._offsets = np.empty(len(shapes), np.int64)
        self._offsets[order] = np.where(ends <= limit, ends - lengths, -1)
        # Reusing one read buffer is faster than allocating a new one each time, since it stays in the CPU's cache.
        self._buffer = np.empty(lengths[ends <= limit].max(initial=0), np.uint8)
        self.path = _private_folder() / name
        self._descriptor = _open_shared(self.path)
        weakref.finalize(self, _close, self._descriptor, self.path, os.getpid())
        self._blocks_to_keep_free = os.fstatvfs(self._descriptor).f_bavail // 2

    def has_slot(self, row: int) -> bool:
        return bool(self._offsets[row] >= 0)

    def is_written(self, row: int) -> bool:
        """Return whether anything was written to the row's slot.

        This is a cheap check that skips the checksum, so `read` may still return None.
        """
        with suppress(OSError):
            return self.has_slot(row) and any(os.pread(self._descriptor, HEADER_BYTES, self._offsets[row]))
        return False

    def read(self, row: int) -> np.ndarray | None:
        """Return the row's array, or None on a cache miss. The array's memory is reused by the next `read`."""
        shape = self._shapes[row].tolist()
        header, array = bytearray(HEADER_BYTES), self._buffer[: math.prod(shape)].reshape(shape)
        with suppress(OSError):
            length = os.preadv(self._descriptor, [header, array.data], self._offsets[row])
            if length == HEADER_BYTES + array.size and header == self._checksum(row, array):
                return array
        return None

    def write(self, row: int, array: np.ndarray) -> None:
        """Write `array` to the row's slot, which must exist. A failed write is ignored, and leaves the row uncached."""
        with suppress(OSError):
            if os.fstatvfs(self._descriptor).f_bavail > self._blocks_to_keep_free:
                array = np.ascontiguousarray(array)
                os.pwritev(self._descriptor, [self._checksum(row, array), array.data], self._offsets[row])

    def _checksum(self, row: int, array: np.ndarray) -> bytes:
        return xxhash.xxh3_64_digest(array.data, seed=int(self._keys[row]))


def _private_folder() -> Path:
    scratch = Path(os.environ.get("SLURM_TMPDIR") or tempfile.gettempdir())
    # The host is part of the name because some clusters put the temporary folder on a shared file system.
    folder = scratch / f"longtail-decoded-{os.getuid()}-{socket.gethostname()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise PermissionError(f"{folder} belongs to another user")
    return folder


def _open_shared(path: Path) -> int:
    """Open the cache file `path` with a shared lock, which marks it as in use.

    Also delete the unlocked files in the same folder, which killed runs have left behind.
    """
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        # Lock the folder, so that no other process deletes our file between opening it and locking it.
        fcntl.flock(folder, fcntl.LOCK_EX)
        for other in path.parent.iterdir():
            if other != path:
                _delete_if_unused(other)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        return descriptor
    finally:
        fcntl.flock(folder, fcntl.LOCK_UN)
        os.close(folder)


def _close(descriptor: int, path: Path, opener: int) -> None:
    os.close(descriptor)
    if os.getpid() == opener:  # only the process that opened the file deletes it, not its forked workers
        _delete_if_unused(path)


def _delete_if_unused(path: Path) -> None:
    with suppress(OSError), path.open("rb+") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        path.unlink()
