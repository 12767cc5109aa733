"""Setting a head without training it."""

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveInt

from longtail.common.errors import UserError
from longtail.trainer.config.settings.components import register
from longtail.trainer.config.settings.schema import Config
from longtail.trainer.evaluation.ood import sampled_rows
from longtail.trainer.model.heads import Head
from longtail.trainer.model.network import Network
from longtail.trainer.model.surgery import folded
from longtail.trainer.posthoc.action import Action, ActionContext


class LinearHeadAction(Action):
    allows_coarse_labels = True
    tau: float = 1.0

    def check(self, config: Config, head: Head, is_new_head: bool) -> None:
        super().check(config, head, is_new_head)
        if head.name != "linear":
            raise UserError(f"{self.name} needs a linear head, not {head.name}.")


@register("tau-norm")
class TauNorm(LinearHeadAction):
    """τ-normalisation (Kang et al. 2020): divides each class's weights by their length to the power `tau`."""

    keep_bias: bool = True

    @torch.no_grad()
    def run(self, context: ActionContext, network: Network) -> None:
        weight, bias = network.head.folded()
        weight /= weight.norm(dim=1, keepdim=True) ** self.tau
        if not self.keep_bias:
            bias.zero_()


@register("adjust-logits")
class AdjustLogits(LinearHeadAction):
    """Post-hoc logit adjustment (Menon et al. 2021): subtracts `tau` × log(class frequency) from each class's bias."""

    @torch.no_grad()
    def run(self, context: ActionContext, network: Network) -> None:
        _, bias = network.head.folded()
        bias -= self.tau * torch.from_numpy(np.log(context.pool.counts / context.pool.counts.sum())).to(bias)

    def prior(self, before: np.ndarray, counts: np.ndarray) -> np.ndarray:
        return before * counts.astype(float) ** -self.tau


@register("offset-memorisation")
class OffsetMemorisation(Action):
    """Adds `strength` / √(class size) to each class's logit. The head becomes a linear layer.

    A network memorises the few images of a rare class. It then gives new images of that class lower logits than its
    loss intends. This action makes up for that, so the model has the prior that its loss intends.
    """

    allows_coarse_labels = True
    must_be_last = True  # Later stages would expect the head that it replaces.
    strength: NonNegativeFloat = 4.0

    @torch.no_grad()
    def run(self, context: ActionContext, network: Network) -> None:
        if not (linear := folded(network)):
            context.say(f"{context.stage}: the head equals no linear layer, so its logits are left as they are.")
            return
        network.architecture, network.head = linear.architecture, linear.head
        _, bias = network.head.folded()
        bias += torch.from_numpy(self.strength / np.sqrt(context.pool.counts)).to(bias)

    def prior(self, before: np.ndarray, counts: np.ndarray) -> np.ndarray:
        return before


@register("class-means")
class ClassMeans(Action):
    """Sets each row of a cosine head to its class's mean feature, which classifies well without any training."""

    allows_coarse_labels = True
    uses_features = True
    unit_features: bool = True  # If true, each image's features are scaled to length 1 before averaging.
    images_per_class: PositiveInt | None = None  # The most images to average per class. By default, all of them.

    @torch.no_grad()
    def run(self, context: ActionContext, network: Network) -> None:
        # `start=RUN` has already set the head: trained weights for known classes, and class means for new classes.
        if context.is_warm_start:
            return
        weight = network.head.get_parameter("weight")
        labels, most = context.pool.labels, self.images_per_class
        exact, contents = context.exact_rows, context.images.index["content"]
        rows = exact[sampled_rows(labels[exact], contents[exact], per_class=most or len(labels))]
        sums = (context.features(network, rows) if most else context.features(network).select(rows)).class_sums(
            labels[rows], len(weight), self.unit_features
        )
        weight.copy_(F.normalize(sums))

    def images_read(self, counts: np.ndarray) -> int:
        return int(np.minimum(counts, self.images_per_class or counts).sum())

    def check(self, config: Config, head: Head, is_new_head: bool) -> None:
        if head.name != "cosine":
            raise UserError(f"{self.name} needs head=cosine, not {head.name}.")
