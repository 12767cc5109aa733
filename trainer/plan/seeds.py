"""Random generators seeded by the position in the run, so that checkpoints need no RNG state."""

from enum import IntEnum
from typing import cast

import numpy as np
import torch


class Purpose(IntEnum):
    """What random numbers are for. Each purpose has its own generator, so one's draws never affect another's."""

    ORDER = 0
    CROP = 1
    AUGMENT = 2
    TARGETS = 3
    DROPOUT = 4
    BACKBONE = 5
    HEAD = 6
    GENERATION = 7
    LOSS = 8
    PARTNERS = 9
    OWN_AUGMENTATION = 10
    CALLBACK = 11
    PATCHES = 12
    OPTIMIZER = 13


def generator(seed: int, stream: int, epoch: int, purpose: Purpose, position: int = 0) -> np.random.Generator:
    return np.random.default_rng([seed, stream, epoch, purpose, position])


def uniform_rows(random: np.random.Generator, rows: range, columns: int) -> np.ndarray:
    """Return only `rows` of the float32 matrix that `random` would draw next, skipping over the earlier rows."""
    skipped, bits = rows.start * columns, cast(np.random.PCG64, random.bit_generator)
    # PCG64 produces float32 values in pairs. If half a pair is still buffered, it counts as one skipped value.
    if skipped and bits.state["has_uint32"]:
        skipped -= 1
    if rows.start:
        bits.advance(skipped // 2)
        random.random(skipped % 2, np.float32)
    return random.random((len(rows), columns), np.float32)


def seed_torch(random: np.random.Generator, device: torch.device, offset: int = 0) -> None:
    """Seed torch's global generators from `random`. Ranks pass their rank as `offset` to get different values."""
    # torch.manual_seed records a stack trace for each kind of device, which is too slow to do at every step.
    seed = int(random.integers(2**62)) + offset
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
