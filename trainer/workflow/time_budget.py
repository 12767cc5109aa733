"""`minutes=N`: the image size and the length with which a run ends in time on this machine."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from longtail.common.errors import UserError
from longtail.common.terminal import say
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.trainer.checkpoint.identity import IDENTITY, read_identity
from longtail.trainer.config.recipe.resolve import TINY_SIDE, Recipe
from longtail.trainer.config.recipe.stages import TrainingStage
from longtail.trainer.config.settings.base import Settings
from longtail.trainer.config.settings.schema import Config
from longtail.trainer.distributed.group import ProcessGroup
from longtail.trainer.engine.session import scored_split
from longtail.trainer.evaluation.ood import IMAGES_PER_CLASS
from longtail.trainer.model.backbones import patch_side
from longtail.trainer.workflow.failures import explaining_failures
from longtail.trainer.workflow.timing import StageBench, trial_session

CHOSEN = ("image_size", "epochs", "epoch_images")
PLANNED_SHARE = 0.94  # of the time, since a machine's speed drifts
TIMED_SHARE = 0.003  # of the time, for each rate that is measured
MOST_TIMED_SECONDS = 5
STAGE_SECONDS, FINISHING_SECONDS = 1, 5  # for building and saving networks, and for the report
SMALLEST_PRETRAINED, SMALLEST_NEW = 84, 32  # pixels
MOST_LENGTHENING = 4  # times the recipe's own epochs; more gains little
FEWEST_EPOCHS, FEWEST_STEPS = 5, 10  # with fewer epochs, rounding would distort the stages and the warm-up


@dataclass(frozen=True)
class Cost:
    """In seconds, of a recipe at one image size."""

    fixed: float
    per_image: float  # of an epoch, in the mean over the recipe's epochs
    per_epoch: float  # for validating

    def epochs_in(self, seconds: float, images: int) -> float:
        return (seconds - self.fixed) / (images * self.per_image + self.per_epoch)


def within_time_limit(recipe: Recipe, shard_set: ShardSet, folder: Path, group: ProcessGroup) -> Recipe:
    """The recipe as it fits its time limit, or as the run in `folder` once chose it. Every process calls this."""
    if (limit := recipe.time_limit) is None:
        return recipe
    if stored := group.on_main(lambda: read_identity(folder).settings if (folder / IDENTITY).is_file() else None):
        return limit.revised({key: stored[key] for key in CHOSEN if key != "image_size" or limit.is_size_open})

    def seconds_left() -> float:
        return group.on_main(lambda: PLANNED_SHARE * 60 * limit.minutes - (time.monotonic() - limit.started))

    def cost_at(size: int) -> Cost:
        resized = limit.revised({"image_size": size})
        with explaining_failures(resized, group.size):
            return _measured(resized, shard_set, group, min(MOST_TIMED_SECONDS, TIMED_SHARE * 60 * limit.minutes))

    images, epochs = int(recipe.counts.sum()), recipe.config.epochs
    sizes = _sizes(recipe.config, shard_set) if limit.is_size_open else [recipe.config.image_size]
    size, cost = _largest_affordable(sizes, cost_at, images * epochs, epochs, seconds_left)
    length = _length(cost, seconds_left(), images, epochs, recipe.config.batch_size)
    if length is None:
        least = (cost.fixed + FEWEST_EPOCHS * cost.per_epoch) / PLANNED_SHARE + 60 * limit.minutes - seconds_left()
        least += FEWEST_EPOCHS * FEWEST_STEPS * recipe.config.batch_size * cost.per_image
        raise UserError(
            f"minutes={limit.minutes:g} is too short here: at {size} px, the shortest run and its scoring take about "
            f"{math.ceil(least / 6) / 10:g} minutes. Give more, or a smaller model."
        )
    chosen = {"image_size": size} | length
    if group.is_main:
        say(f"For minutes={limit.minutes:g}, chose {' '.join(f'{key}={value}' for key, value in chosen.items())}.")
    return limit.revised(chosen)


def _sizes(config: Config, shard_set: ShardSet) -> list[int]:
    """Ascending, up to the recipe's own size or the first that shows all the detail of the stored images."""
    if config.image_size <= TINY_SIDE:
        return [config.image_size]
    index, step = shard_set.split("train").index, patch_side(config)
    detail = np.median(np.minimum(index["height"], index["width"]))
    smallest = step * math.ceil((SMALLEST_PRETRAINED if config.pretrained else SMALLEST_NEW) / step)
    sizes = [*range(smallest, config.image_size, step), config.image_size]
    return sizes[: np.searchsorted(sizes, detail) + 1]


def _largest_affordable(
    sizes: list[int], cost_at: Callable[[int], Cost], images: int, epochs: int, seconds_left: Callable[[], float]
) -> tuple[int, Cost]:
    """The largest size at which the recipe's own length fits, if costs grow with the area; or else the smallest."""
    cost = cost_at(sizes[0])
    needed = cost.fixed + images * cost.per_image + epochs * cost.per_epoch
    left = seconds_left()
    size = max((size for size in sizes if needed * (size / sizes[0]) ** 2 <= left), default=sizes[0])
    return size, cost if size == sizes[0] else cost_at(size)


def _length(cost: Cost, seconds: float, images: int, own_epochs: int, batch_size: int) -> Settings | None:
    """Whole epochs, or else a few shortened ones. None if even those do not fit."""
    if (epochs := math.floor(cost.epochs_in(seconds, images))) >= FEWEST_EPOCHS:
        return {"epochs": min(epochs, MOST_LENGTHENING * own_epochs)}
    steps = math.floor(((seconds - cost.fixed) / FEWEST_EPOCHS - cost.per_epoch) / cost.per_image / batch_size)
    return {"epochs": FEWEST_EPOCHS, "epoch_images": steps * batch_size} if steps >= FEWEST_STEPS else None


def _measured(recipe: Recipe, shard_set: ShardSet, group: ProcessGroup, seconds: float) -> Cost:
    config, counts, manifest = recipe.config, recipe.counts, shard_set.manifest
    trained = [stage for stage in recipe.stages if isinstance(stage, TrainingStage)]
    fixed, per_image = float(FINISHING_SECONDS), 0.0
    with trial_session(recipe, shard_set, group) as session:
        for stage in trained:
            bench = StageBench(session, stage, seconds)
            images = stage.epochs * stage.steps_per_epoch(counts, 1)
            per_image += 0 if stage.cache_features else images / bench.end_to_end() / config.epochs / counts.sum()
            fixed += bench.start_up + STAGE_SECONDS
        fast, exact = bench.inference(exact=False), bench.inference(exact=True)

    val = manifest.splits["val"].images if "val" in manifest.splits else 0
    scored = manifest.splits[split].images if (split := scored_split(config, shard_set)) != "train" else 0
    featured = max(
        stage.forward_passes(counts, config.batch_size) * stage.uses_cached_features for stage in recipe.stages
    )
    if manifest.automatic_holdout and config.redraw_holdout and (config.pretrained or config.start):
        featured = counts.sum() + val
    scorings = sum(stage.is_scored for stage in recipe.stages) + bool(val)  # calibrating changes the scores
    fixed += (featured + counts.clip(max=IMAGES_PER_CLASS).sum()) / fast + (scorings * scored + val) / exact
    validated = sum(stage.epochs for stage in trained if stage.is_scored) / config.epochs / config.val_every
    runs = 2 + val / counts.sum() if config.refit else 1
    return Cost(runs * fixed, runs * max(per_image, 1e-9), validated * val / (exact if split == "val" else fast))
