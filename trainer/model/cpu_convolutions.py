"""Convolutions that train in float32 on a CPU, because their gradients in bf16 are slow or wrong there."""

import torch
from torch import Tensor, nn


def _is_depthwise(layer: nn.Conv2d) -> bool:
    return layer.groups == layer.in_channels > 1


class _Guarded(nn.Conv2d):
    def forward(self, images: Tensor) -> Tensor:
        learns = torch.is_grad_enabled() and (images.requires_grad or self.weight.requires_grad)
        in_bf16 = images.is_cpu and torch.is_autocast_enabled("cpu")
        # In bf16, depthwise gradients take up to 25 times as long, and a strided convolution of a 1 × 1 map gets
        # wrong weight gradients.
        if learns and in_bf16 and (_is_depthwise(self) or images.shape[-1] == 1):
            with torch.autocast("cpu", enabled=False):
                return super().forward(images.float()).to(images.dtype)
        return super().forward(images)


def with_cpu_guards(net: nn.Module) -> nn.Module:
    for module in net.modules():
        if type(module) is nn.Conv2d and (_is_depthwise(module) or max(module.stride) > 1):
            module.__class__ = _Guarded
    return net
