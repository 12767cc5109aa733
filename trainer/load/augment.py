"""Augmentation of a batch on its device. Every choice is drawn for the global batch, then sliced."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from longtail.trainer.load.randaugment import randaugment
from longtail.trainer.load.transfer import to_device
from longtail.trainer.settings.images import Augment

LUMA = (0.299, 0.587, 0.114)


def augmented(images: Tensor, augment: Augment, random: np.random.Generator, total: int, local: slice) -> Tensor:
    """`images`, the slice `local` of `total`, come as images × height × width × 3 and leave channels first."""

    def uniform(columns: int) -> np.ndarray:
        return random.random((total, columns), np.float32)[local]

    choices = uniform(3)
    mirrored = (choices[:, 0] < 0.5) & augment.mirror
    if augment.crop == "pad" and augment.padding:
        offsets = (choices[:, 1:] * (2 * augment.padding + 1)).astype(np.int64)
        images = _shifted(images, augment.padding, offsets)
    images = images.permute(0, 3, 1, 2)
    if mirrored.any():
        change_rows(images, np.flatnonzero(mirrored), lambda chosen: chosen.flip(3))
    for _ in range(augment.randaugment_ops):
        for rows, operation in randaugment(uniform(2), augment.randaugment_magnitude):
            change_rows(images, rows, operation)
    if augment.jitter:
        images = _jittered(images, 1 + augment.jitter * (2 * uniform(3) - 1))
    if augment.cutout:
        images = _cut_out(images, augment.cutout, uniform(2))
    return images


def change_rows(images: Tensor, rows: np.ndarray, change: Callable[[Tensor], Tensor]) -> None:
    packed, index = images.permute(0, 2, 3, 1), to_device(rows, images.device)
    changed = change(packed.index_select(0, index).permute(0, 3, 1, 2))
    packed.index_copy_(0, index, changed.permute(0, 2, 3, 1))


def _shifted(images: Tensor, padding: int, offsets: np.ndarray) -> Tensor:
    """A window of each image after padding it with black, all in one gather of whole rows."""
    count, height, width, _ = images.shape
    padded = F.pad(images.reshape(count, height, 3 * width), (3 * padding, 3 * padding, padding, padding))
    windows = padded.unfold(1, height, 1).unfold(2, 3 * width, 3)
    image, top, left = to_device(np.vstack([np.arange(count), offsets.T]), images.device)
    return windows[image, top, left].view(images.shape)


def _jittered(images: Tensor, factors: np.ndarray) -> Tensor:
    brightness, contrast, saturation = to_device(factors.T, images.device)[:, :, None, None, None]

    def grey(colour: Tensor) -> Tensor:
        return LUMA[0] * colour[:, 0:1] + LUMA[1] * colour[:, 1:2] + LUMA[2] * colour[:, 2:3]

    colour = (images * brightness).clamp_(0, 255)
    colour = torch.lerp(grey(colour).mean((2, 3), keepdim=True), colour, contrast).clamp_(0, 255)
    return torch.lerp(grey(colour), colour, saturation).clamp_(0, 255).round_().to(torch.uint8)


def _cut_out(images: Tensor, share: float, centres: np.ndarray) -> Tensor:
    side = images.shape[-1]
    inside = np.abs(np.arange(side) + 0.5 - side * centres[:, :, None]) < share * side / 2
    rows, columns = to_device(inside, images.device).unbind(1)
    return images.masked_fill_(rows[:, None, :, None] & columns[:, None, None, :], 128)
