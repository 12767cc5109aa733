"""Reads Parquet files: either a table of paths, or Hugging Face's layout, in which a column holds the images."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from longtail.common.errors import UserError, require_extra
from longtail.common.text import quoted, some
from longtail.data_prep.sources.catalog import Item, Origin, ReadOptions, file_stamp, item_of_bytes
from longtail.data_prep.sources.files.archives import MAX_RATIO, SMALL_ARCHIVE_BYTES, refused_item
from longtail.data_prep.sources.files.places import check_size
from longtail.data_prep.sources.tables.json_files import field_text
from longtail.data_prep.sources.tables.table import NoLabels, Table, check_cells
from longtail.data_prep.storage.buckets import open_for_jumps

IMAGES_PER_BATCH = 32
MAX_GROUP_BYTES = 4 << 30
# The most cells allowed per byte of file, to stop decompression bombs. Real tables have fewer than one.
MAX_EXPANSION = 1000


class Embedded(Origin):
    """The images stored in one column of a Parquet file. `rows` maps each image's name to its row number."""

    def __init__(self, path: Path, column: str, rows: dict[str, int]) -> None:
        self.path, self.column, self.rows, self.version = path, column, rows, file_stamp(path)

    def items(self, sources: dict[int, str]) -> Iterator[Item]:
        wanted = defaultdict(list)
        for position, source in sources.items():
            wanted[self.rows[source]].append(position)
        with _opened(str(self.path), self.path) as file:
            batches = file.iter_batches(IMAGES_PER_BATCH, columns=[self.column], use_threads=False)
            for row, value in enumerate(value for batch in batches for value in batch.column(0).to_pylist()):
                data = value.get("bytes") if isinstance(value, dict) else value
                for position in wanted.get(row, ()):
                    yield item_of_bytes(position, data) if data else refused_item(position, "the row holds no image")


def parquet_table(name: str, data: bytes) -> Table:
    with _opened(name, data, for_text=True) as file:
        return _table(name, file, len(data))


def image_column(path: Path, options: ReadOptions) -> str | None:
    """Return the column that holds the images' bytes, or None if there is no such column."""
    with _opened(str(path), path) as file:
        leaves = [leaf.path.split(".") for leaf in file.schema if _is_bytes(leaf)]
        columns = list(dict.fromkeys(parts[0] for parts in leaves if len(parts) < 3))
        if columns and file.metadata.num_rows:
            first = next(file.iter_batches(1, columns=columns, use_threads=False)).to_pylist()[0]
            columns = [c for c in columns if not (isinstance(first[c], dict) and first[c].get("bytes") is None)]
    if columns and options.path_column is not None:
        options.used.add("path_column")
        if options.path_column not in columns:
            raise UserError(f"{path} holds its images in {some(map(quoted, columns))}. Give that as --path-column.")
        return options.path_column
    if len(columns) > 1 and "image" not in columns:
        raise UserError(f"{path}: {some(map(quoted, columns))} could each be the image. Choose with --path-column.")
    return "image" if "image" in columns else next(iter(columns), None)


def embedded_table(path: Path, column: str, prefix: str) -> tuple[Table, Embedded]:
    """Read a Parquet file whose `column` holds image bytes.

    Returns a table in which that column holds a generated name for each image, and an `Embedded` that loads the images
    by those names.
    """
    with _opened(str(path), path, for_text=True) as file:
        table = _table(str(path), file, path.stat().st_size)
    if f"{column}.path" not in table.titles:  # This optional column holds the images' original file names.
        table.titles, table.columns = [*table.titles, f"{column}.path"], [*table.columns, [""] * len(table)]
    at = table.roles["path"] = table.titles.index(f"{column}.path")
    sources = [f"{prefix}:{row:06d} {name.rpartition('/')[2]}".strip() for row, name in enumerate(table.columns[at])]
    table.titles[at], table.columns[at] = column, sources
    return table, Embedded(path, column, {source: row for row, source in enumerate(sources)})


def _table(name: str, file: Any, size: int) -> Table:
    """Read every column as text, except the columns of bytes."""
    leaves = {at: leaf.path for at, leaf in enumerate(file.schema) if not _is_bytes(leaf)}
    chunks = [file.metadata.row_group(group).column(at) for group in range(file.num_row_groups) for at in leaves]
    cells = max(sum(chunk.num_values for chunk in chunks), file.metadata.num_rows)
    check_cells(name, cells)
    check_size(name, sum(chunk.total_uncompressed_size for chunk in chunks))
    if cells > max(1_000_000, MAX_EXPANSION * size):
        raise UserError(f"{name} is over the limit of {MAX_EXPANSION:,} cells for each byte of a Parquet file.")
    if not file.metadata.num_rows:
        raise NoLabels(f"{name} has no rows.")
    columns: dict[str, list[str]] = defaultdict(list)
    for group in range(file.num_row_groups):
        read = file.read_row_group(group, columns=list(leaves.values()), use_threads=False).flatten()
        for title, column in dict(zip(read.column_names, read.columns, strict=True)).items():
            columns[title] += (cell for chunk in column.chunks for cell in _cells(chunk))
    numbers = range(1, file.metadata.num_rows + 1)
    table = Table(name, list(columns), list(columns.values()), numbers, "row {}", is_nested=True)
    with suppress(LookupError, TypeError, ValueError, AttributeError):
        for title, feature in json.loads(file.schema_arrow.metadata[b"huggingface"])["info"]["features"].items():
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
                table.class_names[table.titles.index(title)] = dict(enumerate(map(str, feature["names"])))
    if len(table.class_names) == 1 and not table.titled("label"):
        [table.roles["label"]] = table.class_names
    return table


def _cells(chunk: Any) -> list[str]:
    """Convert an Arrow array to text. Equal cells of a dictionary-encoded array share one string, to save memory."""
    if not hasattr(chunk, "dictionary"):
        return [field_text(value) for value in chunk.to_pylist()]
    texts = _cells(chunk.dictionary)
    return ["" if at is None else texts[at] for at in chunk.indices.to_pylist()]


def _is_bytes(leaf: Any) -> bool:
    return "BYTE_ARRAY" in leaf.physical_type and leaf.logical_type.type == "NONE"


@contextmanager
def _opened(name: str, source: Path | bytes, for_text: bool = False) -> Iterator[Any]:
    require_extra("pyarrow", "parquet")
    import pyarrow
    from pyarrow.parquet import ParquetFile, read_metadata

    size = len(source) if isinstance(source, bytes) else source.stat().st_size
    stream = pyarrow.BufferReader(source) if isinstance(source, bytes) else open_for_jumps(source)
    try:
        metadata = read_metadata(stream)
        groups = [metadata.row_group(at).total_byte_size for at in range(metadata.num_row_groups)]
        if max(groups, default=0) > MAX_GROUP_BYTES or sum(groups) > max(SMALL_ARCHIVE_BYTES, MAX_RATIO * size):
            raise UserError(
                f"{name} is over the limit for Parquet: it may unpack to {MAX_RATIO} times its size, "
                f"and a row group to {MAX_GROUP_BYTES >> 30} GiB."
            )
        strings = [leaf.path for leaf in metadata.schema if for_text and leaf.logical_type.type == "STRING"]
        with ParquetFile(stream, metadata=metadata, read_dictionary=strings) as file:
            yield file
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        if getattr(error, "errno", None):
            raise
        raise UserError(f"{name} is cut short, damaged or not a Parquet file. Download or copy it again.") from None
    finally:
        stream.close()
