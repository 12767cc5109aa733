"""Computing `features @ class_weights.T` in blocks of rows, so that memory use does not grow with the row count."""

from collections.abc import Iterator

import torch
from torch import Tensor

SCORES_AT_A_TIME = 1 << 20  # A block of this size fits in the processor's cache.
ROWS_FOR_WIDE_WEIGHTS = 128  # With fewer rows, reading the weights takes longer than multiplying by them.


def rows_per_block(classes: int, width: int = ROWS_FOR_WIDE_WEIGHTS) -> int:
    return max(min(width, ROWS_FOR_WIDE_WEIGHTS), SCORES_AT_A_TIME // classes)


def products(values: Tensor, weight: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Compute `values @ weight.T` in blocks of rows, and yield (row slice, block). All blocks share one buffer."""
    size = rows_per_block(*weight.shape)
    block = weight.new_empty(min(size, len(values)), len(weight))
    for start in range(0, len(values), size):
        some = values[start : start + size]
        yield slice(start, start + size), torch.mm(some, weight.T, out=block[: len(some)])
