"""The files that `predict` has yet to do, kept on disk so that memory does not grow with their number."""

import codecs
import os
import sqlite3
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from rich.cells import cell_len

from longtail.common.errors import UserError
from longtail.common.terminal import printable
from longtail.trainer.result.inputs import Input, image_files

LONGEST_LINE = 1 << 14  # bytes; four times the longest path that Linux opens


class FileQueue:
    """Files in the order given. With a `key`, each is there once and can be marked as done by its name's key."""

    def __init__(self, files: Iterable[Path], key: Callable[[str], str] | None = None) -> None:
        self._table = sqlite3.connect("")  # a temporary file, which goes with the process
        self._table.execute("CREATE TABLE files (name BLOB, place BLOB UNIQUE, key TEXT)")
        self.widest_name = 0

        def rows() -> Iterator[tuple[bytes, bytes | None, str | None]]:
            for file in files:
                name = str(file)
                self.widest_name = max(self.widest_name, cell_len(printable(name)))
                yield os.fsencode(name), os.fsencode(file.absolute()) if key else None, key(name) if key else None

        self._table.executemany("INSERT OR IGNORE INTO files VALUES (?, ?, ?)", rows())
        self._table.execute("CREATE INDEX by_key ON files (key)")

    def __len__(self) -> int:
        return self._table.execute("SELECT COUNT(*) FROM files").fetchone()[0]

    def __iter__(self) -> Iterator[Input]:
        for (name,) in self._table.execute("SELECT name FROM files ORDER BY rowid"):
            yield Input(os.fsdecode(name), os.fsdecode(name))

    def mark_done(self, keys: Iterable[str]) -> None:
        """One file for each key. Two names can have the same."""
        one_file = "SELECT MIN(rowid) FROM files WHERE key = ?"
        self._table.executemany(f"DELETE FROM files WHERE rowid = ({one_file})", ((key,) for key in keys))

    def close(self) -> None:
        self._table.close()


def listed_files(listing: Path) -> Iterator[Path]:
    """The images that a file, or standard input for `-`, names one to a line. A missing one is passed on as it is."""
    is_empty = True
    with nullcontext(sys.stdin.buffer) if str(listing) == "-" else listing.open("rb") as file:
        for number, line in enumerate(iter(partial(file.readline, LONGEST_LINE), b""), start=1):
            if b"\0" in line or len(line) == LONGEST_LINE:
                raise UserError(f"{listing}, line {number}, is no path. Save the list as UTF-8, one path to a line.")
            name = os.fsdecode(line.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n"))
            if name.strip():
                is_empty = False
                path = Path(name if os.path.lexists(name) else name.strip().strip('"'))
                yield from image_files(path) if os.path.isdir(path) else [path]  # noqa: PTH112 (Path's can raise)
    if is_empty:
        raise UserError(f"{listing} names no images.")
