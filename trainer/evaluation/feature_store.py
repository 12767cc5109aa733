"""The on-disk feature cache, shared by all of a user's runs. Images are looked up by the hash of their pixels.

Each file holds the features of about `ROWS_PER_FILE` images from one backbone. A file has a unique name and is never
changed, so processes share the folder without a lock. When the cache is full, the least recently used files are
deleted.
"""

import math
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Self

import numpy as np
import safetensors
import torch
from torch import Tensor

from longtail.common.errors import UserError
from longtail.common.machine import cache_folder
from longtail.common.terminal import explain, say
from longtail.data_prep.storage.cache_dir import FEATURES, CacheDir
from longtail.trainer.model.files import DamagedFile, read_tensors, write_tensors

LIMIT_VARIABLE = "LONGTAIL_FEATURE_CACHE_GB"
DEFAULT_LIMIT_GB = 8.0
ROWS_PER_FILE = 4096
SECONDS_BETWEEN_WRITES = 60  # A killed process loses at most this much work.
SMALLEST_FILE = 1 << 20  # Smaller files count as this many bytes, so that the size limit also bounds their number.
NO_CONTENT = 0  # The pixel hash given to images that a run generates. They are never read from the cache.


def size_limit() -> float:
    """Return the cache's size limit in bytes."""
    with suppress(ValueError):
        if 0 <= (gigabytes := float(os.environ.get(LIMIT_VARIABLE) or DEFAULT_LIMIT_GB)) < math.inf:
            return gigabytes * 1e9
    raise UserError(f"{LIMIT_VARIABLE} must be a number of gigabytes, or 0 to keep no features.")


class FeatureStore:
    """A context manager that reads and writes the features cached under `key`.

    It sees only the features that were already on disk when the context was entered.

    Args:
        key: Identifies the backbone, the preprocessing and the precision. With None, nothing is read or written.
        write_budget: The most bytes of new features to write.

    Attributes:
        hits: The number of images whose features have been read.
    """

    def __init__(self, key: str | None, write_budget: float = math.inf) -> None:
        self.key, self.folder, self.limit, self.hits = key, cache_folder() / FEATURES, size_limit(), 0
        self._write_budget, self._written_at = write_budget, time.monotonic()
        self._cache_dir, self._is_open = CacheDir(self.folder), False
        self._unwritten: dict[int, Tensor] = {}
        self._is_intact = cache(_is_intact)

    def __enter__(self) -> Self:
        if self.key and self.limit:
            try:
                self._cache_dir.hold()
                self._is_open = True
            except OSError as error:
                self._stop_writing(error)
        by_file = {}
        for file in sorted(self.folder.glob(f"{self.key}-*.safetensors")) if self._is_open else ():
            with _skipping_unreadable(file), safetensors.safe_open(file, "numpy") as opened:
                by_file[file] = opened.get_tensor("contents").view(np.uint64)
        # Build the index: `_contents` is the sorted pixel hashes, and `_rows` gives each hash's row, with the rows of
        # all files numbered consecutively.
        self._files, self._first_rows = list(by_file), np.cumsum([0, *map(len, by_file.values())])
        contents = np.concatenate([np.empty(0, np.uint64), *by_file.values()])
        self._contents, self._rows = np.unique(contents, return_index=True)
        return self

    def __exit__(self, *error: object) -> None:
        try:
            self._write()
        finally:
            self._cache_dir.release()

    def __contains__(self, content: int) -> bool:
        return len(self._find(np.array([content], np.uint64))[0]) > 0

    def read(self, contents: np.ndarray) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Look up the pixel hashes `contents`, and yield (indices into `contents`, features) for each cache file."""
        positions, rows = self._find(contents)
        file_numbers = np.searchsorted(self._first_rows, rows, "right") - 1
        for number in np.unique(file_numbers):
            file, in_file, features = self._files[number], file_numbers == number, None
            if self._is_intact(file):
                with _skipping_unreadable(file), safetensors.safe_open(file, "pt") as opened:
                    features = opened.get_tensor("features")[rows[in_file] - self._first_rows[number]]
            if features is not None:
                self.hits += len(features)
                yield positions[in_file], features

    def add(self, contents: np.ndarray, features: Tensor) -> None:
        """Cache the features of these images. They are buffered, and written a file at a time."""
        if not self._is_open or self._write_budget <= 0:
            return
        self._unwritten.update(zip(contents.tolist(), features, strict=True))
        self._write_budget -= features.nbytes
        if len(self._unwritten) >= ROWS_PER_FILE or time.monotonic() - self._written_at > SECONDS_BETWEEN_WRITES:
            self._write()

    def _find(self, contents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return which of the pixel hashes `contents` are cached, as indices into it, and their rows in the cache."""
        left, right = (np.searchsorted(self._contents, contents, side) for side in ("left", "right"))
        positions = np.flatnonzero((right > left) & (contents != NO_CONTENT))
        return positions, self._rows[left[positions]]

    def _write(self) -> None:
        unwritten, self._unwritten, self._written_at = self._unwritten, {}, time.monotonic()
        if not unwritten:
            return
        contents = torch.from_numpy(np.array(list(unwritten), np.uint64).view(np.int64))
        tensors = {"contents": contents, "features": torch.stack(list(unwritten.values()))}
        try:
            write_tensors(self.folder / f"{self.key}-{uuid.uuid4().hex}.safetensors", tensors, {})
            self._cache_dir.evict_to(self.limit, SMALLEST_FILE)
        except OSError as error:
            self._stop_writing(error)

    def _stop_writing(self, error: OSError) -> None:
        self._write_budget = 0
        say(f"warning: New features are not kept for later runs: {explain(error)}")


@contextmanager
def _skipping_unreadable(file: Path) -> Iterator[None]:
    """Suppress errors from reading `file`, and delete it if it is damaged."""
    try:
        yield
    except (safetensors.SafetensorError, DamagedFile):
        with suppress(OSError):
            file.unlink()
    except (OSError, UserError):
        pass  # Another process has just evicted the file, or a newer release wrote it.


def _is_intact(file: Path) -> bool:
    """Verify the file's checksum, and mark the file as recently used."""
    with _skipping_unreadable(file):
        read_tensors(file)
        os.utime(file)
        return True
    return False
