"""The files behind one `predict --out`: the whole, the parts that are yet to be joined, and Parquet."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from longtail.common.errors import UserError, require_extra
from longtail.common.files import atomic_writer
from longtail.common.work_shard import WorkShard
from longtail.trainer.inference.bulk.image_queue import ImageQueue
from longtail.trainer.inference.bulk.prediction_file import PredictionFile, not_ours

PART_NAME = re.compile(r"(\d+)-of-([1-9]\d*)\.csv")
PARQUET_MARK = b"longtail"  # in the metadata of a file that may be written again
ROW_GROUP_BYTES = 16 << 20  # of CSV


def check_out(path: Path) -> None:
    if path.suffix.lower() not in (".csv", ".parquet"):
        raise UserError("--out must be a file whose name ends in .csv or .parquet. For JSON, use --json > FILE.")
    if path.suffix.lower() == ".parquet":
        require_extra("pyarrow", "parquet")


class PredictionOutput:
    """Parquet cannot be added to, so its rows gather in `.NAME.rows/rows.csv`. Parts write into that folder too."""

    def __init__(self, path: Path, columns: Sequence[str], settings: dict[str, Any]) -> None:
        self.path, self._columns, self._settings = path, columns, settings
        self._is_parquet, self._work = path.suffix.lower() == ".parquet", path.with_name(f".{path.name}.rows")
        if self._is_parquet and path.exists() and not _has_mark(path):
            raise not_ours(path)
        try:
            parts = self._parts(Path.cwd())
            rows = self._work / "rows.csv" if self._is_parquet else path
            self.whole = self._file(rows, parts[0].folder if parts else Path.cwd())
        except UserError as error:
            if str(self._work) not in str(error):
                raise
            raise UserError(f"{error} Or, to begin {path} anew, delete the folder {self._work}.") from None
        if self._is_parquet and path.exists() and not self.whole.is_begun():
            raise UserError(f"{path} cannot be continued, since {self._work} is gone. Give a new file as --out.")

    def name_of(self, file: str) -> str:
        """A relative path would mean another file, if the rows were begun in another folder."""
        return file if self.whole.folder == Path.cwd() else str(Path(file).absolute())

    def part(self, share: WorkShard) -> PredictionFile:
        return self._file(self._work / f"{share.number}-of-{share.count}.csv", self.whole.folder)

    def join_parts(self, queue: ImageQueue) -> None:
        """Within `whole.continued`."""
        for part in self._parts(self.whole.folder):
            self.whole.take_rows_of(part, queue)
        with suppress(OSError):  # unless it is empty
            self._work.rmdir()

    def finish(self) -> None:
        """Within `whole.continued`."""
        if not self._is_parquet:
            return
        import pyarrow as pa
        from pyarrow import csv, parquet

        self.whole.sync()
        kinds = {"probability": pa.float64(), "unfamiliar": pa.bool_()}
        schema = pa.schema([(name, kinds.get(name, pa.string())) for name in self._columns], {PARQUET_MARK: b"predict"})
        options = (
            csv.ReadOptions(block_size=ROW_GROUP_BYTES),
            csv.ParseOptions(newlines_in_values=True),
            csv.ConvertOptions(column_types=schema),
        )
        with (
            self.whole.path.open("rb") as rows,
            atomic_writer(self.path) as file,
            parquet.ParquetWriter(file, schema) as writer,
        ):
            for batch in csv.open_csv(rows, *options):
                writer.write_batch(batch)

    def _parts(self, folder: Path) -> list[PredictionFile]:
        """Those that are begun, in the order of their images."""
        names = filter(None, (PART_NAME.fullmatch(file.name) for file in self._work.glob("*.csv")))
        ordered = sorted(names, key=lambda name: int(name[1]) / int(name[2]))
        return [part for name in ordered if (part := self._file(self._work / name[0], folder)).is_begun()]

    def _file(self, path: Path, folder: Path) -> PredictionFile:
        return PredictionFile(path, self._columns, self._settings, folder, for_spreadsheets=not self._is_parquet)


def _has_mark(path: Path) -> bool:
    from pyarrow import parquet

    with suppress(ValueError), path.open("rb") as file:
        return PARQUET_MARK in (parquet.read_schema(file).metadata or {})
    return False
