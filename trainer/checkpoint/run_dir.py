"""Locking and checking a run's folder. Repeating the run's command resumes it, and any other command is refused."""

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
from longtail.trainer.config.recipe.frozen import SUBMITTED
from longtail.trainer.config.recipe.model_paths import BORROWED
from longtail.trainer.distributed.stopping import STOP, Stopped

if TYPE_CHECKING:
    from longtail.trainer.config.recipe.resolve import Recipe

CONFIG = "config.yaml"
REFIT_FOLDER = "refit"
LOCK = ".lock"
DIFFERENCES_SHOWN = 8
LOCK_PATIENCE_SECONDS = 5  # How long to wait for the lock, so that a run that was just stopped can finish saving.


def check_owner(folder: Path, wanted: Identity) -> None:
    """Raise a UserError that lists the differences, unless the folder is unused or holds the `wanted` run."""
    if not (folder / IDENTITY).is_file():
        check_unused(folder, "a longtail run")
        return
    stored = read_identity(folder, wanted.checksums)
    # If the refit never finished, the user may turn `refit` off again.
    if stored.settings.get("refit") and not _has_refitted_results(folder):
        stored.settings["refit"] = False
    if _is_length_open(folder, stored):  # Until the run has saved anything, the user may change `minutes`.
        stored.minutes = wanted.minutes
    if lines := differences(stored, wanted):
        listing = "".join(f"  {line}\n" for line in lines[:DIFFERENCES_SHOWN])
        is_finished = (folder / RESULTS).exists()
        onward = f" To train on from its model, as for more epochs, add start={folder}." if is_finished else ""
        raise UserError(
            f"{folder} holds a different run:\n{listing}Give another --out.{onward} To continue that run with its own "
            f"settings, give {folder / CONFIG} as the recipe."
        )


def check_unused(folder: Path, expected: str) -> None:
    """Raise a UserError unless the folder is missing, empty, or holds only what an interrupted start leaves behind."""

    def is_left_over(file: Path) -> bool:
        return file.name in (LOCK, STOP, BORROWED) or file.suffix == UNFINISHED_SUFFIX

    if folder.exists() and not (folder.is_dir() and all(map(is_left_over, folder.iterdir()))):
        raise UserError(
            f"{folder} already holds something that is not {expected}. Give a new or empty folder as --out."
        )


@contextmanager
def lock_run_dir(folder: Path, wanted: Identity) -> Iterator[None]:
    """Create the run's folder, and hold its lock inside this context. A leftover STOP file is removed."""
    folder.mkdir(parents=True, exist_ok=True)
    busy = f"A live run is using {folder}. To stop it: touch {folder / STOP}"
    with locked(folder / LOCK, busy, LOCK_PATIENCE_SECONDS):
        check_owner(folder, wanted)  # Another command may have taken the folder while this one waited for the lock.
        (folder / STOP).unlink(missing_ok=True)
        yield


def store_recipe(folder: Path, recipe: "Recipe", manifest: Manifest) -> None:
    """Write `run.json` and `config.yaml` where they are missing or out of date. The caller holds the lock."""
    stored = read_identity(folder) if (folder / IDENTITY).exists() else None
    if stored:  # A resumed run keeps the `redraw_holdout` setting that it started with.
        began_with = {"redraw_holdout": stored.settings["redraw_holdout"]}
        recipe = replace(recipe, config=recipe.config.model_copy(update=began_with))
    kept = {"holdout": stored.holdout, "forked_from": stored.forked_from} if stored else {}
    wanted = identity(recipe, manifest).model_copy(update=kept)
    is_outdated = not stored or wanted.training_images != stored.training_images or _is_length_open(folder, stored)
    if is_outdated:
        shutil.rmtree(folder / REFIT_FOLDER, ignore_errors=True)  # Remove what an unfinished refit may have left.
        write_identity(folder, wanted)
    if is_outdated or not (folder / RESULTS).exists():
        write_atomically(folder / CONFIG, recipe.to_yaml())


@contextmanager
def release_on_failure(folder: Path, trackers: Sequence[str]) -> Iterator[None]:
    """If a new run fails before it has trained anything, empty its folder so that a corrected command can use it."""
    is_new = not (folder / IDENTITY).exists()
    try:
        yield
    except Stopped:
        raise
    except Exception:
        metrics = folder / "metrics.jsonl"
        has_trained = (folder / "checkpoints").exists() or (metrics.exists() and metrics.stat().st_size)
        if is_new and not has_trained:
            for name in (*trackers, "generated", BORROWED):
                shutil.rmtree(folder / name, ignore_errors=True)
            for name in (
                metrics.name,
                "train.log",
                "trackers.json",
                "starts.jsonl",
                "position.json",
                SUBMITTED,
                CONFIG,
                IDENTITY,
            ):
                (folder / name).unlink(missing_ok=True)
        raise


def has_begun(folder: Path) -> bool:
    """Return whether the folder holds any checkpoint or model."""
    return any(folder.glob("checkpoints/*.safetensors")) or any(folder.glob("*.safetensors"))


def _is_length_open(folder: Path, stored: Identity) -> bool:
    """Return whether the run's length may still change: it has a `minutes` limit, and has saved nothing yet."""
    return stored.minutes is not None and not has_begun(folder)


def _has_refitted_results(folder: Path) -> bool:
    """Return whether a refit has finished. If the results file is damaged, assume that one has, to be safe."""
    results = results_if_whole(folder)
    return bool(results["refit"]) if results else (folder / RESULTS).exists()
