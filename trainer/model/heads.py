"""Classifiers on a backbone's features. Each can fold itself into one matrix and bias."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat
from torch import Tensor, nn

from longtail.common.errors import UserError
from longtail.trainer.model.backbones import Backbone
from longtail.trainer.settings.parts import Part, register


class Output(NamedTuple):
    """What a network gives for a batch of images."""

    logits: Tensor  # images × classes
    features: Tensor  # images × width
    heads: Tensor  # heads × images × classes; the logits are their sum
    scale: float = 1.0  # of a cosine head
    extras: Mapping[str, Tensor] = MappingProxyType({})  # whatever else a network gives its loss, a row for each image

    def rows(self, rows: slice) -> "Output":
        extras = {name: values[rows] for name, values in self.extras.items()}
        return Output(self.logits[rows], self.features[rows], self.heads[:, rows], self.scale, extras)


class Classifier(nn.Module):
    unit_features = False
    reads_map = False

    def folded(self) -> tuple[Tensor, Tensor]:
        """W and b of logits = W·f + b in evaluation, f being the features (of length 1 if `unit_features`)."""
        raise NotImplementedError

    def forward(self, features: Tensor, feature_map: Tensor) -> Output:
        logits = F.linear(F.normalize(features) if self.unit_features else features, *self.folded())
        return Output(logits, features, logits[None])


class LinearClassifier(Classifier):
    def __init__(self, width: int, outputs: int, unit_features: bool = False) -> None:
        super().__init__()
        layer = nn.Linear(width, outputs)
        self.weight, self.bias, self.unit_features = layer.weight, layer.bias, unit_features

    def folded(self) -> tuple[Tensor, Tensor]:
        return self.weight, self.bias


class CosineClassifier(Classifier):
    unit_features = True

    def __init__(self, width: int, outputs: int, scale: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(F.normalize(torch.empty(outputs, width).uniform_(-1, 1), dim=0))
        self.scale = scale

    def folded(self) -> tuple[Tensor, Tensor]:
        return self.scale * F.normalize(self.weight), self.weight.new_zeros(len(self.weight))

    def forward(self, features: Tensor, feature_map: Tensor) -> Output:
        return super().forward(features, feature_map)._replace(scale=self.scale)


class ScaledClassifier(Classifier):
    """Learns one scale for each class of a linear classifier that stays as it is."""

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
    """Three batch norms before one linear layer. On a backbone without batch norm, only their scales and shifts."""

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
        # In evaluation the whole head is affine, so its answers to zero and to each unit vector give it away.
        like = next(self.parameters())
        probes = torch.cat([like.new_zeros(1, len(like)), torch.eye(len(like)).to(like)])
        logits = self(probes, probes[:, :, None, None]).logits
        return (logits[1:] - logits[0]).T, logits[0]


class Head(Part):
    """The settings of a classifier, as a stage's `head` gives them."""

    keeps_previous_weights: ClassVar[bool] = False

    def build(self, backbone: Backbone, outputs: int, previous: Classifier | None) -> Classifier:
        raise NotImplementedError

    def check(self, previous: "Head | None") -> None:
        """Raise a UserError if this head cannot follow `previous`."""


@register("linear")
class Linear(Head):
    unit_features: bool = False

    def build(self, backbone: Backbone, outputs: int, previous: Classifier | None) -> Classifier:
        return LinearClassifier(backbone.width, outputs, self.unit_features)


@register("cosine")
class Cosine(Head):
    scale: PositiveFloat = 30.0

    def build(self, backbone: Backbone, outputs: int, previous: Classifier | None) -> Classifier:
        return CosineClassifier(backbone.width, outputs, self.scale)


@register("lws")
class LearnableWeightScaling(Head):
    keeps_previous_weights = True

    def build(self, backbone: Backbone, outputs: int, previous: Classifier | None) -> Classifier:
        return ScaledClassifier(*(previous or LinearClassifier(backbone.width, outputs)).folded())

    def check(self, previous: Head | None) -> None:
        if not isinstance(previous, Linear) or previous.unit_features:
            raise UserError("an lws head scales a linear head that an earlier stage has trained.")


@register("three-head")
class ThreeHead(Head):
    shared: bool = True

    def build(self, backbone: Backbone, outputs: int, previous: Classifier | None) -> Classifier:
        return ThreeHeadClassifier(backbone, outputs, self.shared)
