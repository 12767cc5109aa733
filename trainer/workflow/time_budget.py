"""`minutes=N`: choosing the image size and the number of epochs so that a run finishes in time on this machine."""

import math
import time
from collections.abc import Callable
from functools import cache

import numpy as np

from longtail.common.errors import UserError
from longtail.common.terminal import say
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.trainer.config.recipe.resolve import TINY_SIDE, Recipe
from longtail.trainer.config.settings.base import Settings
from longtail.trainer.config.settings.schema import Config
from longtail.trainer.distributed.group import ProcessGroup
from longtail.trainer.engine.run_time import Cost, estimate_cost
from longtail.trainer.model.backbones import patch_side
from longtail.trainer.workflow.failures import explaining_failures
from longtail.trainer.workflow.timing import measure_rates

# Plan to use this fraction of the time limit. The rest is a margin, as a machine's speed varies.
PLANNED_FRACTION = 0.94
TIMED_FRACTION = 0.003  # Each throughput measurement takes this fraction of the time limit.
MAX_TIMED_SECONDS = 5
MIN_PRETRAINED_SIZE, MIN_SCRATCH_SIZE = 84, 32  # These are the smallest image sizes that are tried, in pixels.
# A pretrained backbone gains more from pixels than from epochs, so only this share of the recipe's epochs has to fit.
PRETRAINED_EPOCHS_SHARE = 0.5
MAX_EPOCHS_FACTOR = 4  # Training for more than this many times the recipe's epochs gains little.
MIN_EPOCHS = 5  # With fewer epochs, rounding would distort the stages and the warm-up.
MIN_STEPS_PER_EPOCH = 10


def fit_time_limit(recipe: Recipe, shard_set: ShardSet, group: ProcessGroup) -> Recipe:
    """Benchmark, and return the recipe with an image size and epochs that fit. Collective: call on all ranks."""
    limit = recipe.time_limit
    assert limit is not None
    timed_seconds = min(MAX_TIMED_SECONDS, TIMED_FRACTION * 60 * limit.minutes)

    def seconds_left() -> float:
        return group.on_main(lambda: PLANNED_FRACTION * 60 * limit.minutes - (time.monotonic() - limit.started))

    @cache
    def cost_at(size: int) -> Cost:
        resized = recipe.revised({"image_size": size})
        with explaining_failures(resized, group.size):
            return estimate_cost(resized, shard_set, measure_rates(resized, shard_set, group, timed_seconds))

    images, epochs, batch_size = int(recipe.counts.sum()), recipe.config.epochs, recipe.config.batch_size
    sizes = _candidate_sizes(recipe.config, shard_set) if limit.is_size_open else [recipe.config.image_size]
    fewest = max(MIN_EPOCHS, math.ceil(PRETRAINED_EPOCHS_SHARE * epochs)) if recipe.config.pretrained else epochs
    size = _largest_affordable_size(sizes, lambda size: cost_at(size).seconds(fewest, images), seconds_left)
    cost = cost_at(size)
    length = _longest_affordable_length(cost, seconds_left(), images, epochs, batch_size)
    if length is None:
        spent = PLANNED_FRACTION * 60 * limit.minutes - seconds_left()
        needed = (spent + cost.seconds(MIN_EPOCHS, MIN_STEPS_PER_EPOCH * batch_size)) / PLANNED_FRACTION
        raise UserError(
            f"minutes={limit.minutes:g} is too short here: at {size} px, the shortest run and its scoring take about "
            f"{math.ceil(needed / 6) / 10:g} minutes. Give more, or a smaller model."
        )
    chosen = {"image_size": size} | length
    if group.is_main:
        say(f"For minutes={limit.minutes:g}, chose {' '.join(f'{key}={value}' for key, value in chosen.items())}.")
    return recipe.revised(chosen)


def _candidate_sizes(config: Config, shard_set: ShardSet) -> list[int]:
    """Return the image sizes to try, in ascending order.

    They stop at the recipe's size, or at the median size of the stored images if that is smaller.
    """
    if config.image_size <= TINY_SIDE:
        return [config.image_size]
    index, step = shard_set.split("train").index, patch_side(config)
    stored_size = np.median(np.minimum(index["height"], index["width"]))
    smallest = step * math.ceil((MIN_PRETRAINED_SIZE if config.pretrained else MIN_SCRATCH_SIZE) / step)
    sizes = [*range(smallest, config.image_size, step), config.image_size]
    return sizes[: np.searchsorted(sizes, stored_size) + 1]


def _largest_affordable_size(
    sizes: list[int], seconds_at: Callable[[int], float], seconds_left: Callable[[], float]
) -> int:
    """Return the largest image size at which the run fits in the time, or else the smallest size.

    Only the smallest and the largest size are timed, and the others are interpolated by area. Extrapolating from the
    smallest size alone would be wrong on a fast GPU, where decoding and kernel launches take about the same time at
    every size.
    """
    smallest, largest = sizes[0], sizes[-1]
    if (at_smallest := seconds_at(smallest)) > seconds_left():
        return smallest
    estimates = np.interp(np.square(sizes), [smallest**2, largest**2], [at_smallest, seconds_at(largest)])
    left = seconds_left()
    return max((size for size, seconds in zip(sizes, estimates, strict=True) if seconds <= left), default=smallest)


def _longest_affordable_length(
    cost: Cost, seconds: float, images: int, recipe_epochs: int, batch_size: int
) -> Settings | None:
    """Return the settings for as many whole epochs as fit in `seconds`.

    If fewer than MIN_EPOCHS fit, use MIN_EPOCHS shortened epochs. Return None if even those do not fit.
    """
    if (epochs := math.floor(cost.epochs_in(seconds, images))) >= MIN_EPOCHS:
        return {"epochs": min(epochs, MAX_EPOCHS_FACTOR * recipe_epochs)}
    steps = math.floor(((seconds - cost.fixed) / MIN_EPOCHS - cost.per_epoch) / cost.per_image / batch_size)
    return {"epochs": MIN_EPOCHS, "epoch_images": steps * batch_size} if steps >= MIN_STEPS_PER_EPOCH else None
