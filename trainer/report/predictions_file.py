"""`predictions.csv` holds a run's prediction for each scored image, so that runs can be compared image by image."""

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from longtail.common.errors import UserError
from longtail.common.files import write_atomically
from longtail.trainer.checkpoint.results_file import PREDICTIONS
from longtail.trainer.report.tables import to_csv

if TYPE_CHECKING:
    from longtail.trainer.evaluation.predictions import Predictions

HEADER = ["row", "source", "label_id", "label", "predicted_id", "predicted", "confidence"]


class ScoredAnswers(NamedTuple):
    """Each scored image's index in the split, its label, and whether it was predicted correctly, sorted by index."""

    rows: np.ndarray
    labels: np.ndarray
    is_right: np.ndarray


def write_predictions(run: Path, predictions: "Predictions", sources: Sequence[str]) -> None:
    names = predictions.metadata.classes
    columns = predictions.selection.rows, predictions.labels, predictions.predicted, predictions.confidence
    lines = (
        [row, sources[row], label, names[label], predicted, names[predicted], round(confidence, 6)]
        for row, label, predicted, confidence in zip(*(column.tolist() for column in columns), strict=True)
    )
    write_atomically(run / PREDICTIONS, to_csv(HEADER, lines))


def read_answers(run: Path, results: Mapping[str, Any]) -> ScoredAnswers | None:
    """Read a run's predictions and check them against its `results`. Return None if it has no such file."""
    if not (run / PREDICTIONS).is_file():
        return None
    support = [row["support"] for row in results["per_class"]]
    try:
        with (run / PREDICTIONS).open(newline="", encoding="utf-8") as file:
            lines = [[int(line[key]) for key in ("row", "label_id", "predicted_id")] for line in csv.DictReader(file)]
        rows, labels, predicted = np.array(sorted(lines), np.int64).reshape(results["images"], 3).T
        if np.bincount(labels.clip(max=len(support)), minlength=len(support)).tolist() != support:
            raise ValueError
    except (csv.Error, KeyError, OverflowError, TypeError, ValueError):
        raise UserError(
            f"{run / PREDICTIONS} is damaged. Delete it, and the command that trained the run writes it again."
        ) from None
    return ScoredAnswers(rows, labels, labels == predicted)
