"""Choosing the validation images again with a backbone's features, to keep similar photos in the same split.

Two images of the same class must stay in the same split if their features are more similar than those of images from
different classes usually are. The running time is linear in the number of images, and the features are read one block
at a time.
"""

from collections.abc import Iterator
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from longtail.data_prep.dataset.shard_set import ShardSet, Split
from longtail.data_prep.splits.graphs import components, equal_pairs
from longtail.data_prep.splits.holdout import choose_holdout
from longtail.data_prep.splits.leakage_groups import leakage_groups
from longtail.data_prep.splits.resplit import POOLED, pooled

# For each image, take its highest cosine similarity to any image of another class. This quantile of those values is the
# threshold above which two images count as similar.
QUANTILE = 0.65
# The similarity threshold is never lower than this. Otherwise, with well-separated classes, all typical images of a
# class would be grouped together, and only its outliers could be held out.
LEAST_COSINE = 0.65
BLOCK = 2048  # This many rows are read and compared at once.
ALL = slice(None)
_TREES = 3
_SKETCH_WIDTH = 64


class Features(Protocol):
    """A table of images × features, such as an array or a memmap. It is indexed with arrays of ascending rows."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: np.ndarray, /) -> ArrayLike: ...


def leakage_groups_of(
    split: Split, rows: np.ndarray | slice = ALL, feature_neighbours: np.ndarray | None = None
) -> np.ndarray:
    """Return a group number for each of the split's `rows`. Images with the same number must stay in one split."""
    subjects = [column[rows] for column in split.groups().values()]
    contents, signatures = split.index["content"][rows], split.signatures()[rows]
    return leakage_groups(split.labels[rows], contents, signatures, subjects, feature_neighbours).numbers()


def redraw_holdout(shard_set: ShardSet, features: Features, width: int = 0) -> np.ndarray:
    """Return a mask of the images to hold out, with about as many of each class as `val` has.

    Args:
        shard_set: A set with `train` and `val`.
        features: A pretrained backbone's features for the rows of `train` and then `val`. The mask has the same rows.
        width: Compare only the last `width` columns, which are the backbone's final output. 0 compares all columns.
    """
    train, val = shard_set.split("train"), shard_set.split("val")
    pool = pooled(shard_set)
    index = pool.index
    labels, contents = index["label"].tolist(), index["content"].tolist()
    groups = leakage_groups_of(pool, feature_neighbours=similar_pairs(features, index["label"], width))
    is_coarse = shard_set.manifest.coarse_labels(*POOLED).levels > 0  # Such images could not be scored.
    targets = {label: 0 if is_coarse[label] else max(1, count) for label, count in enumerate(val.record.counts)}
    held = choose_holdout(labels, contents, groups.tolist(), targets)
    # If all the images are too similar to separate, nothing can be held out. A run needs a `val` split, so keep the
    # set's original `val`.
    return held if held.any() else np.arange(len(index)) >= len(train)


def similar_pairs(features: Features, labels: np.ndarray, width: int = 0) -> np.ndarray:
    """Return pairs of rows (n × 2) that have the same class and very similar features, by cosine similarity."""
    vectors = _UnitVectors(features, width)
    limit = max(LEAST_COSINE, _cosine_between_classes(vectors, labels))
    pairs = [np.empty((0, 2), np.int64)]
    order = np.argsort(labels, kind="stable")
    for members in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        for rows in _neighbourhoods(vectors, members) if len(members) > 1 else ():
            block = vectors[rows]
            edges = np.column_stack(np.divmod(np.flatnonzero(np.triu(block @ block.T > limit, 1)), len(rows)))
            # If there are many edges, reduce them to a spanning forest.
            pairs.append(rows[edges if len(edges) < len(rows) else equal_pairs(components(len(rows), edges) + 1)])
    return np.concatenate(pairs)


class _UnitVectors:
    """A view of `features` with each column standardised and each row then L2-normalised.

    The columns' means and standard deviations are estimated from a random sample of rows.
    """

    def __init__(self, features: Features, width: int) -> None:
        self.features, self.columns = features, slice(-width, None)
        self.sample = np.sort(np.random.RandomState(0).permutation(features.shape[0])[:BLOCK])
        values = np.asarray(features[self.sample], np.float32)[:, self.columns]
        self.mean, self.deviation = values.mean(0), values.std(0) + 1e-6

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        values = (np.asarray(self.features[rows], np.float32)[:, self.columns] - self.mean) / self.deviation
        return values / np.linalg.norm(values, axis=1, keepdims=True).clip(1e-6)


def _cosine_between_classes(vectors: _UnitVectors, labels: np.ndarray) -> float:
    """Estimate how similar images of different classes can be, as a cosine similarity.

    For each image in a sample, this finds its highest similarity to any image of another class. It returns the QUANTILE
    of those values.
    """
    sample, highest = vectors[vectors.sample], np.full(len(vectors.sample), -1.0)
    for rows in _blocks(np.arange(len(labels))):
        cosines = sample @ vectors[rows].T
        cosines[labels[vectors.sample, None] == labels[rows]] = -1
        highest = np.maximum(highest, cosines.max(1))
    return float(np.quantile(highest, QUANTILE))


def _neighbourhoods(vectors: _UnitVectors, members: np.ndarray) -> Iterator[np.ndarray]:
    """Divide the rows `members` into blocks, so that similar images are likely to share a block.

    The blocks are the leaves of several random projection trees, so a row can appear in more than one block.
    """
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
