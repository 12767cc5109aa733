"""Which cells of a table stand for a missing value, such as `NA`, `#REF!` or `?`."""

import re
from collections import Counter
from collections.abc import Collection

from longtail.common.text import clean_name

# What R, pandas, databases and spreadsheets write for a missing value. Letter case matters, since `Nan` is a place.
_MISSING = re.compile(
    r"NA|<NA>|NaN|nan|NAN|NaT|NULL|null|\\N|#?[nN]/[aA]|[nN]\.[aA]\.|#[A-Z/0_]{2,12}[!?]|#NA|#NV|Err:\d+"
)
# What people type into a cell that they cannot fill.
_PLACEHOLDERS = ("-", "--", "?", "??", ".", "na", "\u2013", "\u2014")
_FEWEST_SIMILAR_NAMES = 10
# Both kinds in one regular expression. The review page uses it too, so it must also be valid in JavaScript.
NO_LABEL_PATTERN = "|".join([_MISSING.pattern, *map(re.escape, _PLACEHOLDERS)])


def is_missing_mark(cell: str) -> bool:
    """Whether the cell is what a program writes for a missing value."""
    return _MISSING.fullmatch(cell) is not None


def means_no_label(name: str, classes: Collection[str] = ()) -> bool:
    """Whether a label file takes `name` for "no label". A name that is already one of `classes` is a label."""
    name = clean_name(name)
    return name not in classes and (not name or is_missing_mark(name) or name in _PLACEHOLDERS)


def missing_values_among(values: Collection[str], classes: Collection[str] = ()) -> set[str]:
    """Those of a column's distinct `values` that stand for a missing value.

    A placeholder is a real value if the column has others like it: `-` beside `+`, or `na` among many syllables.
    """
    lengths = Counter(len(value) for value in values if not value.lstrip("+-").isdecimal())
    has_symbols = any(len(value) == 1 and not value.isalnum() and value not in _PLACEHOLDERS for value in values)
    missing = set(filter(is_missing_mark, values))
    for placeholder in _PLACEHOLDERS:
        is_real = lengths[len(placeholder)] >= _FEWEST_SIMILAR_NAMES or (has_symbols and len(placeholder) == 1)
        if placeholder in values and not is_real:
            missing.add(placeholder)
    return missing.difference(classes)
