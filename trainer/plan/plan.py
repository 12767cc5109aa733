"""The batch plan of a stage: its sequence of global batches, each with a learning rate.

Every rank computes the same plan from the seed, and takes its own slice of each batch. Resuming needs only the number
of steps that are done.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from longtail.common.errors import UserError
from longtail.trainer.config.settings.schema import Schedule
from longtail.trainer.plan.lr_schedule import lr_factor
from longtail.trainer.plan.samplers import Pool, Sampler
from longtail.trainer.plan.seeds import Purpose, generator


class Position(NamedTuple):
    """Where a step lies in its learning-rate schedule. Stages that continue one another share one schedule."""

    epoch: int = 1  # counted from 1
    epochs: int = 1  # the schedule's length
    step: int = 0  # within the epoch, counted from 0

    @property
    def progress(self) -> float:
        return self.epoch / self.epochs


@dataclass(frozen=True)
class Step:
    """One global batch: the indices (`rows`) of its images on all ranks, their labels and the learning rate.

    Random values are drawn for the whole global batch and then sliced, so they do not depend on the number of ranks.
    With two `branches`, `rows` is twice as long: each image is followed by its mixing partner.
    """

    rows: np.ndarray
    labels: np.ndarray
    lr: float
    # Seeds the step's generators: the run's seed, the network's RNG stream (a teacher and its student have different
    # streams), and the epoch, counted over all of the network's stages.
    address: tuple[int, int, int]
    number: int  # the step's index within its epoch
    position: Position = Position()  # noqa: RUF009 (immutable)
    branches: int = 1  # row i belongs to branch i % branches

    def random(self, purpose: Purpose, view: int = 0) -> np.random.Generator:
        """Return this step's random generator for `purpose`. Each augmented view gets a different generator."""
        return generator(*self.address, purpose, self.number + (view << 32))


def epoch_order(sampler: Sampler, pool: Pool, progress: float, address: tuple[int, int, int]) -> np.ndarray:
    """Return the rows of one epoch, for all ranks. `address` is as in `Step`."""
    order = sampler.draw(pool, progress, generator(*address, Purpose.ORDER))
    if len(order) != sampler.length(pool.counts):
        raise UserError(f"The {sampler.name} sampler drew {len(order)} rows, which is not its length().")
    return order


@dataclass(kw_only=True)
class Plan:
    """Turns a sampler and a schedule into the steps of one stage."""

    sampler: Sampler
    partner_sampler: Sampler | None = None
    pool: Pool
    batch_size: int
    steps_per_epoch: int
    seed: int
    stream: int
    epochs: int
    epochs_before: int  # the epochs for which earlier stages have trained these weights
    base_lr: float
    schedule: Schedule
    clock_start: int  # the epoch of the learning-rate schedule at which this stage starts
    clock_length: int

    @property
    def total_steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    def epoch(self, epoch: int, first_step: int = 0) -> Iterator[Step]:
        """Yield the steps of one epoch of the stage. `epoch` counts from 0."""
        address = (self.seed, self.stream, self.epochs_before + epoch)
        position = Position(self.clock_start + epoch + 1, self.clock_length)
        order = epoch_order(self.sampler, self.pool, position.progress, address)
        branches = [order]
        if self.partner_sampler:
            probabilities = self.partner_sampler.probabilities(self.pool.counts, position.progress)
            branches.append(self.pool.draw(probabilities, len(order), generator(*address, Purpose.PARTNERS)))
        by_image = np.stack(branches, axis=1)
        for number in range(first_step, self.steps_per_epoch):
            rows = by_image[number * self.batch_size : (number + 1) * self.batch_size].ravel()
            labels, lr = self.pool.labels[rows], self.lr(epoch, number)
            yield Step(rows, labels, lr, address, number, position._replace(step=number), len(branches))

    def lr(self, epoch: int, number: int) -> float:
        """Return the learning rate of step `number` in `epoch`. Both count from 0."""
        middle = (number + 0.5) / self.steps_per_epoch
        warmup = max(self.schedule.warmup, self.schedule.min_warmup_steps / self.steps_per_epoch)
        schedule = self.schedule.model_copy(update={"warmup": warmup})
        return self.base_lr * lr_factor(schedule, self.clock_start + epoch, middle, self.clock_length)

    def steps(self, done: int = 0) -> Iterator[Step]:
        """Yield the stage's steps, skipping the first `done`."""
        first_epoch, first_step = divmod(done, self.steps_per_epoch)
        for epoch in range(first_epoch, self.epochs):
            yield from self.epoch(epoch, first_step if epoch == first_epoch else 0)
