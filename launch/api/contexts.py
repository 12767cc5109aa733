"""Learning where and when each class occurs, from a table of records."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from longtail.common.errors import UserError
from longtail.common.files import AnyPath, check_new, local_path
from longtail.common.terminal import say


def context(
    records: AnyPath | Any,
    *,
    out: AnyPath,
    label_column: str | int | None = None,
    date_column: str | int | None = None,
    place_columns: str | Collection[str | int] | None = None,
    site_column: str | int | None = None,
) -> Path:
    """Learn where and when each class occurs, for `predict --context`. The records need no photos.

    The file stores locations no more precisely than 0.2°. It works with any model whose class names match the records'
    labels.

    Args:
        records: A table with a row for each record, such as GBIF's occurrences. In Python, a data frame works too.
        out: The file to write. It must not exist.
        label_column: The column of classes, by its title or its number from 1. Default: as `shard` finds it.
        date_column: The column of dates, or "none". Default: one with a usual title, such as `eventDate`.
        place_columns: The columns of latitude and longitude as LAT,LON, or "none". Default: those with usual titles.
        site_column: A column of cameras, plots or habitats. Records with the same value in it belong to one site.

    Returns:
        `out`.

    Raises:
        UserError: `out` exists, a column cannot be found, or a cell is not a date or a coordinate.
    """
    from longtail.data_prep.sources.catalog import NONE
    from longtail.data_prep.sources.query import table_of_frame
    from longtail.data_prep.sources.records import read_records
    from longtail.data_prep.sources.tables.context_columns import ContextTitles
    from longtail.trainer.evaluation.context_file import count_records

    check_new(file := local_path(out))
    places: list[Any] = [None, None]
    if place_columns == NONE:
        places = [NONE, NONE]
    elif place_columns is not None:
        places = place_columns.split(",") if isinstance(place_columns, str) else list(place_columns)
    if len(places) != 2:
        raise UserError(f"--place-columns takes two columns as LAT,LON, not {place_columns!r}.")
    columns = (label_column, *places, date_column, site_column)
    label, *titles = (None if column is None else str(column).strip() for column in columns)
    source = table_of_frame("frame", records) if hasattr(records, "columns") else local_path(records, "The records")
    count_records(read_records(source, ContextTitles(*titles), label, say)).write(file)
    return file
