"""Self-distillation between two augmented views of each image."""

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from longtail.trainer.config.settings.components import register
from longtail.trainer.objective.losses import Batch
from longtail.trainer.objective.softmax_losses import PriorSmoothing, kl_divergence


@register("view-consistency")
class ViewConsistency(PriorSmoothing):
    """`prior-smoothing` on two views of each image, where each view also learns the other's softened prediction.

    The predictions are compared without the log prior, so that a rare class counts as much in them as a common one.
    """

    needs_views = 2
    takes_mixed_views = True
    takes_coarse_labels = True
    consistency: NonNegativeFloat = 1.0
    temperature: PositiveFloat = 2.0

    def numerators(self, labels: Tensor, batch: Batch) -> Tensor:
        supervised = torch.stack([self.over_members(view, labels, batch) for view in batch.views]).mean(0)
        softened = torch.stack([view.members for view in batch.views]) / self.temperature
        # Softening divides the gradient by the squared temperature. This factor undoes that (Hinton et al. 2015).
        disagreement = self.temperature**2 * kl_divergence(softened.detach().flip(0), softened).mean((0, 1))
        batch.log("supervised", supervised)
        batch.log("disagreement", disagreement)
        return (supervised + self.consistency * disagreement)[None]

    def prior_shift(self, counts: np.ndarray) -> np.ndarray:
        # The second term is zero whenever the views agree, whatever they predict. So it favours no class.
        return super().prior_shift(counts)
