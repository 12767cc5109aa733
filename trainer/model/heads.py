"""Classifier heads on a backbone's features. Each can be reduced (folded) to one weight matrix and a bias."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat
from torch import Tensor, nn

from longtail.common.errors import UserError
from longtail.trainer.config.settings.components import Component, register
from longtail.trainer.model.backbones import Backbone
from longtail.trainer.model.branches import forks


class Output(NamedTuple):
    """What a network gives for a batch of images."""

    logits: Tensor  # images × classes
    features: Tensor  # images × width
    heads: Tensor  # heads × images × classes: the logits of each head or expert, before they are combined
    scale: float = 1.0  # the factor by which a cosine head multiplies its cosines
    is_ensemble: bool = False  # whether `heads` are the members of an ensemble, which each learn on their own

    @property
    def members(self) -> Tensor:
        """The logits that a loss should train, as members × images × classes. A single network is one member."""
        return self.heads if self.is_ensemble else self.logits[None]

    def rows(self, rows: slice) -> "Output":
        return self._replace(logits=self.logits[rows], features=self.features[rows], heads=self.heads[:, rows])

    @classmethod
    def joined(cls, parts: Sequence["Output"]) -> "Output":
        logits, features, heads, *_ = zip(*parts, strict=True)
        return parts[0]._replace(logits=torch.cat(logits), features=torch.cat(features), heads=torch.cat(heads, dim=1))


class Classifier(nn.Module):
    """The module that a `Head` builds, which turns features into logits.

    Subclass it and implement `folded`, which returns the equivalent linear layer. Also override `forward` if the head
    must compute something else during training.

    Class attributes:
        unit_features: Whether the features are scaled to length 1 before the linear layer.
        reads_map: Whether `forward` needs the feature map before pooling.
        members: If more than 1, each of that many equal shares of the features is classified on its own in training.
            The logits are the mean of the shares' logits, which equals the linear layer's output.
    """

    unit_features = False
    reads_map = False
    members = 1

    def folded(self) -> tuple[Tensor, Tensor]:
        """Return the weight (classes × width) and bias of the linear layer that equals this head in evaluation."""
        raise NotImplementedError

    def forward(self, features: Tensor, feature_map: Tensor) -> Output:
        """Classify `features` (images × width). `feature_map` is images × width × rows × columns.

        `feature_map` is the real map before pooling only if `reads_map` is set and the backbone uses average pooling.
        Otherwise it is `features` reshaped to images × width × 1 × 1.
        """
        inputs, (weight, bias) = F.normalize(features) if self.unit_features else features, self.folded()
        if self.members == 1 or not self.training:
            logits = F.linear(inputs, weight, bias)
            return Output(logits, features, logits[None])
        shares = zip(inputs.chunk(self.members, dim=1), weight.chunk(self.members, dim=1), strict=True)
        heads = self.members * torch.stack([F.linear(*share) for share in shares]) + bias
        return Output(heads.mean(0), features, heads, is_ensemble=True)


class LinearClassifier(Classifier):
    def __init__(self, width: int, outputs: int, unit_features: bool = False, members: int = 1) -> None:
        super().__init__()
        layer = nn.Linear(width, outputs)
        self.weight, self.bias, self.unit_features, self.members = layer.weight, layer.bias, unit_features, members

    def folded(self) -> tuple[Tensor, Tensor]:
        return self.weight, self.bias


class CosineClassifier(Classifier):
    unit_features = True

    def __init__(self, width: int, outputs: int, scale: float, members: int = 1) -> None:
        super().__init__()
        self.weight = nn.Parameter(F.normalize(torch.empty(outputs, width).uniform_(-1, 1), dim=0))
        self.scale, self.members = scale, members

    def folded(self) -> tuple[Tensor, Tensor]:
        return self.scale * F.normalize(self.weight), self.weight.new_zeros(len(self.weight))

    def forward(self, features: Tensor, feature_map: Tensor) -> Output:
        return super().forward(features, feature_map)._replace(scale=self.scale)


class ScaledClassifier(Classifier):
    """Learns one scale for each class, on top of a frozen linear classifier."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight.detach().clone(), requires_grad=False)
        self.bias = nn.Parameter(bias.detach().clone(), requires_grad=False)
        self.scales = nn.Parameter(torch.ones_like(bias))

    def folded(self) -> tuple[Tensor, Tensor]:
        return self.scales[:, None] * self.weight, self.scales * self.bias


class ChannelAffine(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def forward(self, feature_map: Tensor) -> Tensor:
        return feature_map * self.weight[:, None, None] + self.bias[:, None, None]


class ThreeHeadClassifier(Classifier):
    """Three heads, each a batch norm followed by a linear layer, which they share if `shared` is set.

    If the backbone has no batch norm, a per-channel scale and shift replaces each batch norm.
    """

    reads_map = True

    def __init__(self, backbone: Backbone, outputs: int, shared: bool) -> None:
        super().__init__()
        self.norms = nn.ModuleList(
            (nn.BatchNorm2d if backbone.has_batch_norm else ChannelAffine)(backbone.width) for _ in range(3)
        )
        self.linears = nn.ModuleList(nn.Linear(backbone.width, outputs) for _ in range(1 if shared else 3))

    def forward(self, features: Tensor, feature_map: Tensor) -> Output:
        pooled = [norm(feature_map).mean((2, 3)) for norm in self.norms]
        heads = torch.stack([self.linears[k % len(self.linears)](own) for k, own in enumerate(pooled)])
        return Output(heads.sum(0), features, heads)

    def folded(self) -> tuple[Tensor, Tensor]:
        # In evaluation the whole head is affine, so its outputs for zero and for each unit vector determine it.
        like = next(self.parameters())
        probes = torch.cat([like.new_zeros(1, len(like)), torch.eye(len(like)).to(like)])
        logits = self(probes, probes[:, :, None, None]).logits
        return (logits[1:] - logits[0]).T, logits[0]


class ExpertsClassifier(Classifier):
    """Averages the logits of one cosine classifier per expert. Each expert's features already have unit norm."""

    def __init__(self, experts: int, width: int, outputs: int, scale: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(F.normalize(torch.empty(experts, outputs, width // experts).uniform_(-1, 1), dim=2))
        self.scale = scale

    def forward(self, features: Tensor, feature_map: Tensor) -> Output:
        by_expert = features.unflatten(1, (len(self.weight), -1)).transpose(0, 1)
        heads = self.scale * by_expert @ F.normalize(self.weight, dim=2).mT
        return Output(heads.mean(0), features, heads, self.scale)

    def folded(self) -> tuple[Tensor, Tensor]:
        weight = self.scale / len(self.weight) * F.normalize(self.weight, dim=2).transpose(0, 1).flatten(1)
        return weight, weight.new_zeros(len(weight))


class HardAndSoftClassifier(Classifier):
    """Two linear layers. `hard` is trained on the labels. `soft` is trained on a teacher, and gives the logits."""

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.hard, self.soft = nn.Linear(width, outputs), nn.Linear(width, outputs)

    def forward(self, features: Tensor, feature_map: Tensor) -> Output:
        heads = torch.stack([self.hard(features), self.soft(features)])
        return Output(heads[1], features, heads)

    def folded(self) -> tuple[Tensor, Tensor]:
        return self.soft.weight, self.soft.bias


class Head(Component):
    """The settings of a classifier head, from a stage's `head` key. Subclass it and implement `build`.

    Class attributes:
        keeps_previous_weights: Whether it reuses the previous head's weights. If so, `Loss.initial_bias` is ignored.
        needs_network: The value that the recipe's `network` must have, such as "experts".
    """

    keeps_previous_weights: ClassVar[bool] = False
    needs_network: ClassVar[str | None] = None

    def build(self, backbone: Backbone, outputs: int, previous: Classifier | None) -> Classifier:
        """Build a new classifier. It may initialise its weights from torch's global generator, which is seeded.

        Args:
            backbone: The backbone that feeds the head. Its features are images × `backbone.width`.
            outputs: The number of classes.
            previous: The network's head at the start of the stage. None for a new network, or when loading a model.

        Returns:
            A module that outputs images × `outputs` logits. Its `folded` method gives the equivalent linear layer.
        """
        raise NotImplementedError

    def check(self, previous: "Head | None") -> None:
        """Raise a UserError if this head cannot replace `previous`, the head of the stage before."""


@register("linear")
class Linear(Head):
    """One linear layer."""

    unit_features: bool = False

    def build(self, backbone: Backbone, outputs: int, previous: Classifier | None) -> Classifier:
        return LinearClassifier(backbone.width, outputs, self.unit_features, backbone.members)


@register("cosine")
class Cosine(Head):
    """`scale` times the cosine between the features and each class's weights, as in Cao et al. (2019)."""

    scale: PositiveFloat = 30.0

    def build(self, backbone: Backbone, outputs: int, previous: Classifier | None) -> Classifier:
        return CosineClassifier(backbone.width, outputs, self.scale, backbone.members)


@register("lws")
class LearnableWeightScaling(Head):
    """LWS (Kang et al. 2020): one learnt factor for each class of a trained linear head."""

    keeps_previous_weights = True

    def build(self, backbone: Backbone, outputs: int, previous: Classifier | None) -> Classifier:
        return ScaledClassifier(*(previous or LinearClassifier(backbone.width, outputs)).folded())

    def check(self, previous: Head | None) -> None:
        if not isinstance(previous, Linear) or previous.unit_features:
            raise UserError("an lws head scales a linear head that an earlier stage has trained.")


@register("three-head")
class ThreeHead(Head):
    """The three summed heads of ResLT (Cui et al. 2023) and graded distillation (Gong 2024)."""

    shared: bool = True

    def build(self, backbone: Backbone, outputs: int, previous: Classifier | None) -> Classifier:
        return ThreeHeadClassifier(backbone, outputs, self.shared)


@register("experts")
class ExpertHeads(Head):
    """RIDE's head (Wang et al. 2021): a cosine classifier for each expert, and the mean of their logits."""

    needs_network = "experts"
    scale: PositiveFloat = 30.0

    def build(self, backbone: Backbone, outputs: int, previous: Classifier | None) -> Classifier:
        return ExpertsClassifier(len(forks(backbone)[0].branches), backbone.width, outputs, self.scale)


@register("hard-and-soft")
class HardAndSoft(Head):
    """SSD's head (Li et al. 2021): one linear layer learns the labels; a second learns from a teacher and predicts."""

    def build(self, backbone: Backbone, outputs: int, previous: Classifier | None) -> Classifier:
        return HardAndSoftClassifier(backbone.width, outputs)
