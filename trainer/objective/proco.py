"""ProCo: the expected contrastive loss, when each class's embeddings follow a von Mises-Fisher distribution."""

import math
from typing import Annotated

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from longtail.trainer.config.settings.components import register
from longtail.trainer.objective.contrastive import Contrastive
from longtail.trainer.objective.losses import Batch, Sum
from longtail.trainer.plan.plan import Position

MAX_CONCENTRATION = 1e5
UNSEEN_LENGTH = 0.9  # the assumed norm of a class's mean embedding until the class has been seen
MIN_DIMENSIONS = 32  # with at least this many, `log_bessel` is accurate to 1e-6


def log_bessel(squared: Tensor, dimensions: int) -> Tensor:
    """log(I_ν(k) / k^ν) for ν = dimensions/2 - 1, given k² in float64, by Debye's expansion."""
    order = dimensions / 2 - 1
    s = (order**2 + squared).sqrt()
    q = (order / s) ** 2
    u1 = (3 - 5 * q) / 24
    u2 = (81 + q * (-462 + 385 * q)) / 1152
    u3 = (30375 + q * (-369603 + q * (765765 - 425425 * q))) / 414720
    return s - order * (order + s).log() - (2 * math.pi * s).log() / 2 + ((u1 + (u2 + u3 / s) / s) / s).log1p()


class ClassDistributions(nn.Module):
    """The projection head, and running statistics of each class's embeddings.

    Row c of `fresh` holds the sum of class c's embeddings in this epoch, with their count in the last column. `active`
    has the same layout, but covers both this epoch and the previous one.
    """

    active: Tensor
    fresh: Tensor
    directions: Tensor

    def __init__(self, projection: nn.Module, classes: int, dimensions: int) -> None:
        super().__init__()
        self.projection, self.dimensions = projection, dimensions
        self.register_buffer("active", torch.zeros(classes, dimensions + 1))
        self.register_buffer("fresh", torch.zeros(classes, dimensions + 1))
        self.register_buffer("directions", torch.randn(classes, dimensions))  # for classes that have had no image yet

    def start_epoch(self) -> None:
        self.active.copy_(self.fresh)
        self.fresh.zero_()

    @torch.no_grad()
    def add(self, embeddings: Tensor, labels: Tensor, sum_over_processes: Sum) -> None:
        members = torch.arange(len(self.active), device=labels.device)[:, None] == labels
        sums = sum_over_processes(members.to(embeddings.dtype) @ F.pad(embeddings, (0, 1), value=1.0))
        self.active += sums
        self.fresh += sums

    def estimate(self) -> tuple[Tensor, Tensor]:
        """Each class's mean direction, and its concentration κ in float64."""
        sums, counts = self.active[:, :-1], self.active[:, -1:]
        means = torch.where(counts > 0, sums / counts.clamp_min(1), UNSEEN_LENGTH * F.normalize(self.directions))
        lengths = means.norm(dim=1).double().clamp_max(1)  # a length of 1 gives an infinite κ, which the next line caps
        return F.normalize(means), (self.dimensions * lengths / (1 - lengths**2)).clamp_max(MAX_CONCENTRATION)

    def logits(self, embeddings: Tensor, temperature: float) -> Tensor:
        """Return log E[exp(similarity / temperature)] for each image and class, over the class's embeddings."""
        directions, kappa = self.estimate()
        # Use float64: the two log-Bessel values reach 1e5 but differ by about 10, so float32 would be off by 0.01.
        squared = kappa**2 + 2 * kappa * (embeddings @ directions.T).double() / temperature + temperature**-2
        return (log_bessel(squared, self.dimensions) - log_bessel(kappa**2, self.dimensions)).to(embeddings.dtype)


@register("proco")
class ProCo(Contrastive):
    """ProCo (Du et al. 2024): a logit-adjusted loss on the classifier's logits and on contrastive logits.

    The classifier sees the first augmented view of each image. The contrastive logits come from two more views.
    """

    dimensions: Annotated[int, Field(ge=MIN_DIMENSIONS)] = 1024

    def build(self, counts: Tensor, width: int) -> ClassDistributions:
        return ClassDistributions(self.projection(width), len(counts), self.dimensions)

    def before_step(self, state: ClassDistributions, position: Position) -> None:
        if position.step == 0:
            state.start_epoch()

    def numerators(self, labels: Tensor, batch: Batch) -> Tensor:
        state: ClassDistributions = batch.state
        terms = [self.per_sample(batch.output.logits, labels, batch)]
        for view in self.embeddings(state.projection, batch):
            state.add(view, labels, batch.sum_over_processes)
            terms.append(
                self.contrast_weight / 2 * self.per_sample(state.logits(view, self.temperature), labels, batch)
            )
        return torch.stack(terms)

    def prior_shift(self, counts: np.ndarray) -> np.ndarray:
        return super().prior_shift(counts)  # unchanged, since the contrastive terms do not train the classifier

    def denominators(self, labels: Tensor, counts: Tensor) -> Tensor:
        return super().denominators(labels, counts).expand(3, -1)
