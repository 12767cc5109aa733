"""Recognising an image by its content, whatever its name, label, split or stored size."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from longtail.data_prep.images.perceptual_hash import copies, in_crowds, records_of
from longtail.data_prep.splits.graphs import components, equal_pairs

UNKNOWN = 0  # in place of an id or a pixel hash that was never recorded
# The prefix keeps a spreadsheet from reading an id as a number.
_ID_TEXT = re.compile(r"img-([0-9a-f]{16})", re.IGNORECASE)


def image_id(file_bytes: bytes) -> int:
    """Return the id of an image: a 64-bit hash of its source file, before any resizing."""
    return xxhash.xxh3_64_intdigest(file_bytes) or 1


def id_text(number: int) -> str:
    """Return an id as it is written in tables, or an empty string if it is unknown."""
    return f"img-{int(number):016x}" if number else ""


def parse_id(text: str) -> int | None:
    """Return the id that `id_text` wrote, or None if the text is not an id."""
    match = _ID_TEXT.fullmatch(text.strip())
    return int(match[1], 16) if match else None


class ImageKeys(NamedTuple):
    """The three hashes by which images are recognised, with one row for each image. Zeros stand for an unknown hash."""

    ids: np.ndarray  # from `image_id`
    contents: np.ndarray  # hashes of the stored pixels
    signatures: np.ndarray  # perceptual hashes, images × 64 bytes

    def followed_by(self, other: "ImageKeys") -> "ImageKeys":
        hashes = (np.concatenate([np.asarray(own, np.uint64), other[at]]) for at, own in enumerate(self[:2]))
        return ImageKeys(next(hashes), next(hashes), np.concatenate([self.signatures, other.signatures]))


def identify(keys: ImageKeys, origins: np.ndarray, names: Sequence[str] = ()) -> np.ndarray:
    """Number the rows so that two rows have the same number if they are the same image.

    Rows are the same image if their ids or their pixels are equal. An image that was stored without an id may have
    been shrunk since, so it is also looked for by its perceptual hash.

    Args:
        keys: The hashes of the rows.
        origins: For each row, the number of the set or other source that it comes from.
        names: The rows' paths, if known. They help to tell apart images whose perceptual hashes match.
    """
    exact = [equal_pairs(keys.ids), equal_pairs(keys.contents)]
    images = components(len(origins), *exact)
    if keys.ids.all() or len(np.unique(origins)) == 1:
        return images
    return components(len(origins), *exact, _perceptual_matches(keys, origins, images, names))


def _perceptual_matches(keys: ImageKeys, origins: np.ndarray, images: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """Pair each image that lacks an id with at most one image of each other origin, taking the closest pairs first."""
    hashed = np.flatnonzero(keys.signatures.any(axis=1))
    signatures = keys.signatures[hashed]
    similar = copies(signatures)
    # The frames of a fixed camera all match each other, so they are paired only if their file names agree too.
    is_ambiguous = in_crowds(signatures, keys.contents[hashed], similar)
    candidates = similar[~is_ambiguous[similar[:, 0]]]
    thumbnails = records_of(signatures)["grey"].astype(np.int16)
    distances = np.abs(thumbnails[candidates[:, 0]] - thumbnails[candidates[:, 1]]).sum(axis=1)
    candidates = candidates[np.argsort(distances, kind="stable")]
    if names:
        clusters = components(len(hashed), similar).tolist()
        file_names = [names[row].rpartition("/")[2] for row in hashed]
        namesakes = [image_id(repr(pair).encode()) for pair in zip(clusters, file_names, strict=True)]
        candidates = np.concatenate([equal_pairs(np.array(namesakes, np.uint64)), candidates])

    candidates = hashed[candidates]
    candidates = candidates[(keys.ids[candidates] == UNKNOWN).any(axis=1)]
    found = set(zip(images.tolist(), origins.tolist(), strict=True))
    pairs = []
    for first, second in candidates.tolist():
        claims = {(images[first], origins[second]), (images[second], origins[first])}
        if found.isdisjoint(claims):
            found |= claims
            pairs.append((first, second))
    return np.array(pairs, np.int64).reshape(-1, 2)
