"""Storing the predictions (rows) of `predict --out` as chunk files, and merging them with DuckDB.

A chunk is a CSV file that is written atomically, so a kill never leaves half of one. The chunks are merged into
`joined.parquet`, from which the user's output file is written. Each stored row starts with these columns:

- `round`, `position` and `place`, which are the sort order: which invocation of the command wrote the row, the image's
  position in that invocation's list, and the class's rank among the image's `top_k`.
- `key` and `stamp`, which identify the image and its version. See `predict_sources.identify`.

DuckDB spills to disk beyond a fixed limit, so memory does not grow with the number of images.
"""

import csv
import json
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import duckdb

from longtail.common.errors import UserError
from longtail.common.files import atomic_writer, digest, write_atomically
from longtail.trainer.inference.bulk.predict_sources import ImageRef
from longtail.trainer.report.tables import csv_line

ROWS_PER_CHUNK = 1 << 14
SECONDS_PER_CHUNK = 30  # A chunk is saved at least this often, which limits the work lost to a kill.
MEMORY_LIMIT = "256MB"
JOINED, CHUNKS = "joined.parquet", "chunk-*.csv"
ROW_FIELDS = {"round": "BIGINT", "position": "BIGINT", "place": "BIGINT", "key": "VARCHAR", "stamp": "VARCHAR"}
LISTED_FIELDS = {"position": "BIGINT", "key": "VARCHAR", "stamp": "VARCHAR", "path": "VARCHAR", "ref": "VARCHAR"}
# Values are stored as text, where an empty cell reads as NULL. For Parquet output, these SQL expressions convert them
# to their proper types.
PARQUET_VALUES = {
    "label": "coalesce(label, '')",
    "probability": "probability::DOUBLE",
    "unfamiliar": "unfamiliar::BOOL",
}


class ListedImage(NamedTuple):
    """An image to predict, with its `position` in the command's list of images."""

    position: int
    key: str
    stamp: str
    ref: ImageRef


WriteImage = Callable[[int, str, str, Sequence[Sequence[object]]], None]


@contextmanager
def chunk_writer(folder: Path, round_number: int, for_spreadsheets: bool) -> Iterator[WriteImage]:
    """Yield a function `write(position, key, stamp, rows)` that stores one image's predictions in a chunk file.

    The last chunk is saved even if the block ends with an exception, such as KeyboardInterrupt.
    """
    lines: list[str] = []
    saved_at, first_position = time.monotonic(), 0

    def save() -> None:
        nonlocal saved_at
        if text := "".join(lines):
            # The name includes a hash, so that two commands with different images do not overwrite each other's chunks.
            write_atomically(folder / f"chunk-{round_number:04}-{first_position:010}-{digest(text)}.csv", text)
        lines.clear()
        saved_at = time.monotonic()

    def write(position: int, key: str, stamp: str, rows: Sequence[Sequence[object]]) -> None:
        nonlocal first_position
        if not lines:
            first_position = position
        stored = ([round_number, position, place, key, stamp, *row] for place, row in enumerate(rows))
        lines.extend([csv_line(row, for_spreadsheets) for row in stored])
        if len(lines) >= ROWS_PER_CHUNK or time.monotonic() - saved_at >= SECONDS_PER_CHUNK:
            save()

    try:
        yield write
    finally:
        save()


def delete_rows(folder: Path) -> None:
    for file in [*folder.glob(CHUNKS), *folder.glob(JOINED)]:
        file.unlink()


class StoredRows:
    """The predictions stored in `folder`. It finds the images that still lack one, and merges the chunk files.

    Create it with `stored_rows`.
    """

    def __init__(
        self, folder: Path, columns: Sequence[str], scratch: Path, database: duckdb.DuckDBPyConnection
    ) -> None:
        self._folder, self._columns, self._scratch, self._database = folder, columns, scratch, database
        # With `--pool`, the first column holds a group's name, but it is still stored as `path`.
        self._stored_columns = ["path", *columns[1:]]
        self._fields = ROW_FIELDS | dict.fromkeys(self._stored_columns, "VARCHAR")
        # DuckDB treats paths as glob patterns. Reading through a plainly named symlink works for any folder name.
        self._link = scratch / "rows"
        self._link.symlink_to(folder.resolve())

    def compare_with(self, images: Iterable[ListedImage], for_spreadsheets: bool) -> int:
        """Load the command's `images` into the table `listed`, and return the number of distinct images."""
        listing = self._scratch / "listed.csv"
        with listing.open("w", encoding="utf-8", newline="") as file:
            for position, key, stamp, ref in images:
                file.write(csv_line([position, key, stamp, ref.name, json.dumps(ref)], for_spreadsheets))
        self._database.execute(
            f"""CREATE TABLE listed AS SELECT * EXCLUDE (filename) FROM {_read_csv(listing, LISTED_FIELDS)}
            QUALIFY row_number() OVER (PARTITION BY key ORDER BY position) = 1"""
        )
        return self._count("listed")

    def find_pending(self) -> int:
        """Find the listed images whose predictions are missing or out of date, and return how many there are."""
        self._database.execute(
            f"CREATE OR REPLACE TABLE pending AS FROM listed ANTI JOIN ({self._stored()}) USING (key, stamp)"
        )
        return self._count("pending")

    def pending(self) -> Iterator[ListedImage]:
        """Yield the images that `find_pending` found, in the order of the list."""
        file = self._export("SELECT position, key, stamp, ref FROM pending ORDER BY position", "CSV, HEADER false")
        with file.open(newline="") as lines:
            for position, key, stamp, ref in csv.reader(lines):
                yield ListedImage(int(position), key, stamp, ImageRef(*json.loads(ref)))

    def has_relative_paths(self) -> bool:
        return self._count(f"({self._stored()}) WHERE NOT starts_with(path, '/') AND NOT contains(path, '://')") > 0

    def join(self) -> None:
        """Merge the chunk files into `joined.parquet`, keeping each image's newest up-to-date predictions."""
        current = f"SELECT * FROM ({self._stored()}) SEMI JOIN listed USING (key, stamp)"
        unlisted = f"SELECT * FROM ({self._stored()}) ANTI JOIN listed USING (key) ANTI JOIN listed again USING (path)"
        merged = self._export(
            f"""SELECT * EXCLUDE (filename) FROM ({current} UNION ALL {unlisted})
            QUALIFY row_number() OVER (PARTITION BY key, place ORDER BY round DESC, position, filename) = 1""",
            "PARQUET",
        )
        with atomic_writer(self._folder / JOINED) as file:
            _move_into(merged, file)
        for chunk in self._folder.glob(CHUNKS):
            chunk.unlink()

    def write_output(self, file: IO[bytes], is_parquet: bool) -> None:
        """Write all predictions to `file` in order, without the internal bookkeeping columns."""
        typed = PARQUET_VALUES if is_parquet else {}
        columns = zip(self._stored_columns, self._columns, strict=True)
        values = ", ".join(f'{typed.get(stored, stored)} AS "{name}"' for stored, name in columns)
        query = f"SELECT {values} FROM ({self._stored()}) ORDER BY round, position, key, place"
        _move_into(self._export(query, "PARQUET" if is_parquet else "CSV, HEADER"), file)

    def _stored(self) -> str:
        """Return a query for every stored row, with the name of the file that holds it."""
        nulls = ", ".join(f'NULL::{kind} AS "{name}"' for name, kind in self._fields.items())
        # An empty query that defines the columns, in case there are no files.
        queries = [f"SELECT {nulls}, '' AS filename WHERE false"]
        if (self._folder / JOINED).exists():
            queries.append(f"SELECT *, '' FROM read_parquet({_quoted(self._link / JOINED)}, hive_partitioning = false)")
        if any(self._folder.glob(CHUNKS)):
            queries.append(f"SELECT * FROM {_read_csv(self._link / CHUNKS, self._fields)}")
        return " UNION ALL ".join(queries)

    def _count(self, table: str) -> int:
        return self._database.execute(f"SELECT count(*) FROM {table}").fetchall()[0][0]

    def _export(self, query: str, file_format: str) -> Path:
        file = self._scratch / "exported"
        self._database.execute(f"COPY ({query}) TO {_quoted(file)} (FORMAT {file_format})")
        return file


@contextmanager
def stored_rows(folder: Path, columns: Sequence[str]) -> Iterator[StoredRows]:
    with tempfile.TemporaryDirectory(prefix="longtail-predict-") as scratch:
        config: dict[str, Any] = {"threads": "1", "memory_limit": MEMORY_LIMIT, "temp_directory": f"{scratch}/spilled"}
        try:
            with duckdb.connect(config=config) as database:
                database.execute("SET enable_progress_bar = false")
                yield StoredRows(folder, columns, Path(scratch), database)
        except duckdb.Error as error:
            raise UserError(f"The rows in {folder} cannot be joined: {str(error).splitlines()[0]}") from None


def _read_csv(files: Path, fields: dict[str, str]) -> str:
    """Return SQL that reads files written by `csv_line`. Type detection is off, so a name such as 007 stays text."""
    return (
        f"read_csv({_quoted(files)}, columns = {fields}, auto_detect = false, header = false, delim = ',', "
        """quote = '"', escape = '"', new_line = '\\n', filename = true, hive_partitioning = false)"""
    )


def _quoted(path: Path) -> str:
    return "'" + str(path).replace("'", "''") + "'"


def _move_into(source: Path, file: IO[bytes]) -> None:
    with source.open("rb") as content:
        shutil.copyfileobj(content, file)
    source.unlink()
