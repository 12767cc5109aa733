"""Converting an image from its embedded ICC colour profile to sRGB."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

_SRGB = ImageCms.createProfile("sRGB")
_LEVELS = np.arange(0, 256, 15, dtype=np.uint8)
_SAMPLE_COLOURS = Image.fromarray(np.stack(np.meshgrid(_LEVELS, _LEVELS, _LEVELS), axis=-1).reshape(1, -1, 3))
_SAME_WITHIN = 2  # A profile counts as sRGB if it changes no colour by more than this, out of 255.


def transform_to_srgb(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    """Return the transform from the image's ICC profile to sRGB.

    Returns None if the image has no profile, or if its profile is broken or already equivalent to sRGB.
    """
    profile = image.info.get("icc_profile")
    if not profile or not isinstance(profile, bytes):
        return None
    is_grey = image.mode != "P" and Image.getmodebase(image.mode) == "L"
    return _transform(profile, "CMYK" if image.mode == "CMYK" else "L" if is_grey else "RGB")


@lru_cache(maxsize=16)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), _SRGB, mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    sample = _SAMPLE_COLOURS.convert(mode)
    change = np.asarray(transform.apply(sample), np.int16) - np.asarray(sample.convert("RGB"))
    return transform if np.abs(change).max() > _SAME_WITHIN else None
