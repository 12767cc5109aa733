"""Muon (Jordan et al. 2024): momentum that is orthogonalised before it is applied."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

# The coefficients of the quintic Newton-Schulz iteration, chosen to raise small singular values as fast as possible.
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
ADAMW_BETA2 = 0.999
Shape = tuple[int, ...]


def orthogonalise(stacks: list[Tensor], steps: int, dtype: torch.dtype) -> None:
    """Move the singular values of every matrix close to 1, in place, computing in `dtype`.

    Each stack is a tensor of matrices × rows × columns. Matrices that have the same shape, up to a transpose, go
    through the Newton-Schulz iteration as one batch.
    """
    wide = [stack.mT if stack.shape[1] > stack.shape[2] else stack for stack in stacks]
    norms = [torch.linalg.vector_norm(stack, dim=(1, 2), keepdim=True) for stack in wide]
    torch._foreach_add_(norms, 1e-7)
    linear, cubic, quintic = NEWTON_SCHULZ
    for shape, members in _positions_by_shape([stack.shape[1:] for stack in wide]).items():
        counts = [len(wide[at]) for at in members]
        x = wide[0].new_empty((sum(counts), *shape), dtype=dtype)
        for at, normalised in zip(members, x.split(counts), strict=True):
            torch.div(wide[at], norms[at], out=normalised)
        for _ in range(steps):
            gram = torch.bmm(x, x.mT)
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
        for at, result in zip(members, x.split(counts), strict=True):
            wide[at].copy_(result)


def _stacked_like(parameters: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Allocate an update matrix for each parameter. Matrices of the same shape share one 3-D tensor (a stack).

    Returns a view of each matrix, shaped like its parameter, and the stacks.
    """
    positions = _positions_by_shape([(len(parameter), parameter.numel() // len(parameter)) for parameter in parameters])
    sizes = [len(members) * math.prod(shape) for shape, members in positions.items()]
    views, stacks = list(parameters), []
    for (shape, members), memory in zip(
        positions.items(), parameters[0].new_empty(sum(sizes)).split(sizes), strict=True
    ):
        stacks.append(memory.view(-1, *shape))
        for position, matrix in zip(members, stacks[-1], strict=True):
            # The view is channels-last like a convolution's weights, since foreach kernels need matching strides.
            views[position] = matrix.view(parameters[position].movedim(1, -1).shape).movedim(-1, 1)
    return views, stacks


def _positions_by_shape(shapes: list[Shape]) -> dict[Shape, list[int]]:
    positions = defaultdict(list)
    for position, shape in enumerate(shapes):
        positions[shape].append(position)
    return positions


class Muon(torch.optim.Optimizer):
    """Muon for the parameter groups marked `orthogonal`, and AdamW for the others. Both use decoupled weight decay.

    We do not use torch's Muon or timm's. Torch's does not accept convolution weights, and both always compute in
    bfloat16, which most CPUs only emulate.
    """

    def __init__(
        self, groups: Any, lr: float, momentum: float, nesterov: bool, steps: int, dtype: torch.dtype | None
    ) -> None:
        super().__init__(groups, {"lr": lr, "momentum": momentum, "nesterov": nesterov, "weight_decay": 0.0})
        self._steps, self._dtype = steps, dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            (self._orthogonal_step if group["orthogonal"] else self._adamw_step)(parameters, group)

    def _orthogonal_step(self, parameters: list[Any], group: dict[str, Any]) -> None:
        """Apply Muon's update to all matrices in batches. One at a time, kernel launches would dominate on a GPU."""
        if not parameters:
            return
        for parameter in parameters:
            if not (state := self.state[parameter]):
                state["momentum_buffer"] = torch.zeros_like(parameter)
        gradients = [parameter.grad for parameter in parameters]
        velocities = [self.state[parameter]["momentum_buffer"] for parameter in parameters]
        torch._foreach_mul_(velocities, group["momentum"])
        torch._foreach_add_(velocities, gradients)
        updates, stacks = _stacked_like(parameters)
        if group["nesterov"]:
            torch._foreach_copy_(updates, gradients)
            torch._foreach_add_(updates, velocities, alpha=group["momentum"])
        else:
            torch._foreach_copy_(updates, velocities)
        orthogonalise(stacks, self._steps, self._dtype or stacks[0].dtype)
        torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_add_(parameters, updates, alpha=-group["lr"])

    def _adamw_step(self, parameters: list[Any], group: dict[str, Any]) -> None:
        for parameter in parameters:
            if not (state := self.state[parameter]):
                state["step"] = torch.zeros(())
                state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(parameter), torch.zeros_like(parameter)
        means, squares, steps = (
            [self.state[p][kind] for p in parameters] for kind in ("exp_avg", "exp_avg_sq", "step")
        )
        gradients = [parameter.grad for parameter in parameters]
        rates = {"lr": group["lr"], "weight_decay": group["weight_decay"], "beta1": group["momentum"]}
        adamw(
            parameters, gradients, means, squares, [], steps,
            **rates, beta2=ADAMW_BETA2, eps=1e-8, amsgrad=False, maximize=False,
        )  # fmt: skip
