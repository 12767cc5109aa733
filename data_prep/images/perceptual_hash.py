"""A perceptual hash, called a *signature*, which recognises an image after it is resized or recompressed.

A signature has two parts. One is a tiny thumbnail, which must match to within the error that resizing and JPEG cause.
The other is two hashes of the subject's detail, which distinguish small objects on the same plain background. Common
perceptual hashes such as pHash keep only the signs of the whole image's low frequencies, so they confuse such objects,
and also featureless images.

Signatures are stored in shard sets and models. Changing how they are computed needs a new version of both formats.
"""

from collections.abc import Iterator

import numpy as np
from PIL import Image

from longtail.data_prep.splits.graphs import components

SIGNATURE_BYTES = 64
# If at least this many different images of one size match each other, they are treated as frames from a fixed camera,
# and not as copies of one photo.
CROWD = 4
_RECORD = np.dtype(
    [
        ("grey", "u1", 36),  # a grey thumbnail of 6 × 6 pixels
        ("colour", "u1", 8),  # (red - grey) / 2 and (blue - grey) / 2, in each quadrant of the image
        ("side", "<u2"),  # the short side, in pixels
        ("subject_side", "<u2"),
        ("strength", "u1", 2),  # the amount of the subject's coarse and fine detail, from 0 to 255
        ("detail", "u1", (2, 7)),  # two 56-bit SimHashes: of the coarse detail and of the fine detail
    ]
)
_SIDE = 48
_BITS = 56
# Detail saturates at about this many grey levels, so that a strong outline does not outweigh the faint texture inside
# it.
_FAINT = 4
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_CENTRES = (np.arange(_SIDE) + 0.5) / _SIDE
# The SimHash adds each pixel, with a random sign, to one of 56 sums, and each sum gives one bit. `RandomState` is used
# because NumPy guarantees that its output never changes.
_BIT = np.random.RandomState(0).permutation(_SIDE**2) % _BITS
_SIGN = np.random.RandomState(1).choice([-1.0, 1.0], _SIDE**2)
_ONES = np.unpackbits(np.arange(1 << 16, dtype=np.uint16)[:, None].view(np.uint8), axis=1).sum(1, dtype=np.uint8)
_THUMBNAIL_TABLES, _DETAIL_TABLES = 8, 12
_NEIGHBOURS = 3
_ROW_BITS = 26
_AT_ONCE = 1 << 14  # This many rows fit in the processor's cache.


def _blur(sigma: float) -> np.ndarray:
    weights = np.exp(-0.5 * (_SIDE * (_CENTRES[:, None] - _CENTRES) / sigma) ** 2)
    return np.where(weights > 1e-6, weights / weights.sum(1, keepdims=True), 0).astype(np.float32)


_BLURS = np.stack([_blur(3), _blur(1.3), _blur(0.6)])


def signature_of(pixels: np.ndarray) -> np.ndarray:
    """Return the perceptual hash, 64 bytes, of an image given as height × width × 3 bytes."""
    height, width, _ = pixels.shape
    small = _thumbnail(pixels, (0, 0, width, height))
    grey = small @ _LUMA
    bands = _bands(grey)
    (top, bottom), (left, right) = (_subject_span((bands[0] ** 2).sum(axis)) for axis in (1, 0))
    if (bottom - top) * (right - left) < 1:
        bands = _bands(_thumbnail(pixels, (left * width, top * height, right * width, bottom * height)) @ _LUMA)
    bands = (bands / np.sqrt(bands**2 + _FAINT**2)).reshape(2, -1)
    record = np.zeros(1, _RECORD)
    record["grey"] = _block_means(grey, 6).round()
    record["colour"] = (128 + _block_means(small[..., ::2] - grey[..., None], 2) / 2).round()
    record["side"] = min(height, width)
    record["subject_side"] = min((bottom - top) * height, (right - left) * width)
    record["strength"] = 255 * np.sqrt((bands**2).mean(1))
    record["detail"] = np.packbits([np.bincount(_BIT, band * _SIGN) > 0 for band in bands], axis=1)
    return record.view(np.uint8)


def seen_among(
    query: np.ndarray,
    known: np.ndarray,
    query_contents: np.ndarray | None = None,
    known_contents: np.ndarray | None = None,
) -> np.ndarray:
    """For each perceptual hash in `query`, return whether the same image is among the hashes in `known`.

    Some known images, such as frames from a fixed camera, are too alike for perceptual hashes to tell apart. A query
    matches such an image only if their pixel hashes (`query_contents` and `known_contents`) are equal. If the known
    image's pixel hash is missing or 0, the two perceptual hashes must be exactly equal instead.
    """
    seen = _matches_any(query, known)
    if not seen.any():
        return seen
    if known_contents is None or query_contents is None:
        query_contents, known_contents = np.zeros(len(query), np.uint64), np.zeros(len(known), np.uint64)
    pairs = copies(known)
    is_vague = in_crowds(known, known_contents, pairs)
    if is_vague.any():
        is_same = np.isin(query_contents, known_contents[known_contents != 0])
        is_same |= np.isin(_as_keys(query), _as_keys(known[known_contents == 0]))
        seen &= ~is_same
        seen[seen] = _matches_any(query[seen], known[~is_vague])
        # Two different frames from a fixed camera can match each other, and no other frame, if both show a large object
        # in about the same place. So also reject any match whose background is that of a known fixed camera.
        scenes = known[is_vague][np.unique(components(len(known), pairs)[is_vague], return_index=True)[1]]
        seen[seen] = ~_show_any(query[seen], scenes)
        seen |= is_same
    return seen


def in_crowds(signatures: np.ndarray, contents: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Return a mask of the images that are too alike for perceptual hashes to tell apart.

    Frames from a fixed camera are an example. `pairs` must be the result of `copies(signatures)`.
    """
    clusters = components(len(signatures), pairs).astype(np.int64)
    rows = np.flatnonzero(np.bincount(clusters)[clusters] >= CROWD)
    distinct = rows[np.unique(_as_keys(signatures[rows], contents[rows]), return_index=True)[1]]
    keys, counts = np.unique(clusters[distinct] << 16 | records_of(signatures[distinct])["side"], return_counts=True)
    return np.isin(clusters, keys[counts >= CROWD] >> 16)


def _show_any(frames: np.ndarray, scenes: np.ndarray) -> np.ndarray:
    """For each of `frames`, return whether it seems to show the same background as one of `scenes`.

    That means the same short side, and nearly equal values in at least two thirds of the thumbnail's pixels.
    """
    frames, shows = records_of(frames), np.zeros(len(frames), bool)
    for scene in records_of(scenes):
        rows = np.flatnonzero(frames["side"] == scene["side"])
        shows[rows] |= (np.abs(frames["grey"][rows] - scene["grey"].astype(np.int16)) <= 2).mean(1) >= 2 / 3
    return shows


def _as_keys(*columns: np.ndarray) -> np.ndarray:
    """Join each row's bytes into one sortable value."""
    joined = np.hstack([np.ascontiguousarray(np.column_stack([column])).view(np.uint8) for column in columns])
    return joined.view(f"V{joined.shape[1]}")[:, 0]


def _matches_any(query: np.ndarray, known: np.ndarray) -> np.ndarray:
    query, known = records_of(query), records_of(known)
    seen = np.zeros(len(query), bool)
    if not len(query) or not len(known):
        return seen
    for query_keys, known_keys in zip(_keys(query), _keys(known), strict=True):
        (known_keys, order), (query_keys, query_order) = sort_keys(known_keys), sort_keys(query_keys)
        places = np.searchsorted(known_keys, query_keys)
        for shift in range(-_NEIGHBOURS, _NEIGHBOURS):
            others = (places + shift).clip(0, len(known) - 1)
            wanted = ~seen[query_order] & _are_near(query_keys, known_keys[others])
            rows = query_order[wanted]
            seen[rows] = _match(query, rows, known, order[others[wanted]])
    return seen


def copies(signatures: np.ndarray) -> np.ndarray:
    """Return pairs of rows (n × 2) whose perceptual hashes show that they are copies of one image.

    The pairs form a connected graph over each image's copies, but not every pair of copies is listed.
    """
    records = records_of(signatures)
    pairs = np.empty(0, np.int64)
    for keys in _keys(records):
        keys, order = sort_keys(keys)
        for shift in range(1, _NEIGHBOURS + 1):
            places = np.flatnonzero(_are_near(keys[:-shift], keys[shift:]))
            first, second = order[places], order[places + shift]
            found = (first * len(records) + second)[_match(records, first, records, second)]
            pairs = np.union1d(pairs, found)
    return np.stack(np.divmod(pairs, max(1, len(records))), axis=1)


def records_of(signatures: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(signatures, np.uint8).reshape(-1, SIGNATURE_BYTES).view(_RECORD)[:, 0]


def differing_bits(detail: np.ndarray, other: np.ndarray) -> np.ndarray:
    return _ONES[(detail ^ other).reshape(-1, 2 * _BITS // 8).view(np.uint16)].sum(1, dtype=np.uint8)


def sort_keys(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted keys and their original indices. The keys must fit in 38 bits.

    Each key and its index are packed into one 64-bit integer and sorted together, which is faster than argsort.
    """
    if len(keys) > 1 << _ROW_BITS:
        return np.sort(keys), np.argsort(keys, kind="stable")
    packed = np.sort(keys.astype(np.uint64) << np.uint64(_ROW_BITS) | np.arange(len(keys), dtype=np.uint64))
    return packed >> np.uint64(_ROW_BITS), (packed & np.uint64((1 << _ROW_BITS) - 1)).astype(np.intp)


def _keys(records: np.ndarray) -> Iterator[np.ndarray]:
    """Yield several arrays of locality-sensitive hashes. Sorting by any array tends to put copies side by side.

    Each key has a 24-bit hash bucket in its high bits and the image's brightness in its low 14 bits. Callers compare
    each row only with its next few neighbours in sorted order, so the search takes O(n log n) time even if all the
    images are alike.
    """
    random = np.random.RandomState(0)
    brightness = records["grey"].sum(1, dtype=np.uint64)

    def key(columns: np.ndarray) -> np.ndarray:
        bucket = np.zeros(len(records), np.uint64)
        for start in range(0, len(records), _AT_ONCE):
            part = bucket[start : start + _AT_ONCE]
            for column in columns[:, start : start + _AT_ONCE]:
                part ^= part >> np.uint64(29) ^ column
                part *= np.uint64(0x9E3779B97F4A7C15)
        return bucket >> np.uint64(40) << np.uint64(14) | brightness

    yield key(records.view(np.uint64).reshape(len(records), SIGNATURE_BYTES // 8).T)
    ninths = records["grey"].reshape(-1, 3, 2, 3, 2).sum((2, 4), dtype=np.uint16).reshape(-1, 9).T.copy()
    for _ in range(_THUMBNAIL_TABLES):
        yield key((ninths + random.randint(64, size=(9, 1)).astype(np.uint16)) // 64)
    coarse = records["detail"][:, 0].T.copy()
    for _ in range(_DETAIL_TABLES):
        yield key(coarse & np.packbits(random.permutation(_BITS) < 22)[:, None])


def _are_near(keys: np.ndarray, others: np.ndarray) -> np.ndarray:
    # This is true if two keys have the same hash bucket and their mean brightness differs by at most 4 grey levels.
    return np.maximum(keys, others) - np.minimum(keys, others) <= 36 * 4


def _match(records: np.ndarray, rows: np.ndarray, others: np.ndarray, other_rows: np.ndarray) -> np.ndarray:
    same = np.zeros(len(rows), bool)
    for start in range(0, len(rows), _AT_ONCE):
        one, other = records.take(rows[start : start + _AT_ONCE]), others.take(other_rows[start : start + _AT_ONCE])
        alike = np.flatnonzero(_details_agree(one, other))
        same[start + alike] = _thumbnails_agree(one.take(alike), other.take(alike))
    return same


# The thresholds in the next two functions are slightly above the errors that resizing and JPEG cause in real photos.
def _details_agree(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Return, for each pair of signatures, whether their detail hashes differ in few enough bits.

    The threshold is higher if the detail is faint, if the subject has few pixels, or if the subject fills the image.
    """
    side, resized = _smaller_side(one, other)
    subject_side = np.minimum(one["subject_side"], other["subject_side"]).clip(1)
    faintness = 500 / np.maximum(one["strength"][:, 1], other["strength"][:, 1]).clip(1)
    smallness = np.minimum(np.where(resized, 600, 200) / subject_side, np.where(subject_side < side / 2, 9, 24))
    limit = 5 + faintness + smallness + 10 * (subject_side / side) ** 2 + 9 * _jpeg_allowance(one, other)
    return differing_bits(one["detail"], other["detail"]) <= limit


def _thumbnails_agree(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    side, resized = _smaller_side(one, other)
    grey = one["grey"].astype(np.float32)
    difference, colour_error = grey - other["grey"], np.abs(one["colour"].astype(np.int16) - other["colour"])
    contrast, allowance = np.minimum(grey.std(1), 40), _jpeg_allowance(one, other)
    # JPEG's ringing is clipped at black and white, which shifts the mean brightness of an image with strong edges.
    largest_shift = 0.06 * contrast * allowance
    error = np.abs(difference - difference.mean(1).clip(-largest_shift, largest_shift)[:, None])
    limit = 1 + 0.6 * allowance + contrast * (0.02 + np.maximum(resized * 2 / side, 0.03 * allowance))
    return ((error**2).mean(1) <= limit**2) & (error.max(1) <= 3 * limit) & (colour_error.max(1) <= 2 + limit)


def _jpeg_allowance(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Return a factor from 0 to 1 that says how much to relax the matching thresholds for JPEG artefacts.

    Small images get a larger factor, because each thumbnail pixel averages too few image pixels to cancel the
    artefacts. A small subject on a plain background gets a smaller factor, because different subjects, such as two
    handwritten digits, can look almost the same.
    """
    side, _ = _smaller_side(one, other)
    subject_share = np.minimum(one["subject_side"], other["subject_side"]) / side
    return np.where(side < 16, 0, ((96.0 - side) / 64).clip(0, 1) * subject_share**2)


def _smaller_side(one: np.ndarray, other: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each pair of images, return the smaller of their short sides, and whether to tolerate resizing errors.

    Resizing is not tolerated below 16 pixels, where it would make different handwritten digits match.
    """
    side = np.minimum(one["side"], other["side"]).clip(1)
    return side, (one["side"] != other["side"]) & (side >= 16)


def _thumbnail(pixels: np.ndarray, box: tuple[float, float, float, float]) -> np.ndarray:
    left, top, right, bottom = box
    pixels = pixels[int(top) : int(np.ceil(bottom))]
    # Averaging rows in NumPy first is several times faster than giving Pillow the whole image.
    step = min(max(1, len(pixels) // _SIDE), 256)
    rows = np.full((-(-len(pixels) // step), *pixels.shape[1:]), step // 2, np.uint16)
    for first in range(step):
        part = pixels[first::step]
        rows[: len(part)] += part
        rows[len(part) :] += pixels[-1]
    rows //= step
    box = (left, (top - int(top)) / step, right, (bottom - int(top)) / step)
    image = Image.fromarray(rows.astype(np.uint8))
    return np.asarray(image.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR, box), np.float32)


def _bands(grey: np.ndarray) -> np.ndarray:
    """Return coarse and fine detail, as differences of Gaussian blurs."""
    return np.diff(_BLURS @ grey @ _BLURS.transpose(0, 2, 1), axis=0)


def _subject_span(detail: np.ndarray) -> tuple[float, float]:
    """Return where the subject starts and ends along one axis, as fractions of the image's size.

    `detail` is the amount of detail at each position on that axis. The result is a smooth function of it, so copies of
    an image get nearly the same interval.
    """
    weights = detail + 1.0
    weights /= weights.sum()
    centre = weights @ _CENTRES
    reach = min(0.5, 2.5 * np.sqrt(weights @ (_CENTRES - centre) ** 2))
    centre = min(max(centre, reach), 1 - reach)
    return centre - reach, min(1.0, centre + reach)


def _block_means(values: np.ndarray, blocks: int) -> np.ndarray:
    side = _SIDE // blocks
    return values.reshape(blocks, side, -1).sum(1).reshape(blocks, blocks, side, -1).sum(2).ravel() / side**2
