"""Reads a table of records, such as GBIF's occurrences: each row has a class and its place, date or site."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from longtail.common.errors import UserError
from longtail.common.text import counted
from longtail.data_prep.images.circumstances import MISSING
from longtail.data_prep.sources.catalog import ReadOptions
from longtail.data_prep.sources.files.places import read_bytes
from longtail.data_prep.sources.reading import line
from longtail.data_prep.sources.tables.context_columns import ContextColumns, ContextTitles
from longtail.data_prep.sources.tables.label_columns import classes_in, find_labels
from longtail.data_prep.sources.tables.per_class import CLASS_TITLES
from longtail.data_prep.sources.tables.table import Table
from longtail.data_prep.sources.tables.to_catalog import table_of


class Records(NamedTuple):
    classes: list[str]
    labels: np.ndarray  # This gives each record's position in `classes`.
    circumstances: np.ndarray  # These are the `Circumstances` of the records, as records × 3.
    titles: ContextTitles


def read_records(
    source: Path | Table, titles: ContextTitles, label_column: str | None, tell: Callable[[str], None]
) -> Records:
    """Read the records that have one label and any circumstances, and print how the table was read."""
    options = ReadOptions(label_column=label_column)
    known_titles = [*titles.known(), *options.titles(), *CLASS_TITLES]
    table = source if isinstance(source, Table) else table_of(str(source), read_bytes(source), None, known_titles)
    columns = ContextColumns.named(table, titles)
    if not (described := columns.described(table)):
        raise UserError(
            f"{table.name} has no column with the usual title of a place or a date:{table.listed()}"
            "Name them with --place-columns LAT,LON, --date-column or --site-column."
        )
    classes, labels, described["labels"] = _labels(table, columns, options)
    circumstances = columns.read(table)
    is_known = circumstances != MISSING
    is_used = (labels != MISSING) & is_known.any(1)
    for status in table.titled("occurrencestatus"):  # GBIF also has the surveys that did not find a species.
        is_used &= np.fromiter((cell.lower() != "absent" for cell in table.columns[status]), bool, len(table))
    if not is_used.any():
        raise UserError(f"No row of {table.name} has both one label and a place, a date or a site.")

    used, labels = np.unique(labels[is_used], return_inverse=True)
    tell(f"{table.name}: {counted(len(labels), 'record')} of {counted(len(used), 'class')}")
    tell(line("labels", described["labels"]))
    for kind, count in zip(("place", "date", "site"), is_known[is_used].sum(0).tolist(), strict=True):
        tell(line(kind, f"{described[kind]} ({counted(count, 'record')})" if kind in described else "none"))
    if unused := len(table) - len(labels):
        tell(line("note", f"Passed over {counted(unused, 'row')}: absences, or rows without one label or any context."))
    return Records([classes[label] for label in used], labels, circumstances[is_used], columns.titles(table))


def _labels(table: Table, columns: ContextColumns, options: ReadOptions) -> tuple[list[str], np.ndarray, str]:
    """Return the class names, each row's position among them or MISSING, and where the labels were found."""
    if table.titled("gbifid") and (species := table.titled("species")):
        table.roles["label"] = species[0]  # GBIF's `scientificName` may be a synonym or a subspecies.
    free = [at for at in range(len(table.columns)) if at not in columns]
    found = find_labels(table, free, [None] * len(table), options)
    id_names = table.class_names.get(found.columns[0], {})
    names = {cell: own[0] for cell, own in classes_in(set(found.cells)).items() if len(own) == 1}
    names = {cell: id_names.get(int(name), name) if name.isdecimal() else name for cell, name in names.items()}
    positions = {name: at for at, name in enumerate(sorted(set(names.values())))}
    label_of = {cell: positions[name] for cell, name in names.items()}
    labels = np.fromiter((label_of.get(cell, MISSING) for cell in found.cells), np.int32, len(table))
    return list(positions), labels, found.described
