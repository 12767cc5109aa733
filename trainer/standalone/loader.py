"""The loader of `train`, as an iterable of (images, labels)."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from functools import cached_property
from typing import Any

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor

from longtail.common.errors import UserError
from longtail.common.files import AnyPath
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.trainer.config.settings.base import validated
from longtail.trainer.config.settings.images import Augment, Preprocessing
from longtail.trainer.config.settings.schema import Execution, ImageSize
from longtail.trainer.data.decoded_cache import DecodedCache, cache_limit
from longtail.trainer.data.loader import Loader
from longtail.trainer.data.transfer import to_device
from longtail.trainer.distributed.devices import use_cuda
from longtail.trainer.distributed.group import default_workers
from longtail.trainer.model.normalising import gain_and_shift, normalised
from longtail.trainer.plan.plan import Step
from longtail.trainer.plan.samplers import Sampler
from longtail.trainer.standalone.dataset import ShardDataset
from longtail.trainer.standalone.sampler import ClassAwareSampler


class LoaderSettings(Execution):
    batch_size: PositiveInt
    image_size: ImageSize
    augment: Augment
    preprocessing: Preprocessing
    normalise: bool


def data_loader(
    data: AnyPath | ShardSet,
    batch_size: int = 512,
    sampler: str | Sampler = "instance",
    image_size: int = 224,
    *,
    split: str = "train",
    augment: Mapping[str, Any] | None = None,
    preprocessing: Mapping[str, Any] | None = None,
    normalise: bool = True,
    seed: int = 0,
    epochs: int | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    device: str | torch.device | None = None,
    workers: int | None = None,
    decoded_cache_gb: float | str = "auto",
    cache: AnyPath | None = None,
    cache_gb: float | None = None,
) -> "TrainingLoader | EvaluationLoader":
    """Return the loader that `train` uses. A pass over it yields this rank's `(images, labels)` for one epoch.

    With the same settings, the batches equal those of `train` pixel for pixel, on any number of ranks and workers.

    Args:
        data: A shard set, or its folder or URL.
        batch_size: The images in one step on all ranks together. An epoch's last batch is dropped if it is incomplete.
        sampler, seed, epochs, rank, world_size: As for `ClassAwareSampler`.
        image_size: The side of the square images.
        split: Any split other than "train" is loaded for evaluation: centre crops, in order, each image on one rank.
        augment: A recipe's `augment`, such as `{"randaugment_ops": 2}`. Default: a random resized crop, and mirroring.
        preprocessing: A recipe's `preprocessing`, such as `{"mean": [0.5] * 3, "std": [0.5] * 3}`. Default: ImageNet's.
        normalise: Give float32 images, normalised by that mean and deviation. Otherwise they are uint8.
        device: Where the batches arrive. Default: the current GPU when loading starts, if there is one.
        workers, decoded_cache_gb, cache, cache_gb: As for `train`.

    Returns:
        An iterable with a length, and with the `ShardDataset` as its `dataset`. For the train split it also has
        `set_epoch`, `state_dict` and `load_state_dict`, as `ClassAwareSampler` has.

    Raises:
        UserError: The set cannot be read, or a setting is wrong.
    """
    if split != "train" and (sampler != "instance" or augment):
        raise UserError(f"sampler and augment apply to the train split. The {split} split is loaded for evaluation.")
    given: dict[str, Any] = {
        "batch_size": batch_size,
        "image_size": image_size,
        "normalise": normalise,
        "workers": workers,
    }
    given |= {"augment": augment or {}, "preprocessing": preprocessing or {}, "decoded_cache_gb": decoded_cache_gb}
    settings = validated(LoaderSettings, given)
    dataset = ShardDataset(data, split, cache=cache, cache_gb=cache_gb)
    order = ClassAwareSampler(dataset.labels, sampler, seed, rank, world_size, epochs=epochs)
    return (TrainingLoader if split == "train" else EvaluationLoader)(dataset, order, settings, device)


class _SplitLoader:
    def __init__(
        self,
        dataset: ShardDataset,
        sampler: ClassAwareSampler,
        settings: LoaderSettings,
        device: str | torch.device | None,
    ) -> None:
        self.dataset, self.sampler, self._settings, self._device = dataset, sampler, settings, device

    @cached_property
    def _loader(self) -> Loader:
        """This is built on first use, since Lightning chooses each rank's GPU only in `fit`."""
        settings, store = self._settings, self.dataset.store
        device = torch.empty(0, device=self._device or ("cuda" if use_cuda() else "cpu")).device
        workers = default_workers(device) if settings.workers is None else settings.workers
        val = None if store.name == "train" else store
        cache = DecodedCache(cache_limit(settings.decoded_cache_gb, device), val, settings.image_size)
        return Loader(store, settings.image_size, settings.preprocessing, device, workers, cache=cache)

    @cached_property
    def _gain_and_shift(self) -> list[Tensor]:
        return [values.to(self._loader.device) for values in gain_and_shift(self._settings.preprocessing)]

    def _batch(self, images: Tensor, labels: np.ndarray) -> tuple[Tensor, Tensor]:
        if self._settings.normalise:
            images = normalised(images.flatten(0, -4), *self._gain_and_shift).unflatten(0, images.shape[:-3])
        return images, to_device(labels, self._loader.device)

    def _own_slice(self) -> slice:
        """Return this rank's slice of a whole batch."""
        (rank, world_size), size = self.sampler.place, self._settings.batch_size
        if size % world_size:
            raise UserError(f"batch_size={size} counts the images of all ranks, so {world_size} must divide it.")
        return slice(size * rank // world_size, size * (rank + 1) // world_size)


class TrainingLoader(_SplitLoader):
    """What `data_loader` returns for the train split."""

    def __len__(self) -> int:
        length, size = self.sampler.epoch_length, self._settings.batch_size
        if length < size:
            raise UserError(f"batch_size={size} is more than the {length:,} images of an epoch.")
        return length // size

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        size, own = self._settings.batch_size, self._own_slice()
        (order, start), address = self.sampler.start_pass(), self.sampler.address
        batches = order[: len(self) * size].reshape(-1, size)
        steps = (
            Step(self.dataset.rows[batches[number]], self.dataset.labels[batches[number]], 0.0, address, number)
            for number in range(start // size, len(batches))
        )
        with closing(self._loader.views(steps, own, [self._settings.augment])) as loaded:
            for step, (images,) in loaded:
                self.sampler.reach((step.number + 1) * size)
                yield self._batch(images, step.labels[own])

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. Without this call, each pass is the next epoch."""
        self.sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, int]:
        """Return the position after the last batch that was yielded, however far the workers have read ahead."""
        return self.sampler.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass give the rest of the saved epoch, which may be nothing."""
        self.sampler.load_state_dict(state)


class EvaluationLoader(_SplitLoader):
    """What `data_loader` returns for other splits. No image is repeated, so one rank may have a batch fewer."""

    def _batches(self) -> list[np.ndarray]:
        own, size = self._own_slice(), self._settings.batch_size
        indices = np.arange(len(self.dataset))
        return [indices[at : at + own.stop - own.start] for at in range(own.start, len(indices), size)]

    def __len__(self) -> int:
        return len(self._batches())

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        batches = self._batches()
        with closing(self._loader.evaluation(self.dataset.rows[batch] for batch in batches)) as loaded:
            for images, batch in zip(loaded, batches, strict=True):
                yield self._batch(images, self.dataset.labels[batch])
