"""Thumbnails of a run's mistakes, kept in its folder so that a report can be written without the set."""

import base64
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageOps
from pydantic import BaseModel, NonNegativeInt

from longtail.common.files import write_json
from longtail.data_prep.dataset.shard_set import Split
from longtail.trainer.checkpoint.migrations import migrated_examples
from longtail.trainer.config.settings.base import Settings
from longtail.trainer.evaluation.intervals import wilson_interval

if TYPE_CHECKING:
    from longtail.trainer.evaluation.predictions import Predictions

EXAMPLES = "examples.json"
WORST_CLASSES = 12
PICTURES_PER_ROW = 4
THUMBNAIL_SIDE = 96


class Picture(BaseModel):
    predicted: NonNegativeInt
    jpeg: str  # in base64
    source: str


class Mistakes(BaseModel):
    """The mistakes on one class, or those that take it for one other."""

    label: NonNegativeInt
    predicted: NonNegativeInt = 0
    images: int = 0
    pictures: list[Picture]


class Examples(BaseModel):
    worst: list[Mistakes]
    confusions: list[Mistakes]
    set_folder: str | None = None  # where `suggest` looks for examples of each class


def read_examples(run: Path, classes: int) -> Examples | None:
    """None if the file is gone or damaged: a report is of use without it."""
    try:
        examples = Examples.model_validate(migrated_examples(json.loads((run / EXAMPLES).read_bytes())))
    except (FileNotFoundError, LookupError, TypeError, ValueError, RecursionError):
        return None
    rows = [*examples.worst, *examples.confusions]
    ids = [max(row.label, row.predicted, *(picture.predicted for picture in row.pictures)) for row in rows]
    return examples if max(ids, default=0) < classes else None


def write_examples(
    folder: Path, predictions: "Predictions", confusions: list[Settings], images: Split, sources: Sequence[str]
) -> None:
    def picture(at: int) -> Picture:
        row = int(predictions.selection.rows[at])
        source = sources[row].encode(errors="backslashreplace").decode()
        return Picture(predicted=int(predicted[at]), source=source, jpeg=thumbnail(images.pixels(row)))

    def surest(chosen: np.ndarray, **about: int) -> Mistakes:
        wrong = np.flatnonzero(chosen & ~predictions.is_right)
        shown = wrong[np.argsort(-predictions.confidence[wrong], kind="stable")[:PICTURES_PER_ROW]]
        return Mistakes(**about, pictures=list(map(picture, shown)))

    labels, predicted = predictions.labels, predictions.predicted
    support, correct = predictions.support_and_correct()
    # By the interval's upper end, so that 0 of 1 does not rank below 2 of 50.
    worst = sorted(
        np.flatnonzero(correct < support).tolist(),
        key=lambda label: wilson_interval(100 * correct[label] / support[label], support[label])[1],
    )
    examples = Examples(
        worst=[surest(labels == label, label=label) for label in worst[:WORST_CLASSES]],
        confusions=[
            surest((labels == pair["label"]) & (predicted == pair["predicted"]), **pair) for pair in confusions
        ],
        set_folder=str(images.folder.absolute()),
    )
    write_json(folder / EXAMPLES, examples.model_dump(exclude_unset=True))


def thumbnail(pixels: np.ndarray) -> str:
    """The whole image as a small square JPEG, in base64."""
    file = io.BytesIO()
    square = ImageOps.pad(Image.fromarray(pixels), (THUMBNAIL_SIDE, THUMBNAIL_SIDE), color="white")
    square.save(file, "JPEG", quality=80)
    return base64.b64encode(file.getvalue()).decode()
