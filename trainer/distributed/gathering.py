"""A differentiable all-gather, since the version in torch is deprecated."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def gather_rows(own: Tensor) -> Tensor:
    """Concatenate the rows of all ranks, in order of rank. Every rank must pass the same number of rows."""
    return _Gather.apply(own)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, own: Tensor) -> Tensor:
        every = own.new_empty(dist.get_world_size() * len(own), *own.shape[1:])
        dist.all_gather(list(every.chunk(dist.get_world_size())), own.contiguous())
        return every

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        # Every rank's loss depends on this rank's rows, so sum the gradient over all ranks and keep our slice.
        gradient = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(gradient)
        return gradient.chunk(dist.get_world_size())[dist.get_rank()]
