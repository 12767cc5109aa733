"""From predictions to accuracies, in percent. A group's accuracy is the mean over its classes."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from longtail.data_prep.groups import class_groups
from longtail.trainer.evaluation.priors import PRIORS, distribution, logit_shift, prior_name
from longtail.trainer.model.files import ModelMetadata
from longtail.trainer.settings.base import Settings
from longtail.trainer.settings.schema import Groups

CALIBRATION_BINS = 10
CONFUSIONS_KEPT = 12
Z_95 = 1.96


@dataclass(frozen=True)
class Predictions:
    """One entry for each image, in the metadata's class ids."""

    metadata: ModelMetadata
    labels: np.ndarray
    predicted: np.ndarray
    confidence: np.ndarray
    by_prior: dict[str, np.ndarray]

    def support_and_correct(self) -> tuple[np.ndarray, np.ndarray]:
        classes = len(self.metadata.classes)
        right = self.labels[self.labels == self.predicted]
        return np.bincount(self.labels, minlength=classes), np.bincount(right, minlength=classes)


class Scorer:
    def __init__(self, metadata: ModelMetadata, device: torch.device) -> None:
        self.metadata = metadata
        self._shifts = torch.from_numpy(np.stack([logit_shift(metadata, prior) for prior in (None, *PRIORS)])).to(
            device
        )

    def summarise(self, logits: Tensor) -> Tensor:
        """Four numbers for each image, where all its logits would be thousands."""
        best = (logits[:, None] + self._shifts).argmax(2)
        return torch.column_stack([logits.softmax(1).amax(1), best.to(logits.dtype)])

    def predictions(self, summaries: Tensor, labels: np.ndarray) -> Predictions:
        predicted, *shifted = self.metadata.output_ids[summaries[:, 1:].long().numpy().T]
        return Predictions(
            self.metadata, labels, predicted, summaries[:, 0].numpy(), dict(zip(PRIORS, shifted, strict=True))
        )


def accuracies(predictions: Predictions, groups: Groups) -> Settings:
    support, correct = predictions.support_and_correct()
    scores: Settings = {"top1": float(100 * correct.sum() / support.sum())}
    for name, members in _scored_classes(predictions, groups, support).items():
        scores[name] = float(100 * (correct[members] / support[members]).mean()) if members.any() else None
    return scores


def evaluation(predictions: Predictions, groups: Groups) -> Settings:
    """Everything that results say about one split."""
    metadata = predictions.metadata
    support, correct = predictions.support_and_correct()
    scores = accuracies(predictions, groups)
    intervals = {"top1": wilson_interval(scores["top1"], support.sum())}
    for name, members in _scored_classes(predictions, groups, support).items():
        if members.any():  # a mean of class accuracies is as precise as this many images would be
            intervals[name] = wilson_interval(scores[name], members.sum() ** 2 / (1 / support[members]).sum())
    return scores | {
        "intervals": intervals,
        "groups": groups.model_dump(),
        "prior": prior_name(metadata),
        "by_prior": {
            name: _under_prior(replace(predictions, predicted=best), groups)
            for name, best in predictions.by_prior.items()
        },
        "calibration": _calibration(predictions),
        "confusions": _confusions(predictions),
        "per_class": [
            {"name": name, "train_count": count, "support": int(images), "correct": int(right)}
            for name, count, images, right in zip(
                metadata.classes, metadata.train_counts, support, correct, strict=True
            )
        ],
    }


def wilson_interval(percent: float, images: float) -> list[float]:
    share, spread = percent / 100, Z_95**2 / images
    half = np.sqrt(spread * share * (1 - share) + spread**2 / 4)
    return [float(np.clip(100 * (share + spread / 2 + sign * half) / (1 + spread), 0, 100)) for sign in (-1, 1)]


def _scored_classes(predictions: Predictions, groups: Groups, support: np.ndarray) -> dict[str, np.ndarray]:
    members = class_groups(np.array(predictions.metadata.train_counts), groups.head_from, groups.tail_up_to)
    return {"balanced_top1": support > 0} | {name: mask & (support > 0) for name, mask in members.items()}


def _under_prior(predictions: Predictions, groups: Groups) -> Settings:
    """Also the accuracy on traffic that is distributed like the training images."""
    support, correct = predictions.support_and_correct()
    weights = distribution(predictions.metadata, "train") * (support > 0)
    like_training = (
        float(100 * (weights * correct / np.maximum(support, 1)).sum() / weights.sum()) if weights.any() else None
    )
    return accuracies(predictions, groups) | {"train_weighted_top1": like_training}


def _calibration(predictions: Predictions) -> Settings:
    bins = np.minimum(predictions.confidence * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
    images, confidence, right = (
        np.bincount(bins, weights, CALIBRATION_BINS)
        for weights in (None, predictions.confidence, predictions.labels == predictions.predicted)
    )
    return {
        "error": float(100 * np.abs(confidence - right).sum() / images.sum()),
        "bins": [
            {"images": int(n), "confidence": float(100 * sure / n), "accuracy": float(100 * hits / n)}
            for n, sure, hits in zip(images, confidence, right, strict=True)
            if n
        ],
    }


def _confusions(predictions: Predictions) -> list[Settings]:
    wrong = predictions.labels != predictions.predicted
    pairs, counts = np.unique(
        np.column_stack([predictions.labels, predictions.predicted])[wrong], axis=0, return_counts=True
    )
    commonest = np.argsort(-counts, kind="stable")[:CONFUSIONS_KEPT]
    return [{"label": int(pairs[at, 0]), "predicted": int(pairs[at, 1]), "images": int(counts[at])} for at in commonest]
