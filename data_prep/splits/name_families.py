"""Grouping photos of one subject by their file names, such as `10_left.jpg` and `10_right.jpg`.

A *name family* is a set of files whose names differ only in their last part. Families are kept in one split only if the
dataset has many small families. That rules out names like `IMG_0001.jpg`, where all files form one family, and
`n01440764_190.JPEG`, where each class is one family.
"""

import re
from collections.abc import Sequence

import numpy as np
import xxhash

from longtail.common.terminal import say
from longtail.common.text import clipped

FEWEST_FAMILIES = 8
LARGEST_FAMILY = 1000
MOST_OF_A_CLASS = 1 / 3  # File names are not used for grouping if the median group covers more of its class than this.
_LAST_PART = re.compile(r"(.*[^-_. ])[-_. ]+([^-_. ]+)")
_EXTENSION = re.compile(r"\.[A-Za-z][A-Za-z0-9]{1,3}$")
_SOURCE_PREFIX = re.compile(r"^([^/:]*:)+")  # matches the `source:` prefix that is added when file names collide
_PARTS = np.dtype([("folder", "u8"), ("stem", "u8"), ("ending", "u8"), ("has_number", "?")])


def find_name_families(names: Sequence[str], labels: np.ndarray, stored: np.ndarray, report: bool) -> np.ndarray:
    """Group files whose names differ only in their last part, such as `10_left.jpg` and `10_right.jpg`.

    Returns a hash of each image's group (its *name family*), or 0 for an image that is in none.

    Args:
        names: The images' paths.
        labels: Their class ids.
        stored: The family hashes that an existing set already has, which are kept. New images have 0.
        report: Whether to print what was inferred.
    """
    parts = np.fromiter(map(_name_parts, names), _PARTS, len(names))
    folders, stems, endings, has_number = (parts[field] for field in ("folder", "stem", "ending", "has_number"))
    folder_stems = np.where(stems != 0, stems ^ folders >> np.uint64(1), np.uint64(0))
    # If the same file names recur in many folders, the numbering restarts in each folder. Files in different folders
    # are then never grouped together.
    recurs = (stems != 0) & (_sizes(stems ^ endings >> np.uint64(1)) > 1)
    is_counted_by_folder = recurs.sum() > 0.1 * np.count_nonzero(stems)
    families = folder_stems if is_counted_by_folder else stems

    # In a name like `tabby_s_000074`, the stem is only a word and does not identify a subject. So a stem must contain a
    # digit, or most of its endings (such as `left` and `right`) must also occur with other stems.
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
    """Return a mask of the paths whose file name, without its last part, hashes to one of `families`."""
    parts = np.fromiter(map(_name_parts, names), _PARTS, len(names))
    folders, stems = parts["folder"], parts["stem"]
    return (stems != 0) & (np.isin(stems, families) | np.isin(stems ^ folders >> np.uint64(1), families))


def _name_parts(path: str) -> tuple[int, int, int, bool]:
    """Split a path like `a/10_left.jpg` into folder `a`, stem `10` and ending `left`, and hash each part.

    Returns the three hashes, and whether the stem contains a digit.
    """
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
