"""Random resized crops: which box of each image is taken, and where its pixels land in the square."""

import math

import numpy as np

MAX_ASPECT = 4 / 3
ATTEMPTS = 10

Region = tuple[slice, slice]


def random_boxes(
    heights: np.ndarray, widths: np.ndarray, min_area: float, random: np.random.Generator, fit: str = "crop"
) -> np.ndarray:
    """Top, left, height and width for each image, distributed as in the usual random resized crop.

    With `fit` "pad" or "squash" the box is drawn on the square that the image is fitted to, and given in the image's
    own pixels. A padded image's box may therefore reach past its edges.
    """
    sides = np.stack([heights, widths]).astype(np.int64)
    canvas = sides if fit == "crop" else np.broadcast_to(sides.max(0), sides.shape)
    area = canvas.prod(0) * random.uniform(min_area, 1, (ATTEMPTS, len(heights)))
    aspect = np.exp(random.uniform(-math.log(MAX_ASPECT), math.log(MAX_ASPECT), area.shape))
    tries = np.sqrt([area / aspect, area * aspect]).round().astype(np.int64)
    fits = ((tries > 0) & (tries <= canvas[:, None])).all(0)
    widest_allowed = np.minimum(canvas, (canvas[::-1] * MAX_ASPECT).round().astype(np.int64))
    size = np.where(fits.any(0), tries[:, fits.argmax(0), np.arange(len(heights))], widest_allowed)
    if fit == "squash":
        size, canvas = np.maximum(1, (size * sides / canvas).round().astype(np.int64)), sides
    # Along each axis the box lies within the image or holds all of it, so that it never shows padding alone.
    slack, margin = sides - size, (canvas - sides) // 2
    first = np.maximum(np.minimum(slack, 0), -margin)
    last = np.minimum(np.maximum(slack, 0), canvas - margin - size)
    corner = np.where(fits.any(0), first + random.integers(last - first + 1), (first + last) // 2)
    return np.concatenate([corner, size]).T


def regions(box: list[int], height: int, width: int, size: int) -> tuple[Region, Region]:
    """The part of `box` that lies within an image, and its place in a square of `size` that shows the whole box."""
    rows, target_rows = _span(box[0], box[2], height, size)
    columns, target_columns = _span(box[1], box[3], width, size)
    return (rows, columns), (target_rows, target_columns)


def _span(start: int, length: int, side: int, size: int) -> tuple[slice, slice]:
    first, end = max(start, 0), min(start + length, side)
    target = min(round((first - start) * size / length), size - 1)
    return slice(first, end), slice(target, max(target + 1, round((end - start) * size / length)))
