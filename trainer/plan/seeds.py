"""Every random choice has an address. No generator is ever saved."""

from enum import IntEnum

import numpy as np
import torch


class Purpose(IntEnum):
    ORDER = 0
    CROP = 1
    AUGMENT = 2
    TARGETS = 3
    DROPOUT = 4
    BACKBONE = 5
    HEAD = 6
    GENERATION = 7


def generator(seed: int, stream: int, epoch: int, purpose: Purpose, position: int = 0) -> np.random.Generator:
    return np.random.default_rng([seed, stream, epoch, purpose, position])


def seed_torch(random: np.random.Generator, device: torch.device, offset: int = 0) -> None:
    # torch.manual_seed would record a stack trace for each kind of device, which is slow at every step.
    seed = int(random.integers(2**62)) + offset
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
