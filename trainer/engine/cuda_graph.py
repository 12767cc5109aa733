"""Capturing a step's forward and backward pass as a CUDA graph, and replaying it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from longtail.trainer.objective.objective import Targets
from longtail.trainer.plan.plan import Position

Backward = Callable[[Sequence[Tensor], Targets, Position], Tensor]
EAGER_STEPS = 3  # cuDNN picks its algorithms during these steps, because it cannot do so during a capture.


class GraphedBackward:
    """Wraps a forward and backward pass. Each replay writes the gradients into the same `.grad` tensors."""

    def __init__(self, backward: Backward) -> None:
        self._backward = backward
        self._stream = torch.cuda.Stream()
        self._graph = torch.cuda.CUDAGraph()
        self._calls = 0

    def __call__(self, views: Sequence[Tensor], targets: Targets, position: Position) -> Tensor:
        self._calls += 1
        if self._calls <= EAGER_STEPS:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                loss = self._backward(views, targets, position)
            torch.cuda.current_stream().wait_stream(self._stream)
            return loss
        if self._calls == EAGER_STEPS + 1:
            self._views = [view.clone() for view in views]
            self._targets = {name: column.clone() for name, column in targets.items()}
            # Use "thread_local" mode, because the loader's thread pins memory during the capture, which would otherwise
            # invalidate it.
            with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
                self._loss = self._backward(self._views, self._targets, position)
        for recorded, view in zip(self._views, views, strict=True):
            recorded.copy_(view)
        for name, column in targets.items():
            self._targets[name].copy_(column)
        self._graph.replay()
        return self._loss.clone()
