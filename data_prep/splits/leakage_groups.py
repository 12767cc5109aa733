"""Leakage groups: images that show the same thing, and so must stay in one split.

All code that divides images between splits gets these groups from `leakage_groups`: the first holdout, adding images to
a set, and choosing a run's validation images again.
"""

from collections.abc import Iterable, Iterator
from enum import IntEnum

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from longtail.data_prep.images.perceptual_hash import copies, differing_bits, in_crowds, records_of, sort_keys
from longtail.data_prep.splits.graphs import components, equal_pairs

BURST_GAP = 10  # Frames belong to one burst if they are at most this many seconds apart.
MOST_FRAMES_A_SECOND = 30  # If more photos than this have the same timestamp, the camera's clock had stopped.
# The largest allowed group of similar-looking images. Without a limit, chains of similar pairs would merge all the
# photos that share a background into one group.
MOST_LOOK_ALIKES = 30
_MOST_THUMBNAIL_DISTANCE = 0.3  # This is relative to the thumbnails' contrast.
_MOST_DIFFERING_BITS = 36
_TABLES, _NEIGHBOURS, _KEY_BITS = 12, 2, 24
_ROWS_AT_ONCE = 1 << 14
_PAIRS_AT_ONCE = 1 << 20
_SMALLEST_SIDE = 16  # Smaller images have too little detail to count as look-alikes.


class Evidence(IntEnum):
    """The reasons to put two images in one group, from the strongest to the weakest."""

    SAME_IMAGE = 0  # equal pixels, or a resized or recompressed copy
    SAME_SUBJECT = 1  # the same group id (such as a patient), the same burst, or related file names
    SIMILAR = 2  # similar perceptual hashes, or similar backbone features


class LeakageGroups:
    """Pairs of related images, which are called links. Each link records its reason, so weak links can be ignored."""

    def __init__(self, count: int, links: list[tuple[Evidence, np.ndarray]]) -> None:
        self._count, self._links = count, links

    def numbers(self, weakest: Evidence = Evidence.SIMILAR, within: np.ndarray | None = None) -> np.ndarray:
        """Return a group number for each image. Images that are linked, even transitively, get the same number.

        Args:
            weakest: Links with weaker evidence than this are ignored.
            within: One value for each image. If given, links between images with different values are ignored.
        """
        links = [pairs for evidence, pairs in self._links if evidence <= weakest]
        if within is not None:
            keys = (components(self._count, pairs).astype(np.int64) * (within.max() + 1) + within for pairs in links)
            links = [equal_pairs(key + 1) for key in keys]
        return components(self._count, *links)


def leakage_groups(
    labels: np.ndarray,
    contents: np.ndarray,
    signatures: np.ndarray,
    subjects: Iterable[np.ndarray] = (),
    feature_neighbours: np.ndarray | None = None,
    is_growing: bool = False,
) -> LeakageGroups:
    """Find the pairs of related images that must stay in the same split.

    Args:
        labels: The class id of each image.
        contents: The hash of each image's pixels.
        signatures: The perceptual hash of each image.
        subjects: Arrays that each hold one id for every image, such as a patient id or a burst id. Images with the
            same id in any array are linked. The id 0 means none.
        feature_neighbours: Pairs of rows (n × 2) that a pretrained backbone finds very similar.
        is_growing: Whether images are being added to an existing set. If so, near-identical frames from a fixed
            camera are linked only within a class, so that a new class is not forced into an old class's split.
    """
    copy_pairs = copies(signatures)
    if is_growing:
        first, second = copy_pairs.T
        is_frame = in_crowds(signatures, contents, copy_pairs)[first]
        copy_pairs = copy_pairs[(labels[first] == labels[second]) | ~is_frame]
    links = [(Evidence.SAME_IMAGE, equal_pairs(contents)), (Evidence.SAME_IMAGE, copy_pairs)]
    links += [(Evidence.SAME_SUBJECT, equal_pairs(column)) for column in subjects]
    links.append((Evidence.SIMILAR, look_alikes(labels, signatures)))
    if feature_neighbours is not None:
        links.append((Evidence.SIMILAR, feature_neighbours))
    return LeakageGroups(len(labels), links)


def find_bursts(labels: np.ndarray, contents: np.ndarray, cameras: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """Find bursts: photos of one class that one camera took within seconds of each other.

    Returns a burst id for each image, or 0 for an image that is not in a burst.
    """
    bursts = np.zeros(len(labels), np.uint64)
    rows = np.flatnonzero(cameras)
    rows = rows[np.lexsort((contents[rows], seconds[rows], cameras[rows], labels[rows]))]

    def runs(rows: np.ndarray, gap: int) -> tuple[np.ndarray, np.ndarray]:
        """Find runs of frames at most `gap` seconds apart. For each row, return its run's first row and length."""
        starts = np.ones(len(rows), bool)
        starts[1:] = (np.diff(labels[rows]) != 0) | (np.diff(cameras[rows]) != 0) | (np.diff(seconds[rows]) > gap)
        run = starts.cumsum() - 1
        return rows[starts][run], np.bincount(run)[run]

    rows = rows[runs(rows, 0)[1] <= MOST_FRAMES_A_SECOND]
    firsts, lengths = runs(rows, BURST_GAP)
    bursts[rows] = np.where(lengths > 1, contents[firsts], 0)
    return bursts


def look_alikes(labels: np.ndarray, signatures: np.ndarray) -> np.ndarray:
    """Return pairs (n × 2) of similar images of the same class. No connected group exceeds MOST_LOOK_ALIKES images."""
    chains, linked = DisjointSet(), []
    for pairs in _similar_pairs(labels, signatures):
        for first, second in pairs.tolist():
            chains.add(first)
            chains.add(second)
            has_room = chains.subset_size(first) + chains.subset_size(second) <= MOST_LOOK_ALIKES
            if has_room and chains.merge(first, second):
                linked.append((first, second))
    return np.array(linked, np.int64).reshape(-1, 2)


def resembles_any(signatures: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return a mask of the images in `signatures` that look similar to any image in `others`, regardless of class.

    All pairs are compared, so this needs no labels and misses no pair that `look_alikes` could find.
    """
    records, other_records = records_of(signatures), records_of(others)
    other_records = other_records[other_records["side"] >= _SMALLEST_SIDE]
    thumbnails, other_thumbnails = _centred_thumbnails(records), _centred_thumbnails(other_records)
    # The limit on the distance between two thumbnails is rewritten as a lower bound on their dot product.
    weight = (2 - _MOST_THUMBNAIL_DISTANCE**2) / 4
    bounds, other_bounds = weight * (thumbnails**2).sum(1), weight * (other_thumbnails**2).sum(1)
    is_alike = np.zeros(len(records), bool)
    step = max(1, _PAIRS_AT_ONCE // max(1, len(other_records)))
    for start in range(0, len(records), step):
        products = thumbnails[start : start + step] @ other_thumbnails.T
        rows, other_rows = np.nonzero(products - other_bounds > bounds[start : start + step, None])
        bits = differing_bits(records["detail"][start + rows], other_records["detail"][other_rows])
        is_alike[start + rows[bits <= _MOST_DIFFERING_BITS]] = True
    return is_alike & (records["side"] >= _SMALLEST_SIDE)


def _centred_thumbnails(records: np.ndarray) -> np.ndarray:
    """Subtract each thumbnail's mean. The values stay whole numbers, so every processor computes the same sums."""
    return records["grey"] - records["grey"].mean(1, keepdims=True).round().astype(np.float32)


def _similar_pairs(labels: np.ndarray, signatures: np.ndarray) -> Iterator[np.ndarray]:
    """Yield pairs of rows of one class that differ only by a slight shift, crop or change of light.

    This is locality-sensitive hashing: rows are sorted by random projections of their thumbnails, and each is compared
    with the next few.
    """
    records = records_of(signatures)
    thumbnails = _centred_thumbnails(records)
    energy = np.einsum("ij,ij->i", thumbnails, thumbnails)
    usable = np.flatnonzero(records["side"] >= _SMALLEST_SIDE)
    detail = records["detail"].copy()
    random = np.random.RandomState(0)
    for _ in range(_TABLES):
        planes = np.array([random.permutation(36) % 2 * 2 - 1 for _ in range(_KEY_BITS)], np.float32)
        keys = labels.astype(np.int64) % (1 << 14) << _KEY_BITS
        for start in range(0, len(keys), _ROWS_AT_ONCE):
            sides = np.packbits(thumbnails[start : start + _ROWS_AT_ONCE] @ planes.T > 0, axis=1)
            keys[start : start + _ROWS_AT_ONCE] |= sides @ np.array([1 << 16, 1 << 8, 1], np.int64)
        order = usable[sort_keys(keys[usable])[1]]
        for start in range(0, len(order), _ROWS_AT_ONCE):
            rows = order[start : start + _ROWS_AT_ONCE + _NEIGHBOURS]
            bits = detail.take(rows, axis=0)
            for shift in range(1, _NEIGHBOURS + 1):
                near = differing_bits(bits[:-shift], bits[shift:]) <= _MOST_DIFFERING_BITS
                first, second = rows[:-shift][near], rows[shift:][near]
                distance = ((thumbnails[first] - thumbnails[second]) ** 2).sum(1)
                alike = 2 * distance < _MOST_THUMBNAIL_DISTANCE**2 * (energy[first] + energy[second])
                yield np.stack([first, second], axis=1)[alike & (labels[first] == labels[second])]
