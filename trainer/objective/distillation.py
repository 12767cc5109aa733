"""What a student learns from a frozen teacher, as terms beside those of its own loss."""

from typing import ClassVar, Literal, cast

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from longtail.common.errors import UserError
from longtail.trainer.model.heads import Output
from longtail.trainer.objective.losses import Batch, Beta, Loss, class_weights
from longtail.trainer.objective.three_head import ThreeHeadLoss
from longtail.trainer.settings.base import Share
from longtail.trainer.settings.parts import Part, register


class Distillation(Part):
    balances: ClassVar[bool] = False
    teacher: str  # an earlier stage, or a run's folder
    temperature: PositiveFloat = 2.0
    alpha: NonNegativeFloat = 1.0

    @property
    def label_weight(self) -> float:
        """What the student's own loss is multiplied by."""
        return 1.0

    def prior(self, own: np.ndarray, teacher: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """The student's prior up to a factor: between its own loss's and its target's, as the two are weighted."""
        target = self.target(torch.from_numpy(np.log(teacher)), torch.from_numpy(counts).double()).numpy()
        share = self.alpha / (self.alpha + self.label_weight)
        return np.exp((1 - share) * np.log(own) + share * (target - target.max()))

    def target(self, softened: Tensor, counts: Tensor) -> Tensor:
        """The logits of the target distribution, from the teacher's logits over the temperature."""
        return softened

    def divergence(self, logits: Tensor, teacher_logits: Tensor, counts: Tensor) -> Tensor:
        target = self.target(teacher_logits / self.temperature, counts).log_softmax(-1)
        student = (logits / self.temperature).log_softmax(-1)
        return self.alpha * self.temperature**2 * F.kl_div(student, target, reduction="none", log_target=True).sum(-1)

    def numerators(self, labels: Tensor, batch: Batch, teacher: Output, loss: Loss) -> Tensor:
        return self.divergence(batch.output.logits, teacher.logits, batch.counts)[None]

    def denominators(self, labels: Tensor, counts: Tensor, loss: Loss) -> Tensor:
        return torch.ones_like(counts)[labels][None]

    def check(self, loss: Loss, teacher_head: str) -> None:
        """Raise a UserError if this cannot work with the student's loss or the teacher's head."""


@register("kd")
class Plain(Distillation):
    alpha: Share = 0.5
    power: PositiveFloat = 1.0

    @property
    def label_weight(self) -> float:
        return 1 - self.alpha

    def target(self, softened: Tensor, counts: Tensor) -> Tensor:
        return self.power * softened


@register("dive")
class Dive(Plain):
    power: PositiveFloat = 0.5


@register("bkd")
class Balanced(Distillation):
    balances = True
    beta: Beta = 0.9999

    def target(self, softened: Tensor, counts: Tensor) -> Tensor:
        return softened + class_weights(counts, "cb", 1, self.beta).log()


@register("graded")
class Graded(Distillation):
    """Each of the teacher's three heads into the student's. The cuts and the reduction are those of its loss."""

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
