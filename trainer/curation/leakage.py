"""Finding the new images that would leak a set's test split into training, so that they are not suggested."""

import numpy as np

from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.data_prep.splits.leakage_groups import all_look_alikes, find_units


class HeldOutTestImages:
    """The images of a set's `test` split, and of any other split that is only ever scored."""

    def __init__(self, shard_set: ShardSet) -> None:
        names = [name for name in shard_set.manifest.splits if name not in ("train", "val")]
        self._train = shard_set.split("train")
        self._splits = [shard_set.split(name) for name in names]

    def resembled_by(self, signatures: np.ndarray) -> np.ndarray:
        """Return a mask of the new images that look like a test image of any class, as their labels are not known.

        As in `shard`, a test image does not count if it already has a look-alike in `train`. Otherwise no frame of a
        fixed camera could ever be suggested.
        """
        is_alike = np.zeros(len(signatures), bool)
        for split in self._splits:
            theirs = split.signatures()
            for new_rows, test_rows in all_look_alikes(signatures, theirs):
                is_alike[new_rows[~self._has_leaked(split)[test_rows]]] = True
        return is_alike
