"""RandAugment (Cubuk et al. 2020) with an operation of its own for each image, run once for all that share it."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

MAX_MAGNITUDE = 30
GREY = [128.0]


def randaugment(choices: np.ndarray, magnitude: int) -> Iterator[tuple[np.ndarray, Callable[[Tensor], Tensor]]]:
    """Rows and what to do to them. `choices` has two uniform numbers for each image: its operation and its sign."""
    from torchvision.transforms.v2 import functional as tv  # slow to import, and few recipes need it

    def warp(images: Tensor, turn: float = 0, shift: Any = (0, 0), shear: Any = (0, 0)) -> Tensor:
        pixels = [round(share * images.shape[-1]) for share in shift]
        return tv.affine(images, turn, pixels, 1.0, [math.degrees(math.atan(slope)) for slope in shear], fill=GREY)

    operations: list[Callable[[Tensor, float], Tensor]] = [
        lambda images, level: images,
        lambda images, level: warp(images, shear=(0.3 * level, 0)),
        lambda images, level: warp(images, shear=(0, 0.3 * level)),
        lambda images, level: warp(images, shift=(0.45 * level, 0)),
        lambda images, level: warp(images, shift=(0, 0.45 * level)),
        lambda images, level: warp(images, turn=30 * level),
        lambda images, level: tv.adjust_brightness(images, 1 + 0.9 * level),
        lambda images, level: tv.adjust_saturation(images, 1 + 0.9 * level),
        lambda images, level: tv.adjust_contrast(images, 1 + 0.9 * level),
        lambda images, level: tv.adjust_sharpness(images, 1 + 0.9 * level),
        lambda images, level: tv.posterize(images, 8 - round(4 * abs(level))),
        lambda images, level: tv.solarize(images, 255 * (1 - abs(level))),
        lambda images, level: tv.autocontrast(images),
        lambda images, level: tv.equalize(images),
    ]
    picks = 2 * (choices[:, 0].astype(float) * len(operations)).astype(int) + (choices[:, 1] < 0.5)
    for pick in np.unique(picks):
        level = magnitude / MAX_MAGNITUDE * (-1 if pick % 2 else 1)
        yield np.flatnonzero(picks == pick), partial(operations[pick // 2], level=level)
