"""A table of image features that is kept on disk and read in chunks, so memory does not grow with the set."""

import os
import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from longtail.common.errors import UserError
from longtail.trainer.distributed.group import ProcessGroup

ROWS_AT_A_TIME = 4096


class DiskRows:
    """A matrix in a temporary file. The file has no name, so even a killed process does not leave it behind."""

    def __init__(self, rows: int, width: int, dtype: torch.dtype) -> None:
        self.shape, self.dtype = (max(1, rows), width), dtype
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it is closed with this object)
        weakref.finalize(self, self._file.close)
        size = self.shape[0] * width * dtype.itemsize
        try:
            if hasattr(os, "posix_fallocate"):  # Reserve the space now, or a full disk would crash a later write.
                os.posix_fallocate(self._file.fileno(), 0, size)
        except OSError as error:
            raise UserError(
                f"The features of {rows:,} images need {size / 1e9:,.1f} GB in {tempfile.gettempdir()}: "
                f"{error.strerror}. Set TMPDIR to a larger disk."
            ) from None

    def __getitem__(self, rows: np.ndarray) -> Tensor:
        return torch.from_numpy(self._mapped()[rows])

    def __setitem__(self, rows: np.ndarray, values: Tensor) -> None:
        self._mapped()[rows] = values.numpy()

    def _mapped(self) -> np.ndarray:
        """Memory-map the file. This is done for each access, since a long-lived map's pages count as process memory."""
        return np.asarray(np.memmap(self._file, torch.empty(0, dtype=self.dtype).numpy().dtype, "r+", shape=self.shape))


@dataclass(frozen=True)
class FeatureTable:
    """The features of `count` images, divided among the ranks. All tensors are on the CPU.

    To compute a sum over all images, loop over `chunks` on each rank and pass the rank's sum to `total`.

    Attributes:
        own: The indices of the images whose features this rank holds, in ascending order.
        places: For each image in `own`, the row of `values` that holds its features.
    """

    group: ProcessGroup
    count: int
    own: np.ndarray
    places: np.ndarray
    values: DiskRows | Tensor

    @classmethod
    def holding(cls, values: DiskRows | Tensor, group: ProcessGroup) -> "FeatureTable":
        """Return a table in which this rank holds every row."""
        rows = np.arange(values.shape[0])
        return cls(group, len(rows), rows, rows, values)

    @property
    def width(self) -> int:
        return self.values.shape[1]

    @property
    def shape(self) -> tuple[int, int]:
        return self.count, self.width

    def __getitem__(self, rows: np.ndarray) -> Tensor:
        """Return these images' features, as rows × width. Raises IndexError if another rank holds one of them."""
        rows = np.asarray(rows)
        found = np.searchsorted(self.own, rows)
        if (is_absent := found == np.searchsorted(self.own, rows, "right")).any() or rows.dtype == bool:
            raise IndexError(
                f"Rank {self.group.rank} holds {len(self.own):,} of this table's {self.count:,} rows, but not "
                f"{rows[is_absent][:5].tolist() or 'a boolean mask'}. Give rows from `own`, or call `joined` first."
            )
        return self.values[self.places[found]]

    def chunks(self, size: int = ROWS_AT_A_TIME) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Yield this rank's row numbers and their features, up to `size` rows at a time."""
        for start in range(0, len(self.own), size):
            yield self.own[start : start + size], self.values[self.places[start : start + size]]

    def select(self, rows: np.ndarray) -> "FeatureTable":
        """Return a view of the table that has only these rows, renumbered from 0."""
        if len(rows) and not 0 <= rows.min() <= rows.max() < self.count:
            raise IndexError(f"This table has {self.count:,} rows, and was asked for {rows.min()} to {rows.max()}.")
        own = np.flatnonzero(np.isin(rows, self.own))
        return replace(self, count=len(rows), own=own, places=self.places[np.searchsorted(self.own, rows[own])])

    def total(self, partial: Tensor) -> Tensor:
        """Return the sum of `partial` over all ranks. Collective: call on all ranks."""
        return partial if self.group.size == 1 else torch.from_numpy(self.group.sum(partial.numpy()))

    def class_sums(self, labels: np.ndarray, classes: int, unit_features: bool = True) -> Tensor:
        """Return each class's summed features, as classes × width. Collective: call on all ranks."""
        sums = torch.zeros(classes, self.width, dtype=self.values.dtype)
        for rows, values in self.chunks():
            sums.index_add_(0, torch.from_numpy(labels[rows]), F.normalize(values) if unit_features else values)
        return self.total(sums)

    def joined(self, everywhere: bool = False) -> "FeatureTable":
        """Gather all rows on the main rank, or on every rank with `everywhere`. Collective: call on all ranks."""
        if self.group.size == 1:
            return self
        whole = DiskRows(self.count, self.width, self.values.dtype) if everywhere or self.group.is_main else None
        for start in range(0, self.count, ROWS_AT_A_TIME):
            rows = np.arange(start, min(start + ROWS_AT_A_TIME, self.count))
            own = slice(*np.searchsorted(self.own, [start, start + len(rows)]))
            chunk = torch.zeros(len(rows), self.width, dtype=self.values.dtype)
            chunk[self.own[own] - start] = self.values[self.places[own]]
            chunk = self.total(chunk)
            if whole is not None:
                whole[rows] = chunk
        return self if whole is None else self.holding(whole, self.group)
