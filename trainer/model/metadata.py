"""The metadata that a model's file holds beside its weights."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from longtail.common.errors import UserError
from longtail.data_prep.dataset.manifest import Decoding
from longtail.data_prep.dataset.taxonomy import Rank, Taxonomy
from longtail.trainer.config.settings.base import Settings, Strict
from longtail.trainer.model.network import Architecture


class PriorFit(Strict):
    """The class prior that a model has learnt, as estimated on the validation split.

    A class's log probability is modelled as a quadratic function of the log of its number of training images.
    """

    slope: float
    curvature: float = 0.0
    # The numbers of training images of the smallest and the largest class that occur in `val`. Outside this range, the
    # quadratic term is held constant.
    sizes: tuple[int, int] = (1, 1)

    def terms(self, counts: np.ndarray) -> np.ndarray:
        """Return the model's two regressors for each class: its log size, and the square of that scaled to [-1, 1]."""
        log_sizes = np.log(np.maximum(counts, 1))
        return np.column_stack([log_sizes, np.interp(log_sizes, np.log(self.sizes), [-1, 1]) ** 2])

    def prior(self, counts: np.ndarray) -> np.ndarray:
        weights = np.sign(counts) * np.exp(self.terms(counts) @ [self.slope, self.curvature])
        return weights / weights.sum()


class ValFit(NamedTuple):
    """The calibration that was fitted on `val`."""

    temperature: float
    prior: PriorFit | None  # None if the model's prior is known exactly, and so needs no fitting


class TrainingPosition(Strict):
    """The point in a run at which a checkpoint was saved."""

    stage: str
    step: int  # The number of steps that the stage had completed.

    def __str__(self) -> str:
        return f"step {self.step:,} of stage '{self.stage}'"


class ModelMetadata(Strict):
    """Everything besides the weights that is needed to use a model.

    Attributes:
        prior: The class distribution that the model's probabilities assume, by class id. None if unknown.
        prior_fit: The fit on `val` that gave `prior`, or None if `prior` was derived from the loss and sampler.
        temperature: The logits are divided by this to calibrate the probabilities.
        taxonomy: The higher taxa, such as genera, of the trained classes. The model may predict these instead.
        confidence: The minimum probability for a prediction. With None, the likeliest class is always predicted.
        checklist: For each class id, whether `--only` allows it. With None, every class is allowed.
        prior_is_checked: False for files of formats 1 and 2, whose `prior` may be only a guess.
        trained_splits: The fingerprints of the data splits that the model was trained on, wholly or partly.
        class_decisions: Identifies the class renames, merges and removals that the data set had undergone before
            training. None if they were not recorded.
        short_side: The size that the training images were shrunk to when they were sharded.
        white_level: The pixel value that was treated as white in training images of more than 8 bits.
        decoding: The settings with which the training images were decoded.
        trained_head: The settings of the user's own head, if it was folded into a linear layer for storage.
        checkpoint: The stage and step at which these weights were saved, or None for a run's final model.
    """

    architecture: Architecture
    classes: list[str]
    train_counts: list[int]
    prior: list[float] | None
    prior_fit: PriorFit | None = None
    temperature: float = 1.0
    taxonomy: Taxonomy | None = None
    confidence: float | None = None
    checklist: list[bool] | None = None
    prior_is_checked: bool = True
    trained_splits: list[str] = []
    class_decisions: list[str] | None = None
    short_side: int
    white_level: int | None = None
    decoding: Decoding = Decoding()
    trained_head: Settings | None = None
    checkpoint: TrainingPosition | None = None

    @property
    def output_ids(self) -> np.ndarray:
        """Return the class id of each output. Except in exports, a class without training images has no output."""
        every = self.architecture.outputs == len(self.classes)
        return np.arange(len(self.classes)) if every else np.flatnonzero(self.train_counts)

    @property
    def val_fit(self) -> ValFit | None:
        return ValFit(self.temperature, self.prior_fit) if self.prior_fit or self.temperature != 1 else None

    @property
    def coarser_ranks(self) -> list[Rank]:
        return self.taxonomy.grouping_ranks(len(self.trained_classes)) if self.taxonomy else []

    @property
    def rank_titles(self) -> list[str]:
        """Return the names of the taxonomic ranks, starting with the classes' own."""
        return [self.taxonomy.class_title if self.taxonomy else "class", *(rank.title for rank in self.coarser_ranks)]

    def check_crops(self, are_crops: bool) -> None:
        """Raise a UserError if the model was trained on crops and the images may be whole frames."""
        if self.decoding.box_margin is not None and not are_crops:
            raise UserError(
                "This model was trained on crops, and would do badly on whole frames. Give the frames' boxes with "
                "--boxes FILE.json, or --boxes none if the images are crops already."
            )

    def check_white_level(self, of_set: int | None, model: Path) -> None:
        if of_set and self.white_level and of_set != self.white_level:
            raise UserError(
                f"White is {of_set:,} in this set's 16-bit images, and {self.white_level:,} in those that trained "
                f"{model}. Give eval the original files, or shard them together with that run's set."
            )

    @property
    def trained_classes(self) -> list[str]:
        return [name for name, count in zip(self.classes, self.train_counts, strict=True) if count]

    @property
    def output_classes(self) -> list[str]:
        return [self.classes[label] for label in self.output_ids]
