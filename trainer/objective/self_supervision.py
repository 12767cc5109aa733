"""Learning the classes and a pretext task in the same step."""

from pydantic import NonNegativeFloat
from torch import Tensor, nn

from longtail.trainer.config.settings.components import register
from longtail.trainer.objective.losses import Batch, Loss
from longtail.trainer.objective.softmax_losses import cross_entropy
from longtail.trainer.objective.tasks import Rotation


@register("ce-and-rotation")
class WithRotation(Loss):
    """The first-stage loss of SSD (Li et al. 2021): cross-entropy, plus predicting the rotation of a second view."""

    needs_views = 2
    needs_noise = True
    rotation_weight: NonNegativeFloat = 1.0

    def build(self, counts: Tensor, width: int) -> nn.Module:
        return nn.Linear(width, 4)

    def prepare_views(self, views: list[Tensor], noise: Tensor | None) -> list[Tensor]:
        return [views[0], Rotation().images(views[1], _quarters(noise))]

    def per_sample(self, logits: Tensor, labels: Tensor, batch: Batch) -> Tensor:
        pretext = cross_entropy(batch.state(batch.views[1].features), _quarters(batch.noise))
        return cross_entropy(logits, labels) + self.rotation_weight * pretext


def _quarters(noise: Tensor | None) -> Tensor:
    assert noise is not None
    return (4 * noise[:, 0]).long()
