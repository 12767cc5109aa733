"""Batch norm on several ranks: synchronised over all their images, or local with shared running statistics.

Torch's SyncBatchNorm supports ranks with empty batches. To detect them, it synchronises the host with the GPU three
times in every layer. Our ranks always have equal batch sizes, so one all-reduce per forward or backward pass is enough,
and the host never waits.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


def sync_batch_norm(module: nn.Module) -> None:
    """Replace every batch norm within `module`. Parameters and buffers stay the same objects, under the same names."""
    for name, child in module.named_children():
        if isinstance(child, _BatchNorm) and not isinstance(child, SyncedBatchNorm):
            setattr(module, name, SyncedBatchNorm(child))
        else:
            sync_batch_norm(child)


class StatisticsAverage:
    """Averages the running statistics of unsynchronised batch norm layers over the ranks.

    Without this, the saved statistics would be rank 0's, which reflect only its slice of the latest batches. They are
    averaged after every step, not just before saving, so that when checkpoints are taken does not affect the result.
    """

    def __init__(self, module: nn.Module) -> None:
        norms = [each for each in module.modules() if isinstance(each, _BatchNorm)]
        self._norms = [norm for norm in norms if not isinstance(norm, SyncedBatchNorm)]
        statistics = [value for norm in self._norms for value in (norm.running_mean, norm.running_var)]
        self._statistics = [value for value in statistics if value is not None]
        if self._statistics:
            # In float64 the mean of equal values is exact, so a frozen layer's statistics stay as they are.
            self._joined = torch.cat(self._statistics).double()
            self._pieces = self._joined.split([len(value) for value in self._statistics])

    @torch.no_grad()
    def update(self) -> None:
        """Collective: call on all ranks."""
        if self._statistics and any(norm.training for norm in self._norms):
            torch._foreach_copy_(self._pieces, self._statistics)
            dist.all_reduce(self._joined)
            self._joined /= dist.get_world_size()
            torch._foreach_copy_(self._statistics, self._pieces)


class SyncedBatchNorm(_BatchNorm):
    def __init__(self, local: _BatchNorm) -> None:
        super().__init__(local.num_features, local.eps, local.momentum, local.affine, local.track_running_stats)
        for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
            setattr(self, name, getattr(local, name))
        # timm's BatchNormAct2d also contains the dropout and activation that follow the norm, so keep them.
        self.drop: nn.Module | None = local.drop if isinstance(local, BatchNormAct2d) else None
        self.act: nn.Module | None = local.act if isinstance(local, BatchNormAct2d) else None
        self.train(local.training)

    def _check_input_dim(self, x: Tensor) -> None:
        """Any number of dimensions may follow the channels."""

    def forward(self, x: Tensor) -> Tensor:
        x = (
            _Normalise.apply(x, self.weight, self.bias, *self._statistics(x), self.eps)
            if self.training
            else super().forward(x)
        )
        return self.act(self.drop(x)) if self.act and self.drop else x

    @torch.no_grad()
    def _statistics(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return each channel's mean and variance over all ranks, and update the running statistics."""
        dtype = torch.promote_types(x.dtype, torch.float32)
        variance, mean = torch.var_mean(x.to(dtype), dim=[0, *range(2, x.dim())], correction=0)
        # Use float64, because E[x²] − E[x]² loses precision when the mean is far from zero.
        moments = torch.stack([mean.double(), variance + mean.double().square()]) / dist.get_world_size()
        dist.all_reduce(moments)
        mean, variance = moments[0].to(dtype), (moments[1] - moments[0].square()).clamp(min=0).to(dtype)
        if self.running_mean is not None and self.running_var is not None and self.num_batches_tracked is not None:
            count = _values_per_channel(x)
            self.num_batches_tracked += 1
            rate: Any = 1 / self.num_batches_tracked if self.momentum is None else self.momentum
            self.running_mean.lerp_(mean, rate)
            self.running_var.lerp_(variance * (count / (count - 1)), rate)
        return mean, variance


class _Normalise(torch.autograd.Function):
    """Batch norm with precomputed global statistics. Its backward pass includes their gradient across all ranks."""

    @staticmethod
    def forward(
        context: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, eps: float
    ) -> Tensor:
        context.save_for_backward(x, weight, mean, (variance + eps).rsqrt())
        return F.batch_norm(x, mean, variance, weight, bias, training=False, eps=eps)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, inverse_std = context.saved_tensors
        others, shape = [0, *range(2, x.dim())], (-1, *[1] * (x.dim() - 2))
        normalised = (x - mean.view(shape)) * inverse_std.view(shape)
        # The weight and bias gradients are returned without an all-reduce, since DDP and ZeRO average them later.
        of_weight, of_bias = (gradient * normalised).sum(others), gradient.sum(others, dtype=mean.dtype)
        means = torch.stack([of_weight, of_bias]) / _values_per_channel(x)
        dist.all_reduce(means)
        scale = inverse_std if weight is None else inverse_std * weight
        of_x = (gradient - normalised * means[0].view(shape) - means[1].view(shape)) * scale.view(shape)
        gradients = zip((of_x.to(x.dtype), of_weight, of_bias, None, None, None), context.needs_input_grad, strict=True)
        return tuple(value if is_needed else None for value, is_needed in gradients)


def _values_per_channel(x: Tensor) -> int:
    return x.numel() // x.shape[1] * dist.get_world_size()
