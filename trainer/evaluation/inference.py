"""Running a network over a split, each image once however many processes share it."""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing

import numpy as np
import torch
from torch import Tensor

from longtail.common.terminal import progress
from longtail.trainer.distributed.group import ProcessGroup

ROWS_PER_EXCHANGE = 8192
Batches = Callable[[Iterable[np.ndarray]], Generator[Tensor]]


@torch.no_grad()
def infer(
    batches: Batches,
    count: int,
    compute: Callable[[Tensor], Tensor],
    batch_size: int,
    group: ProcessGroup,
    may_stop: Callable[[], object] = lambda: None,
    title: str = "Evaluating",
) -> Tensor:
    """`compute` of each of `count` rows, in order, on every process's device. All call `may_stop` equally often."""
    local = np.arange(count)[group.slice_of(count)]
    requests = [local[start : start + batch_size] for start in range(0, len(local), batch_size)]
    result, pending = None, iter(requests)
    with closing(batches(requests)) as inputs, progress(title, count, visible=group.is_main) as advance:
        for _ in range(0, count, batch_size * group.size):
            may_stop()
            if (batch := next(inputs, None)) is not None:
                # Copied out at once: a ViT's features are a view that would keep all its tokens alive.
                values, first = compute(batch), int(next(pending)[0])
                result = values.new_zeros(count, *values.shape[1:]) if result is None else result
                result[first : first + len(values)] = values
                advance(len(values) * group.size)
    shape, dtype = next(filter(None, group.gather(None if result is None else (result.shape, result.dtype))))
    result = torch.zeros(shape, dtype=dtype, device=group.device) if result is None else result
    for rows in result.split(ROWS_PER_EXCHANGE) if group.size > 1 else ():
        rows.copy_(group.sum_on_device(rows))  # each row is zero in all processes but one
    return result
