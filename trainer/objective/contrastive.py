"""Losses on projected features, and balanced contrastive learning."""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from longtail.common.errors import UserError
from longtail.trainer.config.settings.components import register
from longtail.trainer.model.backbones import Backbone
from longtail.trainer.model.heads import CosineClassifier, LinearClassifier
from longtail.trainer.objective.losses import Batch, Loss
from longtail.trainer.objective.softmax_losses import LogitAdjustment


class Contrastive(LogitAdjustment):
    """Logit-adjusted cross-entropy on an image's first augmented view, plus a contrastive loss on two more views."""

    needs_views = 3
    hidden: PositiveInt = 2048
    dimensions: PositiveInt = 1024
    temperature: PositiveFloat = 0.07
    contrast_weight: NonNegativeFloat = 1.0
    # The projection head's norm. By default it is batch norm if the backbone uses that, and layer norm otherwise.
    norm: Literal["batch", "layer"] | None = None

    def for_backbone(self, backbone: Backbone) -> Loss:
        return self.model_copy(update={"norm": self.norm or ("batch" if backbone.has_batch_norm else "layer")})

    def projection(self, width: int) -> nn.Module:
        hidden = self.hidden
        norm = nn.LayerNorm(hidden) if self.norm == "layer" else nn.BatchNorm1d(hidden, track_running_stats=False)
        return nn.Sequential(nn.Linear(width, hidden), norm, nn.ReLU(), nn.Linear(hidden, self.dimensions))

    def embeddings(self, projection: nn.Module, batch: Batch) -> tuple[Tensor, ...]:
        """Return the normalised embeddings of the second and third views.

        The first view also goes through the projection head, so that its batch norm sees the same batch as in the
        authors' code.
        """
        return F.normalize(projection(torch.cat([view.features for view in batch.views]))).chunk(3)[1:]


@register("bcl")
class BalancedContrastive(Contrastive):
    """BCL (Zhu et al. 2022): a contrastive loss that weights all classes equally and adds a prototype for each."""

    needs_whole_batch = True
    contrast_weight: NonNegativeFloat = 0.35
    label_weight: PositiveFloat = 1.0

    def build(self, counts: Tensor, width: int) -> nn.ModuleDict:
        return nn.ModuleDict({"images": self.projection(width), "prototypes": self.projection(width)})

    def numerators(self, labels: Tensor, batch: Batch) -> Tensor:
        adjusted, contrast = self.per_sample(batch.output.logits, labels, batch), self._contrast(labels, batch)
        batch.log("labels", adjusted)
        batch.log("contrast", contrast)
        return (self.label_weight * adjusted + self.contrast_weight * contrast)[None]

    def _contrast(self, labels: Tensor, batch: Batch) -> Tensor:
        if not isinstance(batch.head, LinearClassifier | CosineClassifier):
            raise UserError("The bcl loss makes its prototypes from the rows of a linear or cosine head. Use one.")
        anchors = torch.stack(self.embeddings(batch.state["images"], batch), dim=1)  # images × 2 × dimensions
        every, classes = batch.gather(anchors).flatten(0, 1), torch.arange(len(batch.counts), device=labels.device)
        pool = torch.cat([every, F.normalize(batch.state["prototypes"](batch.head.weight))])
        pool_labels = torch.cat([batch.gather(labels)[:, None].expand(-1, 2).flatten(), classes])
        similarities = (anchors @ pool.T).to(batch.counts.dtype) / self.temperature

        places = torch.arange(len(pool), device=labels.device)
        is_itself = places[: len(every)].view(-1, 2, 1)[batch.own] == places
        is_same_class = labels[:, None, None] == pool_labels
        ones = torch.ones_like(pool_labels, dtype=similarities.dtype)
        members = torch.zeros_like(batch.counts).index_add_(0, pool_labels, ones)
        others = members[pool_labels] - is_same_class.to(ones.dtype)  # class sizes, not counting the anchor
        averaged = (similarities - others.log()).masked_fill(is_itself, -math.inf).logsumexp(2)
        positives = (similarities * (is_same_class & ~is_itself)).sum(2) / (members[labels, None] - 1)
        return (averaged - positives).mean(1)
