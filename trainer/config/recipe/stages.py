"""The two kinds of resolved stage: one trains, and the other applies an action without training."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from longtail.trainer.config.settings.components import Component
from longtail.trainer.config.settings.images import Augment
from longtail.trainer.config.settings.schema import Config, OptimizerSettings, Schedule
from longtail.trainer.data.user_augmentation import Augmentation
from longtail.trainer.model.files import read_metadata
from longtail.trainer.model.heads import Head
from longtail.trainer.objective.distillation import Distillation
from longtail.trainer.objective.losses import Loss
from longtail.trainer.objective.mixing import Mixing
from longtail.trainer.objective.tasks import Task
from longtail.trainer.optim.callbacks import Callback
from longtail.trainer.plan.plan import Plan
from longtail.trainer.plan.samplers import Pool, Sampler
from longtail.trainer.posthoc.action import Action


@dataclass(kw_only=True)
class Stage:
    name: str
    parent: "Stage | None"  # the stage whose weights it starts from, or None for a new network
    stream: int = 0
    epochs: int = 0
    epochs_before: int  # the epochs for which earlier stages have trained these weights
    head: Head
    new_head: bool
    task: Task
    image_size: int | None = None  # set only if it differs from the run's

    @property
    def is_scored(self) -> bool:
        """Whether the stage is evaluated. It is only if it predicts the classes, at the run's image size."""
        return self.task.predicts_classes and self.image_size is None

    @property
    def components(self) -> dict[str, Component]:
        return {key: value for key, value in vars(self).items() if isinstance(value, Component)}

    @property
    def needs(self) -> list["Stage"]:
        """The earlier stages that this stage depends on: its parent, its teacher and its source of generated images."""
        return [value for value in vars(self).values() if isinstance(value, Stage)]

    @property
    def takes_starting_head(self) -> bool:
        """Whether this stage's head is initialised from the model given as `start=RUN`."""
        return self.parent is None and self.task.predicts_classes

    @property
    def uses_cached_features(self) -> bool:
        raise NotImplementedError

    def prior(self, counts: np.ndarray) -> np.ndarray | None:
        """Return the class prior that the network's probabilities assume after this stage, or None if it is unknown."""
        raise NotImplementedError

    def forward_passes(self, counts: np.ndarray, batch_size: int) -> int:
        """Return how many training images this stage sends through a backbone.

        Every augmented view, every separately run mixing partner and every teacher pass counts.
        """
        raise NotImplementedError


@dataclass(kw_only=True)
class ActionStage(Stage):
    action: Action
    start: Path | None  # the `start=RUN` model, if this stage takes its head from that model

    @property
    def uses_cached_features(self) -> bool:
        return self.action.uses_features

    def forward_passes(self, counts: np.ndarray, batch_size: int) -> int:
        return self.action.images_read(counts)

    def prior(self, counts: np.ndarray) -> np.ndarray | None:
        before = self.parent.prior(counts) if self.parent else _stored_prior(self.start, counts)
        prior = None if before is None else self.action.prior(before, counts)
        return None if prior is None else prior / prior.sum()


@dataclass(kw_only=True)
class TrainingStage(Stage):
    continues: bool
    clock_start: int  # the epoch of the learning-rate schedule at which this stage starts
    clock_length: int
    freeze: str
    update_bn: bool
    cache_features: bool
    drop_patches: float
    epoch_images: int | None
    sampler: Sampler
    generated: Stage | None
    mixing: Mixing
    loss: Loss
    distill: Distillation | None
    teacher: Stage | Path | None
    lr: float
    schedule: Schedule
    optimizer: OptimizerSettings
    views: list[Augment]  # the augmentation for each view of an image; the first is the stage's `augment`
    augmentation: Augmentation | None
    callback: Callback | None

    @property
    def uses_cached_features(self) -> bool:
        return self.cache_features

    @property
    def needs_head(self) -> str | None:
        return self.loss.needs_head or (self.distill.needs_head if self.distill else None)

    @property
    def keeps_backbone(self) -> bool:
        thaws = any(group.trained for group in self.optimizer.groups)
        return self.freeze == "backbone" and not self.update_bn and not thaws

    def total_steps(self, counts: np.ndarray, batch_size: int) -> int:
        return self.epochs * self.steps_per_epoch(counts, batch_size)

    def steps_per_epoch(self, counts: np.ndarray, batch_size: int) -> int:
        length = self.sampler.length(counts)
        return min(length, self.epoch_images or length) // batch_size

    def plan(self, pool: Pool, config: Config) -> Plan:
        return Plan(
            sampler=self.sampler,
            partner_sampler=self.mixing.partner_sampler,
            pool=pool,
            batch_size=config.batch_size,
            steps_per_epoch=self.steps_per_epoch(pool.counts, config.batch_size),
            seed=config.seed,
            stream=self.stream,
            epochs=self.epochs,
            epochs_before=self.epochs_before,
            base_lr=self.lr,
            schedule=self.schedule,
            clock_start=self.clock_start,
            clock_length=self.clock_length,
        )

    def forward_passes(self, counts: np.ndarray, batch_size: int) -> int:
        if self.cache_features:
            return int(counts.sum())
        images = self.total_steps(counts, batch_size) * batch_size
        is_mixed_late = self.mixing.partner_sampler is not None and self.mixing.place != "input"
        return (
            images
            * (len(self.views) + bool(self.distill))
            * (2 if is_mixed_late else 1)
            * (2 if self.optimizer.sam else 1)
        )

    def prior(self, counts: np.ndarray) -> np.ndarray | None:
        # The prior follows from the loss and the sampler only if the model is free to minimise that loss. It is not
        # when a teacher adds its own unknown bias, or when the head only rescales a frozen earlier head.
        is_free = not (self.distill and self.distill.alpha) and not self.head.keeps_previous_weights
        shift = self.loss.exact_prior_shift(counts) if is_free and self.mixing.keeps_prior else None
        if shift is None:
            return None
        prior = shift * self.sampler.probabilities(counts, (self.clock_start + self.epochs) / self.clock_length)
        return prior / prior.sum()


def _stored_prior(model: Path | None, counts: np.ndarray) -> np.ndarray | None:
    """Return a stored model's prior, if it is known exactly and the model was trained on these same class counts."""
    stored = read_metadata(model) if model else None
    if not stored or not stored.prior or stored.prior_fit or not stored.prior_is_checked:
        return None
    is_trained = np.array(stored.train_counts) > 0
    return (
        np.array(stored.prior)[is_trained]
        if np.array_equal(np.array(stored.train_counts)[is_trained], counts)
        else None
    )
