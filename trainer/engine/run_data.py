"""A run's data: the loaders, classes and labels that it builds from a shard set."""

from pathlib import Path

import numpy as np

from longtail.data_prep.dataset.shard_set import ImageStore, ShardSet
from longtail.trainer.config.recipe.stages import Stage
from longtail.trainer.config.settings.schema import Config
from longtail.trainer.data.decoded_cache import DecodedCache, cache_limit
from longtail.trainer.data.generated import GeneratedImages
from longtail.trainer.data.loader import Loader
from longtail.trainer.data.transfer import to_device
from longtail.trainer.distributed.group import ProcessGroup
from longtail.trainer.objective.objective import LabelSets
from longtail.trainer.plan.samplers import Pool


def scored_split(config: Config, shard_set: ShardSet) -> str:
    """Return the name of the split that the run's results are measured on."""
    return config.scored_split or shard_set.scored_split


class RunData:
    """A run's loaders and labels. The network has one output for each class that has training images.

    Attributes:
        class_ids: The set's class id for each output.
        class_names: The class name for each output.
        counts: The number of training images for each output, including its share of those with coarse labels.
        coarse: The set's coarse labels, which have no outputs.
        exact_rows: The rows of `train` whose label is a class, and not a coarse one.
    """

    def __init__(self, shard_set: ShardSet, config: Config, group: ProcessGroup, folder: Path) -> None:
        self.shard_set, self._config, self._group, self._folder = shard_set, config, group, folder
        self.train = shard_set.split("train")
        self.coarse = shard_set.manifest.coarse_labels("train")
        self.exact_rows = np.flatnonzero(self.coarse.levels[self.train.labels] == 0)
        self.class_ids = np.flatnonzero(self.coarse.counts)
        self.class_names = [shard_set.classes[class_id] for class_id in self.class_ids]
        self.counts = self.coarse.counts[self.class_ids]
        val = shard_set.split("val") if "val" in shard_set else None
        self._decoded_cache = DecodedCache(cache_limit(config.decoded_cache_gb, group.device), val, config.image_size)
        self._loaders: dict[tuple, Loader] = {}

    def generated(self, stage: Stage) -> GeneratedImages:
        """Return the place in the run's folder where `stage` stores the images that it generates."""
        return GeneratedImages(self._folder / "generated" / stage.name)

    def loader(self, split: str, generated: Stage | None = None, size: int | None = None) -> Loader:
        """Return the loader of a split.

        Args:
            generated: A stage whose generated images are appended to the split.
            size: The image size, if it is not the run's.
        """
        key = split, generated and generated.name, size
        if key not in self._loaders:
            store: ImageStore = self.shard_set.split(split)
            config = self._config
            self._loaders[key] = Loader(
                store.joined(self.generated(generated).store()) if generated else store,
                size or config.image_size,
                config.preprocessing,
                self._group.device,
                self._group.workers(config),
                config.overlap_copies is True,
                config.gpu_decode,
                cache=self._decoded_cache,
            )
        return self._loaders[key]

    def training_loader(self, generated: Stage | None, size: int | None, overlap_copies: bool) -> Loader:
        """Return the loader of `train` for a stage, which chooses for itself whether copies overlap its steps."""
        loader = self.loader("train", generated, size)
        loader.overlap_copies = overlap_copies
        return loader

    def pool(self, generated: Stage | None = None) -> Pool:
        """Return what samplers draw from: the training images' labels, as indices of the network's outputs."""
        labels = self.coarse.stand_ins(self.loader("train", generated).store.labels)
        return Pool(np.searchsorted(self.class_ids, labels), self.counts)

    def label_sets(self) -> LabelSets | None:
        """Return what tells a loss the classes that each training image may have, if any image has a coarse label."""
        if not self.coarse.images:
            return None
        arrays = self.coarse.levels[self.train.labels], self.coarse.ancestors[:, self.class_ids]
        return LabelSets(*(to_device(array, self._group.device) for array in arrays))
