"""The part of an image that a network sees: a random box in training, the centre otherwise."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from longtail.trainer.settings.images import Preprocessing

MAX_ASPECT = 4 / 3
ATTEMPTS = 10


def random_boxes(heights: np.ndarray, widths: np.ndarray, min_area: float, random: np.random.Generator) -> np.ndarray:
    """Top, left, height and width for each image, distributed as in the usual random resized crop."""
    sides = np.stack([heights, widths]).astype(np.int64)
    area = sides.prod(0) * random.uniform(min_area, 1, (ATTEMPTS, len(heights)))
    aspect = np.exp(random.uniform(-math.log(MAX_ASPECT), math.log(MAX_ASPECT), area.shape))
    tries = np.sqrt([area / aspect, area * aspect]).round().astype(np.int64)
    fits = ((tries > 0) & (tries <= sides[:, None])).all(0)
    widest_allowed = np.minimum(sides, (sides[::-1] * MAX_ASPECT).round().astype(np.int64))
    size = np.where(fits.any(0), tries[:, fits.argmax(0), np.arange(len(heights))], widest_allowed)
    corner = np.where(fits.any(0), random.integers(sides - size + 1), (sides - size) // 2)
    return np.concatenate([corner, size]).T


def resized_box(pixels: np.ndarray, box: list[int], size: int) -> np.ndarray:
    top, left, height, width = box
    # Torch's vectorised antialiasing takes packed channels-last bytes; any other layout is three times slower.
    crop = torch.from_numpy(np.ascontiguousarray(pixels[top : top + height, left : left + width]))
    resized = F.interpolate(crop[None].permute(0, 3, 1, 2), (size, size), mode="bilinear", antialias=True)
    return resized[0].permute(1, 2, 0).numpy()


def centre_view(pixels: np.ndarray, size: int, preprocessing: Preprocessing) -> np.ndarray:
    """The short side to `size / crop_fraction`, then the central square, without computing what is cut off."""
    height, width, _ = pixels.shape
    short = math.floor(size / preprocessing.crop_fraction)
    if height == width == size == short:
        return pixels
    new_height, new_width = (short * side // min(height, width) for side in (height, width))
    top, left = round((new_height - size) / 2), round((new_width - size) / 2)
    box = (
        left * width / new_width,
        top * height / new_height,
        (left + size) * width / new_width,
        (top + size) * height / new_height,
    )
    return np.asarray(
        Image.fromarray(pixels).resize((size, size), Image.Resampling[preprocessing.interpolation.upper()], box)
    )
