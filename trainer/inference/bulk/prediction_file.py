"""`predict --out`: a CSV file with current rows for each image once, which the same command continues."""

import csv
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

from longtail.common.errors import UserError
from longtail.common.files import atomic_writer, locked, read_json, write_json
from longtail.common.terminal import say
from longtail.common.text import counted
from longtail.common.urls import is_url
from longtail.trainer.inference.bulk.image_queue import DIGEST_BYTES, ImageQueue
from longtail.trainer.inference.predictor import Prediction
from longtail.trainer.report.tables import csv_line

ABOUT_VERSION = 1
LONGEST_ROW = 1 << 16
RECORD_BYTES = 2 * DIGEST_BYTES
OF_A_SET = "kind_of_source"  # a setting, there if the rows are of a set's images


def csv_rows(predictions: Sequence[Prediction], for_spreadsheets: bool = True) -> str:
    flags = {True: "true", False: "false", None: ""}
    rows = (row._asdict() | {"unfamiliar": flags[row.unfamiliar]} for row in predictions)
    return "".join(csv_line(list(row.values()), for_spreadsheets) for row in rows)


class PredictionFile:
    """The CSV file, and two hidden files beside it.

    `.NAME.json` has the `settings` that made the rows, and the `folder` that relative paths start from. `.NAME.stamps`
    has a record of each image, such as its file's size and times, by which a row is known to be out of date.
    """

    _stamps: IO[bytes]
    _rows: IO[bytes]

    def __init__(
        self, path: Path, columns: Sequence[str], settings: dict[str, Any], folder: Path, for_spreadsheets: bool
    ) -> None:
        """`folder` holds unless the file is begun already."""
        self.path, self._settings, self._for_spreadsheets = path, settings, for_spreadsheets
        self._about, self._stamps_file = (path.with_name(f".{path.name}.{kind}") for kind in ("json", "stamps"))
        self._columns, self._header = columns, csv_line(columns).encode()
        self.folder = Path(self._checked_about()["folder"]) if self.is_begun() else folder

    def is_begun(self) -> bool:
        return self.path.exists() and self.path.stat().st_size > 0

    def cell_of(self, name: str) -> str:
        """`name` as it is read back from a row. Escaping can give two names the same cell."""
        return next(csv.reader([csv_line([name], self._for_spreadsheets)]))[0]

    @contextmanager
    def continued(self, queue: ImageQueue) -> Iterator[None]:
        """Mark the queued images that have current rows as done, and get ready to `write` those of the others."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._locked():
            if self.is_begun():
                self._checked_about()
                self._keep_current_rows(queue)
            else:
                self._stamps.truncate(0)
                write_json(self._about, {"version": ABOUT_VERSION, "folder": str(self.folder), **self._settings})
                self.path.write_bytes(self._header)
            with self.path.open("ab") as self._rows:
                yield
                self.sync()

    def write(self, predictions: Sequence[Prediction], record: bytes) -> None:
        self._stamps.write(record)
        self._stamps.flush()
        self._rows.write(csv_rows(predictions, self._for_spreadsheets).encode())
        self._rows.flush()

    def sync(self) -> None:
        for file in (self._stamps, self._rows):
            file.flush()
            os.fsync(file.fileno())

    def tick_off(self, queue: ImageQueue) -> None:
        """Only mark as done what has current rows. Another process may be holding the file."""
        if self.is_begun() and self._stamps_file.exists():
            with self._stamps_file.open("rb") as stamps:
                for _ in self._compared(queue, stamps):
                    pass

    def take_rows_of(self, part: "PredictionFile", queue: ImageQueue) -> None:
        """Add the part's current rows, and delete it unless it has rows of images that are not in the queue."""
        if part.folder != self.folder and OF_A_SET not in self._settings:
            raise UserError(f"{part.path} was begun in {part.folder}, and the others in {self.folder}. Delete it.")
        has_others = False
        with part._locked():
            for rows, record in part._compared(queue, part._stamps):
                if isinstance(record, bytes):
                    self._stamps.write(record)
                    self._rows.write(rows)
                has_others |= record is True
            self.sync()
            for file in () if has_others else (part.path, part._about, part._stamps_file):
                file.unlink()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        # Closing any handle of a file gives up the lock on it, so one handle does all the reading and writing.
        busy = f"Another `longtail predict` is writing {self.path}."
        with locked(self._stamps_file, busy), self._stamps_file.open("a+b") as self._stamps:
            self._stamps.truncate(self._stamps.seek(0, os.SEEK_END) // RECORD_BYTES * RECORD_BYTES)
            yield

    def _keep_current_rows(self, queue: ImageQueue) -> None:
        """Remove the rows that are out of date or repeated, and what a kill left of a further image's."""
        is_kept, length = bytearray(), len(self._header)
        for rows, stays in self._compared(queue, self._stamps):
            is_kept.append(bool(stays))
            length += len(rows)
        if all(is_kept):
            os.truncate(self.path, length)
            return
        say(f"Removing from {self.path} the rows of {counted(is_kept.count(0), 'file')} that may have changed since.")
        with atomic_writer(self.path.resolve()) as file:
            shutil.copymode(self.path, file.name)
            file.write(self._header)
            file.writelines(rows for (_, rows), kept in zip(self._images(), is_kept, strict=True) if kept)

    def _compared(self, queue: ImageQueue, stamps: IO[bytes]) -> Iterator[tuple[bytes, bytes | bool]]:
        """The text of each image's rows, and what `ImageQueue.tick_off` makes of them."""
        stamps.seek(0)
        queue.compare_with(iter(partial(stamps.read, RECORD_BYTES), b""))
        has_folder = self.folder.is_dir()
        for cell, rows in self._images():
            path = None
            if OF_A_SET not in self._settings and not is_url(cell):
                if not has_folder and not Path(cell).is_absolute():
                    raise UserError(
                        f"{self.path} has paths relative to {self.folder}, which is gone. Give a new --out."
                    )
                has_apostrophe = cell.startswith("'") and self.cell_of(cell[1:]) == cell  # as for a spreadsheet
                path = self.folder / (cell[1:] if has_apostrophe else cell)
            yield rows, queue.tick_off(cell, path)

    def _images(self) -> Iterator[tuple[str, bytes]]:
        """The path and the text of each image whose rows are whole."""
        with self.path.open("rb") as file:
            if file.readline(LONGEST_ROW) != self._header:
                raise self._edited()
            paths: list[str] = []
            rows = b""
            while row := self._next_row(file):
                try:
                    cells = next(csv.reader([row.decode()]))
                except (csv.Error, UnicodeDecodeError):
                    raise self._edited() from None
                paths, rows = [*paths, *cells[:1]], rows + row
                if len(cells) != len(self._columns) or paths[0] != cells[0] or "\0" in cells[0]:
                    raise self._edited()
                if len(paths) == self._settings["top_k"]:
                    yield paths[0], rows
                    paths, rows = [], b""

    def _next_row(self, file: IO[bytes]) -> bytes | None:
        """None at the end, which may come within a row."""
        row = b""
        while not row.endswith(b"\n") or row.count(b'"') % 2:  # a quoted name can hold a line break
            if not (line := file.readline(LONGEST_ROW)):
                return None
            if len(row := row + line) > LONGEST_ROW:
                raise self._edited()
        return row

    def _checked_about(self) -> dict[str, Any]:
        about = read_json(self._about) if self._about.exists() else None
        if not isinstance(about, dict) or about.get("version") != ABOUT_VERSION or "folder" not in about:
            raise not_ours(self.path)
        for name in {**self._settings, **about}:
            if name not in ("version", "folder") and about.get(name) != self._settings.get(name):
                other = "top-k" if name == "top_k" else name.replace("_", " ")
                raise UserError(f"{self.path} was begun with another {other}. Give a new file as --out.")
        return about

    def _edited(self) -> UserError:
        return UserError(f"{self.path} has been edited, so it cannot be continued. Give a new file as --out.")


def not_ours(path: Path) -> UserError:
    return UserError(f"{path} exists, and is not one that `predict --out` began. Give a new file as --out.")
