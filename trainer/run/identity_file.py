"""`run.json`: the settings and checksums that a run began with, and how another command's differ."""

from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel, ValidationError

from longtail.common.errors import UserError
from longtail.common.files import read_json
from longtail.data_prep.manifest import Manifest
from longtail.trainer.recipe.documents import flattened
from longtail.trainer.settings.base import Settings, validated
from longtail.trainer.settings.schema import Config

if TYPE_CHECKING:
    from longtail.trainer.recipe.resolve import Recipe

VERSION = 2
IDENTITY = "run.json"


class Identity(BaseModel):
    version: int = VERSION
    settings: Settings
    checksums: dict[str, str]
    imports: dict[str, str] = {}
    training_images: dict[str, str]  # the fingerprint of each split that is trained on

    def canonical(self) -> Settings:
        """Read through today's schema, so that a key which did not exist then has its default."""
        from longtail.trainer.recipe.identity import run_dump, stage_dump
        from longtail.trainer.recipe.linking import link_stages

        config = validated(Config, {"recipe": "", "preset": ""} | self.settings)
        stages = [stage_dump(stage, self.checksums) for stage in link_stages(config)]
        for stage in stages:
            stage |= {f"views.{at}" if at else "augment": view for at, view in enumerate(stage.pop("views", []))}
        whole = run_dump(config, self.checksums) | {"stages": stages}
        return flattened(whole) | {"stages": [stage["name"] for stage in stages]}


def identity(recipe: "Recipe", manifest: Manifest) -> Identity:
    trained = [name for name in ("train", "val")[: 1 + recipe.config.refit] if name in manifest.splits]
    return Identity(
        settings=recipe.settings(),
        checksums=recipe.checksums,
        imports=recipe.imports,
        training_images={name: manifest.splits[name].fingerprint for name in trained},
    )


def read_identity(folder: Path) -> Identity:
    stored = read_json(folder / IDENTITY)
    try:
        if stored["version"] > VERSION:
            raise UserError(f"{folder / IDENTITY} is from a newer longtail. Upgrade, or give another --out.")
        return _from_version_1(stored["identity"]) if stored["version"] == 1 else Identity.model_validate(stored)
    except (ValidationError, LookupError, TypeError, AttributeError):
        raise UserError(
            f"{folder / IDENTITY} is damaged, or was not written by longtail. Give another --out."
        ) from None


def differences(stored: Identity, wanted: Identity) -> list[str]:
    """A line for each reason why `wanted` may not continue the run, the broadest first."""
    try:
        there, now = stored.canonical(), wanted.canonical()
    except UserError as error:  # such as a part of the user's that this command does not name
        return [str(error)]
    there["refit"] |= now["refit"]  # a finished run may go on to be refitted
    for key, label in (("training_images", "training images ({})"), ("imports", "the module {}")):
        old, new = getattr(stored, key), getattr(wanted, key)
        there |= {label.format(name): old[name][:16] for name in old.keys() & new.keys()}
        now |= {label.format(name): new[name][:16] for name in old.keys() & new.keys()}
    keys = sorted(there.keys() | now.keys(), key=lambda key: (key.count("."), key))
    return [f"{key}: {there.get(key)} there, {now.get(key)} now" for key in keys if there.get(key) != now.get(key)]


def _from_version_1(flat: Settings) -> Identity:
    """It had dotted keys, and the paths of outside files among them."""
    training_images, names = flat.pop("training images"), flat.pop("stages")
    checksums = {key: flat.pop(key) for key in list(flat) if key.startswith("/")}
    settings: Settings = {}
    for dotted, value in flat.items():
        *parents, last = dotted.split(".")
        holder = settings
        for parent in parents:
            holder = holder.setdefault(parent, {})
        holder[last] = value
    settings["stages"] = [settings["stages"][name] for name in names]
    return Identity(version=1, settings=settings, checksums=checksums, training_images={"train": training_images})
