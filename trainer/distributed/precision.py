"""Choosing the 16-bit floating-point type for a device and a backbone."""

import re

import torch

from longtail.common.machine import has_native_bf16

# These model families are dominated by large matrix products, which bf16 speeds up on a CPU. EfficientNet and MobileNet
# mostly use depthwise convolutions, and gain nothing.
FASTER_IN_CPU_BF16 = re.compile(r"timm/(vit_|deit|swin_|convnext_|resnet\d)")


def half_type(device: torch.device) -> torch.dtype | None:
    """The 16-bit type that `device` computes in natively, if any."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    is_native = device.type == "cpu" and has_native_bf16() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.bfloat16 if is_native else None


def faster_half_type(device: torch.device, model: str) -> torch.dtype | None:
    """Return the 16-bit dtype for `device`, or None if it would not speed up the backbone `model`."""
    return half_type(device) if device.type == "cuda" or FASTER_IN_CPU_BF16.match(model) else None
