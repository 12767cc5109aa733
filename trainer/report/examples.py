"""Thumbnails of a run's mistakes, kept in its folder so that a report can be written without the set."""

import base64
import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from longtail.common.files import write_json
from longtail.data_prep.shard_set import ImageStore
from longtail.trainer.evaluation.scores import Predictions, wilson_interval
from longtail.trainer.settings.base import Settings

EXAMPLES = "examples.json"
WORST_CLASSES = 12
PICTURES_PER_ROW = 5
THUMBNAIL_SIDE = 96


def write_examples(folder: Path, predictions: Predictions, results: Settings, images: ImageStore) -> None:
    def surest_mistakes(chosen: np.ndarray) -> list[Settings]:
        rows = np.flatnonzero(chosen & (predictions.labels != predictions.predicted))
        rows = rows[np.argsort(-predictions.confidence[rows], kind="stable")[:PICTURES_PER_ROW]]
        return [
            {"predicted": int(predictions.predicted[row]), "jpeg": _thumbnail(images.pixels(int(row)))} for row in rows
        ]

    support, correct = predictions.support_and_correct()
    # By the interval's upper end, so that 0 of 1 does not rank below 2 of 50.
    worst = sorted(
        np.flatnonzero(correct < support).tolist(),
        key=lambda label: wilson_interval(100 * correct[label] / support[label], support[label])[1],
    )
    examples = {
        "worst": [
            {"label": label, "pictures": surest_mistakes(predictions.labels == label)}
            for label in worst[:WORST_CLASSES]
        ],
        "confusions": [
            pair
            | {
                "pictures": surest_mistakes(
                    (predictions.labels == pair["label"]) & (predictions.predicted == pair["predicted"])
                )
            }
            for pair in results["confusions"]
        ],
    }
    write_json(folder / EXAMPLES, examples)


def _thumbnail(pixels: np.ndarray) -> str:
    file = io.BytesIO()
    ImageOps.fit(Image.fromarray(pixels), (THUMBNAIL_SIDE, THUMBNAIL_SIDE)).save(file, "JPEG", quality=80)
    return base64.b64encode(file.getvalue()).decode()
