"""The table of a job's images, on which their labels and splits are decided."""

from dataclasses import dataclass, fields
from typing import Literal

import numpy as np

from longtail.common.text import some
from longtail.data_prep.images.identity import ImageKeys
from longtail.data_prep.splits.group_ids import GroupIds

UNDECIDED = "_undecided"  # the split of an image whose source names none. No real split begins with an underscore
LEFT_OUT = ""  # the split of an image that does not go into the set
TestChoice = Literal["train", "test", "skip"] | None  # the value of --tied-to-test


@dataclass
class ImageTable:
    """One row for each image that could be read.

    Each source belongs to a *generation*. The shard sets among the sources are generations 0, 1 and so on, in the order
    given, and all other sources together are the last one.
    """

    positions: np.ndarray  # in the job's list of entries
    names: np.ndarray
    labels: np.ndarray
    splits: np.ndarray
    generations: np.ndarray
    is_stored: np.ndarray  # whether the image comes from a shard set
    stored_splits: np.ndarray  # the split that it has there, or LEFT_OUT
    keys: ImageKeys
    groups: GroupIds

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def later_generations(self) -> list[int]:
        """Every generation but the first. There are none unless a set is growing."""
        return np.unique(self.generations)[1:].tolist()

    def drop_left_out(self) -> None:
        """Delete the rows whose split is LEFT_OUT."""
        stays = self.splits != LEFT_OUT
        for field in fields(self):
            if isinstance(column := getattr(self, field.name), np.ndarray):
                setattr(self, field.name, column[stays])
        self.keys = ImageKeys(*(column[stays] for column in self.keys))
        self.groups.keep_rows(stays)

    def examples(self, rows: np.ndarray) -> str:
        """Name a few of the rows, for a message."""
        return some(self.names[rows].tolist(), 3)


def is_test(splits: np.ndarray) -> np.ndarray:
    """Return a mask of `test`, and of any other split that is only ever scored."""
    return ~np.isin(splits, ["train", "val", UNDECIDED, LEFT_OUT])
