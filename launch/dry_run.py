"""What a run will do and cost, worked out without training. `--dry-run` prints this."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from longtail.common.text import counted, duration
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.data_prep.storage.staging import open_set
from longtail.launch.slurm.sizing import assumed_images_per_second
from longtail.trainer.checkpoint.fork import check_fork
from longtail.trainer.checkpoint.identity import ForkOrigin, identity
from longtail.trainer.checkpoint.manager import MID_STAGE_CHECKPOINTS_KEPT
from longtail.trainer.config.recipe.resolve import Recipe
from longtail.trainer.config.recipe.stages import ActionStage, Stage, TrainingStage
from longtail.trainer.engine.run_time import Rates, backbone_stages, estimate_cost, work_per_image
from longtail.trainer.job import Job
from longtail.trainer.model.backbones import inspect_backbone
from longtail.trainer.workflow.prepare import check_run

# The assumed time for Python to launch one micro-batch's kernels, however small the micro-batch is.
HOST_SECONDS = 0.016
FORWARD_SHARE = 1 / 3  # A forward pass takes about this share of a training step.
BYTES_PER_WEIGHT = 4
# The record of training images stores a perceptual hash and three other hashes per image.
BYTES_PER_RECORDED_IMAGE = 84
BYTES_PER_HASHED_IMAGE = 12  # Every checkpoint and model file also stores two 6-byte hashes per training image.


class PlannedStage(NamedTuple):
    name: str
    epochs: int
    steps: int
    summary: str


@dataclass(frozen=True)
class RunPlan:
    """What a run will do and cost. `str(plan)` is what `--dry-run` prints.

    Attributes:
        title: The recipe, the model and the set.
        stages: Each stage's `name`, `epochs`, `steps`, and a `summary` of its method.
        gpus: The number of ranks.
        images_per_gpu: The images of each rank in one step.
        run_bytes: The peak disk space of the checkpoints and the model, not counting generated images.
        set_bytes: The disk space for a full copy of the data set.
        hours: The whole run's estimated duration on H100s.
        basis: The assumptions behind `hours`.
        useful_gpus: The most GPUs that the batch can keep busy.
        origin: The checkpoint that a new fork would continue from, with the settings that it changes.
    """

    title: str
    stages: list[PlannedStage]
    gpus: int
    images_per_gpu: int
    run_bytes: int
    set_bytes: int
    hours: float
    basis: str
    useful_gpus: int
    origin: ForkOrigin | None

    @property
    def gpu_hours(self) -> float:
        return self.gpus * self.hours

    def __str__(self) -> str:
        width = max(len(stage.name) for stage in (*self.stages, PlannedStage("stage", 0, 0, "")))
        rows = [f"  {name:<{width}}  {epochs:>6,}  {steps:>10,}  {text}" for name, epochs, steps, text in self.stages]
        lines = [
            self.title,
            f"  {'stage':<{width}}  epochs       steps",
            *rows,
            f"Batch: {counted(self.images_per_gpu, 'image')} on each of {counted(self.gpus, 'GPU')}.",
            f"Disk: about {_size(self.run_bytes)} in the run's folder, and {_size(self.set_bytes)} for each copy of "
            "the set.",
            f"Time for the whole run: about {duration(3600 * self.hours)}, or {self.gpu_hours:,.2f} GPU-hours.",
            self.basis,
            scaling_advice(self.gpus, self.useful_gpus),
        ]
        return "\n".join([*lines, str(self.origin)] if self.origin else lines)


def plan_job(job: Job, out: Path, gpus: int, zero: int | None) -> RunPlan:
    """Run the same checks as training does, and return the run's plan."""
    shard_set = open_set(job.data, splits=())
    recipe = check_run(job.load_recipe(shard_set.manifest, out), shard_set.manifest, out, gpus, zero)
    return plan_run(recipe, shard_set, out, gpus)


def plan_run(recipe: Recipe, shard_set: ShardSet, out: Path, gpus: int) -> RunPlan:
    """Plan the whole of a run on `gpus` ranks in the folder `out`. This reads no image and writes nothing."""
    config, images = recipe.config, int(recipe.counts.sum())
    rate = assumed_images_per_second(config)
    training = {
        name: config.batch_size / max(seconds / gpus, HOST_SECONDS * config.accumulate)
        for name, seconds in _step_seconds(recipe, rate).items()
    }
    cost = estimate_cost(recipe, shard_set, Rates(training, gpus * rate / FORWARD_SHARE, gpus * rate))
    seconds = cost.seconds(config.epochs, images)
    basis = (
        f"This assumes that an H100 trains {rate:,.0f} images/s of this network, that a step takes at least "
        f"{1000 * HOST_SECONDS:.0f} ms, and that loading keeps up. `longtail bench` measures your own machine."
    )
    if makers := [s.name for s in recipe.stages if isinstance(s, ActionStage) and s.action.makes_images]:
        basis += f" Neither the time nor the disk covers the images that {' and '.join(makers)} generates."
    if recipe.time_limit:
        seconds = 60 * recipe.time_limit.minutes
        basis = "That is the limit in minutes, to which the run fits its epochs and image size when it starts."
    return RunPlan(
        title=f"{config.recipe} with preset {config.preset}: {config.model} at {config.image_size} px on "
        f"{images:,} images of {len(recipe.counts):,} classes{', and then again with val' if config.refit else ''}.",
        stages=[_planned_stage(recipe, stage) for stage in recipe.stages],
        gpus=gpus,
        images_per_gpu=config.batch_size // gpus,
        run_bytes=_run_bytes(recipe),
        set_bytes=sum(shard.bytes for split in shard_set.manifest.splits.values() for shard in split.shards),
        hours=seconds / 3600,
        basis=basis,
        useful_gpus=useful_gpus(recipe),
        origin=check_fork(recipe.fork, out, identity(recipe, shard_set.manifest)) if recipe.fork else None,
    )


def useful_gpus(recipe: Recipe) -> int:
    """Return the most GPUs that divide the batch evenly and are not limited by kernel launch overhead."""
    config = recipe.config
    seconds = max(_step_seconds(recipe, assumed_images_per_second(config)).values(), default=0)
    most = int(seconds / (HOST_SECONDS * config.accumulate))
    return next((count for count in range(most, 0, -1) if config.batch_size % count == 0), 1)


def scaling_advice(gpus: int, useful: int) -> str:
    if gpus <= useful:
        return f"This batch can keep {counted(useful, 'GPU')} busy. More than that will add little speed."
    return (
        f"warning: {gpus} GPUs will be little faster than {useful}, because each has too few images in a step to stay "
        "busy. Ask for fewer, or raise batch_size and lr."
    )


def _step_seconds(recipe: Recipe, rate: float) -> dict[str, float]:
    """Return the seconds that one GPU would need for a whole batch, for each stage that runs the backbone."""
    seconds = {}
    for stage in backbone_stages(recipe):
        work = work_per_image(recipe, stage) * (FORWARD_SHARE if stage.freeze == "backbone" else 1)
        seconds[stage.name] = recipe.config.batch_size * work / rate
    return seconds


def _planned_stage(recipe: Recipe, stage: Stage) -> PlannedStage:
    if isinstance(stage, ActionStage):
        return PlannedStage(stage.name, 0, 0, f"action {stage.action.name}")
    assert isinstance(stage, TrainingStage)
    steps = stage.total_steps(recipe.counts, recipe.config.batch_size)
    parts = [f"lr {stage.lr:g}", f"sampler {stage.sampler.name}", f"loss {stage.loss.name}"]
    if stage.mixing.name != "none":
        parts.append(f"mixing {stage.mixing.name}")
    if stage.image_size:
        parts.append(f"{stage.image_size} px")
    return PlannedStage(stage.name, stage.epochs, steps, ", ".join(parts))


def _run_bytes(recipe: Recipe) -> int:
    """Estimate a run's disk space: each stage's final checkpoint, the mid-stage checkpoints, and the model."""
    backbone, images = inspect_backbone(recipe.config), int(recipe.counts.sum())
    head = backbone.width * len(recipe.counts)
    weights = head + sum(parameter.numel() for parameter in backbone.parameters())
    ends = []
    for stage in recipe.stages:
        ends.append(weights)
        if isinstance(stage, TrainingStage):
            copies = (1 if stage.optimizer.kind in ("sgd", "muon") else 2) + bool(stage.optimizer.ema)
            ends[-1] += copies * (weights if stage.freeze in ("nothing", "first-layers") else head)
    files = [*ends, *[max(ends)] * MID_STAGE_CHECKPOINTS_KEPT, weights]
    once = BYTES_PER_WEIGHT * sum(files) + images * (BYTES_PER_RECORDED_IMAGE + BYTES_PER_HASHED_IMAGE * len(files))
    return once * (2 if recipe.config.refit else 1)


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
