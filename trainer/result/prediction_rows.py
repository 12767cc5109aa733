"""Predictions as a table, CSV or JSON, written as they are made, and a CSV file that can be continued."""

import csv
import json
import os
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from rich.cells import cell_len

from longtail.common.errors import UserError
from longtail.common.files import locked, read_json, write_json
from longtail.common.terminal import printable, show
from longtail.trainer.report.tables import csv_line
from longtail.trainer.result.predictor import Prediction

HEADER = ("path", "label", "probability", "prior", "unfamiliar")
ABOUT_VERSION = 1
LONGEST_ROW = 1 << 16
WIDEST_COLUMN = 100  # a longer name pushes the rest of its own row to the right
Write = Callable[[Sequence[Prediction]], None]


def csv_rows(predictions: Sequence[Prediction]) -> str:
    flags = {True: "true", False: "false", None: ""}
    return "".join(csv_line([*prediction, flags[prediction.unfamiliar]]) for prediction in predictions)


def csv_cell(name: str) -> str:
    """`name` as it is read back from a row."""
    return next(csv.reader([csv_line([name])]))[0]


@contextmanager
def printed_csv() -> Iterator[Write]:
    print(csv_line(HEADER), end="")
    yield lambda predictions: print(csv_rows(predictions), end="", flush=True)


@contextmanager
def printed_json() -> Iterator[Write]:
    opening = "[\n"

    def write(predictions: Sequence[Prediction]) -> None:
        nonlocal opening
        objects = ",\n".join(json.dumps(prediction._asdict(), indent=2) for prediction in predictions)
        print(opening + textwrap.indent(objects, "  "), end="", flush=True)
        opening = ",\n"

    yield write
    print("[]" if opening == "[\n" else "\n]")


@contextmanager
def printed_table(widest_path: int, classes: Sequence[str], prior: str) -> Iterator[Write]:
    widths = max(widest_path, len("path")), max(cell_len(printable(name)) for name in (*classes, "label"))

    def line(path: str, label: str, probability: str, remark: str = "") -> None:
        names = (printable(name).replace("\n", "\\n") for name in (path, label))
        padded = (
            name + " " * (min(width, WIDEST_COLUMN) - cell_len(name)) for name, width in zip(names, widths, strict=True)
        )
        show("  ".join([*padded, probability.rjust(len("probability")), remark]).rstrip())

    def write(predictions: Sequence[Prediction]) -> None:
        for row in predictions:
            line(row.path, row.label, f"{row.probability:.3f}", "unfamiliar" if row.unfamiliar else "")

    line(*HEADER[:3])
    yield write
    show(f"Prior: {prior}")


class ContinuedCsv:
    """A CSV file of predictions. A hidden file beside it says what made them, so that only their like is added."""

    def __init__(self, path: Path, file: IO[bytes], settings: dict[str, Any]) -> None:
        self.path, self._file, self._settings = path, file, settings
        self._about = path.with_name(f".{path.name}.json")

    def done(self) -> Iterator[str]:
        """The path in each image's rows. What a kill left of a further image's rows is cut off."""
        file, header = self._file, csv_line(HEADER).encode()
        if not file.seek(0, os.SEEK_END):
            write_json(self._about, {"version": ABOUT_VERSION, "folder": str(Path.cwd()), **self._settings})
            self._append(header)
            return
        first_folder = self._checked_about()["folder"]
        file.seek(0)
        if file.readline(LONGEST_ROW) != header:
            raise self._changed()
        whole_until, paths = file.tell(), []
        while row := self._next_row():
            paths.append(row[0])
            if len(row) != len(HEADER) or paths[0] != row[0]:
                raise self._changed()
            if not Path(row[0]).is_absolute() and first_folder != str(Path.cwd()):
                raise UserError(f"{self.path} has paths relative to {first_folder}. Continue it from there.")
            if len(paths) == self._settings["top_k"]:
                yield row[0]
                whole_until, paths = file.tell(), []
        file.truncate(whole_until)

    def write(self, predictions: Sequence[Prediction]) -> None:
        self._append(csv_rows(predictions).encode())

    def _append(self, content: bytes) -> None:
        self._file.write(content)
        self._file.flush()

    def _next_row(self) -> list[str] | None:
        """None at the end, which may come within a row."""
        text = b""
        while not text.endswith(b"\n") or text.count(b'"') % 2:  # a quoted name can hold a line break
            if not (line := self._file.readline(LONGEST_ROW)):
                return None
            if len(text := text + line) > LONGEST_ROW:
                raise self._changed()
        try:
            return next(csv.reader([text.decode()])) or [""]
        except (csv.Error, UnicodeDecodeError):
            raise self._changed() from None

    def _checked_about(self) -> dict[str, Any]:
        about = read_json(self._about) if self._about.exists() else None
        if not isinstance(about, dict) or about.get("version") != ABOUT_VERSION or "folder" not in about:
            raise UserError(f"{self.path} exists, and is not one that `predict --out` began. Give a new file as --out.")
        if other := next((name for name, value in self._settings.items() if about.get(name) != value), None):
            raise UserError(f"{self.path} was begun with another {other.replace('_', '-')}. Give a new file as --out.")
        return about

    def _changed(self) -> UserError:
        return UserError(f"{self.path} has been edited, so it cannot be continued. Give a new file as --out.")


@contextmanager
def continued_csv(path: Path, **settings: Any) -> Iterator[ContinuedCsv]:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Closing any handle of a file gives up the lock on it, so one handle does all the reading and writing.
    with locked(path, f"Another `longtail predict` is writing {path}."), path.open("a+b") as file:
        yield ContinuedCsv(path, file, settings)
        os.fsync(file.fileno())
