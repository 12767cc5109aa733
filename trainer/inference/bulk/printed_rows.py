"""Prints predictions as a table, CSV or JSON, each as soon as it is known."""

import json
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Literal

from rich.cells import cell_len

from longtail.common.terminal import printable, show
from longtail.trainer.inference.bulk.predict_sources import ImageList
from longtail.trainer.inference.predictor import Prediction, Predictor
from longtail.trainer.report.tables import csv_line

WIDEST_COLUMN = 100  # A longer name shifts the rest of its own row to the right.
Write = Callable[[Sequence[Prediction]], None]
Style = Literal["table", "csv", "json"]


def cells(prediction: Prediction) -> list[object]:
    """Return a prediction's values as a CSV row has them."""
    flags = {True: "true", False: "false", None: ""}
    return list((prediction._asdict() | {"unfamiliar": flags[prediction.unfamiliar]}).values())


def row_printer(style: Style, images: ImageList, predictor: Predictor) -> AbstractContextManager[Write]:
    """Return a context that prints any header and footer, and yields a function that prints one image's rows."""
    if style == "csv":
        return _csv_printer(predictor.columns)
    if style == "json":
        return _json_printer()
    return _table_printer(max((cell_len(printable(image.name)) for image in images), default=0), predictor)


@contextmanager
def _csv_printer(columns: Sequence[str]) -> Iterator[Write]:
    print(csv_line(columns), end="")
    yield lambda predictions: print("".join(csv_line(cells(row)) for row in predictions), end="", flush=True)


@contextmanager
def _json_printer() -> Iterator[Write]:
    opening = "[\n"

    def write(predictions: Sequence[Prediction]) -> None:
        nonlocal opening
        objects = ",\n".join(json.dumps(prediction._asdict(), indent=2) for prediction in predictions)
        print(opening + textwrap.indent(objects, "  "), end="", flush=True)
        opening = ",\n"

    yield write
    print("[]" if opening == "[\n" else "\n]")


@contextmanager
def _table_printer(widest_path: int, predictor: Predictor) -> Iterator[Write]:
    has_rank = "rank" in predictor.columns
    labels = [label for label, _ in predictor.readout.answers()] if has_rank else predictor.classes
    widths = max(widest_path, len("path")), max(cell_len(printable(name)) for name in (*labels, "label"))

    def line(path: str, label: str, probability: str, *remarks: str | None) -> None:
        names = (printable(name).replace("\n", "\\n") for name in (path, label))
        padded = (
            name + " " * (min(width, WIDEST_COLUMN) - cell_len(name)) for name, width in zip(names, widths, strict=True)
        )
        show("  ".join([*padded, probability.rjust(len("probability")), *filter(None, remarks)]))

    def write(predictions: Sequence[Prediction]) -> None:
        for row in predictions:
            line(row.path, row.label, f"{row.probability:.3f}", row.rank, "unfamiliar" if row.unfamiliar else None)

    line("path", "label", "probability", "rank" if has_rank else None)
    yield write
    show(f"Prior: {predictor.prior}")
