"""One decoded image as the square that a network sees: a random box in training, a fixed view otherwise."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from longtail.trainer.config.settings.images import Preprocessing
from longtail.trainer.data.crops import regions

# Where a crop lies, as shares of the room that there is above and to the left of it.
CENTRE = (0.5, 0.5)
CORNERS = ((0, 0), (0, 1), (1, 0), (1, 1))
MAX_TORCH_ASPECT = 3  # torch resizes the whole image, where Pillow can leave out what is cut off


def evaluation_view(pixels: np.ndarray, size: int, preprocessing: Preprocessing) -> np.ndarray:
    """What evaluation and prediction show a network: `centre_view`, or with `five_crops` a stack of five views."""
    if preprocessing.five_crops:
        return np.stack(_crops(pixels, size, preprocessing, [CENTRE, *CORNERS]))
    return centre_view(pixels, size, preprocessing)


def centre_view(pixels: np.ndarray, size: int, preprocessing: Preprocessing) -> np.ndarray:
    """Height × width × 3 bytes as size × size × 3, by `preprocessing.fit`."""
    if preprocessing.fit == "crop":
        return _crops(pixels, size, preprocessing, [CENTRE])[0]
    resized = _by_torch if preprocessing.resizer == "torch" else _by_pillow
    if preprocessing.fit == "squash":
        return resized(pixels, size, size, preprocessing.interpolation)
    height, width = (max(1, round(side * size / max(pixels.shape[:2]))) for side in pixels.shape[:2])
    top, left = (size - height) // 2, (size - width) // 2
    square = np.tile(np.array(preprocessing.mean_colour, np.uint8), (size, size, 1))
    square[top : top + height, left : left + width] = resized(pixels, height, width, preprocessing.interpolation)
    return square


def describe_preprocessing(size: int, preprocessing: Preprocessing) -> dict[str, Any]:
    """`evaluation_view` and the normalisation as plain JSON. docs/images.md follows it with Pillow alone."""
    particular: dict[str, dict[str, Any]] = {
        "crop": {"resize_short_side": _short_side(size, preprocessing)},
        "pad": {"crop_fraction": 1.0, "fill": list(preprocessing.mean_colour)},
        "squash": {"crop_fraction": 1.0},
    }
    statistics = {"mean": list(preprocessing.mean), "std": list(preprocessing.std)}
    return dict(preprocessing) | statistics | {"image_size": size} | particular[preprocessing.fit]


def draw_box(pixels: np.ndarray, box: list[int], square: np.ndarray, preprocessing: Preprocessing) -> None:
    """Fill `square` with a box of the image, resized. What lies past the image's edges takes the mean colour."""
    source, target = regions(box, pixels.shape[0], pixels.shape[1], len(square))
    shape = square[target].shape
    if shape != square.shape:
        square[:] = np.tile(np.array(preprocessing.mean_colour, np.uint8), (len(square), 1))
    square[target] = _by_torch(pixels[source], shape[0], shape[1], "bilinear")


def _short_side(size: int, preprocessing: Preprocessing) -> int:
    return math.floor(size / preprocessing.crop_fraction)


def _crops(pixels: np.ndarray, size: int, preprocessing: Preprocessing, places: list[Any]) -> list[np.ndarray]:
    """The short side to `size / crop_fraction`, and then the square at each of `places`."""
    height, width, _ = pixels.shape
    short = _short_side(size, preprocessing)
    if height == width == size == short:
        return [pixels] * len(places)
    new_height, new_width = (short * side // min(height, width) for side in (height, width))
    corners = [(round((new_height - size) * above), round((new_width - size) * before)) for above, before in places]
    if preprocessing.resizer == "torch" and max(new_height, new_width) <= MAX_TORCH_ASPECT * short:
        whole = _by_torch(pixels, new_height, new_width, preprocessing.interpolation)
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


def _by_torch(pixels: np.ndarray, height: int, width: int, interpolation: str) -> np.ndarray:
    # Torch's vectorised antialiasing takes packed channels-last bytes; any other layout is three times slower.
    packed = torch.from_numpy(np.require(pixels, requirements=["C", "W"]))[None].permute(0, 3, 1, 2)
    return F.interpolate(packed, (height, width), mode=interpolation, antialias=True)[0].permute(1, 2, 0).numpy()
