"""Random resized crops: drawing each image's box, and cropping whole batches of small images at once."""

import math

import numpy as np
import torch
from torch import Tensor

from longtail.trainer.data.transfer import to_device

MAX_ASPECT = 4 / 3
ATTEMPTS = 10

Region = tuple[slice, slice]


def random_boxes(
    heights: np.ndarray,
    widths: np.ndarray,
    min_area: float,
    random: np.random.Generator,
    fit: str = "crop",
    is_window: bool = False,
) -> np.ndarray:
    """Draw a box (top, left, height, width) for each image, distributed as in torchvision's RandomResizedCrop.

    If `fit` is "pad" or "squash", the image is treated as if it were padded or squashed to a square. The box is drawn
    on that square, and converted back to the image's coordinates. With "pad", it may therefore extend past the image's
    edges.

    With `is_window`, only the position is random. The box is then a square, and its area is `min_area` times that of
    the largest square that fits.
    """
    sides = np.stack([heights, widths]).astype(np.int64)
    canvas = sides if fit == "crop" else np.broadcast_to(sides.max(0), sides.shape)
    if is_window:
        area = np.maximum(1, min_area * canvas.min(0, keepdims=True) ** 2)
        aspect = np.ones_like(area)
    else:
        area = canvas.prod(0) * random.uniform(min_area, 1, (ATTEMPTS, len(heights)))
        aspect = np.exp(random.uniform(-math.log(MAX_ASPECT), math.log(MAX_ASPECT), area.shape))
    tries = np.sqrt([area / aspect, area * aspect]).round().astype(np.int64)
    fits = ((tries > 0) & (tries <= canvas[:, None])).all(0)
    widest_allowed = np.minimum(canvas, (canvas[::-1] * MAX_ASPECT).round().astype(np.int64))
    size = np.where(fits.any(0), tries[:, fits.argmax(0), np.arange(len(heights))], widest_allowed)
    if fit == "squash":
        size, canvas = np.maximum(1, (size * sides / canvas).round().astype(np.int64)), sides
    # Along each axis, the box either lies within the image or covers all of it. So it never shows only padding.
    slack, margin = sides - size, (canvas - sides) // 2
    first = np.maximum(np.minimum(slack, 0), -margin)
    last = np.minimum(np.maximum(slack, 0), canvas - margin - size)
    corner = np.where(fits.any(0), first + random.integers(last - first + 1), (first + last) // 2)
    return np.concatenate([corner, size]).T


def regions(box: list[int], height: int, width: int, size: int) -> tuple[Region, Region]:
    """Return the part of `box` inside the image, and where that part lands when the box is resized to `size`."""
    rows, target_rows = _span(box[0], box[2], height, size)
    columns, target_columns = _span(box[1], box[3], width, size)
    return (rows, columns), (target_rows, target_columns)


def _span(start: int, length: int, side: int, size: int) -> tuple[slice, slice]:
    first, end = max(start, 0), min(start + length, side)
    target = min(round((first - start) * size / length), size - 1)
    return slice(first, end), slice(target, max(target + 1, round((end - start) * size / length)))


class BatchCropper:
    """Crops and resizes a batch of small images with two matrix products, bit-identical to `draw_box`.

    It matches bit for bit because torch resizes uint8 images with 16-bit fixed-point weights, and float32 can sum such
    products without rounding error.
    """

    def __init__(self, side: int, size: int, device: torch.device) -> None:
        table = np.zeros((side + 1, size, 2 * side), np.float32)
        for length in range(1, side + 1):
            table[length, :, side : side + length] = _weights(length, size)
        # The resize matrices (size × side), indexed by a box's length along one axis and by the distance from the box's
        # start to the image's far edge.
        self._weights = to_device(table, device).unfold(2, side, 1).transpose(1, 2)
        self.side, self.size = side, size

    def __call__(self, images: Tensor, boxes: np.ndarray) -> Tensor:
        """Crop one box from each uint8 image (images × side × side × 3), and return images × size × size × 3."""
        count, side, size = len(images), self.side, self.size
        lengths, distances = to_device(np.stack([boxes[:, 2:].T, side - boxes[:, :2].T]), images.device)
        down, across = self._weights[lengths, distances]
        planes = images.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
        planes = torch.bmm(planes.view(count, 3 * side, side), across.mT).add_(0.5).floor_()
        planes = torch.matmul(down[:, None], planes.view(count, 3, side, size)).add_(0.5)
        return planes.permute(0, 2, 3, 1).to(torch.uint8, memory_format=torch.contiguous_format)


def _weights(length: int, size: int) -> np.ndarray:
    """Return the size × length matrix for antialiased bilinear resizing, rounded like torch's weights for uint8."""
    scale = length / size
    distances = np.arange(length) + 0.5 - scale * (np.arange(size)[:, None] + 0.5)
    weights = np.maximum(0, 1 - np.abs(distances) / max(scale, 1))
    weights /= weights.sum(1, keepdims=True)
    unit = max(2**bits for bits in range(23) if np.floor(weights.max() * 2**bits + 0.5) < 2**15)
    return np.floor(weights * unit + 0.5) / unit
