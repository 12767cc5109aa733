"""What a loss is, and the class weights that several share."""

import math
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from longtail.trainer.model.heads import Output
from longtail.trainer.settings.parts import Part

Beta = Annotated[float, Field(gt=0, lt=1)]
Weighting = Literal["none", "cs", "cb"]


@dataclass(frozen=True)
class Batch:
    """What a loss may use beside logits and labels."""

    counts: Tensor  # training images of each class, as floats
    output: Output
    noise: Tensor | None = None  # images × classes, uniform in [0, 1), if the loss asks for it


class Loss(Part):
    """Give `per_sample`, and `class_weights` for a weighted mean. The engine reduces over the global batch."""

    needs_head: ClassVar[str | None] = None
    needs_noise: ClassVar[bool] = False
    # For a loss that aims at equal classes but has no exact prior of its own.
    balances: ClassVar[bool] = False

    def per_sample(self, logits: Tensor, labels: Tensor, batch: Batch) -> Tensor:
        raise NotImplementedError

    def class_weights(self, counts: Tensor) -> Tensor:
        return torch.ones_like(counts)

    def numerators(self, labels: Tensor, batch: Batch) -> Tensor:
        """Terms × images. The loss is the sum over terms of summed numerators over summed denominators."""
        return (self.class_weights(batch.counts)[labels] * self.per_sample(batch.output.logits, labels, batch))[None]

    def denominators(self, labels: Tensor, counts: Tensor) -> Tensor:
        return self.class_weights(counts)[labels][None]

    def prior_shift(self, counts: np.ndarray) -> np.ndarray:
        """By what factor this loss makes each class more probable than the sampler shows it."""
        return 1 / counts if self.balances else self.class_weights(torch.from_numpy(counts).double()).numpy()

    def initial_bias(self, classes: int) -> float | None:
        """A value for every bias of a new head, which then escapes weight decay."""
        return None

    def check(self, counts: np.ndarray) -> None:
        """Raise a UserError if the settings do not suit these classes."""


def class_weights(counts: Tensor, kind: Weighting, power: float, beta: float) -> Tensor:
    if kind == "cs":
        return (counts.min() / counts) ** power
    if kind == "cb":
        inverse_effective = 1 / torch.expm1(counts * math.log(beta))  # 1 - β^n loses its digits in float32
        return inverse_effective / inverse_effective.mean()
    return torch.ones_like(counts)


class WeightedLoss(Loss):
    weights: Weighting = "none"
    power: float = 1.0
    beta: Beta = 0.9999

    def class_weights(self, counts: Tensor) -> Tensor:
        return class_weights(counts, self.weights, self.power, self.beta)
