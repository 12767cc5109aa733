"""Scaling a built-in recipe's batch size and learning rate when its batch is too small for the job's GPUs."""

from dataclasses import replace
from pathlib import Path

from longtail.common.errors import UserError
from longtail.common.terminal import say
from longtail.data_prep.dataset.manifest import Manifest
from longtail.trainer.checkpoint.identity import IDENTITY, read_identity
from longtail.trainer.config.recipe.checks import images_kept_together
from longtail.trainer.config.recipe.documents import CONFIGS, flattened, parse_override
from longtail.trainer.config.recipe.resolve import Recipe
from longtail.trainer.job import Job
from longtail.trainer.workflow.prepare import settled_run

# The per-GPU batch sizes to try. The first that gives ENOUGH_STEPS per epoch is used. Below the last, a GPU is mostly
# idle.
IMAGES_OF_A_GPU = (32, 16, 8)
ENOUGH_STEPS = 100  # An epoch should have at least this many steps.
MOST_GROWTH = 16  # The learning rate is scaled with the batch size, but only for growth of up to this factor.


def scaled_to_gpus(job: Job, manifest: Manifest, gpus: int, out: Path) -> Job:
    """Return `job` with a batch size and learning rate that suit `gpus` GPUs. Values that the user gave are kept."""
    recipe = job.load_recipe(manifest, out)
    config, given = recipe.config, _given_keys(job, recipe)
    if "batch_size" in given:
        return job
    # A resumed or forked run keeps its batch size, even on a different number of GPUs.
    if ((run := settled_run(out, job.fork)) / IDENTITY).is_file():
        stored = read_identity(run).settings
        batch, lr = stored["batch_size"], stored["lr"]
    else:
        batch = _batch(recipe, gpus)
        lr = _rate(recipe, batch)
    if batch == config.batch_size:
        return job
    words = [f"batch_size={batch}", *([] if "lr" in given else [f"lr={lr}"])]
    say(
        f"For {gpus} GPUs: {' '.join(words)}, where the recipe has batch_size={config.batch_size} lr={config.lr}. "
        "Give batch_size or lr to choose them yourself."
    )
    if (steps := recipe.counts.sum() // batch) < ENOUGH_STEPS:
        say(f"An epoch then has only {steps} steps. Fewer GPUs, with a smaller batch, are likely to learn more.")
    return replace(job, overrides=(*job.overrides, *words))


def _batch(recipe: Recipe, gpus: int) -> int:
    config, images = recipe.config, int(recipe.counts.sum())
    passes = gpus * config.accumulate
    can_share = config.batch_size % (passes * images_kept_together(recipe.stages)) == 0
    sizes = [each * passes for each in IMAGES_OF_A_GPU]
    if can_share and (config.batch_size >= sizes[-1] or images < ENOUGH_STEPS * sizes[-1]):
        return config.batch_size
    if config.batch_size >= sizes[-1]:  # The batch is large enough, and is only rounded so that the GPUs can split it.
        return round(config.batch_size / sizes[-1]) * sizes[-1]
    if images < sizes[-1]:
        raise UserError(f"{images:,} training images are too few for {gpus} GPUs. Ask for fewer.")
    return next((size for size in sizes if images >= ENOUGH_STEPS * size), sizes[-1])


def _rate(recipe: Recipe, batch: int) -> float:
    """Scale the learning rate with the batch: linearly for SGD with warm-up (Goyal et al.

    2017), else by square root.
    """
    config = recipe.config
    growth = min(MOST_GROWTH, batch / config.batch_size)
    is_linear = config.optimizer.kind == "sgd" and config.schedule.warmup
    return float(f"{config.lr * (growth if is_linear else growth**0.5):.2g}")


def _given_keys(job: Job, recipe: Recipe) -> set[str]:
    """Return the names of the settings that the user set, such as "lr" for `stages.0.lr`."""
    files = [*recipe.documents["recipe"], *recipe.documents["preset"]]
    own = [key for file, document in files if not file.is_relative_to(CONFIGS) for key in flattened(document)]
    keys = [*own, *job.values, *(parse_override(override)[0] for override in job.overrides)]
    return {key.rpartition(".")[2] for key in keys}
