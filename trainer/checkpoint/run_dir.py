"""Claiming a run's folder. The same command continues the run in it; any other is refused with the difference."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from longtail.common.errors import UserError
from longtail.common.files import UNFINISHED_SUFFIX, locked, write_atomically
from longtail.data_prep.dataset.manifest import Manifest
from longtail.trainer.checkpoint.identity import (
    IDENTITY,
    Identity,
    differences,
    identity,
    read_identity,
    write_identity,
)
from longtail.trainer.checkpoint.results_file import RESULTS, results_if_whole
from longtail.trainer.distributed.stopping import STOP, Stopped

if TYPE_CHECKING:
    from longtail.trainer.config.recipe.resolve import Recipe

CONFIG = "config.yaml"
REFIT_FOLDER = "refit"
LOCK = ".lock"
DIFFERENCES_SHOWN = 8
LOCK_PATIENCE_SECONDS = 5  # for a run that is just saving and leaving


def check_owner(folder: Path, wanted: Identity) -> None:
    if not (folder / IDENTITY).is_file():
        check_unused(folder, "a longtail run")
        return
    stored = read_identity(folder, wanted.checksums)
    if stored.settings.get("refit") and not _has_refitted_results(folder):  # an unfinished refit may be given up
        stored.settings["refit"] = False
    if lines := differences(stored, wanted):
        listing = "".join(f"  {line}\n" for line in lines[:DIFFERENCES_SHOWN])
        is_finished = (folder / RESULTS).exists()
        onward = f" To train on from its model, as for more epochs, add start={folder}." if is_finished else ""
        raise UserError(
            f"{folder} holds a different run:\n{listing}Give another --out.{onward} To continue that run with its own "
            f"settings, give {folder / CONFIG} as the recipe."
        )


def check_unused(folder: Path, expected: str) -> None:
    if folder.exists() and not (
        folder.is_dir() and all(f.name in (LOCK, STOP) or f.suffix == UNFINISHED_SUFFIX for f in folder.iterdir())
    ):
        raise UserError(
            f"{folder} already holds something that is not {expected}. Give a new or empty folder as --out."
        )


@contextmanager
def lock_run_dir(folder: Path, recipe: "Recipe", manifest: Manifest) -> Iterator[None]:
    wanted = identity(recipe, manifest)
    check_owner(folder, wanted)
    folder.mkdir(parents=True, exist_ok=True)
    with locked(
        folder / LOCK, f"A live run is using {folder}. To stop it: touch {folder / STOP}", LOCK_PATIENCE_SECONDS
    ):
        check_owner(folder, wanted)
        (folder / STOP).unlink(missing_ok=True)
        stored = read_identity(folder) if (folder / IDENTITY).exists() else None
        if stored:  # it keeps the holdout that it began with
            began_with = {"redraw_holdout": stored.settings["redraw_holdout"]}
            recipe = replace(recipe, config=recipe.config.model_copy(update=began_with))
            wanted = identity(recipe, manifest).model_copy(update={"holdout": stored.holdout})
        is_changed = not stored or wanted.training_images != stored.training_images
        if is_changed:
            shutil.rmtree(folder / REFIT_FOLDER, ignore_errors=True)  # of a refit that was given up
            write_identity(folder, wanted)
        if is_changed or not (folder / RESULTS).exists():
            write_atomically(folder / CONFIG, recipe.to_yaml())
        try:
            yield
        except Exception as error:
            if not stored and not isinstance(error, Stopped):
                _release_if_untrained(folder, recipe.config.trackers)
            raise


def has_begun(folder: Path) -> bool:
    """Whether anything that was trained is stored in it."""
    return any(folder.glob("checkpoints/*.safetensors")) or any(folder.glob("*.safetensors"))


def _has_refitted_results(folder: Path) -> bool:
    """Damaged results may be a refit's."""
    results = results_if_whole(folder)
    return bool(results["refit"]) if results else (folder / RESULTS).exists()


def _release_if_untrained(folder: Path, trackers: Sequence[str]) -> None:
    """A start that failed leaves the folder free for the corrected command."""
    metrics = folder / "metrics.jsonl"
    if (folder / "checkpoints").exists() or (metrics.exists() and metrics.stat().st_size):
        return
    for name in (*trackers, "generated"):
        shutil.rmtree(folder / name, ignore_errors=True)
    for name in (metrics.name, "train.log", "trackers.json", CONFIG, IDENTITY):
        (folder / name).unlink(missing_ok=True)
