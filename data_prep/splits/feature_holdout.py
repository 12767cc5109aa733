"""Drawing an automatic holdout again, so that photos of one scene or object stay on one side.

Two images of one class are tied if a pretrained backbone finds them more alike than images of different classes
usually get. Time grows with the number of images, not with its square, and features are read a block at a time.
"""

from collections.abc import Iterator
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from longtail.data_prep.dataset.shard_set import ShardSet, Split
from longtail.data_prep.splits.graphs import components, equal_pairs
from longtail.data_prep.splits.holdout import choose_holdout
from longtail.data_prep.splits.leakage_groups import leakage_groups
from longtail.data_prep.splits.resplit import pooled

QUANTILE = 0.65  # of each image's highest cosine to another class: above this, images of one class are tied
# Where classes lie far apart, a lower limit would tie all of a class's typical images, and hold out only odd ones.
LEAST_COSINE = 0.65
BLOCK = 2048  # rows that are read, and compared with each other, at once
ALL = slice(None)
_TREES = 3
_SKETCH_WIDTH = 64


class Features(Protocol):
    """Images × width, such as an array or a memmap. It is indexed with arrays of ascending rows."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: np.ndarray, /) -> ArrayLike: ...


def leakage_groups_of(
    split: Split, rows: np.ndarray | slice = ALL, feature_neighbours: np.ndarray | None = None
) -> np.ndarray:
    """Return the number of the leakage group of each of a stored split's `rows`."""
    subjects = [column[rows] for column in split.groups().values()]
    contents, signatures = split.index["content"][rows], split.signatures()[rows]
    return leakage_groups(split.labels[rows], contents, signatures, subjects, feature_neighbours).numbers()


def redraw_holdout(shard_set: ShardSet, features: Features, width: int = 0) -> np.ndarray:
    """A mask of the images to hold out, with about as many of each class as `val` has.

    Args:
        shard_set: A set with `train` and `val`.
        features: A frozen pretrained backbone's, for train's rows and then val's. The mask has the same rows.
        width: How many of the last columns are the backbone's own output, for which the limits hold. By default all.
    """
    train, val = shard_set.split("train"), shard_set.split("val")
    pool = pooled(shard_set)
    index = pool.index
    labels, contents = index["label"].tolist(), index["content"].tolist()
    groups = leakage_groups_of(pool, feature_neighbours=similar_pairs(features, index["label"], width))
    targets = {label: max(1, count) for label, count in enumerate(val.record.counts)}
    held = choose_holdout(labels, contents, groups.tolist(), targets)
    # With everything tied together there is nothing to hold out, and a run needs a val.
    return held if held.any() else np.arange(len(index)) >= len(train)


def similar_pairs(features: Features, labels: np.ndarray, width: int = 0) -> np.ndarray:
    """Pairs of rows (n × 2) that link the images of one class whose cosine is above the limit."""
    vectors = _UnitVectors(features, width)
    limit = max(LEAST_COSINE, _cosine_between_classes(vectors, labels))
    pairs = [np.empty((0, 2), np.int64)]
    order = np.argsort(labels, kind="stable")
    for members in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        for rows in _neighbourhoods(vectors, members) if len(members) > 1 else ():
            block = vectors[rows]
            ties = np.column_stack(np.divmod(np.flatnonzero(np.triu(block @ block.T > limit, 1)), len(rows)))
            # Many ties are cut down to as few as link the same images.
            pairs.append(rows[ties if len(ties) < len(rows) else equal_pairs(components(len(rows), ties) + 1)])
    return np.concatenate(pairs)


class _UnitVectors:
    """Features standardised by a sample's mean and deviation, and scaled to length 1."""

    def __init__(self, features: Features, width: int) -> None:
        self.features, self.columns = features, slice(-width, None)
        self.sample = np.sort(np.random.RandomState(0).permutation(features.shape[0])[:BLOCK])
        values = np.asarray(features[self.sample], np.float32)[:, self.columns]
        self.mean, self.deviation = values.mean(0), values.std(0) + 1e-6

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        values = (np.asarray(self.features[rows], np.float32)[:, self.columns] - self.mean) / self.deviation
        return values / np.linalg.norm(values, axis=1, keepdims=True).clip(1e-6)


def _cosine_between_classes(vectors: _UnitVectors, labels: np.ndarray) -> float:
    """The QUANTILE, over the sample, of an image's highest cosine to any image of another class."""
    sample, highest = vectors[vectors.sample], np.full(len(vectors.sample), -1.0)
    for rows in _blocks(np.arange(len(labels))):
        cosines = sample @ vectors[rows].T
        cosines[labels[vectors.sample, None] == labels[rows]] = -1
        highest = np.maximum(highest, cosines.max(1))
    return float(np.quantile(highest, QUANTILE))


def _neighbourhoods(vectors: _UnitVectors, members: np.ndarray) -> Iterator[np.ndarray]:
    """Blocks of a class's rows in which similar images are likely to meet: the leaves of random-projection trees."""
    if len(members) <= BLOCK:
        yield members
        return
    random = np.random.RandomState(0)
    projection = random.normal(size=(len(vectors.mean), _SKETCH_WIDTH)).astype(np.float32)
    sketches = np.concatenate([vectors[rows] @ projection for rows in _blocks(members)])
    nodes = [np.arange(len(members))] * _TREES
    while nodes:
        node = nodes.pop()
        if len(node) <= BLOCK:
            yield members[np.sort(node)]
        else:
            one, other = sketches[random.choice(node, 2, replace=False)]
            nodes += np.array_split(node[np.argsort(sketches[node] @ (one - other), kind="stable")], 2)


def _blocks(rows: np.ndarray) -> list[np.ndarray]:
    return np.split(rows, range(BLOCK, len(rows), BLOCK))
