"""One checksum for a set of named tensors."""

import json
from collections.abc import Mapping
from typing import Any

import torch
import xxhash
from torch import Tensor


def tensors_checksum(tensors: Mapping[str, Tensor], description: Any = None) -> str:
    checksum = xxhash.xxh3_64(json.dumps(description).encode())
    for name in sorted(tensors):
        checksum.update(f"{name}{tuple(tensors[name].shape)}".encode())
        checksum.update(tensors[name].detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return checksum.hexdigest()
