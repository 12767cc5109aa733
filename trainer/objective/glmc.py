"""GLMC: a mixup view and a CutMix view of the same pair of images are trained to give the same features."""

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from longtail.trainer.config.settings.components import register
from longtail.trainer.objective.losses import Batch, Loss
from longtail.trainer.objective.mixing import Mix, Mixup, pasted, random_box
from longtail.trainer.objective.softmax_losses import cross_entropy
from longtail.trainer.plan.plan import Position
from longtail.trainer.plan.samplers import Sampler


class _Partners(Sampler):
    power: float

    def weights(self, counts: np.ndarray, progress: float) -> np.ndarray:
        return counts ** (1.0 - self.power)


@register("glmc")
class GlobalAndLocal(Mixup):
    """GLMC's mixing (Du et al. 2023): mixup on the first view and CutMix on the second, with the same partner and λ."""

    power: NonNegativeFloat = 0.0  # an image is drawn as a partner with weight (class size) ** -power

    @property
    def partner_sampler(self) -> Sampler:
        return _Partners(power=self.power)

    @property
    def view_mixes(self) -> tuple[Mix, ...]:
        return self.mix, pasted

    def choose(self, random: np.random.Generator, position: Position, side: int) -> tuple[float, ...]:
        lam = self.draw(random)  # λ weights the labels of both views, even if the CutMix box is clipped at the edge
        return lam, *random_box(lam, random, side)


@register("glmc")
class MixtureConsistency(Loss):
    """GLMC's loss (Du et al. 2023), for two classifiers: one with plain and one with class-weighted cross-entropy.

    Over the schedule, the weight of the loss moves from the first to the second, which makes the predictions.
    """

    needs_head = "hard-and-soft"
    needs_views = 2
    takes_mixed_views = True
    balances = True
    follows_progress = True
    power: NonNegativeFloat = 1.0  # a class has the weight (class size) ** -power
    consistency: NonNegativeFloat = 10.0
    dimensions: PositiveInt = 256

    def build(self, counts: Tensor, width: int) -> nn.ModuleDict:
        size = self.dimensions
        return nn.ModuleDict({"projection": nn.Linear(width, size), "predictor": nn.Linear(size, size)})

    def numerators(self, labels: Tensor, batch: Batch) -> Tensor:
        plain, weighted = (
            torch.stack([cross_entropy(view.heads[head], labels) for view in batch.views]).sum(0) for head in range(2)
        )
        weights = batch.counts**-self.power
        # As in the published method, this is not normalised by the sum of the batch's weights.
        weighted = weighted * (weights / weights.mean())[labels]
        projected = batch.state["projection"](torch.stack([view.features for view in batch.views]))
        agreement = F.cosine_similarity(batch.state["predictor"](projected), projected.detach().flip(0), dim=2).sum(0)
        for name, values in (("plain", plain), ("weighted", weighted), ("agreement", agreement)):
            batch.log(name, values)
        moved = ((batch.position.epoch - 1) / batch.position.epochs) ** 2
        return ((1 - moved) * plain + moved * weighted - self.consistency * agreement)[None]
