"""`--query`: the user's SQL over the sources as tables of text. Data frames come in by the same door."""

import json
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from longtail.common.errors import UserError
from longtail.common.files import is_remote
from longtail.common.text import clipped, counted, some
from longtail.data_prep.sources.catalog import Catalog, ReadOptions
from longtail.data_prep.sources.files.archives import is_archive
from longtail.data_prep.sources.files.locating import Locator
from longtail.data_prep.sources.files.places import LABEL_SUFFIXES, Packed, Place, folder_at, place_at, read_bytes
from longtail.data_prep.sources.tables.json_files import field_text
from longtail.data_prep.sources.tables.table import NoLabels, Table, columns_of, stacked, title_key
from longtail.data_prep.sources.tables.to_catalog import catalog_of, table_of
from longtail.data_prep.sources.trees.layout import Layout, find_layout
from longtail.data_prep.storage.buckets import is_folder

ALL_ROWS = "all_rows"
ROWS_PER_BATCH = 10_000
# A query may come from a colleague or a web page, so it sees the sources and nothing else.
_SEALED = {"enable_external_access": False, "autoload_known_extensions": False, "autoinstall_known_extensions": False}
_SEALED |= {"python_enable_replacements": False, "lock_configuration": True}


def read_query(sources: Sequence[Path | Table], out: Path, options: ReadOptions) -> Catalog:
    """The images that `options.query` selects. They are looked for in --root, or else where the sources lie."""
    options.used |= {"query", "root"}
    paths = [source for source in sources if not isinstance(source, Table)]
    places = {p: folder_at(p, out) if is_folder(p) else Packed(p) for p in paths if is_folder(p) or is_archive(p)}
    folders = [path for path, place in places.items() if place.listing.images]
    root = options.root or (folders[0] if len(folders) == 1 else _common_folder(paths))
    unquoted = re.sub("'[^']*'", "", options.query or "")
    words = {title_key(word) for word in re.findall(r'"[^"]*"|\w+', unquoted)} - {""}

    parts: dict[str, list[tuple[Table, Path]]] = defaultdict(list)
    for table, file in _tables(sources, places, root, words, options):
        name = file.resolve().name if is_folder(file) else re.sub(r"(\.json)?(\.tar)?\.\w+$", "", file.name)
        is_taken = file in places and name.lower() in parts  # as `train/` is beside `train.csv`
        parts[name.lower() + "_folder" * is_taken].append((table, file))
        if title_key(ALL_ROWS) in words and file not in places:
            parts[ALL_ROWS].append((table, file))
    tables = {name: _together(name, own, root) for name, own in parts.items()}
    used = {name: table for name, table in tables.items() if title_key(name) in words or not title_key(name)}
    with _database(tables) as database:
        for name, table in used.items():
            _insert(database, name, table)
        result = _fetched("the query's result", database.execute(options.query) or database)
    for role in ("path", "label"):
        if not getattr(options, f"{role}_column") and len(result.titled(role)) != 1:
            raise UserError(f"--query must give one column `{role}`. Call it so with AS. It gives:{result.listed()}")
    result.roles = {role: at for role in ("path", "label") for at in result.titled(role)}
    catalog = catalog_of(result, Locator(places.get(root) or place_at(root, out)), options)
    sizes = some(f"{name} ({len(table):,})" for name, table in used.items())
    catalog.reading["query"] = f"{counted(len(result), 'row')} from {sizes or 'no table'}"
    if not catalog.reading["splits"] and any(t.example(at) for t in used.values() for at in t.titled("split")):
        catalog.notes.append("The sources have a column `split`, which the query leaves out. Select it to keep them.")
    return catalog


def _common_folder(paths: Sequence[Path]) -> Path:
    folders = [path if is_folder(path) else path.parent for path in paths]
    if not any(map(is_remote, folders)):
        return Path(os.path.relpath(os.path.commonpath([folder.absolute() for folder in folders] or [Path.cwd()])))
    if len(set(map(str, folders))) > 1:
        raise UserError("The sources lie in several places. Say where their images' paths start from, with --root.")
    return folders[0]


def table_of_frame(name: str, frame: Any) -> Table:
    """A data frame of pandas or Polars, or an Arrow table."""
    if hasattr(frame, "reset_index") and (any(frame.index.names) or frame.index.dtype.kind not in "iu"):
        frame = frame.reset_index()  # pandas's index may hold the paths
    with _database({}) as database:
        database.register("frame", frame)
        return _fetched(name, database.execute("FROM frame"))


def _tables(
    sources: Sequence[Path | Table], places: dict[Path, Any], root: Path, words: Collection[str], options: ReadOptions
) -> Iterator[tuple[Table, Path]]:
    """Each source, and of the label files inside a folder or an archive those that the query may mean."""
    for source in sorted(sources, key=lambda source: not isinstance(source, Table) and source in places):
        if isinstance(source, Table):
            yield source, Path(source.name)
        elif (place := places.get(source)) is None:
            yield table_of(str(source), read_bytes(source), None, words), source
        else:
            for name in (name for name in place.listing.others if name.lower().endswith(LABEL_SUFFIXES)):
                is_in_all = title_key(ALL_ROWS) in words and name.lower().endswith((".csv", ".tsv"))
                if is_in_all or title_key(Path(name).stem) in words:
                    with suppress(NoLabels):  # a sample may have no rows
                        yield table_of(str(place.path / name), place.read(name), None, words), place.path / name
            if place.listing.images:
                yield _folder_table(place, root, options), place.path


def _folder_table(place: Place, root: Path, options: ReadOptions) -> Table:
    images, layout = place.listing.images, Layout()
    with suppress(UserError):  # a query may be the way round a layout that was refused
        layout = find_layout(place, set(map(posixpath.dirname, images)), options)
    prefix = "" if place.path == root else f"{os.path.relpath(str(place.path), str(root))}/"
    folders = zip(images, map(posixpath.dirname, images), strict=True)
    rows = ([prefix + image, layout.classes.get(f, ""), layout.splits.get(f) or ""] for image, f in folders)
    return Table(str(place.path), ["path", "label", "split"], columns_of(str(place.path), rows), range(len(images)))


def _together(name: str, parts: list[tuple[Table, Path]], root: Path) -> Table:
    """The one table of a name, with its classes' names beside their ids, or several one below the other."""
    for table, _ in parts:
        while table.class_names:
            at, by_id = table.class_names.popitem()
            table.titles.append(f"{table.titles[at].removesuffix('_id')}_name")
            table.columns.append([by_id.get(int(c), c) if c.isdecimal() else c for c in table.columns[at]])
    if len(parts) == 1 and name != ALL_ROWS:
        return parts[0][0]
    folders = [os.path.relpath(str(file.parent), str(root)) for _, file in parts]
    names = [file.stem for _, file in parts]
    return stacked(name, [table for table, _ in parts], table_folder=folders, table_name=names)


def _titles(table: Table) -> list[str]:
    return [title or f"column{at + 1}" for at, title in enumerate(table.titles)]


@contextmanager
def _database(tables: dict[str, Table]) -> Iterator[Any]:
    import duckdb

    try:
        with duckdb.connect(config={**_SEALED, "threads": 1, "temp_directory": ""}) as database:
            yield database
    except (duckdb.Error, UnicodeError) as error:
        reason = "\n".join(clipped(line, 300) for line in str(error).splitlines()[:6] if line)
        listed = "".join(f'\n  "{name}": {some(_titles(table), 12)}' for name, table in islice(tables.items(), 6))
        listed = listed and f"\nThe tables for --query, in which every cell is text:{listed}"
        raise UserError(reason + listed) from None


def _insert(database: Any, name: str, table: Table) -> None:
    name, *titles = ('"' + title.replace('"', '""') + '"' for title in (name, *_titles(table)))
    cells = ", ".join(f"nullif(c{at}::VARCHAR, '') AS {title}" for at, title in enumerate(titles))
    columns = list(map(iter, table.columns))
    for start in range(0, len(table), ROWS_PER_BATCH):
        batch = {f"c{at}": np.array([*islice(own, ROWS_PER_BATCH)], object) for at, own in enumerate(columns)}
        database.register("longtail_batch", batch)
        statement = f"INSERT INTO {name}" if start else f"CREATE TABLE {name} AS"
        database.execute(f"{statement} SELECT {cells} FROM longtail_batch")


def _fetched(name: str, result: Any) -> Table:
    titles = [title for title, *_ in result.description or ()]
    are_json = [str(kind) == "JSON" for _, kind, *_ in result.description or ()]  # as from `->`, in quotation marks
    values = chain.from_iterable(iter(lambda: result.fetchmany(ROWS_PER_BATCH), []))
    rows = ([field_text(json.loads(v) if j and v else v) for v, j in zip(row, are_json, strict=True)] for row in values)
    if not (columns := columns_of(name, rows)):
        raise UserError(f"{name} has no rows. In a query, cells are compared as text, and an empty one is NULL.")
    return Table(name, titles, columns, range(1, len(columns[0]) + 1), "row {}", splits_optional=True)
