"""The small files in which a run says how it was started and how far it has come. Reading them needs no torch."""

import json
from contextlib import suppress
from pathlib import Path

from longtail.common.files import write_atomically
from longtail.trainer.config.settings.base import Settings

STARTS = "starts.jsonl"


def read_starts(run: Path) -> list[Settings]:
    """Return a record of each start of the run, the earliest first."""
    return read_records(run / STARTS)


def add_start(run: Path, start: Settings) -> None:
    write_atomically(run / STARTS, "".join(json.dumps(record) + "\n" for record in [*read_starts(run), start]))


def read_records(file: Path) -> list[Settings]:
    """Return the objects in a file of JSON lines. A missing or damaged file has none."""
    with suppress(FileNotFoundError, ValueError):
        return [record for line in file.read_bytes().splitlines() if isinstance(record := json.loads(line), dict)]
    return []
