"""The ResNets of depth 6n+2 that He et al. (2016) made for CIFAR."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

WIDTHS = (16, 32, 64)
NormLayer = Callable[[int], nn.Module]


def _convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    nn.init.kaiming_normal_(layer.weight)
    return layer


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, norm: NormLayer) -> None:
        super().__init__()
        self.stride, self.new_channels = stride, outputs - inputs
        self.conv1, self.bn1 = _convolution(inputs, outputs, stride), norm(outputs)
        self.conv2, self.bn2 = _convolution(outputs, outputs), norm(outputs)

    def forward(self, x: Tensor) -> Tensor:
        residual = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        # Subsample with a 1 × 1 pool, since strided slicing would lose the channels-last layout in the backward pass.
        if self.stride == 2:
            x = F.pad(F.avg_pool2d(x, 1, 2), (0, 0, 0, 0, self.new_channels // 2, self.new_channels // 2))
        return residual.add_(x).relu_()


def residual_stage(inputs: int, width: int, blocks: int, stride: int, norm: NormLayer) -> nn.Sequential:
    return nn.Sequential(Block(inputs, width, stride, norm), *(Block(width, width, 1, norm) for _ in range(blocks - 1)))


class CifarResNet(nn.Module):
    """A CIFAR ResNet with timm's interface: `forward_features`, `forward_head` and `feature_info`."""

    def __init__(self, depth: int, norm: NormLayer) -> None:
        super().__init__()
        self.conv1, self.bn1 = _convolution(3, WIDTHS[0]), norm(WIDTHS[0])
        self.layers, self.blocks_per_stage = nn.Sequential(), (depth - 2) // 6
        for inputs, width in zip((WIDTHS[0], *WIDTHS), WIDTHS, strict=False):
            self.layers.append(residual_stage(inputs, width, self.blocks_per_stage, width // inputs, norm))
        self.feature_info = [{"module": f"layers.{i}"} for i in range(len(WIDTHS))]

    def forward_features(self, x: Tensor) -> Tensor:
        return self.layers(self.bn1(self.conv1(x)).relu_())

    def forward_head(self, feature_map: Tensor, pre_logits: bool = True) -> Tensor:
        return F.adaptive_avg_pool2d(feature_map, 1).flatten(1)
