"""Class activation maps (CAM): finding an image's foreground, moving it over the background, and drawing a preview."""

import math
from pathlib import Path
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont, ImageOps
from torch import Tensor

from longtail.common.files import atomic_writer
from longtail.trainer.model.network import Network

Geometry = Literal["corrected", "published"]
ROUNDING = 1e-3
CELL, CAPTION = 180, 22  # These are the sizes of a cell and its caption in the preview, in pixels.


def activation_maps(network: Network, images: Tensor, labels: Tensor) -> Tensor:
    """Return class activation maps, as images × height × width, with values from 0 to 1.

    Each channel is weighted by the logit's mean gradient. For a linear head after mean pooling, that equals the class's
    weight, as in the paper. It also works for backbones that have more layers after their last feature map.
    """
    with torch.no_grad():
        feature_map = network.backbone(network.normalised(images))
    with torch.enable_grad():
        feature_map = feature_map.detach().requires_grad_()
        logits = network(network.backbone.pool(feature_map.clone())).logits
        (gradient,) = torch.autograd.grad(logits.gather(1, labels[:, None]).sum(), feature_map)
    maps = (feature_map.detach() * gradient.mean((2, 3), keepdim=True)).sum(1)
    maps = maps - maps.amin((1, 2), keepdim=True)
    peak = maps.amax((1, 2), keepdim=True)
    return torch.where(peak > 0, maps / peak, 1)  # A constant map makes everything foreground.


def resized_maps(maps: Tensor, height: int, width: int) -> Tensor:
    return F.interpolate(maps[:, None], (height, width), mode="bilinear")[:, 0]


def foreground(maps: Tensor, threshold: float) -> Tensor:
    return maps >= (threshold * maps.mean((1, 2), keepdim=True)).minimum(maps.amax((1, 2), keepdim=True))


def inverse_move(mask: np.ndarray, choices: np.ndarray, geometry: Geometry) -> np.ndarray:
    """Return a random 2 × 3 affine matrix that maps an output pixel (x, y, 1) to its source pixel.

    `choices` holds three uniform random numbers. The first picks the kind of move: rotation with scaling, shift, or
    flip. The other two set its amounts.
    """
    size = np.array(mask.shape[::-1])
    spans = [np.flatnonzero(mask.any(axis)) for axis in (0, 1)]
    first = np.array([span[0] for span in spans])
    last = np.array([span[-1] if geometry == "corrected" else span[:2][-1] for span in spans])
    kind = int(3 * choices[0])
    if kind == 0:
        angle, scale = math.radians(int(90 * choices[1]) - 45), 0.8 + int(40 * choices[2]) / 100
        turn = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]]) / scale
        centre = (first + last) / 2
        return np.column_stack([turn, centre - turn @ centre])
    if kind == 1:
        # A minimum range, so that a foreground that fills the whole image can still be shifted.
        least = size // 8 if geometry == "corrected" else 0
        low, high = -np.maximum(first, least), np.maximum(size - 1 - last, least)
        return np.column_stack([np.eye(2), -(low + np.floor((high - low + 1) * choices[1:]))])
    return np.array([[-1, 0, size[0] - 1], [0, 1, 0]], float)


def composite(images: Tensor, masks: Tensor, inverse_moves: Tensor) -> Tensor:
    """Move each image's foreground. Pixels in its old or new position come from the warped image; the rest stay."""
    _, _, height, width = images.shape
    rows, columns = torch.meshgrid(*(torch.arange(side).to(inverse_moves) for side in (height, width)), indexing="ij")
    # This avoids a matrix product, which may run in TF32 and so round the pixel coordinates.
    across, down, offset = inverse_moves[:, None, None].unbind(-1)
    sources = columns[..., None] * across + rows[..., None] * down + offset
    size = sources.new_tensor([width, height])
    has_source = ((sources > -ROUNDING) & (sources < size - 1 + ROUNDING)).all(-1)
    grid = (2 * sources + 1) / size - 1
    moved = F.grid_sample(images.float(), grid, padding_mode="border", align_corners=False).round_().to(torch.uint8)
    moved_masks = F.grid_sample(masks[:, None].float(), grid, mode="nearest", align_corners=False)[:, 0] > 0
    return torch.where(((masks | moved_masks) & has_source)[:, None], moved, images)


def write_cam_picture(path: Path, rows: list[tuple[str, np.ndarray, np.ndarray, list[np.ndarray]]]) -> None:
    """Write a preview in which each row shows a class's name, a source image, its heat map and its new images."""
    from matplotlib import colormaps

    columns = 2 + max(len(results) for *_, results in rows)
    sheet = Image.new("RGB", (columns * CELL, len(rows) * (CELL + CAPTION)), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)
    for row, (name, pixels, heat, results) in enumerate(rows):
        overlay = (0.4 * pixels + 0.6 * 255 * colormaps["inferno"](heat)[..., :3]).astype(np.uint8)
        cells = [(name[:22], pixels), ("heat map", overlay), *(("generated", result) for result in results)]
        for column, (caption, cell) in enumerate(cells):
            left, top = column * CELL + 2, row * (CELL + CAPTION)
            pen.text((left, top + 4), caption, "black", font)
            sheet.paste(ImageOps.contain(Image.fromarray(cell), (CELL - 4, CELL - 4)), (left, top + CAPTION))
    with atomic_writer(path) as file:
        sheet.save(file, "PNG")
