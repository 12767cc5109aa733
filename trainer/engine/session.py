"""The objects that all stages of one run share."""

from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np

from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.trainer.checkpoint.manager import CheckpointManager
from longtail.trainer.checkpoint.run_dir import REFIT_FOLDER
from longtail.trainer.config.recipe.resolve import Recipe
from longtail.trainer.distributed.group import ProcessGroup, Result
from longtail.trainer.distributed.stopping import Stopped, StopRequests
from longtail.trainer.engine.run_data import RunData, scored_split
from longtail.trainer.engine.run_time import Forecast
from longtail.trainer.engine.setup import NetworkBuilder
from longtail.trainer.evaluation.evaluator import Evaluator
from longtail.trainer.evaluation.feature_table import FeatureTable
from longtail.trainer.model.files import read_model
from longtail.trainer.model.network import Network
from longtail.trainer.tracking.log import RunLog
from longtail.trainer.tracking.status_files import update_position

MIN_EVALUATION_BATCH = 32


class Session:
    """One rank's data, checkpoints, log and evaluator for a run.

    Only the code that drives a whole run or stage takes a `Session`. Other code takes just the attributes it needs.
    """

    def __init__(
        self, recipe: Recipe, shard_set: ShardSet, group: ProcessGroup, folder: Path, stop: StopRequests
    ) -> None:
        self.recipe, self.config, self.group, self.folder, self.stop = recipe, recipe.config, group, folder, stop
        self.data = RunData(shard_set, recipe.config, group, folder)
        self.checkpoints = CheckpointManager(folder, [stage.name for stage in recipe.stages])
        self.scored_split = scored_split(recipe.config, shard_set)
        self.stored_model = cache(read_model)  # A teacher or a starting model is read and verified only once.
        self.log = RunLog(folder, recipe.config, group.is_main)
        self.forecast = Forecast(recipe, self.log.say, will_repeat=recipe.config.refit and folder.name != REFIT_FOLDER)
        batch_size = max(MIN_EVALUATION_BATCH, group.micro_batch(recipe.config))
        self.evaluator = Evaluator(group, batch_size, self.stop_if_asked, self.on_main_until_stopped)

    @property
    def networks(self) -> NetworkBuilder:
        return NetworkBuilder(
            config=self.config,
            group=self.group,
            data=self.data,
            checkpoints=self.checkpoints,
            read_model=self.stored_model,
            training_features=self.training_features,
            say=self.log.say,
        )

    def training_features(self, network: Network, rows: np.ndarray | None = None) -> FeatureTable:
        """Return the backbone's features for the training images. Collective: call on all ranks."""
        return self.evaluator.features.of(network, self.data.loader("train"), rows)

    def report_position(self, stage: str, step: int = 0, steps: int = 0) -> None:
        """Write the current stage and step to the run's folder, for `longtail status`."""
        if self.group.is_main:
            left = {} if self.forecast.seconds_left is None else {"seconds_left": round(self.forecast.seconds_left)}
            update_position(self.folder, stage=stage, step=step, steps=steps, **left)

    def stop_if_asked(self) -> None:
        """Raise `Stopped` on all ranks if any rank was asked to stop. Collective: call on all ranks."""
        if self.group.sum(np.array([self.stop.pending(self.group.is_main)], np.int64)).any():
            raise Stopped

    def on_main_until_stopped(self, work: Callable[[], Result]) -> Result:
        """Like `group.on_main`, but a stop request interrupts the work. Use it for long work that is safe to kill."""
        return self.group.on_main(lambda: self.stop.interruptible(work))
