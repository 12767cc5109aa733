"""Float32 that is float32 on a GPU too."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from longtail.trainer.model.network import Network


@contextmanager
def exact_float32(network: Network) -> Iterator[None]:
    """No autocast, and none of the TF32 arithmetic that cuDNN uses for convolutions by default."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    before = network.autocast, cudnn.allow_tf32, matmul.allow_tf32
    network.autocast, cudnn.allow_tf32, matmul.allow_tf32 = None, False, False
    try:
        yield
    finally:
        network.autocast, cudnn.allow_tf32, matmul.allow_tf32 = before
