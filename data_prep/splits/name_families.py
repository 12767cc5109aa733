"""Finding photos of one subject by their file names, such as `35_00017_00012.jpg` or `10_left.jpg`.

A *name family* is a set of files whose names differ only in their last part. Families count as groups only where they
are many and small, which `IMG_0001.jpg` (one family) and `n01440764_190.JPEG` (a family for each class) are not.
"""

import re
from collections.abc import Sequence

import numpy as np
import xxhash

from longtail.common.terminal import say
from longtail.common.text import clipped

FEWEST_FAMILIES = 8
LARGEST_FAMILY = 1000
MOST_OF_A_CLASS = 1 / 3  # the share of its class that the typical image's family may have
_LAST_PART = re.compile(r"(.*[^-_. ])[-_. ]+([^-_. ]+)")
_EXTENSION = re.compile(r"\.[A-Za-z][A-Za-z0-9]{1,3}$")
_SOURCE_PREFIX = re.compile(r"^([^/:]*:)+")  # `merged` adds this to names that two sources share
_PARTS = np.dtype([("folder", "u8"), ("stem", "u8"), ("ending", "u8"), ("has_number", "?")])


def find_name_families(names: Sequence[str], labels: np.ndarray, stored: np.ndarray, report: bool) -> np.ndarray:
    """Return a hash of each image's name family, or 0 for an image that has none.

    Args:
        names: The images' paths.
        labels: Their class ids.
        stored: The families that a growing set found earlier, with 0 for new images. They stay in force.
        report: Whether to print what was inferred.
    """
    parts = np.fromiter(map(_name_parts, names), _PARTS, len(names))
    folders, stems, endings, has_number = (parts[field] for field in ("folder", "stem", "ending", "has_number"))
    folder_stems = np.where(stems != 0, stems ^ folders >> np.uint64(1), np.uint64(0))
    # If the same names recur in many folders, each folder counts from the start, and a family ends at its folder.
    recurs = (stems != 0) & (_sizes(stems ^ endings >> np.uint64(1)) > 1)
    is_counted_by_folder = recurs.sum() > 0.1 * np.count_nonzero(stems)
    families = folder_stems if is_counted_by_folder else stems

    # `tabby_s_000074` is a word and a running number. A family has a number of its own, or endings that others share.
    _, family_of, sizes = np.unique(families, return_inverse=True, return_counts=True)
    shares_endings = (np.bincount(family_of, _sizes(endings) > 1) / sizes)[family_of] >= 0.5
    is_candidate = (families != 0) & (has_number | shares_endings) & (sizes[family_of] <= LARGEST_FAMILY)
    rows = np.flatnonzero(is_candidate & (sizes[family_of] > 1))
    count = len(np.unique(families[rows]))
    share_of_class = _sizes(families + labels.astype(np.uint64))[rows] / _sizes(labels)[rows]

    if count < FEWEST_FAMILIES or np.median(share_of_class) > MOST_OF_A_CLASS:
        found = np.where(np.isin(stems, stored), stems, np.uint64(0))
        return np.where(np.isin(folder_stems, stored), folder_stems, found) if stored.any() else stored
    if report:
        first, second = np.flatnonzero(families == families[rows[0]])[:2]
        say(
            f"Files whose names differ only in their last part, such as {clipped(names[first])} and "
            f"{clipped(names[second])}, may show one patient or object, so they stay in one split ({count:,} families, "
            f"{len(rows):,} images). If they are unrelated, give --group-column none."
        )
    return np.where(is_candidate, families, np.uint64(0))


def in_name_families(names: Sequence[str], families: np.ndarray) -> np.ndarray:
    """Return a mask of the paths that belong to one of `families`, which a set has stored."""
    parts = np.fromiter(map(_name_parts, names), _PARTS, len(names))
    folders, stems = parts["folder"], parts["stem"]
    return (stems != 0) & (np.isin(stems, families) | np.isin(stems ^ folders >> np.uint64(1), families))


def _name_parts(path: str) -> tuple[int, int, int, bool]:
    """Return hashes of a path's folder, family stem and last part, and whether the stem has a digit."""
    folder, _, name = _SOURCE_PREFIX.sub("", path).rpartition("/")
    if not (match := _LAST_PART.fullmatch(_EXTENSION.sub("", name))):
        return 0, 0, 0, False
    return _hash(folder), _hash(match[1]), _hash(match[2]), any(map(str.isdigit, match[1]))


def _hash(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="backslashreplace"))


def _sizes(values: np.ndarray) -> np.ndarray:
    """Return, for each row, the number of rows that have its value."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return counts[inverse]
