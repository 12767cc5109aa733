"""The focal loss and its class-balanced forms: one sigmoid for each class."""

import math

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor

from longtail.trainer.config.settings.components import register
from longtail.trainer.objective.losses import Batch, WeightedLoss, Weighting
from longtail.trainer.objective.softmax_losses import is_label


@register("focal")
class Focal(WeightedLoss):
    """The focal loss (Lin et al. 2017): easy images count less."""

    gamma: NonNegativeFloat = 2.0
    # Whether to initialise the biases so that every sigmoid starts near 1 / classes. With many classes, training
    # diverges in the first steps without this. The default is true for more than 100 classes.
    prior_bias: bool | None = None

    def per_sample(self, logits: Tensor, labels: Tensor, batch: Batch) -> Tensor:
        signed = torch.where(is_label(logits, labels), logits, -logits)
        # This works in log space, since a saturated sigmoid raised to a power below 1 has no finite gradient.
        return -(torch.exp(self.gamma * F.logsigmoid(-signed)) * F.logsigmoid(signed)).sum(1)

    def denominators(self, labels: Tensor, counts: Tensor) -> Tensor:
        return torch.ones_like(counts)[labels][None]

    def initial_bias(self, classes: int) -> float | None:
        wanted = classes > 100 if self.prior_bias is None else self.prior_bias
        return -math.log(classes - 1) if wanted else None


@register("cb-focal")
class ClassBalancedFocal(Focal):
    """The focal loss with the class-balanced weights of Cui et al. (2019)."""

    weights: Weighting = "cb"
    gamma: NonNegativeFloat = 1.0


@register("cb-sigmoid")
class ClassBalancedSigmoid(ClassBalancedFocal):
    """The sigmoid cross-entropy with the class-balanced weights of Cui et al. (2019)."""

    gamma: NonNegativeFloat = 0.0
