"""Augmenting a batch on its device.

Random choices are drawn for the global batch and then sliced, so they do not depend on the number of ranks.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from longtail.trainer.config.settings.images import Augment
from longtail.trainer.data.operations import GREY, apply_operations, change_rows, greyscale, jittered, recoloured
from longtail.trainer.data.policies import autoaugment, randaugment
from longtail.trainer.data.transfer import to_device
from longtail.trainer.data.warps import matrices, random_affine, warped

BLACK = (0, 0, 0)


def augmented(
    images: Tensor,
    augment: Augment,
    random: np.random.Generator,
    total: int,
    local: slice,
    background: tuple[int, ...] = BLACK,
) -> Tensor:
    """Augment this rank's images, which are the slice `local` of a global batch of `total` images.

    The input is a uint8 tensor of images × side × side × 3, and may be changed in place. The result is channels first.
    Corners that a rotation uncovers are filled with `background`, or with black for `crop: pad`.
    """

    def uniform(columns: int) -> np.ndarray:
        return random.random((total, columns), np.float32)[local]

    def by_chance(probability: float) -> np.ndarray:
        return np.flatnonzero(uniform(1) < probability)

    side, every_row, choices = images.shape[1], np.arange(len(images)), uniform(3)
    if augment.crop == "pad" and augment.padding:
        offsets = (choices[:, 1:] * (2 * augment.padding + 1)).astype(np.int64)
        images, background = _shifted(images, augment.padding, offsets), BLACK
    images = images.permute(0, 3, 1, 2)
    if augment.mirror:
        change_rows(images, np.flatnonzero(choices[:, 0] < 0.5), lambda chosen, _: chosen.flip(3))
    if augment.vertical_flip:
        change_rows(images, by_chance(0.5), lambda chosen, _: chosen.flip(2))
    if augment.crop == "affine":
        inverse = random_affine(augment, uniform(6), side)
        change_rows(images, every_row, lambda chosen, rows: _warped_bytes(chosen, inverse[rows], None))
    elif augment.rotation:
        inverse = matrices("rotate", augment.rotation * (2 * uniform(1)[:, 0] - 1), side)
        fill = to_device(np.array(background, np.float32), images.device)[:, None, None]
        change_rows(images, every_row, lambda chosen, rows: _warped_bytes(chosen, inverse[rows], fill))
    if augment.autoaugment:
        for operations in autoaugment(uniform(5), augment.autoaugment, side):
            apply_operations(images, *operations)
    for _ in range(augment.randaugment_ops):
        deviation = augment.randaugment_deviation
        magnitudes = augment.randaugment_magnitude + (deviation and random.normal(0, deviation, total)[local])
        apply_operations(images, *randaugment(uniform(2), magnitudes, side))
    if augment.jitter or augment.hue:
        amounts = 1 + augment.jitter * (2 * uniform(3) - 1)
        if augment.hue:
            amounts = np.hstack([amounts, augment.hue * (2 * uniform(1) - 1)])
        picked = by_chance(augment.jitter_probability) if augment.jitter_probability < 1 else every_row
        change_rows(images, picked, lambda chosen, rows: jittered(chosen, amounts[rows]))
    if augment.saturation or augment.contrast or augment.brightness or augment.tint:
        draws = 2 * uniform(6) - 1
        saturation, contrast = np.exp(draws[:, :2] * (augment.saturation, augment.contrast)).T
        offsets = 255 * (augment.brightness * draws[:, 2:3] + augment.tint * draws[:, 3:])
        change_rows(
            images, every_row, lambda chosen, rows: recoloured(chosen, saturation[rows], contrast[rows], offsets[rows])
        )
    if augment.greyscale:
        change_rows(images, by_chance(augment.greyscale), lambda chosen, _: greyscale(chosen))
    if augment.cutout:
        _cut_out(images, augment.cutout, uniform(2), GREY if augment.cutout_fill == "grey" else 0)
    return images


def _shifted(images: Tensor, padding: int, offsets: np.ndarray) -> Tensor:
    """Pad the images with black and cut a window at each image's offset, all in one indexing operation."""
    count, height, width, _ = images.shape
    padded = F.pad(images.reshape(count, height, 3 * width), (3 * padding, 3 * padding, padding, padding))
    windows = padded.unfold(1, height, 1).unfold(2, 3 * width, 3)
    image, top, left = to_device(np.vstack([np.arange(count), offsets.T]), images.device)
    return windows[image, top, left].view(images.shape)


def _warped_bytes(images: Tensor, inverse: np.ndarray, fill: Tensor | None) -> Tensor:
    return warped(images.contiguous(), inverse, "bilinear", fill).round_().to(torch.uint8)


def _cut_out(images: Tensor, share: float, centres: np.ndarray, fill: int) -> None:
    side = images.shape[-1]
    inside = np.abs(np.arange(side) + 0.5 - side * centres[:, :, None]) < share * side / 2
    rows, columns = to_device(inside, images.device).unbind(1)
    images.masked_fill_(rows[:, None, :, None] & columns[:, None, None, :], fill)
