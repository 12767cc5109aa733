"""Affine warps of a batch of square images, with a matrix for each image."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from longtail.trainer.config.settings.images import Augment
from longtail.trainer.data.transfer import to_device


def rotation(degrees: np.ndarray, side: int) -> tuple:
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return cos, sin, 0, -sin, cos, 0


# Each function gives the six entries of a 2 × 3 inverse matrix. That matrix maps an output pixel's x and y, measured
# from the centre, to its position in the input.
WARPS: dict[str, Callable[[np.ndarray, int], tuple]] = {
    "shear_x": lambda slope, side: (1, slope, 0, 0, 1, 0),
    "shear_y": lambda slope, side: (1, 0, 0, slope, 1, 0),
    "shear_x_from_corner": lambda slope, side: (1, slope, slope * side / 2, 0, 1, 0),
    "shear_y_from_corner": lambda slope, side: (1, 0, 0, slope, 1, slope * side / 2),
    "translate_x": lambda pixels, side: (1, 0, -pixels, 0, 1, 0),
    "translate_y": lambda pixels, side: (1, 0, 0, 0, 1, -pixels),
    "rotate": rotation,
}


def matrices(name: str, amounts: np.ndarray, side: int) -> np.ndarray:
    """Return a 2 × 3 inverse matrix for each image, for the warp `name` in WARPS."""
    return np.stack(np.broadcast_arrays(*WARPS[name](amounts, side)), axis=1).reshape(-1, 2, 3).astype(np.float32)


def random_affine(augment: Augment, draws: np.ndarray, side: int) -> np.ndarray:
    """Return a 2 × 3 inverse matrix for `crop: affine`, from six uniform random numbers for each image."""
    turn, shear, stretch, across, down = (2 * draws[:, 1:] - 1).T
    least, most = augment.zoom
    zoom, aspect = least * (most / least) ** draws[:, 0], np.exp(augment.stretch * stretch / 2)
    inverse = matrices("rotate", augment.rotation * turn, side)
    inverse[:, :, 1] += (augment.shear * shear)[:, None] * inverse[:, :, 0]
    inverse[:, :, :2] *= np.stack([aspect / zoom, 1 / aspect / zoom], axis=1)[:, None]
    inverse[:, :, 2] = augment.shift * side * np.stack([across, down], axis=1)
    return inverse


def warped(images: Tensor, inverse: np.ndarray, mode: str, fill: Tensor | float | None) -> Tensor:
    """Warp images × 3 × side × side, and return floats. Uncovered areas get `fill`, or a reflection if it is None."""
    count, _, side, _ = images.shape
    scaled = to_device(inverse.transpose(0, 2, 1) / np.float32(side / 2), images.device)
    grid = _positions(side, images.device).expand(count, -1, -1).bmm(scaled).view(count, side, side, 2)
    if fill is None:
        return F.grid_sample(images.float(), grid, mode, "reflection", align_corners=False)
    return F.grid_sample(images - fill, grid, mode, align_corners=False).add_(fill)


@cache
def _positions(side: int, device: torch.device) -> Tensor:
    """Return the homogeneous coordinates (x, y, 1) of every pixel, measured from the centre."""
    y, x = np.indices((side, side), np.float32).reshape(2, -1) - (side - 1) / 2
    return to_device(np.stack([x, y, np.ones_like(x)], axis=1), device)
