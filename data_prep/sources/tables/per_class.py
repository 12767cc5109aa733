"""Reads a table with one row for each class, such as a taxonomy or a list of class counts."""

import difflib
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from longtail.common.errors import UserError
from longtail.common.text import clean_name, fold_name, quoted, some, without_apostrophe
from longtail.data_prep.dataset.taxonomy import spelling_key
from longtail.data_prep.sources.files.places import read_bytes
from longtail.data_prep.sources.tables.headers import ClassNames
from longtail.data_prep.sources.tables.table import NoLabels, Table, title_key
from longtail.data_prep.sources.tables.to_catalog import table_of

CLASS_TITLES = ("class", "classname", "name", "label", "category", "species", "scientificname")
_NEAR_MATCHES_SHOWN = 3
_MOST_NAMES_COMPARED = 50_000
# Matches a scientific name followed by its author, subspecies or variety, such as `Quercus robur L.`
_LONGER_SCIENTIFIC_NAME = re.compile(r"([A-Z][a-z]+ [a-z-]+) (\(|[^\Wa-z\d]|(subsp|ssp|var|f)\. )")


class PerClassTable(NamedTuple):
    table: Table
    column: int  # This column holds the class names.
    names: list[str]  # The class name in each row.
    matches: list[list[int]]  # For each row, the ids of the classes that its name may mean.


class _ClassIndex:
    """Looks up classes by name. Letter case matters only where it tells two classes apart."""

    def __init__(self, classes: Sequence[str]) -> None:
        self._classes, self._ids = classes, defaultdict(list)
        for label, name in enumerate(classes):
            self._ids[fold_name(clean_name(name))].append(label)

    def find(self, written: str) -> list[int]:
        name = clean_name(without_apostrophe(written))
        labels = self._ids.get(fold_name(name), [])
        return [label for label in labels if self._classes[label] == name] or labels


class SpeciesIndex(_ClassIndex):
    """Looks up classes by scientific name, ignoring underscores and a trailing author or subspecies.

    For example, `Quercus robur L.` from a published checklist finds the class `Quercus_robur`.
    """

    def __init__(self, classes: Sequence[str]) -> None:
        super().__init__(classes)
        self._by_spelling = defaultdict(list)
        for label, name in enumerate(classes):
            self._by_spelling[spelling_key(name)].append(label)

    def find(self, written: str) -> list[int]:
        longer = _LONGER_SCIENTIFIC_NAME.match(clean_name(written))
        keys = map(spelling_key, [written, longer[1]] if longer else [written])
        return super().find(written) or next((self._by_spelling[key] for key in keys if key in self._by_spelling), [])


def matching_classes(names: Iterable[str], classes: Sequence[str]) -> list[list[int]]:
    """For each name, return the ids of the `classes` that it may mean."""
    return list(map(_ClassIndex(classes).find, names))


def read_per_class_table(source: Path | Table, classes: Sequence[str], usual_titles: Collection[str]) -> PerClassTable:
    """Read a table with one row for each class, in any format that label files may have.

    The column that contains the most names from `classes` is taken as the class column. `usual_titles` are the column
    titles to expect, and help to find the header row.
    """
    find = cache(_ClassIndex(classes).find)
    file, titles = source.name if isinstance(source, Table) else str(source), [*CLASS_TITLES, *usual_titles]
    problem = f"{file} names none of the classes, such as {quoted(classes[0])}."
    try:
        table = source if isinstance(source, Table) else table_of(file, read_bytes(source), ClassNames(find), titles)
    except NoLabels as error:
        raise UserError(f"{problem} {error}") from None
    table.titles = list(map(clean_name, table.titles))
    found = [len({label for cell in cells for label in find(cell)}) for cells in table.columns]
    if not any(found):
        hint = near_matches(classes, chain.from_iterable(zip(*table.columns, strict=True)))
        raise UserError(f"{problem} {hint or f'Its columns are:{table.listed()}'}")
    column, *rivals = [at for at, count in enumerate(found) if count == max(found)]
    matches = list(map(find, table.columns[column]))
    for rival in rivals:
        if list(map(find, table.columns[rival])) != matches:
            raise UserError(f"Columns {column + 1} and {rival + 1} of {file} could each be the class. Delete one.")
    return PerClassTable(table, column, list(map(clean_name, table.columns[column])), matches)


def near_matches(wanted: Sequence[str], written: Iterable[str]) -> str:
    """Return a hint that shows how the file seems to have misspelt the first few `wanted` class names.

    `written` holds the names in the file. The hint is empty if none of them is similar.
    """
    spellings = {title_key(name): name for name in islice(written, _MOST_NAMES_COMPARED)}
    pairs = []
    for name in wanted[:_NEAR_MATCHES_SHOWN]:
        key = title_key(name)
        # Also match a name that contains the other, as in `Quercus alba L.` or `001.Albatross`.
        longer = [other for other in spellings if len(key) > 5 and len(other) > 5 and (key in other or other in key)]
        nearest = [key] if key in spellings else longer or difflib.get_close_matches(key, spellings, n=1, cutoff=0.75)
        if nearest:
            pairs.append(f"{quoted(spellings[nearest[0]])} for {quoted(name)}")
    return f"The file has similar names: {some(pairs)}. Spell them as the classes are spelt." if pairs else ""
