"""A wide, shallow network that pools early, modelled on the CIFAR-10 speedrun networks (Jordan 2024)."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from longtail.trainer.model.cifar_resnet import NormLayer

# The mean square of the 2 × 2 patches of normalised photos along 12 basis directions, measured on CIFAR-100's training
# images. The rows are colour directions: brightness, red minus blue, and green minus the other two. The columns are
# spatial directions: the patch's mean, and its horizontal, vertical and diagonal differences.
PATCH_ENERGY = ((14, 0.4, 0.4, 0.065), (1.8, 0.03, 0.03, 0.003), (0.36, 0.008, 0.008, 0.001))
NOISE_ENERGY = 5e-4  # added to each energy, so that whitening does not blow up the weakest directions
# The smallest image sizes at which the stem gets stride 2, and at which a fourth group of layers is added.
STRIDED_STEM_FROM, FOUR_GROUPS_FROM = 48, 112
SMALLEST_MAP = 3  # a group of layers skips its max-pool if the feature map would become smaller than this
MOST_MEMBERS = 64


def whitening_filters() -> Tensor:
    """Return 24 filters of 3 × 2 × 2: twelve that whiten the 2 × 2 patches of photos, and their negatives."""
    colours = F.normalize(torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]]))
    haar = F.normalize(torch.tensor([[1.0, 1], [1, -1]]))
    directions = torch.einsum("kc,iy,jx->kijcyx", colours, haar, haar).reshape(12, 3, 2, 2)
    filters = directions / (torch.tensor(PATCH_ENERGY).view(12, 1, 1, 1) + NOISE_ENERGY).sqrt()
    return torch.cat([filters, -filters])


def _convolution(inputs: int, outputs: int) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    nn.init.dirac_(layer.weight.data[:inputs])  # the first filters start as the identity
    return layer


class Group(nn.Module):
    """A convolution that adds channels, a max-pool, and then `depth` convolutions with one shortcut around them."""

    def __init__(self, inputs: int, width: int, depth: int, pools: bool, norm: NormLayer) -> None:
        super().__init__()
        pool = nn.MaxPool2d(2) if pools else nn.Identity()
        self.entry = nn.Sequential(_convolution(inputs, width), pool, norm(width), nn.SiLU())
        layers = (layer for _ in range(depth) for layer in (_convolution(width, width), norm(width), nn.SiLU()))
        self.residual = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        x = self.entry(x)
        return x + self.residual(x)


class WideNet(nn.Module):
    """The `wideN` backbone, with timm's interface: `forward_features`, `forward_head` and `feature_info`.

    Args:
        width: The number of channels in the first group of layers. Each later group doubles it.
        norm: Makes a normalising layer for a number of channels.
        side: The image size for which the strides and the number of groups are chosen. Other sizes also work.
        depth: The number of residual convolutions in each group.
        expansion: The factor by which a final 1 × 1 convolution multiplies the channels. 0 leaves it out.
    """

    stem: Tensor

    def __init__(self, width: int, norm: NormLayer, side: int, depth: int = 1, expansion: int = 4) -> None:
        super().__init__()
        self.stride = 2 if side >= STRIDED_STEM_FROM else 1
        self.register_buffer("stem", whitening_filters())
        widths = [width << group for group in range(4 if side >= FOUR_GROUPS_FROM else 3)]
        pools = math.floor(math.log2((side // self.stride - 1) / SMALLEST_MAP))
        self.groups = nn.Sequential()
        for at, (inputs, outputs) in enumerate(zip([len(self.stem), *widths], widths, strict=False)):
            self.groups.append(Group(inputs, outputs, depth, at < pools, norm))
        features = expansion * widths[-1]
        last = [nn.Conv2d(widths[-1], features, 1, bias=False), norm(features), nn.SiLU()] if expansion else []
        self.expansion = nn.Sequential(*last)
        self.feature_info = [{"module": f"groups.{at}"} for at in range(len(widths))]

    def whitened(self, images: Tensor) -> Tensor:
        return F.silu(F.conv2d(images, self.stem, stride=self.stride))

    def after_stem(self, whitened: Tensor) -> Tensor:
        return self.expansion(self.groups(whitened))

    def forward_features(self, x: Tensor) -> Tensor:
        return self.after_stem(self.whitened(x))

    def forward_head(self, feature_map: Tensor, pre_logits: bool = True) -> Tensor:
        # Averaging with the channels last gives a channels-last gradient. Any other layout slows the layers before it.
        return feature_map.movedim(1, -1).mean((1, 2))


class WideEnsemble(nn.Module):
    """Several wide networks that see the same images. Their feature maps are concatenated along the channels."""

    def __init__(self, members: list[WideNet]) -> None:
        super().__init__()
        self.members: Any = nn.ModuleList(members)

    def forward_features(self, x: Tensor) -> Tensor:
        whitened = self.members[0].whitened(x)  # The stem is fixed, so it is the same in every member.
        return torch.cat([member.after_stem(whitened) for member in self.members], dim=1)

    def forward_head(self, feature_map: Tensor, pre_logits: bool = True) -> Tensor:
        return self.members[0].forward_head(feature_map)


def wide_network(width: int, norm: NormLayer, members: int = 1, **options: int) -> nn.Module:
    """Build a `WideNet` with these `options`, or an ensemble of them if `members` is more than 1."""
    if not 1 <= members <= MOST_MEMBERS:
        raise ValueError(f"model_options.members must be from 1 to {MOST_MEMBERS}, not {members}.")
    networks = [WideNet(width, norm, **options) for _ in range(members)]
    return WideEnsemble(networks) if members > 1 else networks[0]
