"""The order in which `train` draws images, as a torch `Sampler`."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch.distributed as dist
from numpy.typing import ArrayLike
from torch.utils.data import DistributedSampler

from longtail.common.errors import UserError
from longtail.trainer.config.settings.components import build_component
from longtail.trainer.plan.plan import epoch_order
from longtail.trainer.plan.samplers import Pool, Sampler


# Lightning splits any sampler over the ranks a second time, unless it is a `DistributedSampler`.
class ClassAwareSampler(DistributedSampler):
    """A torch sampler that draws one class-aware order for each epoch, and gives each rank its share.

    With the same seed, and with `drop_last=True` in the `DataLoader`, the ranks' batches together hold the images that
    `train` has in that step. Each pass over the sampler is a new epoch, so calling `set_epoch` is optional.

    Args:
        labels: The label of each image of any map-style data set.
        sampler: A name such as "class-balanced", "square-root" or "progressive", or your own `longtail.Sampler`.
        seed: It must be the same on all ranks.
        rank, world_size: By default, those of torch.distributed at the time of use, or else of the launcher.
        epochs: The length of training. Only a sampler that changes over time, such as "progressive", needs it.

    Attributes:
        epoch: The current epoch, counted from 0.

    Raises:
        UserError: There is no such sampler, or an argument does not fit the others.
    """

    def __init__(
        self,
        labels: ArrayLike,
        sampler: str | Sampler = "class-balanced",
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        *,
        epochs: int | None = None,
    ) -> None:
        labels = np.asarray(labels)
        if labels.ndim != 1 or not len(labels):
            raise UserError(f"labels must list one label for each image, but its shape is {labels.shape}.")
        if (rank, world_size) != (None, None) and (rank is None or rank not in range(world_size or 0)):
            raise UserError(f"Give both rank and world_size, with 0 <= rank < world_size, not {rank} and {world_size}.")
        _, numbered, counts = np.unique(labels, return_inverse=True, return_counts=True)
        self._pool = Pool(numbered, counts)
        self._rule = sampler if isinstance(sampler, Sampler) else build_component(Sampler, {"name": sampler}, "sampler")
        if not epochs and self._rule.changes_over_time(counts):
            raise UserError("This sampler changes during training. Give epochs=, the length of your training.")
        self._given = None if rank is None or world_size is None else (rank, world_size)
        self.seed, self.epochs, self.epoch_length = seed, epochs, self._rule.length(counts)
        self.epoch, self._is_started = 0, False
        # Positions in the epoch's order, which count the images of all ranks: where the pass starts, and where it is.
        self._start = self._position = 0

    @property
    def place(self) -> tuple[int, int]:
        """The rank and the world size. They are looked up late, since Lightning starts its ranks only in `fit`."""
        if self._given:
            return self._given
        if dist.is_initialized():
            return dist.get_rank(), dist.get_world_size()
        return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))

    def __len__(self) -> int:
        return self.epoch_length // self.place[1]

    def __iter__(self) -> Iterator[int]:
        (rank, world_size), (order, start) = self.place, self.start_pass()
        for position in range(start, len(order) - world_size + 1, world_size):
            self.reach(position + world_size)
            yield int(order[position + rank])

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. If a state of that epoch was just loaded, the pass continues from it."""
        if epoch != self.epoch or self._is_started:
            self.epoch, self._is_started, self._start, self._position = epoch, False, 0, 0

    def state_dict(self, images_done: int | None = None) -> dict[str, int]:
        """Return the position in the order. It is the same on all ranks, and may be loaded on any number of them.

        Args:
            images_done: How many images this rank has trained on in the current pass. Give it when you save within an
                epoch and your `DataLoader` has workers, because it then draws from the sampler some batches ahead.
        """
        position = self._position if images_done is None else self._start + images_done * self.place[1]
        return {"seed": self.seed, "epoch_length": self.epoch_length, "epoch": self.epoch, "position": position}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass give the rest of the saved epoch, which may be nothing."""
        for name in ("seed", "epoch_length"):
            if state[name] != getattr(self, name):
                raise UserError(f"The state was saved with {name}={state[name]}, not {getattr(self, name)}.")
        self.epoch, self._is_started = state["epoch"], False
        self._start = self._position = state["position"]

    def start_pass(self) -> tuple[np.ndarray, int]:
        """Return the epoch's order for all ranks, and the position in it from which this pass continues."""
        if self._is_started:
            self.set_epoch(self.epoch + 1)
        self._is_started = True
        progress = min(1, (self.epoch + 1) / (self.epochs or 1))
        return epoch_order(self._rule, self._pool, progress, self.address), self._start

    def reach(self, position: int) -> None:
        self._position = position

    @property
    def address(self) -> tuple[int, int, int]:
        """What seeds this epoch's generators in `train`: the seed, the first network's stream, and the epoch."""
        return self.seed, 0, self.epoch
