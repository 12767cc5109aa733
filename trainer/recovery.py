"""Suggesting a command to recover from divergence: a fork from the last good checkpoint, with gentler settings."""

import itertools
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from longtail.common.errors import UserError
from longtail.data_prep.dataset.manifest import Manifest
from longtail.trainer.checkpoint.manager import CheckpointManager, read_progress
from longtail.trainer.checkpoint.soundness import Diverged
from longtail.trainer.config.recipe.documents import CONFIGS
from longtail.trainer.config.recipe.frozen import submit_options
from longtail.trainer.config.recipe.resolve import Recipe, load_recipe
from longtail.trainer.config.recipe.stages import TrainingStage
from longtail.trainer.config.settings.user_code import OBJECT_PREFIX
from longtail.trainer.distributed.group import ProcessGroup
from longtail.trainer.model.checkpoint_layout import run_folder, stage_number
from longtail.trainer.tracking.status_files import note_failure

if TYPE_CHECKING:
    from longtail.trainer.job import Job

# The learning-rate divisor and the clipping norm to suggest. Both are rules of thumb.
LR_DIVISOR = 3
CLIP_NORM = 5.0
# A learning rate this many times the built-in recipe's is assumed to be a typo. It can ruin the weights while the loss
# still looks normal, so no checkpoint from that stage is trusted.
MISTAKEN_LR_FACTOR = 30


class Remedy(NamedTuple):
    checkpoint: Path | None  # None means restarting from scratch.
    changes: dict[str, float]
    lead_in: str  # The text that comes before the suggested command in the error message.


@contextmanager
def printing_recovery(job: "Job", recipe: Recipe, manifest: Manifest, out: Path, group: ProcessGroup) -> Iterator[None]:
    """If the run diverges inside this context, add a command for recovering to the error message."""
    try:
        yield
    except Diverged as diverged:
        # A refit has no `run.json` of its own, so it cannot be forked.
        sound = diverged.sound if diverged.sound and run_folder(diverged.sound).samefile(out) else None
        remedy, new_out = _choose_remedy(recipe, manifest, out, sound), _unused_folder_beside(out)
        source, changes = remedy.checkpoint, remedy.changes
        kept = job.without(*changes)
        fork = replace(kept, values=kept.values | changes, fork=source)
        # The recipe uses Python objects, which a command line cannot name, so suggest a Python call.
        if any(name.startswith(OBJECT_PREFIX) for name in recipe.checksums):
            keywords = {"out": str(new_out), "fork": source and str(source)} | changes
            how = f"repeat the call with **{keywords}"
        else:
            how = f"run:\n  {_command(fork, new_out, group)}"
        error = UserError(f"{diverged} {remedy.lead_in}, {how}")
        if group.is_main:
            note_failure(out, error)
        raise error from None


def _command(job: "Job", out: Path, group: ProcessGroup) -> str:
    """Return a command line that runs `job` with the same launcher as this process."""
    arguments = [*job.arguments(), f"--out={out}"]
    if "SLURM_JOB_ID" in os.environ and (options := submit_options(job.recipe)):
        return shlex.join(["longtail", "submit", *options, *arguments])
    if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) < group.size:  # The user's own launcher joined several machines.
        return f"accelerate launch YOUR_LAUNCH_OPTIONS -m longtail.trainer {shlex.join(arguments)}"
    options = [f"--processes={group.size}"] if group.size > 1 else []
    if group.zero_stage:
        options.append(f"--zero={group.zero_stage}")
    return shlex.join(["longtail", "train", *options, *arguments])


def _unused_folder_beside(run: Path) -> Path:
    run = run.resolve()
    names = (f"{run.name}-fork{number if number > 1 else ''}" for number in itertools.count(1))
    return next(folder for name in names if not (folder := run.with_name(name)).exists())


def _choose_remedy(recipe: Recipe, manifest: Manifest, run: Path, sound: Path | None) -> Remedy:
    """Choose the checkpoint and settings to recover with. `sound` is the last checkpoint from before divergence."""
    stages_done = stage_number(sound) - (read_progress(sound).scores is None) if sound else 0
    training = [(at, stage) for at, stage in enumerate(recipe.stages) if isinstance(stage, TrainingStage)]
    troubled_at, troubled = next((at, stage) for at, stage in training if at >= stages_done)
    usual_rates = _built_in_rates(recipe, manifest)
    for at, stage in training:
        if at <= troubled_at and (usual := usual_rates.get(stage.name)) and stage.lr > MISTAKEN_LR_FACTOR * usual:
            ends = CheckpointManager(run, [each.name for each in recipe.stages]).stage_end_paths()
            lead_in = f"Stage '{stage.name}' has lr={stage.lr:g}, where {usual:g} is usual. To train it again with that"
            return Remedy(ends[at - 1] if at else None, _gentler_settings(recipe, stage, usual), lead_in)
    lead_in = f"To {'go on from there' if sound else 'begin again'} with one"
    return Remedy(sound, _gentler_settings(recipe, troubled, troubled.lr / LR_DIVISOR), lead_in)


def _gentler_settings(recipe: Recipe, stage: TrainingStage, lr: float) -> dict[str, float]:
    """Return overrides that give a stage this learning rate, and clip its gradients."""
    # A continuing stage uses its parent's optimiser settings.
    while stage.continues and isinstance(stage.parent, TrainingStage):
        stage = stage.parent
    has_own_lr = any(written.lr for written in recipe.config.stages if written.name == stage.name)
    overrides = {f"stages.{stage.name}.lr" if has_own_lr else "lr": float(f"{lr:.2g}")}
    if stage.optimizer.clip_norm is None:
        overrides[f"stages.{stage.name}.optimizer.clip_norm"] = CLIP_NORM
    return overrides


def _built_in_rates(recipe: Recipe, manifest: Manifest) -> dict[str, float]:
    """Return the built-in recipe's learning rate for each of the run's stages, scaled up with the batch size.

    A stage that the built-in recipe lacks gets its highest rate with the same optimiser, if there is one.
    """
    try:
        built_in = load_recipe(_built_in_base(recipe, "recipe") or "ce", manifest, _built_in_base(recipe, "preset"))
    except UserError:  # The recipe may need a teacher, for example.
        return {}
    growth, found = max(1, recipe.config.batch_size / built_in.config.batch_size), {}
    theirs = [stage for stage in built_in.stages if isinstance(stage, TrainingStage)]
    for stage in (stage for stage in recipe.stages if isinstance(stage, TrainingStage)):
        if rates := {other.name: other.lr for other in theirs if other.optimizer.kind == stage.optimizer.kind}:
            found[stage.name] = growth * rates.get(stage.name, max(rates.values()))
    return found


def _built_in_base(recipe: Recipe, kind: str) -> str | None:
    """Return the name of the built-in recipe or preset that the run uses, directly or through `extends`."""
    return next((file.stem for file, _ in reversed(recipe.documents[kind]) if file.is_relative_to(CONFIGS)), None)
