"""The images that a `predict` command has yet to do. They wait on disk, so that memory does not grow with them."""

import os
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from rich.cells import cell_len

from longtail.common.files import digest
from longtail.common.terminal import printable
from longtail.trainer.inference.bulk.predict_sources import ImageRef

DIGEST_BYTES = 16


class ImageQueue:
    """In order. For a file of rows, each image comes once, with a record by which its rows are known to be current.

    Args:
        entries: The images.
        cell_of: A name as it is read back from that file. None if the rows are printed.
    """

    def __init__(self, entries: Iterable[ImageRef], cell_of: Callable[[str], str] | None) -> None:
        self._table = sqlite3.connect("")  # a temporary file, which goes with the process
        self._table.execute(
            "CREATE TABLE images (name BLOB, version TEXT, row INT, real_path BLOB UNIQUE, cell TEXT, record BLOB, "
            "done INT DEFAULT 0)"
        )
        self.widest_name = 0
        for entry in entries:
            about: tuple[object, ...] = (None, None, None)
            if cell_of:
                about = _about(entry, cell_of(entry.name))
            else:
                self.widest_name = max(self.widest_name, cell_len(printable(entry.name)))
            values = (os.fsencode(entry.name), entry.version, entry.row, *about)
            self._table.execute("INSERT OR IGNORE INTO images VALUES (?, ?, ?, ?, ?, ?, 0)", values)
        self._table.execute("CREATE INDEX by_cell ON images (cell)")
        self._table.execute("CREATE TABLE records (key BLOB PRIMARY KEY, record BLOB) WITHOUT ROWID")

    def __len__(self) -> int:
        return self._table.execute("SELECT COUNT(*) FROM images WHERE NOT done").fetchone()[0]

    def __iter__(self) -> Iterator[ImageRef]:
        for name, *rest in self._table.execute("SELECT name, version, row FROM images WHERE NOT done ORDER BY rowid"):
            yield ImageRef(os.fsdecode(name), *rest)

    def records(self) -> Iterator[bytes]:
        """Those of the same images as iterating gives."""
        return (record for (record,) in self._table.execute("SELECT record FROM images WHERE NOT done ORDER BY rowid"))

    def compare_with(self, records: Iterable[bytes]) -> None:
        """`records` are those that a file of rows has, the latest last."""
        self._table.execute("DELETE FROM records")
        self._table.executemany("REPLACE INTO records VALUES (?, ?)", ((own[:DIGEST_BYTES], own) for own in records))

    def tick_off(self, cell: str, path: Path | None) -> bytes | bool:
        """Mark as done the image whose rows have this `cell`, or that lies at `path`, if those rows are current.

        Returns:
            Its record if so. Otherwise whether the rows are of an image that is not in the queue.
        """
        query = "SELECT rowid, real_path, record, done FROM images WHERE cell = ? OR real_path = ?"
        images = self._table.execute(query, (cell, path and _real_path(path))).fetchall()
        for rowid, real_path, record, done in images:
            key = _key(cell, real_path)  # the rows may name it by another path than the queue does
            recorded = self._table.execute("SELECT record FROM records WHERE key = ?", (key,)).fetchone()
            if recorded == (key + record[DIGEST_BYTES:],) and not done:
                self._table.execute("UPDATE images SET done = 1 WHERE rowid = ?", (rowid,))
                return recorded[0]
        return not images

    def close(self) -> None:
        self._table.close()


def _about(entry: ImageRef, cell: str) -> tuple[bytes, str, bytes]:
    if entry.version is None:
        real_path, stamp = _real_path(entry.name), _stamp(Path(entry.name))
    else:  # two images of a set may have one name
        real_path, stamp = os.fsencode(f"{entry.name}\0{entry.version}"), bytes(DIGEST_BYTES)
    return real_path, cell, _key(cell, real_path) + stamp


def _real_path(file: Path | str) -> bytes:
    return os.fsencode(os.path.realpath(file))


def _key(cell: str, real_path: bytes) -> bytes:
    return digest([cell, real_path.hex()]).encode()


def _stamp(file: Path) -> bytes:
    """Changes with the file's content. A copy can keep the size and the time of modification, but not the ctime."""
    try:
        status = file.stat()
    except OSError:
        return bytes(DIGEST_BYTES)
    return digest([status.st_size, status.st_mtime_ns, status.st_ctime_ns]).encode()
