"""Preparing a run: checking that its folder is unused or holds the same run, locking it, and storing the recipe.

Every launcher goes through this module. Code that writes into the folder (the training ranks, and `submit`) calls
`prepare_run`. Code that only starts other processes calls `check_run`, which does the checks without writing.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from longtail.common.errors import UserError
from longtail.data_prep.dataset.manifest import Manifest
from longtail.trainer.checkpoint.borrowed_models import borrow_models
from longtail.trainer.checkpoint.fork import check_fork, fork_run, move_copies_into_place
from longtail.trainer.checkpoint.identity import IDENTITY, identity, read_identity
from longtail.trainer.checkpoint.run_dir import check_owner, has_begun, lock_run_dir, release_on_failure, store_recipe
from longtail.trainer.config.recipe.checks import check_division, check_zero
from longtail.trainer.config.recipe.resolve import Recipe
from longtail.trainer.model.checkpoint_layout import run_folder
from longtail.trainer.tracking.log import check_trackers

# Runs a function on rank 0 and returns its result on all ranks. Outside a process group it is a plain call.
OnMain = Callable[[Callable[[], Any]], Any]


@contextmanager
def prepare_run(
    requested: Recipe,
    manifest: Manifest,
    folder: Path,
    processes: int,
    zero: int | None = None,
    on_main: OnMain = operator.call,
    fit_time_limit: Callable[[], Recipe] | None = None,
) -> Iterator[Recipe]:
    """Check the run, lock its folder inside this context, store the resolved recipe there, and yield that recipe.

    Collective: call on all ranks.

    Args:
        requested: The recipe as the command gave it, from `Job.load_recipe` for this folder.
        processes: The number of ranks that will train.
        zero: The ZeRO stage that they will use, if any.
        fit_time_limit: Benchmarks this machine, and returns the recipe with an image size and epochs that fit
            `minutes=N`. `submit` omits it, because only the job itself can benchmark its nodes. It is called at every
            start until the run has a checkpoint. After that, the choice is final.
    """
    recipe = check_run(requested, manifest, folder, processes, zero, on_main)
    with ExitStack() as stack:
        on_main(lambda: stack.enter_context(lock_run_dir(folder, identity(recipe, manifest))))
        on_main(lambda: stack.enter_context(release_on_failure(folder, recipe.config.trackers)))
        # Reload the recipe, so that it refers to the copies.
        if on_main(lambda: _copy_from_other_runs(recipe, manifest, folder)):
            recipe = check_run(requested.revised(run_dir=folder), manifest, folder, processes, zero, on_main)
        if requested.time_limit and fit_time_limit and not on_main(lambda: has_begun(folder)):
            recipe = fit_time_limit()
        on_main(lambda: store_recipe(folder, recipe, manifest))
        yield recipe


def check_run(
    requested: Recipe,
    manifest: Manifest,
    folder: Path,
    processes: int,
    zero: int | None = None,
    on_main: OnMain = operator.call,
) -> Recipe:
    """Check the run without writing anything, and return the recipe that it would use.

    With `minutes=N`, that recipe has the image size and epochs that the run in `folder` chose earlier.

    Raises:
        UserError: The recipe cannot run on these processes, or the folder holds something else.
    """
    check_division(requested.config, requested.stages, processes)
    if zero is not None:
        check_zero(requested.stages)
    check_trackers(requested.config)
    recipe, limit, source = requested, requested.time_limit, requested.fork
    run = on_main(lambda: settled_run(folder, source))
    if limit and (stored := on_main(lambda: read_identity(run) if (run / IDENTITY).is_file() else None)):
        chosen = ["epochs", "epoch_images", "image_size"] if limit.is_size_open else ["epochs", "epoch_images"]
        recipe = replace(requested.revised({key: stored.settings[key] for key in chosen}), fork=source)
    if source:
        on_main(lambda: check_fork(source, folder, identity(recipe, manifest)))
        if recipe.checkpoints_used:
            raise UserError(f"A fork cannot add {recipe.checkpoints_used[0]} as a teacher. Give an export of it.")
    on_main(lambda: check_owner(folder, identity(recipe, manifest)))
    return recipe


def settled_run(folder: Path, fork: Path | None) -> Path:
    """Return the run whose stored choices, such as its preset, apply: `folder`, or for a new fork its source run."""
    return run_folder(fork) if fork and not (folder / IDENTITY).is_file() else folder


def _copy_from_other_runs(recipe: Recipe, manifest: Manifest, folder: Path) -> bool:
    """Copy into a new run's folder the checkpoints that it forks from or learns from. Return whether there were any."""
    source = None if (folder / IDENTITY).is_file() else recipe.fork
    if source:
        fork_run(source, folder, recipe, identity(recipe, manifest))
    move_copies_into_place(folder)
    return borrow_models(recipe.checkpoints_used, folder) or source is not None
