"""Comparing many rows with all classes, a block of rows at a time, so that memory stays flat however many there are."""

from collections.abc import Iterator

import torch
from torch import Tensor

SCORES_AT_A_TIME = 1 << 20  # few enough to stay in the processor's cache
ROWS_FOR_WIDE_WEIGHTS = 128  # with fewer, reading the weights takes longer than multiplying them


def rows_per_block(classes: int, width: int = ROWS_FOR_WIDE_WEIGHTS) -> int:
    return max(min(width, ROWS_FOR_WIDE_WEIGHTS), SCORES_AT_A_TIME // classes)


def products(values: Tensor, weight: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Some rows at a time, and those rows of `values @ weight.T`. Each block is written over the one before."""
    size = rows_per_block(*weight.shape)
    block = weight.new_empty(min(size, len(values)), len(weight))
    for start in range(0, len(values), size):
        some = values[start : start + size]
        yield slice(start, start + size), torch.mm(some, weight.T, out=block[: len(some)])
