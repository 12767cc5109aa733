"""Features on disk, by the content of their images, shared by all of a user's runs.

A file holds up to `ROWS_PER_FILE` images' features from one backbone. It is written whole under a name of its own and
never changed, so processes need no lock to share the folder. The least recently used files make room for new ones.
"""

import math
import os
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
from longtail.data_prep.storage.cache_dir import FEATURES, USE_LOCK, hold
from longtail.trainer.model.files import DamagedFile, read_tensors, write_tensors

LIMIT_VARIABLE = "LONGTAIL_FEATURE_CACHE_GB"
DEFAULT_LIMIT_GB = 8.0
ROWS_PER_FILE = 4096
SMALLEST_FILE = 1 << 20  # what a smaller file counts as, which bounds their number too
NO_CONTENT = 0  # in the index of images that a run generates


def size_limit() -> float:
    """In bytes."""
    with suppress(ValueError):
        if 0 <= (gigabytes := float(os.environ.get(LIMIT_VARIABLE) or DEFAULT_LIMIT_GB)) < math.inf:
            return gigabytes * 1e9
    raise UserError(f"{LIMIT_VARIABLE} must be a number of gigabytes, or 0 to keep no features.")


class FeatureStore:
    """The stored features under one `key`, as a context. Without a key, or a usable folder, it keeps nothing."""

    def __init__(self, key: str | None) -> None:
        self.key, self.folder, self.limit = key, cache_folder() / FEATURES, size_limit()
        self._hold: int | None = None
        self.is_writable = False

    def __enter__(self) -> Self:
        if self.key and self.limit:
            try:
                self._hold, self.is_writable = hold(self.folder), True
            except OSError as error:
                self._give_up(error)
        return self

    def __exit__(self, *error: object) -> None:
        if self._hold is not None:
            os.close(self._hold)

    def read(self, contents: np.ndarray) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Positions in `contents` and their features, a file at a time. No position comes twice."""
        order = np.argsort(contents)
        wanted, is_missing = contents[order], contents[order] != NO_CONTENT
        for file, stored in self.contents_by_file():
            if not is_missing.any():
                return
            rows, places = _matches(stored, wanted)
            if (is_new := is_missing[places]).any() and (features := _checked_features(file)) is not None:
                is_missing[places] = False
                yield order[places[is_new]], features[rows[is_new]]

    def contents_by_file(self) -> Iterator[tuple[Path, np.ndarray]]:
        for file in sorted(self.folder.glob(f"{self.key}-*.safetensors")) if self._hold is not None else ():
            stored = None
            with _unless_unusable(file), safetensors.safe_open(file, "numpy") as opened:
                stored = opened.get_tensor("contents").view(np.uint64)
            if stored is not None:
                yield file, stored

    def write(self, contents: np.ndarray, features: Tensor) -> None:
        if not self.is_writable:
            return
        contents, rows = np.unique(contents, return_index=True)
        tensors = {"contents": torch.from_numpy(contents.view(np.int64)), "features": features.cpu()[rows]}
        try:
            write_tensors(self.folder / f"{self.key}-{uuid.uuid4().hex}.safetensors", tensors, {})
            self._make_room()
        except OSError as error:
            self._give_up(error)

    def _make_room(self) -> None:
        """Delete the least recently used files over the limit. Half-written ones are never used, so they go too."""
        files: list[tuple[int, int, Path]] = []
        for file in self.folder.iterdir():
            with suppress(FileNotFoundError):
                if file.name != USE_LOCK:
                    status = file.stat()
                    files.append((status.st_mtime_ns, max(status.st_size, SMALLEST_FILE), file))
        kept = 0
        for _, size, file in sorted(files, reverse=True):
            kept += size
            if kept > self.limit:
                file.unlink(missing_ok=True)

    def _give_up(self, error: OSError) -> None:
        self.is_writable = False
        say(f"warning: New features are not kept for later runs: {explain(error)}")


class FeatureIndex:
    """Finds single images in a store, as it was at the start."""

    def __init__(self, store: FeatureStore) -> None:
        by_file = dict(store.contents_by_file())
        contents = np.concatenate([np.empty(0, np.uint64), *by_file.values()])
        self._files, self._starts = list(by_file), np.cumsum([0, *map(len, by_file.values())])
        self._order = np.argsort(contents)
        self._contents = contents[self._order]
        self._is_sound = cache(lambda file: _checked_features(file) is not None)

    def get(self, content: int) -> Tensor | None:
        at = np.searchsorted(self._contents, np.uint64(content))
        if content == NO_CONTENT or at == len(self._contents) or int(self._contents[at]) != content:
            return None
        number = np.searchsorted(self._starts, self._order[at], "right") - 1
        file, row = self._files[number], int(self._order[at] - self._starts[number])
        if self._is_sound(file):
            with _unless_unusable(file), safetensors.safe_open(file, "numpy") as opened:
                return torch.from_numpy(opened.get_slice("features")[row : row + 1][0])
        return None


@contextmanager
def _unless_unusable(file: Path) -> Iterator[None]:
    try:
        yield
    except (safetensors.SafetensorError, DamagedFile):
        with suppress(OSError):
            file.unlink()
    except (OSError, UserError):
        pass  # another process has just removed it, or a newer longtail wrote it


def _checked_features(file: Path) -> Tensor | None:
    with _unless_unusable(file):
        features = read_tensors(file)[0]["features"]
        os.utime(file)
        return features
    return None


def _matches(stored: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every pair of positions with equal values. `wanted` is sorted, and holds an image as often as its set does."""
    first, last = np.searchsorted(wanted, stored), np.searchsorted(wanted, stored, "right")
    copies = last - first
    rows = np.repeat(np.arange(len(stored)), copies)
    return rows, np.arange(len(rows)) + np.repeat(last - copies.cumsum(), copies)
