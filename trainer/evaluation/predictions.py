"""Reducing each scored image's logits to the few numbers that the scores need."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from longtail.trainer.evaluation.pooling import Grouping
from longtail.trainer.evaluation.priors import PRIORS, Prior
from longtail.trainer.evaluation.readout import Readout
from longtail.trainer.evaluation.selection import Selection
from longtail.trainer.model.metadata import ModelMetadata

TOP = 5


@dataclass(frozen=True)
class Predictions:
    """A model's predictions for the images in `selection`. Classes are given as the model's class ids."""

    metadata: ModelMetadata
    selection: Selection
    prior_name: str
    ranked: np.ndarray  # Each row has an image's five likeliest classes, in order.
    confidence: np.ndarray  # This is the top probability, or NaN where the logits are not finite.
    # The top class under the "balanced" and the "train" prior. Empty if the model's own prior is unknown.
    by_prior: dict[str, np.ndarray]
    # For each taxonomic rank above the classes: each image's top probability, and the index of that taxon.
    coarser: list[tuple[np.ndarray, np.ndarray]]
    by_group: "GroupPredictions | None" = None

    @property
    def labels(self) -> np.ndarray:
        return self.selection.labels

    @property
    def predicted(self) -> np.ndarray:
        return self.ranked[:, 0]

    @property
    def is_right(self) -> np.ndarray:
        return (self.labels == self.predicted) & np.isfinite(self.confidence)

    def support_and_correct(self) -> tuple[np.ndarray, np.ndarray]:
        classes = len(self.metadata.classes)
        return np.bincount(self.labels, minlength=classes), np.bincount(self.labels[self.is_right], minlength=classes)


@dataclass(frozen=True)
class GroupPredictions:
    """One combined prediction per group of images, repeated for each class that the group contains."""

    grouping: Grouping
    predictions: Predictions


class Scorer:
    """Reduces each image's logits on the device, so that thousands of values per image are never copied or stored."""

    def __init__(self, metadata: ModelMetadata, device: torch.device, prior: Prior | None = None) -> None:
        self.metadata = metadata
        self._top = min(TOP, len(metadata.output_ids))
        self._readout = Readout(metadata, prior).to(device)
        self._by_prior = {name: Readout(metadata, name).to(device) for name in PRIORS if metadata.prior}

    def summarise(self, logits: Tensor, context: Tensor | None = None) -> Tensor:
        """Reduce each image's logits to one short row of numbers, which `predictions` unpacks.

        The columns are, in order: the top probability and its index, for the classes and for each coarser taxonomic
        rank; the top output under each of PRIORS; and the five likeliest outputs.
        """
        answered = self._readout(logits, context)
        probabilities = answered.softmax(1).masked_fill_(~logits.sum(1, keepdim=True).isfinite(), torch.nan)
        by_rank = [column for pair in self._readout.best_by_rank(probabilities) for column in pair]
        by_prior = [readout(logits, context).argmax(1) for readout in self._by_prior.values()]
        columns = [*by_rank, *by_prior, answered.topk(self._top).indices]
        return torch.column_stack([column.to(probabilities.dtype) for column in columns])

    def predictions(self, summaries: Tensor | None, selection: Selection) -> Predictions:
        """Unpack the rows that `summarise` made. `summaries` is None if no image was selected."""
        priors, outputs_from = len(self._by_prior), 2 * len(self.metadata.rank_titles)
        values = np.empty((0, outputs_from + priors + self._top)) if summaries is None else summaries.cpu().numpy()
        ids = self.metadata.output_ids[values[:, outputs_from:].astype(np.int64)]
        return Predictions(
            self.metadata,
            selection,
            self._readout.prior_name,
            ranked=ids[:, priors:],
            confidence=values[:, 0],
            by_prior=dict(zip(self._by_prior, ids[:, :priors].T, strict=True)),
            coarser=[(values[:, at], values[:, at + 1].astype(np.int64)) for at in range(2, outputs_from, 2)],
        )
