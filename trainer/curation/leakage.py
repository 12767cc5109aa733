"""Finding the new images that would leak a set's test split into training, so that `suggest` does not offer them."""

from collections.abc import Sequence

import numpy as np

from longtail.data_prep.dataset.migrations import NAME_FAMILY
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.data_prep.splits.leakage_groups import leakage_groups, resembles_any
from longtail.data_prep.splits.name_families import in_name_families


def scored_only_splits(shard_set: ShardSet) -> list[str]:
    """Return the names of the splits that are never trained on: all but `train` and `val`."""
    return [name for name in shard_set.manifest.splits if name not in ("train", "val")]


class LeakageCheck:
    """Compares new images with a set's test images.

    As in `longtail shard`, a test image is ignored here if a near-duplicate of it is already in `train`. Otherwise no
    frame from a fixed camera, whose frames all look alike, could ever be suggested.
    """

    def __init__(self, shard_set: ShardSet) -> None:
        train = shard_set.split("train")
        splits = [train, *map(shard_set.split, scored_only_splits(shard_set))]
        index = np.concatenate([split.index for split in splits])
        signatures = np.concatenate([split.signatures() for split in splits])
        families = np.concatenate(
            [split.groups().get(NAME_FAMILY, np.zeros(len(split), np.uint64)) for split in splits]
        )
        groups = leakage_groups(index["label"], index["content"], signatures).numbers()
        self._signatures = signatures[~np.isin(groups, groups[: len(train)])]
        self._families = np.setdiff1d(families[len(train) :], families[: len(train)])

    def would_leak(self, paths: Sequence[str], signatures: np.ndarray) -> np.ndarray:
        """Return a mask of the images that look like a test image, or whose file name marks them as its variant."""
        return resembles_any(signatures, self._signatures) | in_name_families(paths, self._families)
