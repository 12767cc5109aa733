"""What the stages of one run share."""

from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np

from longtail.data_prep.dataset.shard_set import ImageStore, ShardSet
from longtail.trainer.checkpoint.manager import CheckpointManager
from longtail.trainer.config.recipe.resolve import Recipe
from longtail.trainer.config.recipe.stages import Stage
from longtail.trainer.config.settings.schema import Config
from longtail.trainer.data.generated import GeneratedImages
from longtail.trainer.data.loader import Loader
from longtail.trainer.distributed.group import ProcessGroup, Result
from longtail.trainer.distributed.stopping import Stopped, StopRequests
from longtail.trainer.engine.forecast import Forecast
from longtail.trainer.evaluation.evaluator import Evaluator
from longtail.trainer.evaluation.feature_table import FeatureTable
from longtail.trainer.model.files import read_model
from longtail.trainer.model.network import Network
from longtail.trainer.plan.samplers import Pool
from longtail.trainer.plan.seeds import Purpose, generator
from longtail.trainer.tracking.log import RunLog

MIN_EVALUATION_BATCH = 32


def scored_split(config: Config, shard_set: ShardSet) -> str:
    return config.scored_split or shard_set.scored_split


class RunData:
    """A run's view of its set: loaders, and labels for the classes that have training images."""

    def __init__(self, shard_set: ShardSet, config: Config, group: ProcessGroup, folder: Path) -> None:
        self.shard_set, self._config, self._group, self._folder = shard_set, config, group, folder
        self.train = shard_set.split("train")
        self.class_ids = np.flatnonzero(self.train.record.counts)  # the set's id for each of the network's outputs
        self.class_names = [shard_set.classes[class_id] for class_id in self.class_ids]
        self.counts = np.array(self.train.record.counts)[self.class_ids]
        self._loaders: dict[tuple, Loader] = {}

    def generated(self, stage: Stage) -> GeneratedImages:
        return GeneratedImages(self._folder / "generated" / stage.name)

    def loader(self, split: str, generated: Stage | None = None, size: int | None = None) -> Loader:
        """At the run's image size, unless a stage's own `size` is given."""
        name = split, generated and generated.name, size
        if name not in self._loaders:
            store: ImageStore = self.shard_set.split(split)
            config = self._config
            self._loaders[name] = Loader(
                store.joined(self.generated(generated).store()) if generated else store,
                size or config.image_size,
                config.preprocessing,
                self._group.device,
                self._group.workers(config),
                config.overlap_copies,
                config.gpu_decode,
            )
        return self._loaders[name]

    def pool(self, generated: Stage | None = None) -> Pool:
        return Pool(np.searchsorted(self.class_ids, self.loader("train", generated).store.labels), self.counts)


class Session:
    def __init__(
        self, recipe: Recipe, shard_set: ShardSet, group: ProcessGroup, folder: Path, stop: StopRequests
    ) -> None:
        self.recipe, self.config, self.group, self.folder, self.stop = recipe, recipe.config, group, folder, stop
        self.data = RunData(shard_set, recipe.config, group, folder)
        self.checkpoints = CheckpointManager(folder, [stage.name for stage in recipe.stages])
        self.scored_split = scored_split(recipe.config, shard_set)
        self.stored_model = cache(read_model)  # a teacher's or a starting one is read and checked once
        self.log = RunLog(folder, recipe.config, group.is_main)
        self.forecast = Forecast(recipe.stages, recipe.config, self.data.counts, self.log.say)
        batch_size = max(MIN_EVALUATION_BATCH, group.micro_batch(recipe.config))
        self.evaluator = Evaluator(group, batch_size, self.stop_if_asked)

    def random(self, stage: Stage, purpose: Purpose, position: int = 0) -> np.random.Generator:
        return generator(self.config.seed, stage.stream, stage.epochs_before, purpose, position)

    def training_features(self, network: Network, rows: np.ndarray | None = None) -> FeatureTable:
        return self.evaluator.features.of(network, self.data.loader("train"), rows)

    def stop_if_asked(self) -> None:
        """Raise `Stopped` in all processes if any was asked to stop."""
        if self.group.sum(np.array([self.stop.pending(self.group.is_main)], np.int64)).any():
            raise Stopped

    def on_main_until_stopped(self, work: Callable[[], Result]) -> Result:
        """As `group.on_main`, for long work that a kill would not harm. A request to stop interrupts it."""
        return self.group.on_main(lambda: self.stop.interruptible(work))
