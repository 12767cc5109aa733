"""Whose a run folder is. The same command continues it; any other is refused with the difference."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from longtail.common.errors import UserError
from longtail.common.files import UNFINISHED_SUFFIX, locked, read_json, write_atomically, write_json
from longtail.data_prep.manifest import Manifest
from longtail.trainer.distributed.stopping import STOP
from longtail.trainer.recipe.documents import flattened
from longtail.trainer.settings.base import Settings
from longtail.trainer.settings.schema import Execution

if TYPE_CHECKING:
    from longtail.trainer.recipe.resolve import Recipe

VERSION = 1
IDENTITY = "run.json"
LOCK = ".lock"
DIFFERENCES_SHOWN = 8
LOCK_PATIENCE_SECONDS = 5  # for a run that is just saving and leaving


def identity(recipe: "Recipe", manifest: Manifest) -> Settings:
    """Everything that defines the result."""
    free = {"recipe", "preset", *Execution.model_fields}
    settings = flattened({key: value for key, value in recipe.settings().items() if key not in free})
    settings["stages"] = [stage.name for stage in recipe.stages]
    settings["training images"] = manifest.splits["train"].fingerprint
    return json.loads(json.dumps(settings | recipe.outside_files(recipe.stages)))


def check_owner(folder: Path, wanted: Settings) -> None:
    if not (folder / IDENTITY).is_file():
        check_unused(folder, "a longtail run")
        return
    stored = read_json(folder / IDENTITY)
    if not isinstance(stored, dict) or stored.get("version") != VERSION:
        raise UserError(f"{folder / IDENTITY} is not from this longtail. Upgrade, or give another --out.")
    found = stored["identity"]
    keys = sorted(found.keys() | wanted.keys(), key=lambda key: (key.count("."), key))
    lines = [
        f"  {key}: {found.get(key)} there, {wanted.get(key)} now" for key in keys if found.get(key) != wanted.get(key)
    ]
    if lines:
        listing = "\n".join(lines[:DIFFERENCES_SHOWN])
        raise UserError(f"{folder} holds a different run:\n{listing}\nGive another --out, or that run's own settings.")


def check_unused(folder: Path, expected: str) -> None:
    if folder.exists() and not (
        folder.is_dir() and all(f.name in (LOCK, STOP) or f.suffix == UNFINISHED_SUFFIX for f in folder.iterdir())
    ):
        raise UserError(
            f"{folder} already holds something that is not {expected}. Give a new or empty folder as --out."
        )


@contextmanager
def claimed(folder: Path, recipe: "Recipe", manifest: Manifest) -> Iterator[None]:
    wanted = identity(recipe, manifest)
    check_owner(folder, wanted)
    folder.mkdir(parents=True, exist_ok=True)
    with locked(
        folder / LOCK, f"A live run is using {folder}. To stop it: touch {folder / STOP}", LOCK_PATIENCE_SECONDS
    ):
        check_owner(folder, wanted)
        (folder / STOP).unlink(missing_ok=True)
        if not (folder / IDENTITY).exists():
            write_json(folder / IDENTITY, {"version": VERSION, "identity": wanted}, indent=1)
        if not (folder / "results.json").exists():
            write_atomically(folder / "config.yaml", recipe.to_yaml())
        yield
