"""`run.json` records the settings and checksums that a run started with. A command must match them to resume it."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from longtail.common.errors import UserError
from longtail.common.files import digest, read_json, write_json
from longtail.data_prep.dataset.manifest import Manifest
from longtail.trainer.checkpoint.migrations import VERSION, migrated_identity
from longtail.trainer.config.recipe.documents import flattened
from longtail.trainer.config.settings.base import Settings, validated
from longtail.trainer.config.settings.schema import Config

if TYPE_CHECKING:
    from longtail.trainer.config.recipe.resolve import Recipe
    from longtail.trainer.config.recipe.stages import Stage

IDENTITY = "run.json"
Changes = dict[str, tuple[Any, Any]]  # This maps a dotted key to its old value and its new one.


class Holdout(BaseModel):
    """The validation images that a run chose for itself, in place of the data set's `val` split."""

    drawn_with: str  # The backbone whose features were used to keep similar images together.
    cut_from: list[str]  # The fingerprints of the data set's train and val splits, from which the images were chosen.
    contents: list[Annotated[int, Field(ge=0, lt=2**64)]]  # These are the held-out images' pixel hashes.
    # The time spent computing the features. It counts as training time, since the stages reuse them.
    seconds: float = 0.0
    cpu_seconds: float = 0.0


class ForkOrigin(BaseModel):
    """The checkpoint that a run was forked from, and the settings that the fork changed."""

    source: str  # This is what `--fork` named, as an absolute path.
    file: str
    stage: str
    step: int
    changes: Changes

    def __str__(self) -> str:
        changes = [f"\n  {key}: {old} there, {new} now" for key, (old, new) in self.changes.items()]
        where = f"Forked from {self.source} at step {self.step:,} of stage '{self.stage}'"
        return f"{where}, with these changes:{''.join(changes)}" if changes else f"{where}, with nothing changed."


class Identity(BaseModel):
    """The content of `run.json`."""

    version: int = VERSION
    settings: Settings
    checksums: dict[str, str]
    imports: dict[str, str] = {}
    training_images: dict[str, str]  # This maps each split that is trained on to its fingerprint.
    holdout: Holdout | None = None
    # The `minutes=N` time limit, from which the image size and the number of epochs were chosen.
    minutes: float | None = None
    forked_from: ForkOrigin | None = None

    def config(self) -> Config:
        return validated(Config, {"recipe": "", "preset": ""} | self.settings)

    def stages(self) -> "list[Stage]":
        from longtail.trainer.config.recipe.linking import link_stages

        return link_stages(self.config())

    def canonical(self) -> Settings:
        """Return every setting that affects the weights, under its dotted key."""
        from longtail.trainer.config.recipe.identity import run_dump, stage_dump

        stages = [stage_dump(stage, self.checksums) for stage in self.stages()]
        for stage in stages:
            stage |= {f"views.{at}" if at else "augment": view for at, view in enumerate(stage.pop("views", []))}
        whole = run_dump(self.config(), self.checksums) | {"stages": stages}
        return flattened(whole) | {"stages": [stage["name"] for stage in stages]}


def identity(recipe: "Recipe", manifest: Manifest) -> Identity:
    trained = ["train", "val"] if recipe.config.refit else ["train"]
    return Identity(
        settings=recipe.settings(),
        checksums=recipe.checksums,
        imports=recipe.imports,
        training_images={name: _fingerprint(manifest, name) for name in trained},
        minutes=recipe.time_limit.minutes if recipe.time_limit else None,
    )


def _fingerprint(manifest: Manifest, split: str) -> str:
    """Return the split's fingerprint. It also covers the taxonomy, if that gives coarse labels their meaning."""
    own = manifest.splits[split].fingerprint
    return (
        digest([own, manifest.taxonomy.model_dump()])
        if manifest.taxonomy and manifest.coarse_labels(split).images
        else own
    )


def read_identity(folder: Path, checksums: Mapping[str, str] | None = None) -> Identity:
    """Read `run.json`. To compare it with a new command, pass the `checksums` of the files that the command uses."""
    file = folder / IDENTITY
    try:
        return Identity.model_validate(migrated_identity(read_json(file), file, checksums or {}))
    except (ValidationError, LookupError, TypeError, AttributeError):
        raise UserError(f"{file} is damaged, or was not written by longtail. Give another --out.") from None


def write_identity(folder: Path, stored: Identity) -> None:
    write_json(folder / IDENTITY, stored.model_dump(), indent=1)


def differences(stored: Identity, wanted: Identity) -> list[str]:
    """Return a line for each difference that prevents `wanted` from resuming the `stored` run, top-level keys first."""
    try:
        changes = changed_settings(stored, wanted)
    except UserError as error:  # The stored run may use custom code that this command does not load.
        return [str(error)]
    return [f"{key}: {old} there, {new} now" for key, (old, new) in changes.items()]


def changed_settings(stored: Identity, wanted: Identity) -> Changes:
    """Return the settings and files that differ between the two runs, among those that affect the weights."""
    there, now = stored.canonical(), wanted.canonical()
    there["refit"] |= now["refit"]  # Turning `refit` on is allowed, so that a finished run can be refitted later.
    # A run that started with the data set's own val split keeps it, so turning `redraw_holdout` on is no difference.
    now["redraw_holdout"] &= there["redraw_holdout"]
    if wanted.minutes:
        there["minutes"], now["minutes"] = stored.minutes, wanted.minutes
    for key, label in (("training_images", "training images ({})"), ("imports", "the module {}")):
        old, new = getattr(stored, key), getattr(wanted, key)
        there |= {label.format(name): old[name][:16] for name in old.keys() & new.keys()}
        now |= {label.format(name): new[name][:16] for name in old.keys() & new.keys()}
    keys = sorted(there.keys() | now.keys(), key=lambda key: (key.count("."), key))
    return {key: (there.get(key), now.get(key)) for key in keys if there.get(key) != now.get(key)}
