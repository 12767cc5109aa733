"""A split of a shard set as a torch `Dataset`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data import Dataset

from longtail.common.files import AnyPath
from longtail.common.terminal import say
from longtail.common.text import counted
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.data_prep.storage.staging import DataSource


class ShardDataset(Dataset):
    """One split of a shard set. Each item is a PIL image in RGB, and its label.

    As in `train`, only the classes that have training images are numbered, so every split has the same `classes`.
    Images of any other class are left out, and so are those with a coarse label such as a genus.

    Args:
        data: A shard set, or its folder or URL.
        split: The split to read.
        transform: A function to apply to each image, such as a torchvision or timm transform.
        cache, cache_gb: As for `train`.

    Attributes:
        classes: The name of each label.
        labels: Each image's label.
        counts: The number of this split's images in each class.

    Raises:
        UserError: The set cannot be read, or has no such split.
    """

    def __init__(
        self,
        data: AnyPath | ShardSet,
        split: str = "train",
        transform: Callable[[Image.Image], Any] | None = None,
        *,
        cache: AnyPath | None = None,
        cache_gb: float | None = None,
    ) -> None:
        # The set is kept because a cached copy is protected from eviction only while it is open.
        self._set = DataSource.of(data, cache, cache_gb).open([split])
        self.store, self.transform = self._set.split(split), transform
        class_ids = np.flatnonzero(self._set.manifest.coarse_labels("train" if "train" in self._set else split).counts)
        self.rows = np.flatnonzero(np.isin(self.store.labels, class_ids))
        self.classes = [self._set.classes[class_id] for class_id in class_ids]
        self.labels = np.searchsorted(class_ids, self.store.labels[self.rows])
        self.counts = np.bincount(self.labels, minlength=len(class_ids))
        if left_out := len(self.store) - len(self.rows):
            say(f"Leaving out {counted(left_out, f'{split} image')} whose label is coarse or has no training images.")

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_set": None}  # A spawned worker needs only the store.

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[tuple[Any, int]]:
        """Return several items. A `DataLoader` calls this for each batch, so remote images are fetched together."""
        rows, labels = self.rows[indices].tolist(), self.labels[indices].tolist()
        images = map(Image.fromarray, map(self.store.decoded, rows, self.store.read_many(rows)))
        return list(zip(map(self.transform, images) if self.transform else images, labels, strict=True))
