"""Recognising an image by its content, whatever its name, label, split or stored size."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from longtail.data_prep.images.perceptual_hash import copies, in_crowds, records_of
from longtail.data_prep.splits.graphs import components, equal_pairs

UNKNOWN = 0  # the value of an image id or pixel hash that was never recorded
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
    """The three hashes that identify an image. Each array has one row for each image, and 0 means unknown."""

    ids: np.ndarray  # from `image_id`
    contents: np.ndarray  # hashes of the stored pixels
    signatures: np.ndarray  # perceptual hashes, images × 64 bytes

    def followed_by(self, other: "ImageKeys") -> "ImageKeys":
        hashes = (np.concatenate([np.asarray(own, np.uint64), other[at]]) for at, own in enumerate(self[:2]))
        return ImageKeys(next(hashes), next(hashes), np.concatenate([self.signatures, other.signatures]))


def identify(keys: ImageKeys, origins: np.ndarray, names: Sequence[str] = ()) -> np.ndarray:
    """Give each row of `keys` a number, so that rows that show the same image get the same number.

    Two rows show the same image if their file hashes (`ids`) or their pixel hashes are equal. Older sets did not store
    file hashes and may have shrunk their images, so rows without a file hash are also matched by perceptual hash.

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
    """Match images that have no file hash by their perceptual hash, and return the pairs of rows (n × 2).

    Each image is matched with at most one image from each other source. The most similar pairs are taken first.
    """
    hashed = np.flatnonzero(keys.signatures.any(axis=1))
    signatures = keys.signatures[hashed]
    similar = copies(signatures)
    # Frames from a fixed camera have nearly the same perceptual hash, so they are paired only if their file names are
    # equal too.
    is_ambiguous = in_crowds(signatures, keys.contents[hashed], similar)
    candidates = similar[~is_ambiguous[similar[:, 0]]]
    thumbnails = records_of(signatures)["grey"].astype(np.int16)
    distances = np.abs(thumbnails[candidates[:, 0]] - thumbnails[candidates[:, 1]]).sum(axis=1)
    candidates = candidates[np.argsort(distances, kind="stable")]
    if names:
        clusters = components(len(hashed), similar).tolist()
        file_names = [names[row].rpartition("/")[2] for row in hashed.tolist()]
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
