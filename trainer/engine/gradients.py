"""Gradient accumulation over this rank's micro-batches."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from longtail.trainer.distributed.replica import Replica
from longtail.trainer.model.heads import Output
from longtail.trainer.model.network import Network
from longtail.trainer.objective.losses import ALL
from longtail.trainer.objective.objective import Objective, Targets
from longtail.trainer.plan.plan import Position
from longtail.trainer.plan.seeds import seed_torch


class NetworkWithLoss(nn.Module):
    """Holds the network and the loss's learnable state, so that DDP and DeepSpeed wrap a single module."""

    def __init__(self, network: Network, objective: Objective) -> None:
        super().__init__()
        self.network, self.loss = network, objective.state

    def forward(self, loss: Callable[[], Tensor]) -> Tensor:
        """Call `loss()`. Computing it inside `forward` lets DDP and DeepSpeed hook into the call and its result."""
        return loss()


class MicroBatch(NamedTuple):
    views: list[Tensor]
    targets: Targets


class GradientAccumulator:
    """Calling it accumulates a batch's gradient in `.grad`, and returns this rank's share of the loss."""

    def __init__(self, module: NetworkWithLoss, replica: Replica, objective: Objective, micro_batch: int) -> None:
        self._module, self._replica, self._objective, self._micro_batch = module, replica, objective, micro_batch

    def __call__(self, views: Sequence[Tensor], targets: Targets, position: Position) -> Tensor:
        objective, network = self._objective, self._module.network
        denominators, micro_batches = objective.denominators(targets), []
        for start in range(0, len(views[0]) // objective.branches, self._micro_batch):
            images = slice(start, start + self._micro_batch)
            own = objective.micro_batch(targets, objective.own, images)
            micro_batches.append(MicroBatch([view[objective.rows_of(images)] for view in views], own))

        if objective.loss.needs_whole_batch and len(micro_batches) > 1:
            own = objective.micro_batch(targets, objective.own, ALL)
            return self._in_two_passes(
                micro_batches,
                lambda output, taught: (objective.numerators(output, own, taught, position) / denominators).sum(),
            )

        def loss(micro_batch: MicroBatch) -> Tensor:
            return (objective.forward(network, *micro_batch, position) / denominators).sum()

        losses = [self._backward(partial(loss, each), is_last=each is micro_batches[-1]) for each in micro_batches]
        return torch.stack(losses).sum()

    def _backward(self, loss: Callable[[], Tensor], is_last: bool) -> Tensor:
        with self._replica.accumulating(is_last):
            value = self._replica.model(loss)
            self._replica.backward(value)
        return value.detach()

    def _in_two_passes(
        self, micro_batches: list[MicroBatch], loss_of: Callable[[Output, Output | None], Tensor]
    ) -> Tensor:
        """Backpropagate a loss that needs the whole batch, keeping only one micro-batch's graph (Gao et al. 2021).

        First, run all micro-batches except the last without gradients. Second, run the last one, compute the loss on
        all outputs, and backpropagate, which also gives the gradients of the earlier outputs. Third, run the earlier
        micro-batches again, and backpropagate those output gradients into the network.
        """
        objective, network, device = self._objective, self._module.network, self._objective.counts.device
        step_seed, earlier = torch.default_generator.initial_seed(), range(len(micro_batches) - 1)

        def run(at: int, with_teacher: bool = True) -> tuple[Output, Output | None]:
            seed_torch(np.random.default_rng([step_seed, at]), device)  # Both passes must use the same dropout.
            return objective.outputs(network, *micro_batches[at], with_teacher)

        with torch.no_grad():
            first = [run(at) for at in earlier]
        leaves = [_as_leaves(own) for own, _ in first]
        # Adding this zero to the loss makes `probe.grad` equal the factor by which `backward` scales the loss.
        probe = torch.zeros((), device=device, requires_grad=True)

        def whole_batch_loss() -> Tensor:
            last, taught = run(len(earlier))
            count, outputs = self._micro_batch, [*leaves, last]
            starts = range(0, len(last.logits), count)
            by_view = [output.rows(slice(start, start + count)) for start in starts for output in outputs]
            teachers = [theirs for theirs in (*(theirs for _, theirs in first), taught) if theirs is not None]
            return loss_of(Output.joined(by_view), Output.joined(teachers) if teachers else None) + probe

        def surrogate_loss(at: int) -> Tensor:
            assert probe.grad is not None
            pairs = zip(run(at, with_teacher=False)[0][:3], leaves[at][:3], strict=True)
            carried = [(value * (leaf.grad / probe.grad)).sum() for value, leaf in pairs if leaf.grad is not None]
            # DDP and ZeRO all-reduce a parameter's gradient only if the last backward pass reaches it. So add a zero
            # term for each parameter outside the backbone.
            outside_backbone = [*network.head.parameters(), *(objective.state.parameters() if objective.state else ())]
            return sum([*carried, *(0 * parameter.sum() for parameter in outside_backbone)], probe.new_zeros(()))

        loss = self._backward(whole_batch_loss, is_last=False)
        # The first pass has already updated batch norm's running statistics, so undo the second pass's updates.
        with restoring(lambda: dict(network.named_buffers())):
            for at in earlier:
                self._backward(partial(surrogate_loss, at), is_last=at == earlier[-1])
        return loss


def _as_leaves(output: Output) -> Output:
    logits, features, heads = (value.clone().requires_grad_() for value in output[:3])
    return output._replace(logits=logits, features=features, heads=heads)


NamedTensors = Callable[[], dict[str, Tensor]]


def snapshot(tensors: NamedTensors) -> Callable[[], None]:
    """Copy the tensors, and return a function that writes the copies back. Tensors are matched by name."""
    copies = {name: value.detach().clone() for name, value in tensors().items()}

    @torch.no_grad()
    def restore() -> None:
        for name, value in tensors().items():
            if name in copies:
                value.copy_(copies[name])

    return restore


@contextmanager
def restoring(tensors: NamedTensors) -> Iterator[None]:
    """Undo any change that the block makes to the tensors."""
    restore = snapshot(tensors)
    yield
    restore()
