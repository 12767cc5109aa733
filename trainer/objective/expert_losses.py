"""Losses for a network with several experts. `output.heads` holds each expert's logits."""

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from longtail.trainer.config.settings.base import Proportion
from longtail.trainer.config.settings.components import register
from longtail.trainer.objective.losses import Batch, Loss
from longtail.trainer.objective.softmax_losses import Ldam, cross_entropy, kl_divergence


@register("ride")
class Ride(Ldam):
    """RIDE (Wang et al. 2021): LDAM for each expert, minus a reward for differing from the experts' mean."""

    needs_head = "experts"
    diversity: NonNegativeFloat = 0.2
    rho: Proportion = 0.0  # how strongly a class's temperature depends on its size

    def numerators(self, labels: Tensor, batch: Batch) -> Tensor:
        experts, counts = batch.output.heads, batch.counts
        margin_losses = torch.stack([self.per_sample(logits, labels, batch) for logits in experts]).sum(0)
        temperatures = self.rho * counts / counts.mean() + 1 - self.rho
        temperatures = temperatures / temperatures.max()
        divergences = kl_divergence(experts.detach().mean(0) / temperatures, experts / temperatures).sum(0)
        reward = self.diversity * temperatures.mean() ** 2 * divergences
        return torch.stack([self.class_weights(counts)[labels] * margin_losses, -reward])

    def denominators(self, labels: Tensor, counts: Tensor) -> Tensor:
        weights = self.class_weights(counts)[labels]
        return torch.stack([weights, torch.ones_like(weights)])


@register("mdcs")
class Mdcs(Loss):
    """MDCS (Zhao et al. 2023): each expert is trained for a different class prior, with self-distillation.

    An expert's prediction on a weakly augmented view is the target for its prediction on a strongly augmented view.
    """

    needs_head = "experts"
    needs_views = 2
    balances = True
    follows_progress = True
    # λ × log(class size) is added to each expert's logits. The experts' λ values are evenly spaced over this range.
    lambdas: tuple[float, float] = (-0.5, 2.5)
    consistency: NonNegativeFloat = 0.6
    ramp: Proportion = 0.05  # `consistency` rises from zero over this fraction of the schedule (20 epochs of 400)

    def numerators(self, labels: Tensor, batch: Batch) -> Tensor:
        counts = batch.counts
        lambdas = torch.linspace(*self.lambdas, len(batch.output.heads), dtype=counts.dtype, device=counts.device)
        weak, strong = (view.heads + lambdas[:, None, None] * counts.log() for view in batch.views)
        supervised = torch.stack([cross_entropy(logits, labels) for logits in (*weak, *strong)]).sum(0) / 2

        # The consistency term must be averaged over only the images that an expert classifies correctly. `denominators`
        # cannot do that, because it sees only the labels. So the term is divided here by the expert's accuracy on this
        # micro-batch, measured over all ranks.
        is_right = (weak.argmax(2) == labels).to(counts.dtype)
        sums = batch.sum_over_processes(torch.cat([is_right, torch.ones_like(is_right[:1])]).sum(1))
        weights = is_right * (sums[-1] / sums[:-1].clamp_min(1))[:, None]
        strength = self.consistency * (min(1, batch.position.progress / self.ramp) if self.ramp else 1)
        return (supervised + strength * (weights * kl_divergence(weak.detach(), strong)).sum(0))[None]
