"""The loss for three heads, which learn from all classes, from medium and tail classes, and from tail classes."""

from typing import Literal

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor

from longtail.common.errors import UserError
from longtail.trainer.config.settings.base import Proportion
from longtail.trainer.config.settings.components import register
from longtail.trainer.objective.losses import Batch, Loss
from longtail.trainer.objective.softmax_losses import cross_entropy


@register("three-head")
class ThreeHeadLoss(Loss):
    """The loss of ResLT (Cui et al. 2023) and of Gong (2024): cross-entropy for each head, and for their sum."""

    needs_head = "three-head"
    balances = True
    cuts: tuple[PositiveInt, PositiveInt] | None = None
    fusion: Proportion = 0.005
    reduction: Literal["pooled", "per-head"] = "pooled"

    def rank_cuts(self, classes: int) -> tuple[int, int]:
        return self.cuts or (35 * classes // 100, 70 * classes // 100)

    def ownership(self, labels: Tensor, counts: Tensor) -> Tensor:
        """Return a heads × images mask, which is 1 where the image's class is one that the head is trained on."""
        ranks = counts.argsort(descending=True, stable=True).argsort()[labels]
        return torch.stack([ranks >= cut for cut in (0, *self.rank_cuts(len(counts)))]).to(counts.dtype)

    def over_heads(self, values: Tensor) -> Tensor:
        return values.sum(0, keepdim=True) if self.reduction == "pooled" else values

    def numerators(self, labels: Tensor, batch: Batch) -> Tensor:
        branches = torch.stack([cross_entropy(logits, labels) for logits in batch.output.heads])
        branches = self.over_heads(branches * self.ownership(labels, batch.counts))
        return torch.cat([(1 - self.fusion) * branches, self.fusion * cross_entropy(batch.output.logits, labels)[None]])

    def denominators(self, labels: Tensor, counts: Tensor) -> Tensor:
        owned = self.ownership(labels, counts)
        return torch.cat([self.over_heads(owned), owned[:1]])

    def check(self, counts: np.ndarray) -> None:
        medium, tail = self.rank_cuts(len(counts))
        if not 0 < medium < tail < len(counts):
            raise UserError(
                f"three heads need loss.cuts=[a,b] with 0 < a < b < {len(counts)} classes, not [{medium},{tail}]."
            )
