"""Estimating a run's duration from its throughput, for `bench`, `minutes=N` and the forecast during training."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from longtail.common.text import duration
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.trainer.config.recipe.resolve import Recipe
from longtail.trainer.config.recipe.stages import TrainingStage
from longtail.trainer.engine.run_data import scored_split
from longtail.trainer.evaluation.ood import IMAGES_PER_CLASS

SECONDS_PER_STAGE = 1  # Building and saving a stage's network takes about this long.
SECONDS_TO_FINISH = 5  # Writing the model and the report takes about this long.
FORECAST_AFTER_SECONDS = 8
SECONDS_BETWEEN_FORECASTS = 30
SHORTEST_FORECAST_SECONDS = 60


@dataclass(frozen=True)
class Rates:
    """A recipe's speeds in images per second, over all ranks and with data loading included.

    Attributes:
        training: The throughput of each training stage that runs the backbone, by stage name.
        inference: The rate of forward passes in the run's precision.
        float32_inference: The rate of forward passes in float32, which scoring uses.
        start_up_seconds: The total start-up time of all stages, such as for compiling.
    """

    training: dict[str, float]
    inference: float
    float32_inference: float
    start_up_seconds: float = 0.0


@dataclass(frozen=True)
class Cost:
    """A recipe's duration in seconds, split into a fixed part, a part per image and a part per epoch.

    Attributes:
        fixed: The time for starting, extracting features and final scoring.
        per_image: The time to train on one image, averaged over the stages.
        per_epoch: The time for validation, averaged over the epochs.
    """

    fixed: float
    per_image: float
    per_epoch: float

    def seconds(self, epochs: int, images_per_epoch: int) -> float:
        return self.fixed + epochs * (images_per_epoch * self.per_image + self.per_epoch)

    def epochs_in(self, seconds: float, images_per_epoch: int) -> float:
        return (seconds - self.fixed) / (images_per_epoch * self.per_image + self.per_epoch)


def estimate_cost(recipe: Recipe, shard_set: ShardSet, rates: Rates) -> Cost:
    """Estimate a run's duration from `rates` and its image counts in training, feature extraction and scoring."""
    config, counts, manifest = recipe.config, recipe.counts, shard_set.manifest
    training_stages = [stage for stage in recipe.stages if isinstance(stage, TrainingStage)]
    split = scored_split(config, shard_set)
    train_images = int(counts.sum())
    val_images = manifest.splits["val"].images if "val" in manifest.splits else 0
    scored_images = 0 if split == "train" else manifest.splits[split].images

    if manifest.automatic_holdout and config.redraw_holdout and (config.pretrained or config.start):
        feature_images = train_images + val_images
    else:  # The stages share one feature cache, so only the stage that extracts the most features counts.
        cached = [stage for stage in recipe.stages if stage.uses_cached_features]
        feature_images = max((stage.forward_passes(counts, config.batch_size) for stage in cached), default=0)
    # The images used to fit the out-of-distribution detector.
    feature_images += int(counts.clip(max=IMAGES_PER_CLASS).sum())
    scoring_passes = sum(stage.is_scored for stage in recipe.stages)
    if val_images:  # The model is scored once more after its calibration on val.
        scoring_passes += 1
    fixed = SECONDS_TO_FINISH + SECONDS_PER_STAGE * len(training_stages) + rates.start_up_seconds
    fixed += feature_images / rates.inference + (scoring_passes * scored_images + val_images) / rates.float32_inference

    training = sum(training_seconds(recipe, rates.training).values())
    per_image = max(training / config.epochs / train_images, 1e-9)

    validations = sum(stage.epochs for stage in training_stages if stage.is_scored) / config.val_every
    per_epoch = validations / config.epochs * val_images / rates.inference

    # A refit trains everything a second time, on train and val together and without validation.
    repeats = 2 + val_images / train_images if config.refit else 1
    return Cost(repeats * fixed, repeats * per_image, per_epoch)


def training_seconds(recipe: Recipe, rates: dict[str, float]) -> dict[str, float]:
    """Return the time of each stage's training steps, by stage name."""
    return {stage.name: _images_trained(recipe, stage) / rates[stage.name] for stage in backbone_stages(recipe)}


def backbone_stages(recipe: Recipe) -> list[TrainingStage]:
    """Return the training stages that run the backbone. Stages on cached features take too little time to count."""
    training = [stage for stage in recipe.stages if isinstance(stage, TrainingStage)]
    return [stage for stage in training if stage.epochs and not stage.cache_features]


class Forecast:
    """Times a run's steps to estimate the remaining training time. Only the first estimate is printed.

    Args:
        will_repeat: Whether a refit will train all stages again afterwards.
    """

    def __init__(self, recipe: Recipe, say: Callable[[str], None], will_repeat: bool = False) -> None:
        self._recipe, self._say, self._will_repeat = recipe, say, will_repeat
        self._stages = {stage.name: stage for stage in backbone_stages(recipe)}
        self._timed_stage, self._first_fraction, self._started, self._due = "", 0.0, 0.0, 0.0
        self.seconds_left: float | None = None

    def step_ended(self, name: str, fraction_done: float) -> bool:
        """Note a step, and return whether there is a new estimate."""
        if name not in self._stages:
            return False
        if name != self._timed_stage:  # Skip a stage's first step, which is slow, and start timing after it.
            self._timed_stage, self._first_fraction, self._started = name, fraction_done, time.monotonic()
            self._due = FORECAST_AFTER_SECONDS
        if (elapsed := time.monotonic() - self._started) < self._due:
            return False
        self._due = elapsed + SECONDS_BETWEEN_FORECASTS
        stage = self._stages[name]
        rate = (fraction_done - self._first_fraction) * _images_trained(self._recipe, stage) / elapsed
        seconds = training_seconds(self._recipe, self._extrapolate_rates(stage, rate))
        names = list(seconds)
        left = sum(seconds[later] for later in names[names.index(name) :]) - fraction_done * seconds[name]
        if self._will_repeat:
            left += sum(seconds.values())
        if self.seconds_left is None and left >= SHORTEST_FORECAST_SECONDS:
            self._say(f"At this rate, training takes about {duration(left)} more.")
        self.seconds_left = left
        return True

    def _extrapolate_rates(self, timed: TrainingStage, rate: float) -> dict[str, float]:
        """Estimate each stage's images per second from the `timed` stage's `rate`, assuming equal pixels per second."""
        work_per_second = rate * work_per_image(self._recipe, timed)
        return {name: work_per_second / work_per_image(self._recipe, stage) for name, stage in self._stages.items()}


def work_per_image(recipe: Recipe, stage: TrainingStage) -> float:
    """Return a stage's backbone work per training image, in units of one forward pass at the run's image size."""
    config = recipe.config
    passes = stage.forward_passes(recipe.counts, config.batch_size) / _images_trained(recipe, stage)
    return passes * ((stage.image_size or config.image_size) / config.image_size) ** 2


def _images_trained(recipe: Recipe, stage: TrainingStage) -> int:
    return stage.total_steps(recipe.counts, batch_size=1)
