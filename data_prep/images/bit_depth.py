"""Scaling images of more than 8 bits a channel down to 8 bits.

All images of a set share one *white level*, the pixel value that is mapped to 255. A dim image therefore stays dimmer
than a bright image.
"""

import io

import numpy as np
from PIL import Image, ImageOps

# These are the largest values that sensors of 8, 10, 12, 14 and 16 bits produce.
WHITE_LEVELS = (255, 1023, 4095, 16383, 65535)
PER_FILE = 0  # This special white level means that each file is scaled by its own range of values.
MOST_CLIPPED = 0.05  # At most this fraction of an image's pixel values may exceed the white level.
_MOST_HOT = 0.002
_LEAST_SIDE_JUDGED = 8  # Smaller images are not checked for hot pixels, because one bright pixel may be real content.
_OTHER_BYTE = {";16B": ";16L", ";16L": ";16B", ";16N": ";16B" if np.little_endian else ";16L"}


def white_level_for(peak: int) -> int:
    return next((level for level in WHITE_LEVELS if peak <= level), peak)


def is_deep(image: Image.Image) -> bool:
    """Tell whether an image has more than 8 bits a channel. Call this before its pixels are loaded."""
    return image.mode.startswith(("I", "F")) or any(
        _raw_mode(tile.args).startswith("RGB") and _raw_mode(tile.args)[-4:] in _OTHER_BYTE
        for tile in getattr(image, "tile", ())
    )


def deep_values(image: Image.Image, data: bytes) -> np.ndarray:
    """Return the grey or RGB values at full depth, turned upright. `data` is the file that `image` was opened from."""
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):
        return np.nan_to_num(np.asarray(image), posinf=0, neginf=0)
    # Pillow keeps only the high byte of 16-bit colour. Decoding again with the opposite byte order gives the low byte.
    with Image.open(io.BytesIO(data), formats=[str(image.format)]) as low:
        low.tile = [tile._replace(args=_with_other_byte(tile.args)) for tile in low.tile]
        ImageOps.exif_transpose(low, in_place=True)
        return np.asarray(image)[..., :3].astype(np.uint16) << 8 | np.asarray(low)[..., :3]


def peak_of(values: np.ndarray) -> int | None:
    """Return the largest value, ignoring hot pixels. Return None for floats from 0 to 1, which need no white level."""
    largest = values.max()
    if min(values.shape[:2]) >= _LEAST_SIDE_JUDGED:
        levels = (1, *WHITE_LEVELS) if values.dtype.kind == "f" else WHITE_LEVELS
        for level in (level for level in levels if level < largest):
            if _are_hot_pixels(values, is_above := values > level):
                largest = values.max(where=~is_above, initial=0)
                break
    peak = min(max(0, int(np.ceil(largest))), 1 << 32)
    return None if values.dtype.kind == "f" and peak <= 1 else peak


def _are_hot_pixels(values: np.ndarray, is_bright: np.ndarray) -> bool:
    """Return whether the `is_bright` pixels are sensor faults (hot pixels) and not real content.

    They are faults if they are few, and each is either stuck at 65535 or one of a very few isolated bright pixels.
    """
    if np.count_nonzero(is_bright) > MOST_CLIPPED * is_bright.size:
        return False
    others = is_bright & (values != WHITE_LEVELS[-1])
    pairs = others[1:] & others[:-1]
    has_square = (pairs[:, 1:] & pairs[:, :-1]).any()
    return not has_square and np.count_nonzero(others) <= 3 + _MOST_HOT * others.size


def to_8_bits(image: Image.Image, values: np.ndarray, peak: int | None, white_level: int | None) -> Image.Image:
    """Scale `values` to 8 bits, so that `white_level` becomes 255.

    If `white_level` is None, the first of 255, 1023, 4095, 16383 and 65535 that is at least `peak` is used.
    """
    if peak is None:
        white_level = 1
    elif white_level is None:
        white_level = white_level_for(peak)
    if values.ndim == 3:
        if white_level in (PER_FILE, WHITE_LEVELS[-1]):
            return image
        scaled = Image.fromarray(_scaled(values, white_level))
        if image.mode == "RGBA":
            scaled.putalpha(image.getchannel("A"))
        return scaled
    if white_level == PER_FILE:
        levels = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535)
        white_level = next((level for level in levels if values.max() <= level), values.max())
    grey = _scaled(values, white_level)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _scaled(values: np.ndarray, white_level: float) -> np.ndarray:
    return (values * np.float32(255 / white_level)).round().clip(0, 255).astype(np.uint8)


def _raw_mode(arguments: object) -> str:
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def _with_other_byte(arguments: tuple | str | None) -> tuple | str:
    mode = _raw_mode(arguments)
    swapped = mode[:-4] + _OTHER_BYTE[mode[-4:]]
    return (swapped, *arguments[1:]) if isinstance(arguments, tuple) else swapped
