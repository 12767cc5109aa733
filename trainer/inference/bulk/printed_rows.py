"""Prints predictions as a table, CSV or JSON, each as soon as it is known."""

import json
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal

from rich.cells import cell_len

from longtail.common.terminal import printable, show
from longtail.trainer.inference.bulk.predict_sources import ImageList
from longtail.trainer.inference.predictor import Predictor
from longtail.trainer.report.tables import csv_line

WIDEST_COLUMN = 100  # A longer name overflows its column, without widening it for the other rows.
NO_BOX = "none"
Row = dict[str, Any]  # This has a value for each of the output's columns, in their order.
Write = Callable[[Sequence[Row]], None]
Style = Literal["table", "csv", "json"]


def cells(row: Row) -> list[object]:
    """Return a row's values, formatted for a CSV file."""
    flags = {True: "true", False: "false", None: ""}
    return [flags[value] if name == "unfamiliar" else value for name, value in row.items()]


def row_printer(
    style: Style, columns: Sequence[str], images: ImageList, predictor: Predictor
) -> AbstractContextManager[Write]:
    """Return a context that prints any header and footer, and yields a function that prints one image's rows."""
    if style == "csv":
        return _csv_printer(columns)
    if style == "json":
        return _json_printer()
    return _table_printer(max((cell_len(printable(image.name)) for image in images), default=0), columns, predictor)


@contextmanager
def _csv_printer(columns: Sequence[str]) -> Iterator[Write]:
    print(csv_line(columns), end="")
    yield lambda rows: print("".join(csv_line(cells(row)) for row in rows), end="", flush=True)


@contextmanager
def _json_printer() -> Iterator[Write]:
    opening = "[\n"

    def write(rows: Sequence[Row]) -> None:
        nonlocal opening
        objects = ",\n".join(json.dumps(row, indent=2) for row in rows)
        print(opening + textwrap.indent(objects, "  "), end="", flush=True)
        opening = ",\n"

    yield write
    print("[]" if opening == "[\n" else "\n]")


@contextmanager
def _table_printer(widest_path: int, columns: Sequence[str], predictor: Predictor) -> Iterator[Write]:
    has_rank = "rank" in columns
    labels = [label for label, _ in predictor.readout.answers()] if has_rank else predictor.classes
    widths = max(widest_path, len(columns[0])), max(cell_len(printable(name)) for name in (*labels, "label"))

    def line(path: str, label: str, probability: str, *remarks: str | None) -> None:
        names = (printable(name).replace("\n", "\\n") for name in (path, label))
        padded = (
            name + " " * (min(width, WIDEST_COLUMN) - cell_len(name)) for name, width in zip(names, widths, strict=True)
        )
        show("  ".join([*padded, probability.rjust(len("probability")), *filter(None, remarks)]))

    def write(rows: Sequence[Row]) -> None:
        for row in rows:
            flag = "unfamiliar" if row["unfamiliar"] else None
            if row.get("box") == NO_BOX:
                line(row[columns[0]], "", "", "no detection")
            else:
                line(row[columns[0]], row["label"], f"{row['probability']:.3f}", row.get("rank"), row.get("box"), flag)

    line(columns[0], "label", "probability", *(title for title in ("rank", "box") if title in columns))
    yield write
    show(f"Prior: {predictor.prior}")
