"""Resized crops of a whole batch of small square images, as two matrix products on their device."""

import numpy as np
import torch
from torch import Tensor

from longtail.trainer.load.transfer import to_device


class BatchCropper:
    """Gives the very bytes of `draw_box`, whose weights are 16-bit fractions that float32 sums without error."""

    def __init__(self, side: int, size: int, device: torch.device) -> None:
        table = np.zeros((side + 1, size, 2 * side), np.float32)
        for length in range(1, side + 1):
            table[length, :, side : side + length] = _weights(length, size)
        # By a box's length and its distance from the far edge: size × side weights.
        self._weights = to_device(table, device).unfold(2, side, 1).transpose(1, 2)
        self.side, self.size = side, size

    def __call__(self, images: Tensor, boxes: np.ndarray) -> Tensor:
        """Images × side × side × 3 bytes and images × 4 boxes in, images × size × size × 3 bytes out."""
        count, side, size = len(images), self.side, self.size
        lengths, distances = to_device(np.stack([boxes[:, 2:].T, side - boxes[:, :2].T]), images.device)
        down, across = self._weights[lengths, distances]
        planes = images.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
        planes = torch.bmm(planes.view(count, 3 * side, side), across.mT).add_(0.5).floor_()
        planes = torch.matmul(down[:, None], planes.view(count, 3, side, size)).add_(0.5)
        return planes.permute(0, 2, 3, 1).to(torch.uint8, memory_format=torch.contiguous_format)


def _weights(length: int, size: int) -> np.ndarray:
    """Size × length weights of antialiased bilinear resizing, rounded as torch rounds them for bytes."""
    scale = length / size
    distances = np.arange(length) + 0.5 - scale * (np.arange(size)[:, None] + 0.5)
    weights = np.maximum(0, 1 - np.abs(distances) / max(scale, 1))
    weights /= weights.sum(1, keepdims=True)
    unit = max(2**bits for bits in range(23) if np.floor(weights.max() * 2**bits + 0.5) < 2**15)
    return np.floor(weights * unit + 0.5) / unit
