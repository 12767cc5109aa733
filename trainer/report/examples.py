"""`examples.json` holds thumbnails of a run's mistakes, so that its report can be rebuilt without the data set."""

import base64
import io
import json
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageOps
from pydantic import BaseModel, NonNegativeInt

from longtail.common.files import write_json
from longtail.data_prep.dataset.shard_set import Split
from longtail.data_prep.storage.cache_dir import ORIGIN, CacheDir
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
    """One misclassified image. `predicted` is a class id, and `jpeg` is the thumbnail in base64."""

    predicted: NonNegativeInt
    jpeg: str
    source: str


class Mistakes(BaseModel):
    """Misclassified images of the class `label`. For a pair of confused classes, all were predicted as `predicted`."""

    label: NonNegativeInt
    predicted: NonNegativeInt = 0
    images: int = 0
    pictures: list[Picture]


class Examples(BaseModel):
    """The contents of `examples.json`. `set_folder` is where the run read its data, which may be a cached copy."""

    worst: list[Mistakes]
    confusions: list[Mistakes]
    set_folder: str | None = None
    set_name: str | None = None


def read_examples(run: Path, classes: int) -> Examples | None:
    """Read `examples.json`. Return None if it is missing, damaged or from another model, as a report can do without."""
    if not (examples := _parsed_examples(run)):
        return None
    rows = [*examples.worst, *examples.confusions]
    ids = [max(row.label, row.predicted, *(picture.predicted for picture in row.pictures)) for row in rows]
    return examples if max(ids, default=0) < classes else None


def set_name(run: Path, fingerprint: str) -> str:
    """Return a readable name for the run's data set: its name if the run recorded one, plus its fingerprint."""
    examples = _parsed_examples(run)
    name = examples and (examples.set_name or _last_part(examples.set_folder or ""))
    return f"set {name} ({fingerprint})" if name else f"set {fingerprint}"


def _last_part(location: Path | str) -> str:
    return PurePath(location).name


def _parsed_examples(run: Path) -> Examples | None:
    try:
        return Examples.model_validate(migrated_examples(json.loads((run / EXAMPLES).read_bytes())))
    except (FileNotFoundError, LookupError, TypeError, ValueError, RecursionError):
        return None


def write_examples(
    folder: Path, predictions: "Predictions", confusions: list[Settings], images: Split, sources: Sequence[str]
) -> None:
    """Save the most confident mistakes of the worst classes, and of each of the `confusions`."""

    def picture(at: int) -> Picture:
        row = int(predictions.selection.rows[at])
        source = sources[row].encode(errors="backslashreplace").decode()
        return Picture(predicted=int(predicted[at]), source=source, jpeg=thumbnail(images.pixels(row)))

    def most_confident(chosen: np.ndarray, **about: int) -> Mistakes:
        wrong = np.flatnonzero(chosen & ~predictions.is_right)
        shown = wrong[np.argsort(-predictions.confidence[wrong], kind="stable")[:PICTURES_PER_ROW]]
        return Mistakes(**about, pictures=list(map(picture, shown)))

    labels, predicted = predictions.labels, predictions.predicted
    support, correct = predictions.support_and_correct()
    # Rank classes by the upper end of their accuracy's confidence interval, so that 0 correct out of 1 does not look
    # worse than 2 out of 50.
    worst = sorted(
        np.flatnonzero(correct < support).tolist(),
        key=lambda label: wilson_interval(100 * correct[label] / support[label], support[label])[1],
    )
    examples = Examples(
        worst=[most_confident(labels == label, label=label) for label in worst[:WORST_CLASSES]],
        confusions=[
            most_confident((labels == pair["label"]) & (predicted == pair["predicted"]), **pair) for pair in confusions
        ],
        set_folder=str(images.folder.absolute()),
        set_name=_last_part(
            CacheDir(images.folder).origin if (images.folder / ORIGIN).exists() else images.folder.resolve()
        ),
    )
    write_json(folder / EXAMPLES, examples.model_dump(exclude_unset=True))


def thumbnail(pixels: np.ndarray) -> str:
    """Return the whole image, padded to a small square, as a JPEG in base64."""
    file = io.BytesIO()
    square = ImageOps.pad(Image.fromarray(pixels), (THUMBNAIL_SIDE, THUMBNAIL_SIDE), color="white")
    square.save(file, "JPEG", quality=80)
    return base64.b64encode(file.getvalue()).decode()
