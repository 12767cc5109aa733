"""Running a network over a split, each image once however many processes share it."""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing

import numpy as np
import torch
from torch import Tensor

from longtail.data_prep.terminal import progress
from longtail.trainer.step.distributed import Cluster

Batches = Callable[[Iterable[np.ndarray]], Generator[Tensor]]


@torch.no_grad()
def infer(
    batches: Batches,
    count: int,
    compute: Callable[[Tensor], Tensor],
    batch_size: int,
    cluster: Cluster,
    may_stop: Callable[[], object] = lambda: None,
) -> Tensor:
    """`compute` of each of `count` rows, in order, on every process. All call `may_stop` equally often."""
    mine = np.arange(count)[cluster.slice_of(count)]
    requests = [mine[start : start + batch_size] for start in range(0, len(mine), batch_size)]
    results = []
    with closing(batches(requests)) as inputs, progress("Evaluating", count, visible=cluster.is_main) as advance:
        for _ in range(0, count, batch_size * cluster.size):
            may_stop()
            if (batch := next(inputs, None)) is not None:
                results.append(compute(batch))
                advance(len(batch) * cluster.size)
    own = torch.cat(results).cpu().numpy() if results else None
    return torch.from_numpy(np.concatenate([part for part in cluster.gather(own) if part is not None]))
