"""Presents the sources of a --query as tables: label files, and folders or archives of images."""

import os
import posixpath
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from longtail.common.errors import UserError
from longtail.data_prep.sources.catalog import Catalog, CatalogEntry, ReadOptions
from longtail.data_prep.sources.files.places import LABEL_SUFFIXES, Place, read_bytes
from longtail.data_prep.sources.split_names import splits_by_name
from longtail.data_prep.sources.tables.group_columns import is_group_title
from longtail.data_prep.sources.tables.split_columns import may_hold_splits
from longtail.data_prep.sources.tables.table import NoLabels, Table, columns_of, stacked, title_key
from longtail.data_prep.sources.tables.to_catalog import table_of
from longtail.data_prep.sources.trees.inner_files import InnerFiles, add_splits_and_groups
from longtail.data_prep.sources.trees.layout import Layout, find_layout

ALL_ROWS = "all_rows"


def source_tables(
    sources: Sequence[Path | Table], places: dict[Path, Any], root: Path, words: Collection[str], options: ReadOptions
) -> Iterator[tuple[Table, Path]]:
    """Yield each source as a table, together with its path.

    A label file inside a source folder is read only if its name is among `words`, the identifiers in the query.
    """
    for source in sorted(sources, key=lambda source: not isinstance(source, Table) and source in places):
        if isinstance(source, Table):
            yield source, Path(source.name)
        elif (place := places.get(source)) is None:
            yield table_of(str(source), read_bytes(source), None, words), source
        else:
            for name in (name for name in place.listing.others if name.lower().endswith(LABEL_SUFFIXES)):
                is_in_all = title_key(ALL_ROWS) in words and name.lower().endswith((".csv", ".tsv"))
                if is_in_all or title_key(Path(name).stem) in words:
                    with suppress(NoLabels):  # Some of an export's files may have no rows.
                        yield table_of(str(place.path / name), place.read(name), None, words), place.path / name
            if place.listing.images:
                yield _folder_table(place, root, options), place.path


def _folder_table(place: Place, root: Path, options: ReadOptions) -> Table:
    """Return a table of the folder's images, with the label and split that each image's subfolder implies."""
    images, layout, prefix = place.listing.images, _layout(place, options), _prefix(place, root)
    folders = zip(images, map(posixpath.dirname, images), strict=True)
    rows = ([prefix + image, layout.classes.get(f, ""), layout.splits.get(f) or ""] for image, f in folders)
    return Table(str(place.path), ["path", "label", "split"], columns_of(str(place.path), rows), range(len(images)))


def groups_in_folder(place: Place, root: Path, options: ReadOptions) -> Table | None:
    """Return a table of each image's group ids and split, read from the label files inside the folder `place`.

    Returns None if those files contain neither.
    """
    own_options = replace(options, path_column=None, label_column=None, used=set())
    layout = replace(_layout(place, own_options), classes={})  # The query gives the labels.
    files = InnerFiles(place, layout, own_options)
    if not files.names:
        return None
    entries = [CatalogEntry(i, "", layout.splits[posixpath.dirname(i)], place.origin) for i in place.listing.images]
    catalog = Catalog(entries)
    add_splits_and_groups(catalog, files)
    kinds = sorted({group.kind for entry in catalog.entries for group in entry.ids})
    has_splits = "splits" in catalog.reading
    if not kinds and not has_splits:
        return None
    titles = [f"{kind}_id" if is_group_title(f"{kind}_id") else kind for kind in kinds]
    prefix = _prefix(place, root)

    def cells(entry: CatalogEntry) -> list[str]:
        groups = {group.kind: str(group.value) for group in entry.ids}
        split = entry.split if has_splits else None
        return [prefix + entry.source, split or "", *(groups.get(kind, "") for kind in kinds)]

    columns = columns_of(str(place.path), map(cells, catalog.entries))
    return Table(str(place.path), ["path", "split", *titles], columns, range(len(catalog.entries)))


def _layout(place: Place, options: ReadOptions) -> Layout:
    folders = set(map(posixpath.dirname, place.listing.images))
    try:
        return find_layout(place, folders, options)
    except UserError:
        # The folder layout is ambiguous, but the user may have written the query to resolve exactly that.
        return Layout(splits=dict.fromkeys(folders), parts=dict.fromkeys(folders, ""))


def _prefix(place: Place, root: Path) -> str:
    return "" if place.path == root else f"{os.path.relpath(str(place.path), str(root))}/"


def splits_in_file_names(parts: Iterable[tuple[Table, Path]]) -> Table | None:
    """Return the rows of label files such as `train.csv` and `test.csv`, with a `split` column taken from those names.

    Files that have a split column of their own are skipped. Returns None if no other file's name gives a split.
    """
    unsplit = {
        str(file): table
        for table, file in parts
        if not any(may_hold_splits(table, at) for at in range(len(table.titles)))
    }
    if not (splits := splits_by_name(unsplit)):
        return None
    rows = stacked("The list of file names", [unsplit[file] for file in splits], split=list(splits.values()))
    # The other columns serve only to match these rows with the query's, so they lose their titles.
    return replace(rows, titles=[""] * (len(rows.titles) - 1) + ["split"])


def combine_tables(name: str, parts: list[tuple[Table, Path]], root: Path) -> Table:
    """Concatenate the tables in `parts` into the one SQL table `name`.

    For each column of class ids whose names are known, a column of class names is added.
    """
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
