"""Normalising pixel values from 0 to 255 by a mean and a standard deviation."""

import torch
from torch import Tensor

from longtail.trainer.config.settings.images import Preprocessing


def gain_and_shift(preprocessing: Preprocessing) -> tuple[Tensor, Tensor]:
    """Return each colour's factor and offset."""
    mean, std = torch.tensor([preprocessing.mean, preprocessing.std])
    return 1 / (255 * std), -mean / std


def normalised(pixels: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    images = pixels.to(gain.dtype, memory_format=torch.channels_last, copy=True)
    size = images.shape[-1]
    # Flatten the width and channel dimensions first, since a CPU is several times slower at broadcasting over a last
    # dimension of size 3.
    rows = images.permute(0, 2, 3, 1).flatten(2).mul_(gain.repeat(size)).add_(shift.repeat(size))
    return rows.unflatten(2, (size, 3)).permute(0, 3, 1, 2)
