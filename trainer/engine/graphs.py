"""Forward and backward as one CUDA graph, for networks whose time goes on launching kernels."""

from collections.abc import Callable

import torch
from torch import Tensor

from longtail.trainer.objective.objective import Targets

EAGER_STEPS = 3  # cuDNN chooses its algorithms in these, which it cannot do while a graph is captured


class Graphed:
    """Stands in for a function that leaves gradients in the parameters. A replay writes them to the same memory."""

    def __init__(self, backward: Callable[[Tensor, Targets], Tensor]) -> None:
        self._backward = backward
        self._stream = torch.cuda.Stream()
        self._graph = torch.cuda.CUDAGraph()
        self._calls = 0

    def __call__(self, inputs: Tensor, targets: Targets) -> Tensor:
        self._calls += 1
        if self._calls <= EAGER_STEPS:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                loss = self._backward(inputs, targets)
            torch.cuda.current_stream().wait_stream(self._stream)
            return loss
        if self._calls == EAGER_STEPS + 1:
            self._inputs, self._targets = inputs.clone(), {name: column.clone() for name, column in targets.items()}
            # Thread-local, since the loader's thread pins memory meanwhile.
            with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
                self._loss = self._backward(self._inputs, self._targets)
        self._inputs.copy_(inputs)
        for name, column in targets.items():
            self._targets[name].copy_(column)
        self._graph.replay()
        return self._loss.clone()
