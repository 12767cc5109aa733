"""Turning a decoded image into the network's square input: a random crop in training, and a fixed one otherwise."""

import math
from typing import Any

import numpy as np
from PIL import Image

from longtail.data_prep.images.resizing import resize
from longtail.trainer.config.settings.images import Preprocessing
from longtail.trainer.data.crops import regions

# The position of a crop, as the fractions of the spare height and width that lie above it and to its left.
CENTRE = (0.5, 0.5)
CORNERS = ((0, 0), (0, 1), (1, 0), (1, 1))
# More elongated images are resized by Pillow, which can resize just the crop. Torch has to resize the whole image.
MAX_TORCH_ASPECT = 3


def evaluation_view(pixels: np.ndarray, size: int, preprocessing: Preprocessing) -> np.ndarray:
    """Return the input for evaluation and prediction: `centre_view`, or a stack of five views with `five_crops`."""
    if preprocessing.five_crops:
        return np.stack(_crops(pixels, size, preprocessing, [CENTRE, *CORNERS]))
    return centre_view(pixels, size, preprocessing)


def centre_view(pixels: np.ndarray, size: int, preprocessing: Preprocessing) -> np.ndarray:
    """Fit a height × width × 3 image into size × size × 3, by cropping, padding or squashing."""
    if preprocessing.fit == "crop":
        return _crops(pixels, size, preprocessing, [CENTRE])[0]
    resized = resize if preprocessing.resizer == "torch" else _by_pillow
    if preprocessing.fit == "squash":
        return resized(pixels, size, size, preprocessing.interpolation)
    height, width = (max(1, round(side * size / max(pixels.shape[:2]))) for side in pixels.shape[:2])
    top, left = (size - height) // 2, (size - width) // 2
    square = np.tile(np.array(preprocessing.mean_colour, np.uint8), (size, size, 1))
    square[top : top + height, left : left + width] = resized(pixels, height, width, preprocessing.interpolation)
    return square


def describe_preprocessing(size: int, preprocessing: Preprocessing) -> dict[str, Any]:
    """Return the settings of evaluation's resizing, cropping and normalisation as plain JSON.

    docs/images.md shows how to reproduce the preprocessing from them with Pillow.
    """
    particular: dict[str, dict[str, Any]] = {
        "crop": {"resize_short_side": _short_side(size, preprocessing)},
        "pad": {"crop_fraction": 1.0, "fill": list(preprocessing.mean_colour)},
        "squash": {"crop_fraction": 1.0},
    }
    statistics = {"mean": list(preprocessing.mean), "std": list(preprocessing.std)}
    return dict(preprocessing) | statistics | {"image_size": size} | particular[preprocessing.fit]


def draw_box(pixels: np.ndarray, box: list[int], square: np.ndarray, preprocessing: Preprocessing) -> None:
    """Resize a box of the image into `square`. Any part of the box outside the image gets the mean colour."""
    source, target = regions(box, pixels.shape[0], pixels.shape[1], len(square))
    shape = square[target].shape
    if shape != square.shape:
        square[:] = np.tile(np.array(preprocessing.mean_colour, np.uint8), (len(square), 1))
    square[target] = resize(pixels[source], shape[0], shape[1], "bilinear")


def _short_side(size: int, preprocessing: Preprocessing) -> int:
    return math.floor(size / preprocessing.crop_fraction)


def _crops(pixels: np.ndarray, size: int, preprocessing: Preprocessing, places: list[Any]) -> list[np.ndarray]:
    """Resize the short side to `size / crop_fraction`, and return the square crop at each of `places`."""
    height, width, _ = pixels.shape
    short = _short_side(size, preprocessing)
    if height == width == size == short:
        return [pixels] * len(places)
    new_height, new_width = (short * side // min(height, width) for side in (height, width))
    corners = [(round((new_height - size) * above), round((new_width - size) * before)) for above, before in places]
    if preprocessing.resizer == "torch" and max(new_height, new_width) <= MAX_TORCH_ASPECT * short:
        whole = resize(pixels, new_height, new_width, preprocessing.interpolation)
        return [whole[top : top + size, left : left + size] for top, left in corners]
    boxes = [
        (
            left * width / new_width,
            top * height / new_height,
            (left + size) * width / new_width,
            (top + size) * height / new_height,
        )
        for top, left in corners
    ]
    return [_by_pillow(pixels, size, size, preprocessing.interpolation, box) for box in boxes]


def _by_pillow(pixels: np.ndarray, height: int, width: int, interpolation: str, box: Any = None) -> np.ndarray:
    return np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling[interpolation.upper()], box))
