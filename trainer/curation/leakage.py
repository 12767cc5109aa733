"""The test images that new training images must not resemble, so that `suggest` does not offer a leak."""

import numpy as np

from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.data_prep.images.perceptual_hash import SIGNATURE_BYTES, copies, differing_bits, records_of
from longtail.data_prep.splits import leakage_groups as g
from longtail.data_prep.splits.graphs import components


def protected_signatures(shard_set: ShardSet) -> np.ndarray:
    """Return the perceptual hashes of the images in `test`, and in any other split that is only ever scored.

    As in `shard`, a test image is not protected if `train` already has a look-alike of it. Otherwise no frame of a
    fixed camera could ever be suggested.
    """
    scored = [shard_set.split(name) for name in shard_set.manifest.splits if name not in ("train", "val")]
    if not scored:
        return np.empty((0, SIGNATURE_BYTES), np.uint8)
    splits = [shard_set.split("train"), *scored]
    labels = np.concatenate([split.labels for split in splits])
    signatures = np.concatenate([split.signatures() for split in splits])
    groups = components(len(labels), copies(signatures), g.look_alikes(labels, signatures))
    return signatures[~np.isin(groups, groups[: len(splits[0])])]


def resembles_any(signatures: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return a mask of the images that are a look-alike of one of `others`, whatever their classes.

    Every pair is compared, so this finds all the pairs that `look_alikes` could find once the labels are known.
    """
    records, other_records = records_of(signatures), records_of(others)
    other_records = other_records[other_records["side"] >= 16]
    thumbnails, other_thumbnails = (
        own["grey"] - own["grey"].mean(1, keepdims=True).round().astype(np.float32) for own in (records, other_records)
    )
    # The limit on the distance of two thumbnails is rewritten as a least value for their dot product.
    weight = (2 - g._MOST_THUMBNAIL_DISTANCE**2) / 4
    least, other_least = (weight * (own**2).sum(1) for own in (thumbnails, other_thumbnails))
    is_alike = np.zeros(len(records), bool)
    step = max(1, (1 << 20) // max(1, len(other_records)))
    for start in range(0, len(records), step):
        products = thumbnails[start : start + step] @ other_thumbnails.T
        rows, other_rows = np.nonzero(products - other_least > least[start : start + step, None])
        bits = differing_bits(records["detail"][start + rows], other_records["detail"][other_rows])
        is_alike[start + rows[bits <= g._MOST_DIFFERING_BITS]] = True
    return is_alike & (records["side"] >= 16)
