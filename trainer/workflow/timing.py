"""Timing a stage's steps on new weights, which take as long as trained ones."""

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
from longtail.trainer.data.workers import REQUESTS_AHEAD
from longtail.trainer.distributed.group import ProcessGroup
from longtail.trainer.distributed.stopping import StopRequests
from longtail.trainer.engine.session import Session
from longtail.trainer.engine.setup import build_objective, starting_network, teacher_network
from longtail.trainer.engine.step import Updater
from longtail.trainer.model.network import Network, exact_float32
from longtail.trainer.model.patch_drop import DROPS_UNTIL
from longtail.trainer.plan.plan import Position, Step

ENDLESS_EPOCHS = 10**9
Batches = Iterable[tuple[Step, list[Tensor]]]


@contextmanager
def trial_session(recipe: Recipe, shard_set: ShardSet, group: ProcessGroup, **changes: object) -> Iterator[Session]:
    """One that leaves nothing behind."""
    quiet = replace(recipe, config=recipe.config.model_copy(update={"trackers": [], "start": None} | changes))
    with tempfile.TemporaryDirectory() as folder:
        session = Session(quiet, shard_set, group, Path(folder), StopRequests())
        session.log.is_main = False
        yield session


class StageBench:
    """Rates in images a second, each timed for about `seconds`. Every process calls its methods."""

    def __init__(self, session: Session, stage: TrainingStage, seconds: float) -> None:
        self.session, self.stage, self.seconds = session, stage, seconds
        endless = replace(stage, epochs=ENDLESS_EPOCHS, clock_length=ENDLESS_EPOCHS + stage.clock_start)
        self.plan = endless.plan(session.data.pool(), session.config)
        self.start_up = 0.0  # the seconds that its warm-ups took, such as for compiling

    def loader(self) -> float:
        with closing(self._batches()) as batches:
            # What the workers read ahead while starting up would flatter the rate.
            return self._rate(batches, warm_up=2 + REQUESTS_AHEAD * self.session.group.workers(self.session.config))

    def model(self) -> float:
        with closing(self._batches()) as batches:
            ready = next(batches)
        return self._trained(itertools.repeat(ready))

    def end_to_end(self) -> float:
        with closing(self._batches()) as batches:
            return self._trained(batches)

    def inference(self, exact: bool) -> float:
        """Of the backbone alone, in float32 if `exact`."""
        config, network = self.session.config, self._network.eval()
        images = torch.zeros(self.session.group.micro_batch(config), 3, *[config.image_size] * 2)
        passes = (network.features(images.to(self.session.group.device)) for _ in itertools.count())
        with torch.no_grad(), exact_float32(network) if exact else nullcontext():
            return self._rate(passes, warm_up=1) / config.accumulate

    @cached_property
    def _network(self) -> Network:
        return starting_network(self.session, replace(self.stage, parent=None))

    @cached_property
    def _updater(self) -> Updater:
        session, stage, own = self.session, self.stage, self.stage.teacher
        teacher = (
            starting_network(session, replace(own, parent=None)).eval()
            if isinstance(own, Stage)
            else teacher_network(session, stage)
        )
        objective = build_objective(session, stage, self._network, teacher)
        return Updater(stage, self._network, objective, session.config, session.group)

    def _batches(self) -> Generator[tuple[Step, list[Tensor]]]:
        loader = self.session.data.loader("train", size=self.stage.image_size)
        return loader.views(self.plan.steps(), self._updater.local_rows, self.stage.views)

    def _trained(self, batches: Batches) -> float:
        batches, updater = iter(batches), self._updater
        self._network.start_training(self.stage.update_bn)

        def rate(position: Position | None = None) -> float:
            steps = (
                updater.update(replace(step, position=position or step.position), views) for step, views in batches
            )
            return self._rate(steps, warm_up=10 if self.session.group.device.type == "cuda" else 1)

        if not self.stage.drop_patches:
            return rate()
        return 1 / (DROPS_UNTIL / rate() + (1 - DROPS_UNTIL) / rate(Position(epoch=1, epochs=1)))

    def _rate(self, steps: Iterable[object], warm_up: int) -> float:
        group, steps = self.session.group, iter(steps)

        def seconds_for(count: int) -> float:
            started = time.perf_counter()
            for _ in range(count):
                next(steps)
            if group.device.type == "cuda":
                torch.cuda.synchronize()
            return group.on_main(lambda: time.perf_counter() - started)  # so that all take as many steps

        self.start_up += seconds_for(warm_up)
        count, seconds = 1, seconds_for(1)
        while seconds < self.seconds:
            more = min(4 * count, math.ceil((self.seconds - seconds) * count / seconds))
            count, seconds = count + more, seconds + seconds_for(more)
        return count * self.session.config.batch_size / seconds
