"""Variants of softmax cross-entropy, which weight the classes, adjust the logits or smooth the targets."""

import math
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from longtail.trainer.config.settings.base import Proportion
from longtail.trainer.config.settings.components import register
from longtail.trainer.objective.losses import Batch, Loss, WeightedLoss, Weighting


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits, labels, reduction="none")


def marginal_cross_entropy(logits: Tensor, labels: Tensor, batch: Batch) -> Tensor:
    """The cross-entropy in which a coarse label has the summed probability of its classes (Su and Maji 2021)."""
    if batch.candidates is None:
        return cross_entropy(logits, labels)
    return logits.logsumexp(1) - logits.masked_fill(~batch.candidates, -math.inf).logsumexp(1)


def is_label(logits: Tensor, labels: Tensor) -> Tensor:
    return labels[:, None] == torch.arange(logits.shape[1], device=logits.device)


def log_prior(counts: Tensor) -> Tensor:
    return (counts / counts.sum()).log()


def kl_divergence(target_logits: Tensor, logits: Tensor) -> Tensor:
    """KL(softmax(target_logits) ‖ softmax(logits)) over the last dimension."""
    return F.kl_div(logits.log_softmax(-1), target_logits.log_softmax(-1), reduction="none", log_target=True).sum(-1)


@register("ce")
class CrossEntropy(Loss):
    """The softmax cross-entropy."""

    takes_coarse_labels = True

    def per_sample(self, logits: Tensor, labels: Tensor, batch: Batch) -> Tensor:
        return marginal_cross_entropy(logits, labels, batch)

    def prior_shift(self, counts: np.ndarray) -> np.ndarray:
        return self.class_weights(torch.from_numpy(counts).double()).numpy()


@register("cs-ce")
class CostSensitive(WeightedLoss, CrossEntropy):
    """Cross-entropy weighted by the inverse of each class's size, as in Zhang et al. (2021)."""

    weights: Weighting = "cs"


@register("sqrt-cs-ce")
class SquareRootCostSensitive(CostSensitive):
    """Cross-entropy weighted by the inverse square root of each class's size, as in Zhang et al. (2021)."""

    power: float = 0.5


@register("cb-ce")
class ClassBalancedLoss(CostSensitive):
    """Cross-entropy weighted by the inverse of each class's effective number of images (Cui et al. 2019)."""

    weights: Weighting = "cb"


@register("ldam")
class Ldam(WeightedLoss):
    """LDAM (Cao et al. 2019): wider margins for rarer classes."""

    needs_head = "cosine"
    max_margin: NonNegativeFloat = 0.5

    def per_sample(self, logits: Tensor, labels: Tensor, batch: Batch) -> Tensor:
        margins = self.max_margin * (batch.counts.min() / batch.counts) ** 0.25
        return cross_entropy(logits - batch.output.scale * margins * is_label(logits, labels), labels)


@register("cdt")
class ClassDependentTemperatures(Loss):
    """CDT (Ye et al. 2020): the logits of rarer classes are divided by a higher temperature."""

    balances = True
    gamma: NonNegativeFloat = 0.2

    def per_sample(self, logits: Tensor, labels: Tensor, batch: Batch) -> Tensor:
        return cross_entropy(logits / (batch.counts.max() / batch.counts) ** self.gamma, labels)


@register("logit-adjustment", "balanced-softmax")
class LogitAdjustment(Loss):
    """Logit adjustment (Menon et al. 2021), or balanced softmax (Ren et al. 2020): adds the log prior to the logits."""

    takes_coarse_labels = True
    tau: float = 1.0

    def per_sample(self, logits: Tensor, labels: Tensor, batch: Batch) -> Tensor:
        return marginal_cross_entropy(logits + self.tau * log_prior(batch.counts), labels, batch)

    def prior_shift(self, counts: np.ndarray) -> np.ndarray:
        return self.class_weights(torch.from_numpy(counts).double()).numpy() * counts.astype(float) ** -self.tau


@register("prior-smoothing")
class PriorSmoothing(LogitAdjustment):
    """Logit adjustment with labels smoothed towards the class prior. Uniform smoothing would favour rare classes."""

    takes_coarse_labels = True
    epsilon: Proportion = 0.1

    def per_sample(self, logits: Tensor, labels: Tensor, batch: Batch) -> Tensor:
        adjustment = self.tau * log_prior(batch.counts).to(logits.dtype)
        surprise = -(logits + adjustment).log_softmax(1)
        own = surprise.gather(1, labels[:, None])[:, 0]
        if batch.candidates is not None:
            own = marginal_cross_entropy(logits + adjustment, labels, batch)
        return torch.lerp(own, surprise @ adjustment.softmax(0), self.epsilon)

    def prior_shift(self, counts: np.ndarray) -> np.ndarray:
        # Smoothing towards the prior favours no class, so the shift is the same as for plain logit adjustment.
        return super().prior_shift(counts)


@register("label-smoothing")
class LabelSmoothing(Loss):
    """Label smoothing (Szegedy et al. 2016): a share of the target is spread over all classes."""

    epsilon: Proportion = 0.1

    def per_sample(self, logits: Tensor, labels: Tensor, batch: Batch) -> Tensor:
        return F.cross_entropy(logits, labels, reduction="none", label_smoothing=self.epsilon)


@register("label-aware-smoothing")
class LabelAwareSmoothing(Loss):
    """Label-aware smoothing (Zhong et al. 2021): commoner classes are smoothed more."""

    eps_head: Proportion = 0.4
    eps_tail: Proportion = 0.1
    shape: Literal["concave", "linear", "convex"] = "concave"

    def per_sample(self, logits: Tensor, labels: Tensor, batch: Batch) -> Tensor:
        counts = batch.counts
        rank = ((counts - counts.min()) / (counts.max() - counts.min())).nan_to_num(1.0)[labels]
        if self.shape != "linear":
            rank = torch.sin(rank * math.pi / 2) if self.shape == "concave" else 1 - torch.cos(rank * math.pi / 2)
        epsilon = self.eps_tail + (self.eps_head - self.eps_tail) * rank
        return (1 - epsilon) * cross_entropy(logits, labels) - epsilon * logits.log_softmax(1).mean(1)


@register("seql")
class SoftmaxEqualisation(Loss):
    """SEQL (Tan et al. 2020): rare classes are left out of the softmax at random."""

    needs_noise = True
    balances = True
    drop_prob: Proportion = 0.9
    threshold: Proportion | None = None  # a class is rare below this fraction of the images; by default 0.5 / classes

    def per_sample(self, logits: Tensor, labels: Tensor, batch: Batch) -> Tensor:
        assert batch.noise is not None
        threshold = 0.5 / len(batch.counts) if self.threshold is None else self.threshold
        is_rare = batch.counts / batch.counts.sum() < threshold
        dropped = is_rare & (batch.noise < self.drop_prob) & ~is_label(logits, labels)
        return cross_entropy(logits.masked_fill(dropped, -math.inf), labels)


@register("influence-balanced")
class InfluenceBalanced(Loss):
    """The influence-balanced loss (Park et al. 2021): divides each image's loss by its gradient's norm in the head."""

    needs_features = True
    balances = True
    alpha: PositiveFloat = 1000.0

    def per_sample(self, logits: Tensor, labels: Tensor, batch: Batch) -> Tensor:
        weights = 1 / batch.counts / (1 / batch.counts).mean()
        loss = cross_entropy(logits, labels)
        influence = -2 * torch.expm1(-loss) * batch.output.features.abs().sum(1)
        return self.alpha * weights[labels] * loss / (influence + 0.001)
