"""Runs the user's SQL (--query) on the sources, which are presented as tables whose cells are all strings.

This module also converts data frames to such tables.
"""

import json
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from longtail.common.errors import UserError
from longtail.common.files import is_remote
from longtail.common.text import clipped, counted, fold_name, quoted, some
from longtail.data_prep.dataset.manifest import Reject
from longtail.data_prep.sources.catalog import Catalog, ReadOptions
from longtail.data_prep.sources.files.archives import clean_path, is_archive
from longtail.data_prep.sources.files.locating import Locator
from longtail.data_prep.sources.files.places import Packed, Place, folder_at, place_at
from longtail.data_prep.sources.missing_values import is_missing_mark, means_no_label, missing_values_among
from longtail.data_prep.sources.query_columns import OmittedColumn, cells_by_path, omitted_columns, restore_columns
from longtail.data_prep.sources.query_syntax import ParsedQuery, sql_name
from longtail.data_prep.sources.query_tables import (
    ALL_ROWS,
    combine_tables,
    groups_in_folder,
    source_tables,
    splits_in_file_names,
)
from longtail.data_prep.sources.tables.json_files import field_text
from longtail.data_prep.sources.tables.table import Table, columns_of, title_key
from longtail.data_prep.sources.tables.to_catalog import catalog_of
from longtail.data_prep.storage.buckets import is_folder

ROWS_PER_BATCH = 10_000
MAX_ROWS_PER_SOURCE_ROW = 20
MAX_ROWS_OF_SMALL_QUERY = 500_000  # A query may always return this many rows, even from tiny tables.
MAX_CROSS_JOIN_ROWS = 100_000_000
_JOIN_ADVICE = "Give each JOIN a condition that matches rows, with ON or USING."
_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?")
# The query may have been copied from someone else, so DuckDB is sandboxed: it can read only the source tables.
_SANDBOX = {"enable_external_access": False, "autoload_known_extensions": False, "autoinstall_known_extensions": False}
_SANDBOX |= {"python_enable_replacements": False, "lock_configuration": True}


def read_query(sources: Sequence[Path | Table], out: Path, options: ReadOptions) -> Catalog:
    """Run the SQL in `options.query`, and return a catalog of the images that it selects.

    Image paths are relative to --root if it is given, and otherwise to the folder that contains the sources.
    """
    options.used |= {"query", "root"}
    query = options.query or ""
    paths = [source for source in sources if not isinstance(source, Table)]
    places = {p: folder_at(p, out) if is_folder(p) else Packed(p) for p in paths if is_folder(p) or is_archive(p)}
    folders = [path for path, place in places.items() if place.listing.images]
    root = options.root or (folders[0] if len(folders) == 1 else _common_folder(paths))
    identifiers = _identifiers(query)
    words = set(map(title_key, identifiers)) - {""}

    parts: dict[str, list[tuple[Table, Path]]] = defaultdict(list)
    folder_tables: dict[str, Place] = {}
    for table, file in source_tables(sources, places, root, words, options):
        name = file.resolve().name if is_folder(file) else re.sub(r"(\.json)?(\.tar)?\.\w+$", "", file.name)
        name = fold_name(name)
        if file in places:
            if name in parts:  # For example, the folder `train/` and the file `train.csv` both exist.
                name += "_folder"
            folder_tables[name] = places[file]
        elif title_key(ALL_ROWS) in words:
            parts[ALL_ROWS].append((table, file))
        parts[name].append((table, file))
    tables = {name: combine_tables(name, own, root) for name, own in parts.items()}
    spellings = {name: [word for word in identifiers if fold_name(word) == name] for name in tables}
    used = {name: table for name, table in tables.items() if spellings[name] or not title_key(name)}

    with _database(tables) as database:
        parsed = ParsedQuery(database, query)
        for name, table in used.items():
            _check_numbers_are_cast(table, parsed)
            nulls = {} if name in folder_tables else _missing_marks(table, parsed, used.values(), options)
            _insert(database, name, table, _sql_titles(table, identifiers), nulls)
            for spelling in spellings[name]:  # DuckDB ignores the case of ASCII letters only.
                database.execute(f"CREATE VIEW IF NOT EXISTS {sql_name(spelling)} AS FROM {sql_name(name)}")
        # If the query reads only image folders, label files inside them may still hold group ids or splits. Read those
        # too, so that they are not lost.
        unread = {name: place for name, place in folder_tables.items() if used.keys() <= folder_tables.keys()}
        inner = {f"{name}/": groups_in_folder(unread[name], root, options) for name in used if name in unread}
        label_files = (part for name in used if name not in folder_tables for part in parts[name])
        inner["file names/"] = splits_in_file_names(label_files)
        traceable = used | {name: table for name, table in inner.items() if table}
        result, restored = _run(database, parsed, traceable, identifiers, options)

    catalog = catalog_of(result, Locator(places.get(root) or place_at(root, out)), options)
    _reject_images_outside(catalog, root, used.values())
    sizes = some(f"{name} ({len(table):,})" for name, table in used.items())
    catalog.reading["query"] = f"{counted(len(result), 'row')} from {sizes or 'no table'}"
    if restored:
        catalog.reading["query"] += f", with {some(map(quoted, restored))} added"
    return catalog


def _identifiers(query: str) -> list[str]:
    """The words and quoted names in a query, without its string literals and comments."""
    tokens = re.findall(r"""'[^']*'|--.*|"((?:[^"]|"")*)"|(\w+)""", query)
    return list(dict.fromkeys(name.replace('""', '"') or word for name, word in tokens if name or word))


def _run(
    database: Any, parsed: ParsedQuery, tables: dict[str, Table], identifiers: Collection[str], options: ReadOptions
) -> tuple[Table, list[str]]:
    """Run the query, and add back any group or split columns of the source tables that it did not select.

    Returns the resulting table, and the titles of the columns that were added back.
    """
    import duckdb

    sql, selected = parsed.sql(), []
    joined: list[OmittedColumn] = []
    if parsed.is_one_select:
        selected = database.sql(sql).columns
        _check_cross_joins(database, sql)
        # The most reliable way to recover an omitted column is to add it to the SELECT list. If that is invalid SQL, as
        # it is with GROUP BY, the column's values are looked up by image path further down.
        joined = [column for column in omitted_columns(tables, selected, options) if parsed.alias_of(column.table_name)]
    if joined:
        names = [(parsed.alias_of(c.table_name) or "", _sql_titles(c.table, identifiers)[c.at]) for c in joined]
        try:
            extended = parsed.sql_with([f"{sql_name(table)}.{sql_name(column)}" for table, column in names])
            database.sql(extended)
            sql = extended
        except duckdb.Error:
            joined = []
    database.execute("SELECT setseed(0)").fetchall()  # Every --part process must get the same random() values.
    most_rows = max(MAX_ROWS_OF_SMALL_QUERY, MAX_ROWS_PER_SOURCE_ROW * sum(map(len, tables.values())))
    result = _fetch("the query's result", database.execute(sql) or database, most_rows)

    width = len(result.titles) - len(joined)
    cells = {(c.table_name, c.at): own for c, own in zip(joined, result.columns[width:], strict=True)}
    del result.titles[width:], result.columns[width:]
    for role in ("path", "label"):
        if title := getattr(options, f"{role}_column"):
            result.roles[role] = result.named_by(role, title)
        elif len(result.titled(role)) == 1:
            [result.roles[role]] = result.titled(role)
        else:
            raise UserError(f"--query must give one column `{role}`. Call it so with AS. It gives:{result.listed()}")
    paths = result.columns[result.roles["path"]]
    omitted = omitted_columns(tables, result.titles, options)
    traced = [(c, cells.get((c.table_name, c.at)) or (cells_by_path(c, paths) if c.role else None)) for c in omitted]
    return result, restore_columns(result, traced, result.roles["label"])


def _check_cross_joins(database: Any, sql: str) -> None:
    """Raise if the query plan contains a cross join that would produce a huge number of rows."""

    def count_rows(operator: dict[str, Any]) -> int:
        inputs = list(map(count_rows, operator["children"]))
        if operator["name"] != "CROSS_PRODUCT":
            return int(operator["extra_info"].get("Estimated Cardinality", max(inputs, default=1)))
        if math.prod(inputs) > MAX_CROSS_JOIN_ROWS:
            raise UserError(f"--query pairs every row of one table with every row of another. {_JOIN_ADVICE}")
        return math.prod(inputs)

    [(_, plan)] = database.execute(f"EXPLAIN (FORMAT JSON) {sql}").fetchall()
    count_rows(json.loads(plan)[0])


def _check_numbers_are_cast(table: Table, parsed: ParsedQuery) -> None:
    """Raise if the query sorts or compares a numeric column without a cast. As text, `99` is greater than `100`."""
    ordered, strings = parsed.columns_ordered_as_text(), parsed.strings_by_column()
    for title, cells in zip(_titles(table), table.columns, strict=True):
        if fold_name(title) not in ordered:
            continue
        values = {cell for cell in set(cells) if not means_no_label(cell)}
        if all(map(_NUMBER.fullmatch, values)):
            in_text_order = sorted(values.union(filter(_NUMBER.fullmatch, strings[fold_name(title)])))
            for earlier, later in pairwise(in_text_order):
                if float(earlier) > float(later):
                    raise UserError(
                        f"--query orders the column {quoted(title)} as text, in which {quoted(later)} is greater "
                        f"than {quoted(earlier)}. Write {sql_name(title)}::DOUBLE to order it as numbers."
                    )


def _missing_marks(
    table: Table, parsed: ParsedQuery, tables: Iterable[Table], options: ReadOptions
) -> dict[int, set[str]]:
    """Return, for each column index, the values such as `NA` that should be loaded as SQL NULL.

    A value that the query mentions as a string literal, as in `label = 'NA'`, is kept as text.
    """
    columns, strings = parsed.columns_that_need_nulls(), parsed.strings_by_column()
    # If the query uses a column name that no table has, it is an alias and could refer to any column.
    aliases = strings.keys() - {fold_name(title) for other in tables for title in _titles(other)}
    # `.` may mean the current folder, so it is never treated as a missing value.
    kept = options.known_classes.union(["."], *(strings[alias] for alias in aliases))
    marks = {}
    for at, key in enumerate(map(fold_name, _titles(table))):
        if key in columns:
            # Collect only the cells that could mean "missing". A set of all the cells could use a lot of memory.
            values = {cell for cell in table.columns[at] if len(cell) <= 2 or is_missing_mark(cell)}
            marks[at] = missing_values_among(values, kept | strings[key])
    return marks


def _reject_images_outside(catalog: Catalog, root: Path, tables: Iterable[Table]) -> None:
    """Reject the images outside the folder `root` whose paths the query constructed itself.

    A path outside `root` is allowed if it appears in one of the source tables, just as it is without a query.
    """
    outside = {entry.source for entry in catalog.entries if entry.source.startswith(("/", "../"))}
    top = os.path.normpath(str(root.absolute()))
    outside = {source for source in outside if not Path(os.path.normpath(Path(top, source))).is_relative_to(top)}
    for cells in (cells for table in tables for cells in table.columns):
        if outside:
            outside.difference_update(map(clean_path, cells))
    if not outside:
        return
    reason = f"is outside {root}, and no source names it. Give a folder that holds it as --root"
    catalog.entries = [entry for entry in catalog.entries if entry.source not in outside]
    catalog.rejected += [Reject(source=source, reason=reason) for source in sorted(outside)]
    if not catalog.entries:
        raise UserError(f"--query gives the path {quoted(min(outside))}, which {reason}.")


def _common_folder(paths: Sequence[Path]) -> Path:
    folders = [path if is_folder(path) else path.parent for path in paths]
    if not any(map(is_remote, folders)):
        return Path(os.path.relpath(os.path.commonpath([folder.absolute() for folder in folders] or [Path.cwd()])))
    if len(set(map(str, folders))) > 1:
        raise UserError("The sources lie in several places. Say where their images' paths start from, with --root.")
    return folders[0]


def table_of_frame(name: str, frame: Any) -> Table:
    """Convert a pandas or Polars data frame, or an Arrow table, to a table of text."""
    if not hasattr(frame, "reset_index"):
        with _database({}) as database:
            database.register("frame", frame)
            return _fetch(name, database.execute("FROM frame"))
    # Convert the cells here and not in DuckDB. A pandas column may mix types, and DuckDB would guess one type from a
    # sample and turn '007' into 7.
    has_own_index = any(frame.index.names) or frame.index.dtype.kind not in "iu"
    if has_own_index and not set(frame.index.names) <= set(frame.columns):  # The index may hold the paths.
        frame = frame.reset_index(allow_duplicates=True)
    if not len(frame):
        raise UserError(f"{name} has no rows.")

    def texts(series: Any) -> Iterator[str]:
        for value, is_missing in zip(series, series.isna(), strict=True):
            if isinstance(value, np.ndarray | np.generic):
                value = value.tolist()
            yield "" if is_missing else field_text(list(value) if isinstance(value, tuple | set) else value)

    columns = columns_of(name, zip(*(texts(series) for _, series in frame.items()), strict=True))
    titles = [str(title) for title in frame.columns]
    return Table(name, titles, columns, range(1, len(frame) + 1), "row {}", splits_optional=True)


def _titles(table: Table) -> list[str]:
    return [title or f"column{at + 1}" for at, title in enumerate(table.titles)]


@contextmanager
def _database(tables: dict[str, Table]) -> Iterator[Any]:
    import duckdb

    try:
        with duckdb.connect(config={**_SANDBOX, "threads": 1, "temp_directory": ""}) as database:
            yield database
    except (duckdb.Error, UnicodeError) as error:
        reason = "\n".join(clipped(line, 300) for line in str(error).splitlines()[:6] if line)
        listed = "".join(f'\n  "{name}": {some(_titles(table), 12)}' for name, table in islice(tables.items(), 6))
        if listed:
            reason += f"\nThe tables for --query, in which every cell is text:{listed}"
        raise UserError(reason) from None


def _sql_titles(table: Table, identifiers: Collection[str]) -> list[str]:
    """Return the SQL name of each column of `table`.

    SQL names ignore letter case, so titles such as `L` and `l` collide. The column whose title exactly matches the
    query's spelling keeps its title. The other colliding columns are named by position, such as `column3`.
    """
    titles = _titles(table)
    for key, count in Counter(map(fold_name, titles)).items():
        if count == 1:
            continue
        alike = [at for at, title in enumerate(titles) if fold_name(title) == key]
        spellings = [word for word in identifiers if fold_name(word) == key]
        exact = [at for at in alike if [titles[at]] == spellings]
        numbered = [f"column{at + 1}" for at in alike]
        if spellings and len(exact) != 1:
            raise UserError(
                f"{table.name} has the columns {some(quoted(titles[at]) for at in alike)}, which SQL cannot tell "
                f"apart. In --query, call them {some(numbered)}."
            )
        for at, name in zip(alike, numbered, strict=True):
            if at not in exact and (exact or set(numbered) & set(identifiers)):
                titles[at] = name
    return titles


def _insert(database: Any, name: str, table: Table, titles: list[str], nulls: dict[int, set[str]]) -> None:
    """Copy a table into the database. Empty cells become NULL, and so do the values in `nulls[column index]`."""
    selected = ", ".join(f"nullif(c{at}::VARCHAR, '') AS {sql_name(title)}" for at, title in enumerate(titles))
    columns = list(map(iter, table.columns))
    for start in range(0, len(table), ROWS_PER_BATCH):
        batch = {}
        for at, column in enumerate(columns):
            cells = list(islice(column, ROWS_PER_BATCH))
            if marks := nulls.get(at):
                cells = ["" if cell in marks else cell for cell in cells]
            batch[f"c{at}"] = np.array(cells, object)
        database.register("longtail_batch", batch)
        statement = f"INSERT INTO {sql_name(name)}" if start else f"CREATE TABLE {sql_name(name)} AS"
        database.execute(f"{statement} SELECT {selected} FROM longtail_batch")


def _fetch(name: str, result: Any, most_rows: int | None = None) -> Table:
    """Convert a DuckDB result to a table of text."""
    titles = [title for title, *_ in result.description or ()]
    # DuckDB's `->` operator returns JSON, so its strings come with quotation marks and must be parsed.
    are_json = [str(kind) == "JSON" for _, kind, *_ in result.description or ()]
    values = islice(chain.from_iterable(iter(lambda: result.fetchmany(ROWS_PER_BATCH), [])), most_rows)
    rows = ([field_text(json.loads(v) if j and v else v) for v, j in zip(row, are_json, strict=True)] for row in values)
    if not (columns := columns_of(name, rows)):
        raise UserError(f"{name} has no rows. In a query, cells are compared as text, and an empty one is NULL.")
    if len(columns[0]) == most_rows:
        raise UserError(f"--query gives at least {most_rows:,} rows, far more than its tables have. {_JOIN_ADVICE}")
    return Table(name, titles, columns, range(1, len(columns[0]) + 1), "row {}", splits_optional=True)
