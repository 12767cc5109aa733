"""Keeps the group and split columns that a --query does not select, since losing them would leak images into train."""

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
    """A group or split column of a source table that the query's result lacks."""

    table_name: str
    table: Table
    at: int
    role: str  # This is "group" or "split", or "" for a column such as `site`, which is only pointed out.

    @property
    def title(self) -> str:
        return self.table.titles[self.at]


def omitted_columns(tables: Mapping[str, Table], selected: Sequence[str], options: ReadOptions) -> list[OmittedColumn]:
    """Find the columns that would give groups or splits if the query's `selected` columns included them.

    A query that selects `group` or `split` has made its own choice for that role.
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
    """Look up the column's cell for each of the result's `paths`, in the table's column that holds those paths.

    Returns None if the table has no such column, or gives one path several values.
    """
    table = column.table
    keys: tuple[Callable[[str], str], ...] = (clean_path, lambda path: name_key(stem_of(clean_path(path))))
    for key in keys:
        wanted = set(map(key, filter(None, set(paths))))
        counts = [len(wanted.intersection(map(key, cells))) for cells in table.columns]
        # A few file names without their folders or extensions may match by chance.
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

    `traced` pairs each column with its cell for each row of the result, or with None if those are unknown.
    """
    restored: dict[str, tuple[OmittedColumn, Sequence[str]]] = {}
    for column, cells in traced:
        if cells is not None:
            first, earlier = restored.setdefault(title_key(column.title), (column, cells))
            if earlier is not cells:  # Several tables have this column, and each fills in its own rows.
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
    """Whether the result's last column says nothing about groups or splits after all."""
    cells, last = result.columns[-1], len(result.columns) - 1
    if all(cell == name for cell, name in zip(cells, result.columns[label], strict=True)):
        return True  # The query made it the label.
    if column.role == "split":
        # If the query kept only training rows, they get a holdout.
        values = set(cells) - {""}
        if len(values) == 1 and (marked := split_in(column.title)) and min(values).lower() in BOOLEANS:
            return BOOLEANS[min(values).lower()] == (marked == "train")
        splits = set(map(split_in, values))
        return splits <= {"train"} or (len(values) == 1 and splits == {None})
    # In a table with a row for each class, `group` is a group of classes, such as the birds.
    has_a_row_per_class = len(column.table) < len(result)
    return title_key(column.title) == "group" and has_a_row_per_class and result.divides(label, last)
