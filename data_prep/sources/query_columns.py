"""Adds back the group and split columns that a --query did not select.

Without them, test images or images of the same patient could leak into the training split.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from longtail.common.errors import UserError
from longtail.common.text import quoted
from longtail.data_prep.sources.catalog import NONE, ReadOptions
from longtail.data_prep.sources.files.archives import clean_path
from longtail.data_prep.sources.files.locating import name_key, stem_of
from longtail.data_prep.sources.split_names import split_in
from longtail.data_prep.sources.tables.group_columns import is_group_title, is_place_title
from longtail.data_prep.sources.tables.split_columns import BOOLEANS, may_hold_splits
from longtail.data_prep.sources.tables.table import Table, title_key


class OmittedColumn(NamedTuple):
    """A source table's column of group ids or splits that the query did not select."""

    table_name: str
    table: Table
    at: int
    role: str  # "group" or "split". It is "" for a column such as `site`, which is only mentioned to the user.

    @property
    def title(self) -> str:
        return self.table.titles[self.at]


def omitted_columns(tables: Mapping[str, Table], selected: Sequence[str], options: ReadOptions) -> list[OmittedColumn]:
    """Return the source tables' group and split columns that are not among the query's `selected` columns.

    If the query selects its own `group` column, no other group columns are returned. The same applies to `split`.
    """
    keys = set(map(title_key, selected))
    finds_groups = options.group_column is None and keys.isdisjoint(("group", "groupid"))
    finds_splits = options.split_column is None and options.split is None and keys.isdisjoint(("split", "subset"))
    named = {"group": options.group_column, "split": options.split_column}
    roles = {title_key(title): role for role, title in named.items() if title and title != NONE}
    found = []
    for name, table in tables.items():
        for at, title in enumerate(table.titles):
            if (title and title_key(title) in keys) or not table.example(at):
                continue
            if title_key(title) in roles:
                found.append(OmittedColumn(name, table, at, roles[title_key(title)]))
            elif finds_groups and is_group_title(title):
                found.append(OmittedColumn(name, table, at, "group"))
            elif finds_splits and may_hold_splits(table, at):
                found.append(OmittedColumn(name, table, at, "split"))
            elif finds_groups and is_place_title(title):
                found.append(OmittedColumn(name, table, at, ""))
    return found


def cells_by_path(column: OmittedColumn, paths: Sequence[str]) -> Sequence[str] | None:
    """Return the value of `column` for each image in `paths`, by matching the paths against the column's table.

    Returns None if no column of that table contains the paths, or if one path has conflicting values.
    """
    table = column.table
    keys: tuple[Callable[[str], str], ...] = (clean_path, lambda path: name_key(stem_of(clean_path(path))))
    for key in keys:
        wanted = set(map(key, filter(None, set(paths))))
        counts = [len(wanted.intersection(map(key, cells))) for cells in table.columns]
        # When only file stems are compared, a few can match by chance, so at least half of the paths must match.
        if max(counts) == 0 or (key is not clean_path and 2 * max(counts) < len(wanted)):
            continue
        values: dict[str, str] = {}
        names = map(key, table.columns[counts.index(max(counts))])
        for name, cell in zip(names, table.columns[column.at], strict=True):
            if cell and name in wanted and values.setdefault(name, cell) != cell:
                return None
        return [values.get(key(path), "") for path in paths]
    return None


def restore_columns(
    result: Table, traced: Sequence[tuple[OmittedColumn, Sequence[str] | None]], label: int
) -> list[str]:
    """Add the omitted columns to `result`, and return their titles.

    `traced` holds (column, values) pairs. The values have one entry for each row of `result`, or are None if they could
    not be recovered.
    """
    restored: dict[str, tuple[OmittedColumn, Sequence[str]]] = {}
    for column, cells in traced:
        if cells is not None:
            first, earlier = restored.setdefault(title_key(column.title), (column, cells))
            if earlier is not cells:  # Several tables have a column with this title, so merge their non-empty values.
                restored[title_key(column.title)] = first, [a or b for a, b in zip(earlier, cells, strict=True)]
    for column, _ in traced:
        if column.role and title_key(column.title) not in restored:
            raise UserError(
                f"{column.table.name} has {column.role}s in {column.table.described(column.at)}, which --query leaves "
                f"out, and its rows cannot be matched with the query's. Select {quoted(column.title)} too, or ignore "
                f"it with --{column.role}-column {NONE}."
            )
    titles = []
    for column, cells in restored.values():
        result.titles.append(column.title)
        result.columns.append(cells)
        if _is_redundant(result, column, label):
            del result.titles[-1], result.columns[-1]
        else:
            titles.append(column.title or column.table.shown(column.at))
    return titles


def _is_redundant(result: Table, column: OmittedColumn, label: int) -> bool:
    """Return whether `column`, just appended to `result`, turns out to hold no useful groups or splits."""
    cells, last = result.columns[-1], len(result.columns) - 1
    if all(cell == name for cell, name in zip(cells, result.columns[label], strict=True)):
        return True  # The query selected this column as the label.
    if column.role == "split":
        # If the query kept only training rows, drop the split column, so that `val` is held out from them
        # automatically.
        values = set(cells) - {""}
        if len(values) == 1 and (marked := split_in(column.title)) and min(values).lower() in BOOLEANS:
            return BOOLEANS[min(values).lower()] == (marked == "train")
        splits = set(map(split_in, values))
        return splits <= {"train"} or (len(values) == 1 and splits == {None})
    # In a table with one row for each class, a `group` column holds superclasses such as "birds". Those are not groups
    # of images to keep in one split.
    has_a_row_per_class = len(column.table) < len(result)
    return title_key(column.title) == "group" and has_a_row_per_class and result.divides(label, last)
