"""The RandAugment, AutoAugment and colour operations, on uint8 batches of images × 3 × side × side.

They give the same pixels as torchvision. All images that get the same kind of operation are processed together, and the
host never waits for the device.
"""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from longtail.trainer.data.transfer import to_device
from longtail.trainer.data.warps import WARPS, matrices, warped

CPU_CHUNK_BYTES = 1 << 19  # a chunk of this many bytes fits in a core's cache, even after conversion to floats
GREY = 128
VALUES = np.arange(256)
BLUR = np.tile(np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]]) / 13, (3, 1, 1, 1)).astype(np.float32)
# The operations that can be done with a look-up table. Each function takes the strength for each image (images × 1),
# and returns a table of 256 output values for each image.
TABLES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "brightness": lambda factor: np.minimum(255, VALUES.astype(np.float32) * factor.astype(np.float32)),
    "posterize": lambda bits: VALUES & -(1 << 8 - bits.astype(int)),
    "solarize": lambda threshold: np.where(threshold.astype(np.float32) <= VALUES, 255 - VALUES, VALUES),
    "invert": lambda _: 255 - VALUES,
}
LUMA = (0.299, 0.587, 0.114)
# The offsets of red, green and blue in the usual HSV-to-RGB formula, in sixths of the colour wheel.
HUE_OFFSETS = np.array([5, 3, 1], np.float32)


def change_rows(images: Tensor, rows: np.ndarray, change: Callable[[Tensor, np.ndarray], Tensor]) -> None:
    """Replace `images[rows]` with `change(images[rows], rows)`. On a CPU, this is done in cache-sized chunks."""
    packed, on_cpu = images.permute(0, 2, 3, 1), images.device.type == "cpu"
    at_once = max(1, CPU_CHUNK_BYTES // images.shape[1:].numel() if on_cpu else len(rows))
    for start in range(0, len(rows), at_once):
        some = rows[start : start + at_once]
        index = to_device(some, images.device)
        changed = change(packed.index_select(0, index).permute(0, 3, 1, 2), some).permute(0, 2, 3, 1)
        if on_cpu:
            packed.numpy()[some] = changed.contiguous().numpy()  # twenty times as fast as index_copy_
        else:
            packed.index_copy_(0, index, changed)


def apply_operations(images: Tensor, names: np.ndarray, amounts: np.ndarray) -> None:
    """Apply to each image, in place, the operation that `names` gives for it."""
    kernels = list(KERNELS.values())
    kinds = np.select([np.isin(names, kind) for kind in KERNELS], list(range(len(kernels))), default=-1)

    def change(chosen: Tensor, rows: np.ndarray) -> Tensor:
        planar = chosen.contiguous()
        for kind, start, count in zip(*np.unique(kinds[rows], return_index=True, return_counts=True), strict=True):
            some, own = planar[start : start + count], rows[start : start + count]
            some.copy_(kernels[kind](some, names[own], amounts[own]))
        return planar

    change_rows(images, np.argsort(kinds)[np.count_nonzero(kinds < 0) :], change)


def _warp(images: Tensor, names: np.ndarray, amounts: np.ndarray) -> Tensor:
    inverse = np.empty((len(names), 2, 3), np.float32)
    for name in set(names):
        inverse[names == name] = matrices(name, amounts[names == name], images.shape[-1])
    return warped(images, inverse, "nearest", float(GREY))


def _look_up(images: Tensor, names: np.ndarray, amounts: np.ndarray) -> Tensor:
    tables = np.empty((len(names), 256), np.uint8)
    for name in set(names):
        tables[names == name] = TABLES[name](amounts[names == name, None])
    return to_device(tables, images.device).gather(1, images.flatten(1).long()).view(images.shape)


def _blend_with_grey(images: Tensor, names: np.ndarray, amounts: np.ndarray) -> Tensor:
    """Adjust saturation (blend each pixel with its grey value) or contrast (blend it with the image's mean grey)."""
    red, green, blue = images.split(1, dim=1)
    grey = red.mul(0.2989).add_(green, alpha=0.587).add_(blue, alpha=0.114).floor_()
    own, other, by_mean = _for_each_image(images, amounts, 1 - amounts, names == "contrast")
    grey = torch.lerp(grey, grey.mean((2, 3), keepdim=True), by_mean)
    return images.mul(own).addcmul_(grey, other).clamp_(0, 255)


def _sharpen(images: Tensor, names: np.ndarray, amounts: np.ndarray) -> Tensor:
    result = images.float()
    if (inner := result[..., 1:-1, 1:-1]).numel():
        blurred = F.conv2d(result, to_device(BLUR, images.device), groups=3).round_()
        inner.addcmul_(blurred.sub_(inner), *_for_each_image(images, 1 - amounts)).clamp_(0, 255)
    return result


def _autocontrast(images: Tensor, names: np.ndarray, amounts: np.ndarray) -> Tensor:
    darkest = images.amin((2, 3), keepdim=True)
    span = images.amax((2, 3), keepdim=True).sub_(darkest)
    return torch.where(span > 0, (images - darkest).div(span * (1 / 255)).clamp_(0, 255), images)


def _equalize(images: Tensor, names: np.ndarray, amounts: np.ndarray) -> Tensor:
    values = images.flatten(2).long()
    counts = values.new_zeros((len(images), 3, 256)).scatter_add_(2, values, values.new_ones(1).expand_as(values))
    darker = counts.cumsum(2).sub_(counts)
    step = darker.gather(2, values.amax(2, keepdim=True)) // 255
    tables = (darker.add_(step // 2) // step.clamp(min=1)).clamp_(max=255)
    return torch.where(step > 0, tables, to_device(VALUES, images.device)).gather(2, values).view(images.shape)


def _for_each_image(images: Tensor, *numbers: np.ndarray) -> Tensor:
    return to_device(np.array(numbers, np.float32), images.device)[:, :, None, None, None]


KERNELS: dict[tuple[str, ...], Callable[[Tensor, np.ndarray, np.ndarray], Tensor]] = {
    tuple(WARPS): _warp,
    tuple(TABLES): _look_up,
    ("saturation", "contrast"): _blend_with_grey,
    ("sharpness",): _sharpen,
    ("autocontrast",): _autocontrast,
    ("equalize",): _equalize,
}


def jittered(images: Tensor, amounts: np.ndarray) -> Tensor:
    """Scale brightness, contrast and saturation by columns 0 to 2 of `amounts`. Column 3, if any, rotates the hue."""
    brightness, contrast, saturation = to_device(amounts.T[:3], images.device)[:, :, None, None, None]
    colour = images.contiguous().mul(brightness).clamp_(0, 255)
    colour = torch.lerp(_grey(colour).mean((2, 3), keepdim=True), colour, contrast).clamp_(0, 255)
    colour = torch.lerp(_grey(colour), colour, saturation).clamp_(0, 255)
    return (_turned(colour, amounts[:, 3]) if amounts.shape[1] > 3 else colour).round_().to(torch.uint8)


def recoloured(images: Tensor, saturation: np.ndarray, contrast: np.ndarray, offsets: np.ndarray) -> Tensor:
    """Scale each image's saturation and contrast and add its three `offsets`, as one affine colour transform."""
    to_grey = np.tile(LUMA, (3, 1))
    mixing = contrast[:, None, None] * (to_grey + saturation[:, None, None] * (np.eye(3) - to_grey))
    shift = offsets + 127.5 * (1 - contrast[:, None]) + 0.5  # with 0.5 added, the cast to uint8 rounds to nearest
    affine = to_device(np.dstack([mixing, shift]).astype(np.float32), images.device)
    planes = images.to(torch.float32, memory_format=torch.contiguous_format).flatten(2)
    return torch.baddbmm(affine[:, :, 3:], affine[:, :, :3], planes).clamp_(0, 255).to(torch.uint8).view(images.shape)


def greyscale(images: Tensor) -> Tensor:
    return _grey(images.contiguous()).round_().to(torch.uint8).expand_as(images)


def _grey(colour: Tensor) -> Tensor:
    return LUMA[0] * colour[:, 0:1] + LUMA[1] * colour[:, 1:2] + LUMA[2] * colour[:, 2:3]


def _turned(colour: Tensor, turns: np.ndarray) -> Tensor:
    """Rotate each image's hue by `turns` of the colour wheel."""
    red, green, blue = colour.split(1, dim=1)
    value = colour.amax(1, keepdim=True)
    chroma = value - colour.amin(1, keepdim=True)
    hue = torch.where(
        value == red, green - blue, torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    ).div_(chroma.clamp(min=1e-6))
    sixths = hue + to_device(6 * turns[:, None] + HUE_OFFSETS, colour.device)[:, :, None, None]
    sixths.sub_(sixths.div(6).floor_(), alpha=6)
    return value - torch.minimum(sixths, 4 - sixths).clamp_(0, 1).mul_(chroma)
