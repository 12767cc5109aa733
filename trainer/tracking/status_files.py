"""The small files that record a run's starts and progress. Reading them does not import torch."""

import json
from contextlib import suppress
from pathlib import Path

from longtail.common.errors import UserError
from longtail.common.files import write_atomically, write_json
from longtail.common.terminal import explain
from longtail.common.urls import without_secrets
from longtail.trainer.config.settings.base import Settings

METRICS = "metrics.jsonl"
POSITION = "position.json"
STARTS = "starts.jsonl"


def read_starts(run: Path) -> list[Settings]:
    """Return one record for each time the run was started or resumed, the earliest first."""
    return read_records(run / STARTS)


def add_start(run: Path, start: Settings) -> None:
    write_atomically(run / STARTS, "".join(json.dumps(record) + "\n" for record in [*read_starts(run), start]))


def read_position(run: Path) -> Settings:
    """Return the `stage`, `step`, `steps`, `seconds_left` and `error` that the run last recorded."""
    return next(iter(read_records(run / POSITION)), {})


def update_position(run: Path, **changes: object) -> None:
    write_json(run / POSITION, read_position(run) | changes)


def note_failure(run: Path, error: Exception) -> None:
    """Record why the run failed. Failing to write, as on a full disk, must not hide the original error."""
    message = explain(error) if isinstance(error, UserError | OSError) else without_secrets(repr(error))
    with suppress(OSError):
        # If the file is missing, a failed new run has emptied its folder, which must stay empty.
        if (run / POSITION).exists():
            update_position(run, error=message)


def read_records(file: Path) -> list[Settings]:
    """Return the objects in a JSON Lines file, or [] if it is missing or damaged."""
    with suppress(FileNotFoundError, ValueError):
        return [record for line in file.read_bytes().splitlines() if isinstance(record := json.loads(line), dict)]
    return []
