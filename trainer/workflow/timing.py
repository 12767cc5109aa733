"""Measuring a recipe's throughput on this machine, using untrained networks, which are as fast as trained ones."""

import itertools
import math
import tempfile
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.trainer.config.recipe.resolve import Recipe
from longtail.trainer.config.recipe.stages import Stage, TrainingStage
from longtail.trainer.config.settings.base import Settings
from longtail.trainer.data.workers import REQUESTS_AHEAD
from longtail.trainer.distributed.group import ProcessGroup
from longtail.trainer.distributed.stopping import StopRequests
from longtail.trainer.engine.run_time import Rates
from longtail.trainer.engine.session import Session
from longtail.trainer.engine.setup import build_objective
from longtail.trainer.engine.speedups import SpeedupChooser, with_speedups
from longtail.trainer.engine.step import Updater
from longtail.trainer.model.network import Network, exact_float32
from longtail.trainer.model.patch_drop import DROPS_UNTIL
from longtail.trainer.plan.plan import Position, Step

ENDLESS_EPOCHS = 10**9
Batches = Iterable[tuple[Step, list[Tensor]]]


@contextmanager
def trial_session(recipe: Recipe, shard_set: ShardSet, group: ProcessGroup, **changes: object) -> Iterator[Session]:
    """Yield a silent session in a temporary folder, with `changes` applied to the recipe's settings."""
    quiet = replace(recipe, config=recipe.config.model_copy(update={"trackers": [], "start": None} | changes))
    with tempfile.TemporaryDirectory() as folder:
        session = Session(quiet, shard_set, group, Path(folder), StopRequests())
        session.log.is_main = False
        yield session


def measure_rates(recipe: Recipe, shard_set: ShardSet, group: ProcessGroup, seconds: float, **changes: object) -> Rates:
    """Time each training stage and inference, for about `seconds` each. Collective: call on all ranks."""
    training, start_up_seconds = {}, 0.0
    with trial_session(recipe, shard_set, group, **changes) as session:
        for stage in session.recipe.stages:
            if isinstance(stage, TrainingStage):
                bench = StageBench(session, stage, seconds)
                if not stage.cache_features:
                    training[stage.name] = bench.end_to_end()
                    start_up_seconds += bench.warm_up_seconds
        return Rates(training, bench.inference(float32=False), bench.inference(float32=True), start_up_seconds)


class StageBench:
    """Measures a stage's images per second. Each measurement takes about `seconds`. Collective: call on all ranks."""

    def __init__(self, session: Session, stage: TrainingStage, seconds: float) -> None:
        self.session, self.stage, self.seconds = session, stage, seconds
        endless = replace(stage, epochs=ENDLESS_EPOCHS, clock_length=ENDLESS_EPOCHS + stage.clock_start)
        self.plan = endless.plan(session.data.pool(), session.config)
        # The total time of the warm-up steps, which includes compiling and is left out of the rates.
        self.warm_up_seconds = 0.0
        # The workers prefetch this many batches while they start, and timing those would overstate the rate.
        self._prefetched = REQUESTS_AHEAD * session.group.workers(session.config)

    def loader(self) -> float:
        """Return the rate of the loader alone."""
        with closing(self._batches()) as batches:
            return self._rate(batches, warm_up=2 + self._prefetched)

    def model(self) -> float:
        """Return the rate of training on one batch that is already loaded."""
        with closing(self._batches()) as batches:
            ready = next(batches)
        return self._training_rate(itertools.repeat(ready))

    def end_to_end(self) -> float:
        """Return the rate of loading and training together."""
        with closing(self._batches()) as batches:
            return self._training_rate(batches)

    def inference(self, float32: bool) -> float:
        """Return the rate of loading images and running the network on them, as evaluation does."""
        config, group, network = self.session.config, self.session.group, self._network.eval()
        local = group.slice_of(config.batch_size)
        rows = (step.rows[local][: group.micro_batch(config)] for step in self.plan.steps())
        batches = self.session.data.loader("train").evaluation(rows)
        with closing(batches), torch.no_grad(), exact_float32(network) if float32 else nullcontext():
            return self._rate(map(network, batches), warm_up=1 + self._prefetched) / config.accumulate

    @cached_property
    def speedups(self) -> Settings:
        """The speed-ups that the stage would use in a run, as `SpeedupChooser.choose` returns them."""
        started = time.perf_counter()
        choices = SpeedupChooser(self.session, self.stage, self._network, self._teacher).choose()
        self.warm_up_seconds += self.session.group.on_main(lambda: time.perf_counter() - started)
        return choices

    @cached_property
    def _network(self) -> Network:
        return self.session.networks.starting_network(replace(self.stage, parent=None))

    @cached_property
    def _teacher(self) -> Network | None:
        networks, teacher = self.session.networks, self.stage.teacher
        # The teacher's stage has not been trained yet, so time an untrained network instead.
        if isinstance(teacher, Stage):
            return networks.starting_network(replace(teacher, parent=None)).eval()
        return networks.teacher(self.stage)

    @cached_property
    def _updater(self) -> Updater:
        session, stage, config = self.session, self.stage, with_speedups(self.session.config, self.speedups)
        objective = build_objective(stage, self._network, self._teacher, session.data.counts, config, session.group)
        return Updater(stage, self._network, objective, config, session.group)

    def _batches(self) -> Generator[tuple[Step, list[Tensor]]]:
        loader = self.session.data.training_loader(None, self.stage.image_size, self.speedups["overlap_copies"]["on"])
        return loader.views(self.plan.steps(), self._updater.local_rows, self.stage.views)

    def _training_rate(self, batches: Batches) -> float:
        batches, updater = iter(batches), self._updater
        self._network.start_training(self.stage.update_bn)

        def rate(position: Position | None = None) -> float:
            steps = (
                updater.update(replace(step, position=position or step.position), views) for step, views in batches
            )
            return self._rate(steps, warm_up=10 if self.session.group.device.type == "cuda" else 1)

        if not self.stage.drop_patches:
            return rate()
        # The stage drops patches at first and trains on whole images at its end, so both are timed.
        return 1 / (DROPS_UNTIL / rate() + (1 - DROPS_UNTIL) / rate(Position(epoch=1, epochs=1)))

    def _rate(self, steps: Iterable[object], warm_up: int) -> float:
        group, steps = self.session.group, iter(steps)

        def seconds_for(count: int) -> float:
            started = time.perf_counter()
            for _ in range(count):
                next(steps)
            if group.device.type == "cuda":
                torch.cuda.synchronize()
            # All ranks use rank 0's time, so that they take the same number of steps.
            return group.on_main(lambda: time.perf_counter() - started)

        self.warm_up_seconds += seconds_for(warm_up)
        count, seconds = 1, seconds_for(1)
        while seconds < self.seconds:
            more = min(4 * count, math.ceil((self.seconds - seconds) * count / seconds))
            count, seconds = count + more, seconds + seconds_for(more)
        return count * self.session.config.batch_size / seconds
