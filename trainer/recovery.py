"""Suggesting a command to recover from divergence: a fork from the last good checkpoint, with gentler settings."""

import itertools
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from longtail.common.errors import UserError
from longtail.data_prep.dataset.manifest import Manifest
from longtail.trainer.checkpoint.manager import read_progress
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


@contextmanager
def printing_recovery(job: "Job", recipe: Recipe, manifest: Manifest, out: Path, group: ProcessGroup) -> Iterator[None]:
    """If the run diverges inside this context, add a command for recovering to the error message."""
    try:
        yield
    except Diverged as diverged:
        # A refit has no `run.json` of its own, so it cannot be forked.
        sound = diverged.sound if diverged.sound and run_folder(diverged.sound).samefile(out) else None
        changes, new_out = _gentler_settings(recipe, manifest, sound), _unused_folder_beside(out)
        kept = job.without(*changes)
        fork = replace(kept, values=kept.values | changes, fork=sound)
        # The recipe uses Python objects, which a command line cannot name, so suggest a Python call.
        if any(name.startswith(OBJECT_PREFIX) for name in recipe.checksums):
            keywords = {"out": str(new_out), "fork": sound and str(sound)} | changes
            how = f"repeat the call with **{keywords}"
        else:
            how = f"run:\n  {_command(fork, new_out, group)}"
        error = UserError(f"{diverged} To {'go on from there' if sound else 'begin again'} with one, {how}")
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


def _gentler_settings(recipe: Recipe, manifest: Manifest, sound: Path | None) -> dict[str, float]:
    """Return overrides that lower the learning rate and clip gradients, for the stage that resumes from `sound`."""
    stages_done = 0
    if sound:
        stages_done = stage_number(sound) - (read_progress(sound).scores is None)
    stage = next(stage for stage in recipe.stages[stages_done:] if isinstance(stage, TrainingStage))
    # A continuing stage uses its parent's optimiser settings.
    while stage.continues and isinstance(stage.parent, TrainingStage):
        stage = stage.parent
    has_own_lr = any(written.lr for written in recipe.config.stages if written.name == stage.name)
    lr = min(stage.lr / LR_DIVISOR, _shipped_lr(recipe, manifest, stage) or stage.lr)
    overrides = {f"stages.{stage.name}.lr" if has_own_lr else "lr": float(f"{lr:.2g}")}
    if stage.optimizer.clip_norm is None:
        overrides[f"stages.{stage.name}.optimizer.clip_norm"] = CLIP_NORM
    return overrides


def _shipped_lr(recipe: Recipe, manifest: Manifest, stage: TrainingStage) -> float | None:
    """Return the built-in recipe's learning rate for this stage, scaled up with the batch size, or None.

    It caps the suggested rate. If the user's rate was off by orders of magnitude, dividing it by 3 would not help.
    """
    config = recipe.config
    with suppress(UserError):  # The recipe may need a teacher, for example.
        shipped = load_recipe(_built_in_base(recipe, "recipe") or "ce", manifest, _built_in_base(recipe, "preset"))
        kind, growth = stage.optimizer.kind, max(1, config.batch_size / shipped.config.batch_size)
        rates = {s.name: s.lr for s in shipped.stages if isinstance(s, TrainingStage) and s.optimizer.kind == kind}
        if rates:
            return growth * rates.get(stage.name, max(rates.values()))
    return None


def _built_in_base(recipe: Recipe, kind: str) -> str | None:
    """Return the name of the built-in recipe or preset that the run uses, directly or through `extends`."""
    return next((file.stem for file, _ in reversed(recipe.documents[kind]) if file.is_relative_to(CONFIGS)), None)
