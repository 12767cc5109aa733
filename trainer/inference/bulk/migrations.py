"""Resuming a `predict --out` file that release 0.3 started, by converting its rows to chunk files.

That release appended rows to CSV files: the output itself (or `rows.csv` for Parquet output), and `I-of-N.csv` for each
`--part`. Next to each CSV file, `.NAME.json` holds the settings, and `.NAME.stamps` holds a 32-byte record for each
finished image. The conversion runs only once, and loads all those records into memory.
"""

import csv
import glob
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import duckdb

from longtail.common.errors import UserError
from longtail.common.files import digest, file_sha256, locked, read_json
from longtail.common.prefetch import batched
from longtail.common.text import is_formula
from longtail.common.urls import is_url
from longtail.trainer.inference.bulk.chunks import chunk_writer
from longtail.trainer.inference.bulk.predict_sources import ImageList, ImageRef, identify
from longtail.trainer.report.tables import csv_line

VERSION = 4
RECORD_BYTES = 32
OUTDATED = "outdated"  # A version stamp that matches no image, so an image stored with it is predicted again.


def checked_about(about: Any, out: Path) -> dict[str, Any]:
    if not isinstance(about, dict) or about.get("version") != VERSION:
        raise UserError(f"{out} was begun by a newer release of longtail. Upgrade, or give a new file as --out.")
    return about


def old_files(out: Path, work: Path) -> list[Path]:
    """Return release 0.3's CSV files for this output: the merged file first, then the `--part` files in image order."""
    names = filter(None, (re.fullmatch(r"(\d+)-of-([1-9]\d*)\.csv", file.name) for file in work.glob("*-of-*.csv")))
    shards = [work / name[0] for name in sorted(names, key=lambda name: int(name[1]) / int(name[2]))]
    files = [out, work / "rows.csv", *shards]
    return [file for file in files if _beside(file, "json").exists() and file.exists() and file.stat().st_size]


def old_settings(file: Path, current: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that an old file was predicted with. It did not record the precision, so use `current`'s."""
    about = read_json(_beside(file, "json"))
    settings = {name: value for name, value in about.items() if name not in ("version", "folder")}
    return settings | {"precision": current["precision"]}


def convert(files: list[Path], out: Path, work: Path, columns: Sequence[str], images: ImageList) -> dict[str, Any]:
    """Convert the old CSV `files` into chunk files, and return the entries to add to `about.json`."""
    is_csv = out.suffix.lower() == ".csv"
    about = read_json(_beside(files[0], "json"))
    remote: dict[str, ImageRef | None] = {}
    for _, image in images.numbered():
        if image.version is not None:
            cell = next(csv.reader([csv_line([image.name], for_spreadsheets=is_csv)]))[0]
            # None marks a name that two different images share.
            remote[cell] = None if remote.get(cell, image) != image else image
    position = 0
    # Do not escape the cells for spreadsheets again. The old files already did so where it was needed.
    with chunk_writer(work, round_number=0, for_spreadsheets=False) as write:
        for file in files:
            folder = Path(read_json(_beside(file, "json"))["folder"])
            records = _read_records(file)
            for rows in _rows_by_image(file, columns, about["top_k"]):
                cell = rows[0][0]
                if images.source.is_set or is_url(cell):
                    key, stamp = _identify_remote(cell, remote.get(cell), records, position)
                else:
                    is_escaped = is_csv and cell.startswith("'") and is_formula(cell[1:])
                    key, stamp = _identify_local(cell, folder / (cell[1:] if is_escaped else cell), records)
                write(position, key, stamp, rows)
                position += 1
    if out in files or (not is_csv and _is_our_parquet(out)):
        return {"folder": about["folder"], "joins": 1, "checksums": [file_sha256(out)]}
    return {"folder": about["folder"]}


def delete(files: list[Path], keep: Path) -> None:
    for file in files:
        _beside(file, "json").unlink()
        _beside(file, "stamps").unlink(missing_ok=True)
        if file != keep:
            file.unlink()


def _beside(file: Path, suffix: str) -> Path:
    return file.with_name(f".{file.name}.{suffix}")


def _read_records(file: Path) -> set[bytes]:
    stamps = _beside(file, "stamps")
    with locked(stamps, f"Another `longtail predict` is writing {file}."), stamps.open("rb") as records:
        return set(iter(partial(records.read, RECORD_BYTES), b""))


def _rows_by_image(file: Path, columns: Sequence[str], top_k: int) -> Iterator[list[list[str]]]:
    """Yield each image's rows. Skip the last image if a kill left only some of its rows."""
    edited = UserError(f"{file} has been edited, so it cannot be continued. Give a new file as --out.")
    rows = csv.reader(_whole_records(file))
    try:
        if next(rows, None) != list(columns):
            raise edited
        for image in batched(rows, top_k):
            if any(len(row) != len(columns) or row[0] != image[0][0] or "\0" in row[0] for row in image):
                raise edited
            if len(image) == top_k:
                yield image
    except (csv.Error, UnicodeDecodeError):
        raise edited from None


def _whole_records(file: Path) -> Iterator[str]:
    record, quotes = [], 0
    with file.open("rb") as lines:
        for line in lines:
            record.append(line)
            quotes += line.count(b'"')
            # With an odd number of quotes, the line break is inside a quoted name.
            if line.endswith(b"\n") and quotes % 2 == 0:
                yield b"".join(record).decode()
                record.clear()


def _identify_local(cell: str, path: Path, records: set[bytes]) -> tuple[str, str]:
    key, stamp = identify(ImageRef(str(path)))
    record = digest([cell, os.fsencode(os.path.realpath(path)).hex()]) + stamp
    return key, stamp if record.encode() in records else OUTDATED


def _identify_remote(cell: str, image: ImageRef | None, records: set[bytes], position: int) -> tuple[str, str]:
    if image:
        record = digest([cell, os.fsencode(f"{image.name}\0{image.version}").hex()]).encode()
        if record.ljust(RECORD_BYTES, b"\0") in records:
            return identify(image)
    return digest([cell, position]), OUTDATED


def _is_our_parquet(out: Path) -> bool:
    """Return whether `out` has the mark that release 0.3 put in the metadata of its Parquet files."""
    with suppress(duckdb.Error), duckdb.connect() as database:
        keys = database.execute("SELECT key FROM parquet_kv_metadata(?)", [glob.escape(str(out.absolute()))])
        return (b"longtail",) in keys.fetchall()
    return False
