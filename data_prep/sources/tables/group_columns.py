"""Finds the columns of group ids, such as patient ids. Images with the same group id must stay in one split."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cache

import numpy as np

from longtail.common.text import clean_name, some
from longtail.data_prep.sources.catalog import NONE, GroupId, ReadOptions
from longtail.data_prep.sources.classes import as_integer
from longtail.data_prep.sources.missing_values import is_missing_mark
from longtail.data_prep.sources.split_names import word_set, words_of
from longtail.data_prep.sources.tables.table import Found, Table, title_key
from longtail.data_prep.splits.graphs import components, equal_pairs

BRIEF_GROUPS = word_set("sequence seq burst observation obs occurrence video clip track event encounter session")
_PERSON_WORDS = word_set("patient individual subject participant case")
_GROUP_WORDS = BRIEF_GROUPS | _PERSON_WORDS | word_set("group lesion specimen study series slide exam")
_FAMILIES = {word: "patient" if word in _PERSON_WORDS else word for word in sorted(_GROUP_WORDS - {"group"}, key=len)}
_GROUP_TITLES = frozenset(
    word + end
    for word in _GROUP_WORDS
    for end in ("", "id", "uuid", "uid", "no", "nr", "number", "name", "key", "code")
) | {f"id{word}" for word in _GROUP_WORDS}
_PLACE_WORDS = word_set("location site station camera deployment hospital photographer user device plot farm")


def is_group_title(title: str) -> bool:
    return title_key(title) in _GROUP_TITLES


def is_place_title(title: str) -> bool:
    return bool(_PLACE_WORDS.intersection(words_of(title)))


def find_groups(table: Table, free: list[int], labels: Sequence[str], options: ReadOptions) -> Found:
    """Read each row's group id, such as its patient, from the column that --group-column names.

    Without that option, use the `free` (not yet assigned) columns that have a title such as `patient_id`.
    """
    options.used.add("group_column")
    if options.group_column == NONE:
        return table.nothing()
    if options.group_column is not None:
        linking = candidates = [table.named_by("group", options.group_column, options.group_option)]
    else:
        candidates = [at for at in free if is_group_title(table.titles[at])]
        linking = table.titled("group", "groupid", among=free)
    values = {at: group_values(table.columns[at]) for at in candidates}
    # A column whose ids are all distinct groups nothing in this table. It is still recorded, because the same ids may
    # appear in another table.
    unique = [at for at in candidates if max(Counter(filter(None, values[at])).values(), default=0) == 1]
    linking = linking or [
        at for at in candidates if at not in unique and _is_usable_group(table.titles[at], values[at], labels)
    ]
    columns = sorted({*linking, *unique})
    kinds = [(group_kind(table.titles[at]), at in columns) for at in values]

    @cache  # The cache lets all the rows of a group share one tuple.
    def ids_of(*cells: str | None) -> tuple[GroupId, ...]:
        return tuple(GroupId(kind, cell, sure) for (kind, sure), cell in zip(kinds, cells, strict=True) if cell)

    ids = list(map(ids_of, *values.values())) if values else []
    if not columns:
        return table.nothing()._replace(ids=ids)
    names = _merge_groups([values[at] for at in linking or unique])
    described = f"{some(map(table.described, columns))} ({len(set(names) - {None}):,} groups)"
    return Found(names if linking else table.nothing().values, columns, described, ids)


def group_kind(title: str) -> str:
    """Return the kind of group id that a column title names. Both `Track` and `track_id` give `track`."""
    return re.sub("^id(?=.)|(?<=.)id$", "", title_key(title)) or "group"


def family_of(kind: str) -> str | None:
    """Return the standard name for a kind of group id, or None. Both `subjectno` and `patient` give `patient`."""
    return next((family for word, family in _FAMILIES.items() if kind.startswith(word)), None)


def possible_groups(table: Table, unused: Sequence[int]) -> list[int]:
    """Return the `unused` columns that might hold group ids, such as `site`, so that the user can be told."""

    def may_be(column: int) -> bool:
        words = words_of(table.titles[column])
        is_id = words[-1:] == ["id"] and title_key(table.titles[column]) not in ("id", "imageid", "annotationid")
        return is_id or is_group_title(table.titles[column]) or is_place_title(table.titles[column])

    return [at for at in unused if may_be(at) and 1 < len(set(table.columns[at])) < len(table)]


def _is_usable_group(title: str, values: Sequence[str | None], labels: Sequence[str]) -> bool:
    """Return whether a column with a title such as `patient_id` really holds group ids.

    It does not if its values correspond one-to-one with the labels. Nor does it if it has few distinct values and its
    title is a single word without `id`, such as `study`.
    """
    sizes = Counter(filter(None, values))
    is_label = len(sizes) == len(set(labels)) == len(set(zip(values, labels, strict=True)))
    is_bare = title_key(title) in _GROUP_WORDS
    return not is_label and len(sizes) >= (max(3, min(20, len(values) / 10)) if is_bare else 2)


def group_values(cells: Sequence[str]) -> list[str | None]:
    """Return each cell's normalised group id, or None if it is missing. `007` and `7.0` give the same id."""

    def group(cell: str) -> str | None:
        number = as_integer(cell)
        if is_missing_mark(cell) or number == -1 or cell.lower() in ("none", "unknown"):
            return None
        return str(number) if number is not None else clean_name(cell).casefold() or None

    groups = {cell: group(cell) for cell in set(cells)}
    return [groups[cell] for cell in cells]


def _merge_groups(columns: list[list[str | None]]) -> Sequence[str | None]:
    """Merge the groups of several columns: rows that share a value in any column end up in one group.

    Each merged group is named after its smallest value.
    """
    if len(columns) == 1:
        return columns[0]
    edges = (equal_pairs(np.fromiter((hash(value or "") for value in column), np.int64)) for column in columns)
    component_of_row = components(len(columns[0]), *edges).tolist()
    names: dict[int, str] = {}
    for at, column in enumerate(columns):
        for component, value in zip(component_of_row, column, strict=True):
            if value:
                names[component] = min(name := f"{at}:{value}", names.get(component, name))
    return [names.get(component) for component in component_of_row]
