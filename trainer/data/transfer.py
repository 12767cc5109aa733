"""Copies to the device that do not make the host wait."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor


def to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(np.ascontiguousarray(values)) if isinstance(values, np.ndarray) else values
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def copied(batches: Iterable[Tensor], device: torch.device, overlap: bool) -> Iterator[Tensor]:
    """Copy batches to the device. With `overlap`, a separate CUDA stream copies while the previous step still runs."""
    if not (overlap and device.type == "cuda"):
        yield from (to_device(batch, device) for batch in batches)
        return
    stream = torch.cuda.Stream(device)
    for batch in batches:
        with torch.cuda.stream(stream):
            arriving = to_device(batch, device)
        compute = torch.cuda.current_stream(device)
        compute.wait_stream(stream)
        arriving.record_stream(compute)
        yield arriving
