"""Running a network over a split, each image once however many processes share it."""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing

import numpy as np
import torch
from torch import Tensor

from longtail.common.terminal import progress
from longtail.trainer.distributed.group import ProcessGroup

Batches = Callable[[Iterable[np.ndarray]], Generator[Tensor]]


@torch.no_grad()
def infer(
    batches: Batches,
    count: int,
    compute: Callable[[Tensor], Tensor],
    batch_size: int,
    group: ProcessGroup,
    may_stop: Callable[[], object] = lambda: None,
) -> Tensor:
    """`compute` of each of `count` rows, in order, on every process. All call `may_stop` equally often."""
    local = np.arange(count)[group.slice_of(count)]
    requests = [local[start : start + batch_size] for start in range(0, len(local), batch_size)]
    results = []
    with closing(batches(requests)) as inputs, progress("Evaluating", count, visible=group.is_main) as advance:
        for _ in range(0, count, batch_size * group.size):
            may_stop()
            if (batch := next(inputs, None)) is not None:
                results.append(compute(batch))
                advance(len(batch) * group.size)
    own = torch.cat(results).cpu().numpy() if results else None
    return torch.from_numpy(np.concatenate([part for part in group.gather(own) if part is not None]))
