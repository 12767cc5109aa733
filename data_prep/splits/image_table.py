"""The in-memory table of images that `longtail shard` uses to decide their labels and splits."""

from dataclasses import dataclass, fields
from typing import Literal

import numpy as np

from longtail.common.text import some
from longtail.data_prep.images.identity import ImageKeys
from longtail.data_prep.splits.group_ids import GroupIds

# The split of an image that has not been given one yet. A real split's name cannot begin with an underscore.
UNDECIDED = "_undecided"
LEFT_OUT = ""  # the split of an image that does not go into the set
TestChoice = Literal["train", "test", "skip"] | None  # the value of --tied-to-test


@dataclass
class ImageTable:
    """The images that are being sharded, with one row for each readable image.

    An image's *generation* says which input it came from. Existing shard sets are generations 0, 1 and so on, in the
    order in which the user gave them. All other inputs, such as folders and label files, form the last generation.
    """

    positions: np.ndarray  # each image's index in the job's list of catalog entries
    names: np.ndarray
    labels: np.ndarray
    splits: np.ndarray
    generations: np.ndarray
    is_stored: np.ndarray  # whether the image comes from a shard set
    stored_splits: np.ndarray  # the image's split in that shard set, or LEFT_OUT if it is not from one
    keys: ImageKeys
    groups: GroupIds

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def later_generations(self) -> list[int]:
        """The generation numbers after the first. This is empty unless images are being added to an existing set."""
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
        """Return the file names of a few of `rows`, for use in a message."""
        return some(self.names[rows].tolist(), 3)


def is_test(splits: np.ndarray) -> np.ndarray:
    """Return a mask of the rows that are in `test`, or in any other split besides `train` and `val`."""
    return ~np.isin(splits, ["train", "val", UNDECIDED, LEFT_OUT])
