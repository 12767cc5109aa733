"""Antialiased resizing with torch's vectorised kernel, which is about eight times as fast as Pillow's.

Importing torch takes over a second and 300 MB, so it happens only when an image is resized.
"""

import numpy as np


def resize(pixels: np.ndarray, height: int, width: int, interpolation: str) -> np.ndarray:
    """Resize a uint8 array of height × width × 3. `interpolation` is "bilinear" or "bicubic", as in Pillow."""
    import torch

    # The vectorised kernel needs contiguous channels-last bytes. Any other layout is three times slower.
    packed = torch.from_numpy(np.require(pixels, requirements=["C", "W"]))[None].permute(0, 3, 1, 2)
    resized = torch.nn.functional.interpolate(packed, (height, width), mode=interpolation, antialias=True)
    return resized[0].permute(1, 2, 0).numpy()
