"""Changing some images of a batch in place."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from longtail.trainer.load.transfer import to_device

CPU_CHUNK_BYTES = 1 << 19  # of images; with their floats they stay in a core's cache


def change_rows(images: Tensor, rows: np.ndarray, change: Callable[[Tensor, np.ndarray], Tensor]) -> None:
    """Replace `rows` of channels-last `images` by `change(their images, their rows)`, on a CPU a few at a time."""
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
