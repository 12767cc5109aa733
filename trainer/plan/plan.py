"""A stage as a sequence of global batches."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from longtail.common.errors import UserError
from longtail.trainer.plan.samplers import Pool
from longtail.trainer.plan.schedules import lr_factor
from longtail.trainer.plan.seeds import Purpose, generator

if TYPE_CHECKING:
    from longtail.trainer.recipe.stages import Stage


@dataclass(frozen=True)
class Step:
    """One global batch. Whatever is random in it is drawn for all its positions, and then sliced."""

    rows: np.ndarray
    labels: np.ndarray
    lr: float
    address: tuple[int, int, int]  # seed, stream and epoch of the lineage
    number: int  # within its epoch

    def random(self, purpose: Purpose, view: int = 0) -> np.random.Generator:
        """This step's generator for one purpose. Each view of the images has its own."""
        return generator(*self.address, purpose, self.number + (view << 32))


class Plan:
    def __init__(self, stage: "Stage", pool: Pool, seed: int, batch_size: int) -> None:
        self.stage, self.pool, self.seed, self.batch_size = stage, pool, seed, batch_size
        self.steps_per_epoch = stage.sampler.length(pool.counts) // batch_size
        self.total_steps = stage.epochs * self.steps_per_epoch

    def epoch(self, epoch: int, first_step: int = 0) -> Iterator[Step]:
        """The steps of one of the stage's epochs, counted from 0."""
        stage = self.stage
        address = (self.seed, stage.stream, stage.epochs_before + epoch)
        clock = stage.clock_start + epoch
        order = stage.sampler.draw(self.pool, (clock + 1) / stage.clock_length, generator(*address, Purpose.ORDER))
        if len(order) != stage.sampler.length(self.pool.counts):
            raise UserError(f"The {stage.sampler.name} sampler drew {len(order)} rows, which is not its length().")
        for number in range(first_step, self.steps_per_epoch):
            rows = order[number * self.batch_size : (number + 1) * self.batch_size]
            yield Step(rows, self.pool.labels[rows], self.lr(epoch, number), address, number)

    def lr(self, epoch: int, number: int) -> float:
        stage, middle = self.stage, (number + 0.5) / self.steps_per_epoch
        return stage.lr * lr_factor(stage.schedule, stage.clock_start + epoch, middle, stage.clock_length)

    def steps(self, done: int = 0) -> Iterator[Step]:
        first_epoch, first_step = divmod(done, self.steps_per_epoch)
        for epoch in range(first_epoch, self.stage.epochs):
            yield from self.epoch(epoch, first_step if epoch == first_epoch else 0)
