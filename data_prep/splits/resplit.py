"""A view of a shard set in which `train` and `val` are divided differently. Nothing is written."""

from collections.abc import Iterator
from itertools import compress

import numpy as np
import xxhash

from longtail.common.files import digest
from longtail.data_prep.dataset.manifest import Manifest
from longtail.data_prep.dataset.shard_set import ShardSet, Split, groups_of

POOLED = ("train", "val")


class PooledSplit(Split):
    """A split made of the rows of `train` followed by those of `val`, filtered by the mask `chosen`."""

    def __init__(self, name: str, train: Split, val: Split, chosen: np.ndarray) -> None:
        self.folder, self.name, self.parts, self._chosen = train.folder, name, (train, val), chosen
        pool = train.joined(val)
        super(Split, self).__init__(pool.shards, pool.index[chosen], pool.absent)
        origin = [train.record.fingerprint, val.record.fingerprint, xxhash.xxh3_64_hexdigest(chosen.tobytes())]
        counts = np.bincount(self.labels, minlength=len(train.record.counts)).tolist()
        changes = {"images": len(self), "counts": counts, "fingerprint": digest(origin), "groups": None}
        self.record = train.record.model_copy(update=changes)

    def each_source(self) -> Iterator[str]:
        return compress((source for part in self.parts for source in part.each_source()), self._chosen)

    def signatures(self) -> np.ndarray:
        return np.concatenate([part.signatures() for part in self.parts])[self._chosen]

    def ids(self) -> np.ndarray:
        return np.concatenate([part.ids() for part in self.parts])[self._chosen]

    def groups(self) -> dict[str, np.ndarray]:
        return {kind: hashes[self._chosen] for kind, hashes in groups_of(self.parts).items()}


class _ResplitManifest(Manifest):
    stored_fingerprint: str

    @property
    def fingerprint(self) -> str:
        """The stored set's fingerprint, since dividing a set again does not make it another set."""
        return self.stored_fingerprint


class ResplitSet(ShardSet):
    """The mask `is_held` marks the new `val` among the rows of the stored `train` and `val`. Without it, all rows
    train.
    """

    def __init__(self, shard_set: ShardSet, is_held: np.ndarray | None = None) -> None:
        self.stored: ShardSet = shard_set.stored if isinstance(shard_set, ResplitSet) else shard_set
        train, val = map(self.stored.split, POOLED)
        masks = (
            {"train": np.ones(len(train) + len(val), bool)} if is_held is None else {"train": ~is_held, "val": is_held}
        )
        self._splits = {name: PooledSplit(name, train, val, chosen) for name, chosen in masks.items()}
        manifest, self.folder = self.stored.manifest, self.stored.folder
        records = {name: split.record for name, split in self._splits.items()}
        records |= {name: record for name, record in manifest.splits.items() if name not in POOLED}
        changes = {"splits": records, "stored_fingerprint": manifest.fingerprint}
        self.manifest = _ResplitManifest.model_validate(dict(manifest) | changes)

    def split(self, name: str) -> Split:
        return self._splits[name] if name in self._splits else self.stored.split(name)


def pooled(shard_set: ShardSet) -> Split:
    """Return the stored `train` followed by the stored `val`, as one split."""
    return ResplitSet(shard_set).split("train")
