"""Knowledge distillation: terms that are added to a student's loss, so that it learns from a frozen teacher."""

from typing import ClassVar, Literal, cast

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from longtail.common.errors import UserError
from longtail.trainer.config.settings.base import Proportion
from longtail.trainer.config.settings.components import Component, register
from longtail.trainer.model.heads import Output
from longtail.trainer.objective.losses import Batch, Beta, Loss, class_weights
from longtail.trainer.objective.softmax_losses import kl_divergence
from longtail.trainer.objective.three_head import ThreeHeadLoss


class Distillation(Component):
    """Base class of distillation losses: `alpha` × T² × KL(target ‖ student), where T is the temperature.

    Subclass it, declare its settings as fields, and implement `target`. The teacher is frozen and in evaluation mode.
    It gets the same input as the student: the first augmented view, with the same mixup or other mixing.

    Attributes:
        teacher: An earlier stage's name, or a finished run's folder.
        temperature: T, by which both networks' logits are divided.
        alpha: The weight of the divergence.

    Class attributes:
        needs_head: The head that the student needs.
        balances: Whether the target has a uniform class prior, whatever the teacher's prior is.
    """

    needs_head: ClassVar[str | None] = None
    balances: ClassVar[bool] = False
    teacher: str
    temperature: PositiveFloat = 2.0
    alpha: NonNegativeFloat = 1.0

    @property
    def label_weight(self) -> float:
        """The factor on the student's ordinary loss, which is computed from the labels."""
        return 1.0

    def for_labels(self, output: Output) -> Output:
        """Return the part of the student's output that goes into its ordinary loss on the labels."""
        return output

    def target(self, softened: Tensor, counts: Tensor) -> Tensor:
        """The logits of the distribution that the student is to learn.

        Args:
            softened: The teacher's logits divided by the temperature. The last dimension is the classes.
            counts: The number of training images in each class, as floats.

        Returns:
            Logits of the same shape, not normalised.
        """
        return softened

    def divergence(self, logits: Tensor, teacher_logits: Tensor, counts: Tensor) -> Tensor:
        target = self.target(teacher_logits / self.temperature, counts)
        return self.alpha * self.temperature**2 * kl_divergence(target, logits / self.temperature)

    def numerators(self, labels: Tensor, batch: Batch, teacher: Output, loss: Loss) -> Tensor:
        """Return the per-image distillation loss as terms × images. `loss` is the student's loss on the labels."""
        return self.divergence(batch.output.logits, teacher.logits, batch.counts)[None]

    def denominators(self, labels: Tensor, counts: Tensor, loss: Loss) -> Tensor:
        """Return each image's weight in each loss term, as terms × images. `labels` covers the global batch."""
        return torch.ones_like(counts)[labels][None]

    def check(self, loss: Loss, teacher_head: str) -> None:
        """Raise a UserError if this cannot work with the student's loss or the teacher's head."""


@register("kd")
class Plain(Distillation):
    """Knowledge distillation (Hinton et al. 2015). The teacher's term has weight `alpha`, the labels' 1 - `alpha`."""

    alpha: Proportion = 0.5
    power: PositiveFloat = 1.0

    @property
    def label_weight(self) -> float:
        return 1 - self.alpha

    def target(self, softened: Tensor, counts: Tensor) -> Tensor:
        return self.power * softened


@register("dive")
class Dive(Plain):
    """DiVE (He et al. 2021): the teacher's probabilities are raised to `power`, which flattens them."""

    power: PositiveFloat = 0.5


@register("bkd")
class Balanced(Distillation):
    """Balanced knowledge distillation (Zhang et al.): the teacher's probabilities times class-balanced weights."""

    balances = True
    beta: Beta = 0.9999

    def target(self, softened: Tensor, counts: Tensor) -> Tensor:
        return softened + class_weights(counts, "cb", 1, self.beta).log()


@register("ssd")
class SoftHead(Distillation):
    """SSD's distillation (Li et al. 2021): the head that predicts learns from the teacher, the other from labels."""

    needs_head = "hard-and-soft"
    alpha: PositiveFloat = 1.0

    def for_labels(self, output: Output) -> Output:
        return output._replace(logits=output.heads[0])


@register("graded")
class Graded(Distillation):
    """Graded distillation (Gong 2024): each of the student's three heads learns from the teacher's matching head."""

    images: Literal["own", "all"] = "own"

    def numerators(self, labels: Tensor, batch: Batch, teacher: Output, loss: Loss) -> Tensor:
        divergence = self.divergence(batch.output.heads, teacher.heads, batch.counts)
        return cast(ThreeHeadLoss, loss).over_heads(divergence * self._taught(labels, batch.counts, loss))

    def denominators(self, labels: Tensor, counts: Tensor, loss: Loss) -> Tensor:
        return cast(ThreeHeadLoss, loss).over_heads(self._taught(labels, counts, loss))

    def check(self, loss: Loss, teacher_head: str) -> None:
        if not isinstance(loss, ThreeHeadLoss) or teacher_head != loss.needs_head:
            raise UserError("graded distillation needs the three-head loss, and a teacher trained with it.")

    def _taught(self, labels: Tensor, counts: Tensor, loss: Loss) -> Tensor:
        owned = cast(ThreeHeadLoss, loss).ownership(labels, counts)
        return owned if self.images == "own" else torch.ones_like(owned)
