"""Pooling: one answer for a group of images, such as an observation or a camera trap's sequence.

The logits are averaged and not summed, because the frames of a burst are not independent. The class prior is then
applied once, to the mean, by `Readout`. The temperature only scales the logits, so applying it after averaging changes
nothing.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from longtail.common.errors import UserError
from longtail.common.text import quoted, some
from longtail.data_prep.dataset.migrations import INFERRED_KINDS
from longtail.data_prep.sources.tables.group_columns import group_kind

# Maps a kind of group, such as "observation", to the hash of each image's group id (0 if it has none).
Groups = Mapping[str, np.ndarray]


class GroupMeans:
    """Computes each group's mean over a stream of rows that is sorted by group. It keeps only one running sum."""

    def __init__(self, sizes: Iterable[int]) -> None:
        self._sizes = iter(sizes)
        self._size = self._missing = 0
        self._sum: Tensor | float = 0.0

    def add(self, values: Tensor) -> Tensor:
        """Take the next rows, and return the mean of each group that they complete."""
        means = [values[:0]]
        while len(values):
            if not self._missing:
                self._size = self._missing = next(self._sizes)
                self._sum = 0.0
            own, values = values[: self._missing], values[self._missing :]
            self._sum, self._missing = self._sum + own.sum(0, keepdim=True), self._missing - len(own)
            if not self._missing:
                means.append(self._sum / self._size)
        return torch.cat(means)


@dataclass(frozen=True)
class Grouping:
    """Which group, such as an observation, each scored image belongs to. `kind` names the type of group."""

    kind: str
    numbers: np.ndarray  # This gives each image's group, counting from 0.

    @classmethod
    def of(cls, kind: str, hashes: np.ndarray) -> "Grouping":
        """Build a grouping from the hash of each image's group id. An image with hash 0 gets a group of its own."""
        numbers = np.unique(hashes, return_inverse=True)[1]
        numbers[hashes == 0] = len(hashes) + np.flatnonzero(hashes == 0)
        return cls(kind, np.unique(numbers, return_inverse=True)[1])

    @property
    def count(self) -> int:
        return int(self.numbers.max(initial=-1)) + 1

    def members(self) -> list[np.ndarray]:
        """Return the images of each group."""
        return np.split(np.argsort(self.numbers, kind="stable"), np.bincount(self.numbers).cumsum()[:-1])

    def first_of_each_class(self, labels: np.ndarray) -> np.ndarray:
        """Return the index of one image per (group, class) pair. A group is scored once for each class in it."""
        return np.unique(np.column_stack([self.numbers, labels]), axis=0, return_index=True)[1]


def named_kind(groups: Groups, column: str) -> str:
    """Return the kind of group that `--pool COLUMN` means."""
    kinds = _named_kinds(groups)
    if group_kind(column) in kinds:
        return group_kind(column)
    others = f"They have {some(map(quoted, kinds))}." if kinds else "A set gets them from `shard --group-column`."
    raise UserError(f"--pool: these images have no groups called {quoted(column)}. {others}")


def grouping_to_report(groups: Groups, rows: np.ndarray, labels: np.ndarray) -> Grouping | None:
    """Choose how to group the images at `rows` for the per-group scores, or return None if no grouping is suitable.

    A grouping is suitable if most of its groups hold a single class, which rules out, for example, a camera's site.
    Among suitable groupings, the one with the most groups is chosen.
    """
    groupings = (Grouping.of(kind, groups[kind][rows]) for kind in _named_kinds(groups))
    usable = [
        own for own in groupings if own.count < len(rows) and len(own.first_of_each_class(labels)) < 1.5 * own.count
    ]
    return max(usable, key=lambda own: own.count, default=None)


def _named_kinds(groups: Groups) -> list[str]:
    """Return the kinds of group that came from the user's columns.

    Groups that `shard` inferred (bursts, and similar file names) are left out. They were found using the labels, so
    pooling by them would inflate the scores.
    """
    return [kind for kind in groups if kind not in INFERRED_KINDS]
