"""What a model's file says beside its weights."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from longtail.common.errors import UserError
from longtail.data_prep.dataset.manifest import Decoding
from longtail.trainer.config.settings.base import Settings, Strict
from longtail.trainer.model.network import Architecture


class PriorFit(Strict):
    """Measured on `val`: a class's log share in the prior is a parabola in its log size."""

    slope: float
    curvature: float = 0.0
    sizes: tuple[int, int] = (1, 1)  # of the smallest and the largest class in `val`; beyond them it runs straight

    def terms(self, counts: np.ndarray) -> np.ndarray:
        """Classes × 2: what `slope` and `curvature` multiply."""
        log_sizes = np.log(np.maximum(counts, 1))
        return np.column_stack([log_sizes, np.interp(log_sizes, np.log(self.sizes), [-1, 1]) ** 2])

    def prior(self, counts: np.ndarray) -> np.ndarray:
        weights = np.sign(counts) * np.exp(self.terms(counts) @ [self.slope, self.curvature])
        return weights / weights.sum()


class ValFit(NamedTuple):
    """What `val` says about a model's probabilities."""

    temperature: float
    prior: PriorFit | None  # None if the model's prior is exact


class Rank(Strict):
    """A level of a taxonomy that is coarser than the classes, such as the genus."""

    title: str
    names: list[str]
    parents: list[int]  # for each class id, a position in `names`


class Taxonomy(Strict):
    class_title: str  # such as "species"
    ranks: list[Rank]  # the deepest first


class ModelMetadata(Strict):
    """What it takes to use a model's weights."""

    architecture: Architecture
    classes: list[str]
    train_counts: list[int]
    prior: list[float] | None  # by class id, the class distribution that its probabilities assume; None if unknown
    prior_fit: PriorFit | None = None  # if `prior` was fitted, and does not follow from the objective
    temperature: float = 1.0  # divides the logits, so that the probabilities are calibrated
    taxonomy: Taxonomy | None = None  # the coarser ranks that it may answer at
    confidence: float | None = None  # the probability that an answer must reach; None answers with the likeliest class
    prior_is_checked: bool = True  # false if `prior` may be a guess, as it once was for methods without an exact one
    trained_splits: list[str] = []  # the fingerprints of the splits that trained it, in whole or in part
    # These are the keys of the set's class decisions at training time, or None if they were not recorded.
    class_decisions: list[str] | None = None
    short_side: int  # what the training images were shrunk to when sharded
    white_level: int | None = None  # the set's, for images of more than 8 bits
    decoding: Decoding = Decoding()  # the set's
    trained_head: Settings | None = None  # a user's own head, if the stored one is its folded form

    @property
    def output_ids(self) -> np.ndarray:
        """The class id of each output. In training, a class without images has none."""
        every = self.architecture.outputs == len(self.classes)
        return np.arange(len(self.classes)) if every else np.flatnonzero(self.train_counts)

    @property
    def val_fit(self) -> ValFit | None:
        return ValFit(self.temperature, self.prior_fit) if self.prior_fit or self.temperature != 1 else None

    @property
    def coarser_ranks(self) -> list[Rank]:
        return self.taxonomy.ranks if self.taxonomy else []

    @property
    def rank_titles(self) -> list[str]:
        """The classes' own, and then the coarser ones."""
        return [self.taxonomy.class_title if self.taxonomy else "class", *(rank.title for rank in self.coarser_ranks)]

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
