"""Distributed inference: the ranks divide a split's images between them, and gather the results."""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing

import numpy as np
import torch
from torch import Tensor

from longtail.common.terminal import progress
from longtail.trainer.data.transfer import to_device
from longtail.trainer.distributed.group import ProcessGroup

ROWS_PER_EXCHANGE = 8192
Batches = Callable[[Iterable[np.ndarray]], Generator[Tensor]]


class SharedResult:
    """A tensor with one row for each of `count` images. Exactly one rank fills in each row."""

    def __init__(self, count: int, group: ProcessGroup) -> None:
        self.count, self.group = count, group
        self._values: Tensor | None = None

    def put(self, rows: np.ndarray, values: Tensor) -> None:
        """Store a copy of `values`, because they may be a view that keeps a much larger tensor alive."""
        values = values.to(self.group.device)
        if self._values is None:
            self._values = values.new_zeros(self.count, *values.shape[1:])
        self._values[to_device(rows, self.group.device)] = values

    def joined(self) -> Tensor:
        """Return the rows that all ranks have filled in. Collective: call once on all ranks."""
        group, values = self.group, self._values
        shape, dtype = next(filter(None, group.gather(None if values is None else (values.shape, values.dtype))))
        values = torch.zeros(shape, dtype=dtype, device=group.device) if values is None else values
        for rows in values.split(ROWS_PER_EXCHANGE) if group.size > 1 else ():
            rows.copy_(group.sum_on_device(rows))  # Each row is zero on all ranks but one.
        return values


def local_batches(
    batches: Batches, own: np.ndarray, batch_size: int, group: ProcessGroup, may_stop: Callable[[], object], title: str
) -> Generator[tuple[np.ndarray, Tensor]]:
    """Yield (indices, inputs) batches for this rank's images, `own`. Collective: call on all ranks.

    Every rank calls `may_stop` the same number of times, even if it has fewer batches than the others.
    """
    if not any(shares := group.gather(len(own))):
        return
    requests = [own[start : start + batch_size] for start in range(0, len(own), batch_size)]
    with closing(batches(requests)) as inputs, progress(title, sum(shares), visible=group.is_main) as advance:
        pending = zip(requests, inputs, strict=True)
        for _ in range(0, max(shares), batch_size):
            may_stop()
            if batch := next(pending, None):
                yield batch
                advance(len(batch[0]) * group.size)


@torch.no_grad()
def infer(
    batches: Batches,
    count: int,
    compute: Callable[[Tensor], Tensor],
    batch_size: int,
    group: ProcessGroup,
    may_stop: Callable[[], object] = lambda: None,
    title: str = "Evaluating",
    own: np.ndarray | None = None,
) -> Tensor:
    """Run `compute` on `count` images, and return all results in order. Collective: call on all ranks.

    Each rank computes the images whose indices are in `own`, or by default an equal share of the images.
    """
    result, own = SharedResult(count, group), np.arange(count)[group.slice_of(count)] if own is None else own
    with closing(local_batches(batches, own, batch_size, group, may_stop, title)) as local:
        for rows, inputs in local:
            result.put(rows, compute(inputs))
    return result.joined()
