"""Parses a label file into a table, and turns that table into a catalog."""

import posixpath
from collections.abc import Collection, Iterator, Sequence
from itertools import count, pairwise, repeat
from operator import indexOf
from typing import Any

from longtail.common.errors import UserError
from longtail.common.text import counted, quoted, some
from longtail.data_prep.dataset.manifest import Reject
from longtail.data_prep.sources.catalog import Catalog, CatalogEntry, Origin, ReadOptions
from longtail.data_prep.sources.classes import as_integer, class_id
from longtail.data_prep.sources.files.locating import Locator
from longtail.data_prep.sources.files.places import WORKBOOK_SUFFIXES
from longtail.data_prep.sources.missing_values import means_no_label
from longtail.data_prep.sources.tables.context_columns import circumstances_in
from longtail.data_prep.sources.tables.group_columns import find_groups, possible_groups
from longtail.data_prep.sources.tables.headers import ClassNames, text_table, workbook_table
from longtail.data_prep.sources.tables.json_files import add_fields_of_json_cells, is_json, json_table
from longtail.data_prep.sources.tables.label_columns import (
    Labels,
    classes_in,
    find_labels,
    folder_labels,
    notes_on_doubtful_classes,
)
from longtail.data_prep.sources.tables.parquet import parquet_table
from longtail.data_prep.sources.tables.path_columns import images_of, path_column
from longtail.data_prep.sources.tables.split_columns import check_no_split_is_missed, find_splits
from longtail.data_prep.sources.tables.table import BY_QUERY, NoLabels, Table, title_key

_SEVERAL_LABELS = "has several labels"


def table_of(name: str, data: bytes, keys: Locator | ClassNames | None, named: Collection[str] = ()) -> Table:
    """Parse a label file of any format.

    `keys` is used to recognise the data rows by the image or class names in them. It is None when the table is read for
    a SQL query, and nested JSON is then left as text. `named` holds column titles that the user mentioned, which help
    to find the header row.
    """
    if name.lower().endswith(".parquet"):
        table = parquet_table(name, data)
    elif name.lower().endswith(WORKBOOK_SUFFIXES):
        table = workbook_table(name, data, keys, set(map(title_key, named)))
    elif is_json(name, data):
        table = json_table(name, data, flatten=keys is not None, of_classes=isinstance(keys, ClassNames))
    else:
        table = text_table(name, data, keys, set(map(title_key, named)))
    if keys is not None:
        add_fields_of_json_cells(table)
    return table


def catalog_of(table: Table, source: Locator | Origin, options: ReadOptions, needs_labels: bool = True) -> Catalog:
    """Find the path, label, split and group columns of a table, and list its images.

    `source` is a `Locator` if the image files must be searched for, or an `Origin` if the table's paths are exact. If
    `needs_labels` is false, a table without labels is not an error. It is still read for its splits and groups, and the
    catalog's `label_fault` explains why no labels were found.
    """
    paths = path_column(table, source, options) if isinstance(source, Locator) else table.roles.get("path", 0)
    free = [at for at in range(len(table.columns)) if at != paths]
    chosen_label = table.named_by("label", options.label_column) if options.label_column else table.roles.get("label")
    splits = find_splits(table, [at for at in free if at != chosen_label and not _is_class_flag(table, at)], options)
    if isinstance(source, Locator):
        origin, (images, where) = source.place.origin, images_of(table, paths, source, splits.values)
    else:
        origin, images, where = source, list(table.columns[paths]), ""
    free = [at for at in free if at not in splits.columns]
    catalog = Catalog([], notes=list(table.notes), categories=table.categories)
    if table.has_boxes and not options.box_file:
        catalog.notes.append(f"The whole frames are used, not their boxes. To crop them: --boxes {table.name}")
    try:
        labels = find_labels(table, free, images, options)
    except UserError as error:
        if needs_labels:
            raise
        labels, catalog.label_fault = folder_labels(images), error
    free = [at for at in free if at not in labels.columns]
    groups = find_groups(table, free, labels.cells, options)
    unused = [at for at in free if at not in groups.columns and (table.titles[at] or table.example(at))]
    if not splits.columns and options.split is None and options.split_column is None:
        check_no_split_is_missed(table, unused)

    classes = _classes(table, labels, catalog, options.known_classes | _named_like_their_folder(labels.cells, images))
    circumstances = circumstances_in(table, options.context)
    columns = (labels.cells, splits.values, groups.values, groups.ids or repeat(()), circumstances)
    for image, rows in _rows_by_image(images, columns):
        row_of = {label: row for row, cell, *_ in rows for label in classes[cell]}
        if image and (len(row_of) == 1 or (row_of and options.box_file)):  # Boxes may tell several labels apart.
            for _, _, split, group, ids, own in {row[2]: row for row in rows}.values():
                catalog.entries += (
                    CatalogEntry(image, label, split, origin, group, ids, circumstances=own) for label in row_of
                )
        elif image and row_of:
            each = (f"{quoted(catalog.name_of(label))} at {table.place(row)}" for label, row in row_of.items())
            catalog.rejected.append(Reject(source=image, reason=f"{_SEVERAL_LABELS}: {some(each, 3)}"))
        elif image:
            reason = f"{table.place(rows[0][0])} has no label in {posixpath.basename(table.name)}"
            if cell := rows[0][1]:
                reason += f", only {quoted(cell)}"
            if cell.isalpha():
                reason += f" (if that is a class, write it as '{cell}, with an apostrophe in front)"
            catalog.rejected.append(Reject(source=image, reason=reason))
        elif row_of:
            catalog.rejected.append(Reject(source=f"{table.name}, {table.place(rows[0][0])}", reason="has no path"))
    if not catalog.entries:
        example = "".join(f" {reject.source}: {reject.reason}." for reject in catalog.rejected[:1])
        raise NoLabels(
            f"{table.name} gives no image one label in {labels.described}.{example} "
            f"Name another column with --label-column. {BY_QUERY}"
        )
    test_images = {image for image, split in zip(images, splits.values, strict=True) if image and split == "test"}
    leave_out_unlabelled_test(catalog, test_images)

    catalog.reading = {"images": f"{table.described(paths)}, {where}", "not used": some(map(table.shown, unused), 12)}
    catalog.reading |= {"labels": labels.described, "splits": splits.described, "groups": groups.described}
    catalog.labels_from = "title" if labels.is_titled else "column" if labels.columns else "folders"
    if (is_one_column := len(labels.columns) == 1) and options.label_column is None:
        catalog.label_option = table.option("label", labels.columns[0])
    gets_holdout = not splits.columns and options.split is None and options.group_column is None
    possible = possible_groups(table, unused) if gets_holdout else []
    if maybe := [at for at in possible if not (is_one_column and table.divides(labels.columns[0], at))]:
        catalog.notes.append(
            f"{some(map(table.shown, maybe), 4)} may be a group, and was not used as one. "
            f"To keep its images on one side of the holdout: {table.option('group', maybe[0])}"
        )
    return catalog


def _rows_by_image(images: Sequence[str | None], columns: Sequence[Any]) -> Iterator[tuple[str | None, list[Any]]]:
    """Yield each image with the list of table rows that mention it. A row is (row index, *cells of `columns`).

    To save memory, only the images that have several rows are collected in a dict.
    """
    repeated: dict[str | None, list[Any]] = {a: [] for a, b in pairwise(sorted(filter(None, images))) if a == b}
    if repeated:
        for image, row in zip(images, zip(count(), *columns), strict=True):
            if image in repeated:
                repeated[image].append(row)
    for image, row in zip(images, zip(count(), *columns), strict=True):
        if (rows := repeated.get(image, [row]))[0][0] == row[0]:
            yield image, rows


def leave_out_unlabelled_test(catalog: Catalog, test_images: Collection[str]) -> None:
    """Drop the test split if none of its images has a label, as in a Kaggle competition.

    If only `train` is left, its images are marked as having no split, so that `val` is later held out from them.
    """
    rejected = [reject for reject in catalog.rejected if reject.source in test_images]
    if not rejected or len(rejected) < len(test_images) or any(r.reason.startswith(_SEVERAL_LABELS) for r in rejected):
        return
    catalog.rejected = [reject for reject in catalog.rejected if reject.source not in test_images]
    catalog.notes.append(f"test has no labels, and is left out ({counted(len(test_images), 'image')}).")
    if all(entry.split == "train" for entry in catalog.entries):
        catalog.entries = [entry._replace(split=None) for entry in catalog.entries]


def _is_class_flag(table: Table, column: int) -> bool:
    """Return whether a column titled `train` is the one-hot column of the class "train", and not a split flag."""
    flags = [cells for cells in table.columns if table.titles[column].lower() == "train" and set(cells) <= {"0", "1"}]
    return len(flags) > 3 and all(row.count("1") <= 1 for row in zip(*flags, strict=True))


def _named_like_their_folder(cells: Sequence[str], images: Sequence[str | None]) -> set[str]:
    """Return the labels that look like missing values, such as `NA`, but are real class names.

    The evidence is that every image with that label is in a folder of the same name.
    """
    names = set(filter(means_no_label, set(cells) - {"", "."}))
    if not names:
        return names
    for cell, image in zip(cells, images, strict=True):
        if cell in names and cell not in (image or "").split("/")[:-1]:
            names.remove(cell)
    return names


def _classes(table: Table, labels: Labels, catalog: Catalog, known_classes: set[str]) -> dict[str, Sequence[int | str]]:
    """Map each distinct label cell to the classes in it.

    If the file uses numeric class ids, the classes are those ids, and their names are stored in `catalog.names`.
    """
    classes = classes_in(dict.fromkeys(labels.cells), known_classes)
    names = {name for own in classes.values() for name in own}
    known = table.class_names.get(labels.columns[0]) if len(labels.columns) == 1 else None
    integers = {name for name in names if as_integer(name) is not None}
    are_codes = len(set(map(as_integer, integers))) < len(integers)  # As ids, `0101` and `101` would merge.
    if known is None and not (table.integers_are_ids and labels.columns and integers and not are_codes):
        catalog.notes += notes_on_doubtful_classes(names)
        return dict(classes)
    ids: dict[str, Sequence[int | str]] = {}
    for cell, own in classes.items():
        try:
            # The id -1 marks an image without a label.
            ids[cell] = [class_id(name, "") for name in own if name != "-1"]
            if known and not all(number in known for number in ids[cell]):
                raise UserError(f": the id {quoted(cell)} is not among the file's classes.")
        except UserError as error:
            remedy = " A list cannot mix ids and names: use a CSV." if known is None and integers != names else ""
            raise UserError(f"{table.name}, {table.place(indexOf(labels.cells, cell))}{error}{remedy}") from None
    catalog.names, catalog.published_ids = dict(known or {}), True
    return ids
