"""Which cells of a table stand for a missing value, such as `NA`, `#REF!` or `?`."""

import re
from collections import Counter
from collections.abc import Collection

from longtail.common.text import clean_name

# The strings that R, pandas, databases and spreadsheets write for a missing value. The match is case-sensitive, because
# `Nan` is a real place name.
_MISSING = re.compile(
    r"NA|<NA>|NaN|nan|NAN|NaT|NULL|null|\\N|#?[nN]/[aA]|[nN]\.[aA]\.|#[A-Z/0_]{2,12}[!?]|#NA|#NV|Err:\d+"
)
# The placeholders that people type when they do not know a value.
_PLACEHOLDERS = ("-", "--", "?", "??", ".", "na", "\u2013", "\u2014")
_FEWEST_SIMILAR_NAMES = 10
# Matches every missing-value marker and placeholder above. The HTML review page uses this pattern too, so it must also
# be a valid JavaScript regular expression.
NO_LABEL_PATTERN = "|".join([_MISSING.pattern, *map(re.escape, _PLACEHOLDERS)])


def is_missing_mark(cell: str) -> bool:
    """Return whether `cell` is a marker that software writes for a missing value, such as `NA` or `#REF!`."""
    return _MISSING.fullmatch(cell) is not None


def means_no_label(name: str, classes: Collection[str] = ()) -> bool:
    """Return whether `name` means "no label", as an empty cell, `NA` or `?` does. Names in `classes` never do."""
    name = clean_name(name)
    return name not in classes and (not name or is_missing_mark(name) or name in _PLACEHOLDERS)


def missing_values_among(values: Collection[str], classes: Collection[str] = ()) -> set[str]:
    """Return the subset of a column's distinct `values` that mean "missing", such as `NA` or `?`.

    A placeholder counts as a real value if the column has similar values. For example, `-` is real if the column also
    has `+`, and `na` is real among many other two-letter values.
    """
    lengths = Counter(len(value) for value in values if not value.lstrip("+-").isdecimal())
    has_symbols = any(len(value) == 1 and not value.isalnum() and value not in _PLACEHOLDERS for value in values)
    missing = set(filter(is_missing_mark, values))
    for placeholder in _PLACEHOLDERS:
        is_real = lengths[len(placeholder)] >= _FEWEST_SIMILAR_NAMES or (has_symbols and len(placeholder) == 1)
        if placeholder in values and not is_real:
            missing.add(placeholder)
    return missing.difference(classes)
