"""Resolving a recipe file, a preset and overrides into one validated `Recipe`."""

import copy
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from longtail.common.errors import UserError, suggest
from longtail.data_prep.dataset.manifest import Manifest
from longtail.data_prep.dataset.taxonomy import Taxonomy
from longtail.trainer.config.recipe.checks import check_coarse_labels, check_recipe
from longtail.trainer.config.recipe.documents import (
    CONFIGS,
    Documents,
    built_in,
    flattened,
    lineage,
    parse_override,
    read_document,
)
from longtail.trainer.config.recipe.layers import (
    COMPONENT_KEYS,
    apply_layer,
    limit_weight_decay,
    resolve_lengths,
    take_minutes,
)
from longtail.trainer.config.recipe.linking import link_stages
from longtail.trainer.config.recipe.migrations import VERSION, migrated_recipe
from longtail.trainer.config.recipe.model_paths import with_borrowed_models
from longtail.trainer.config.recipe.shorthands import SHORTHANDS, expand_shorthands
from longtail.trainer.config.recipe.stages import ActionStage, Stage, TrainingStage
from longtail.trainer.config.settings import user_code
from longtail.trainer.config.settings.base import Settings, validated
from longtail.trainer.config.settings.schema import Config, StageConfig
from longtail.trainer.evaluation.class_tables import read_taxonomy
from longtail.trainer.model.backbones import is_timm_convnet, pretrained_settings, sized_options
from longtail.trainer.model.files import is_checkpoint, read_latest, read_metadata, weights_checksum
from longtail.trainer.model.repositories import is_repository, read_repository
from longtail.trainer.model.weights import source_model, source_settings

CIFAR_SIDE, TINY_SIDE = 32, 64  # the largest image sizes that default to the presets `cifar` and `thumbnails`
CONVOLUTIONAL = "convolutional"  # the name of a block in `presets` that applies to convolutional backbones
Layer = tuple[Settings, Path]


@dataclass(frozen=True)
class TimeLimit:
    """A time limit, given as `minutes=N`. It is used to choose the image size and epochs, and is not itself saved."""

    minutes: float
    is_size_open: bool
    started: float = field(default_factory=time.monotonic)


@dataclass(frozen=True)
class Recipe:
    config: Config
    stages: list[Stage]
    counts: np.ndarray  # the number of images in each class that has training images
    checksums: dict[str, str]  # checksums of the user's files and code that the run depends on
    imports: dict[str, str]  # checksums of the modules that those files import from their own folders
    # reloads this recipe with `load_recipe`; takes only its `chosen` and `run_dir` arguments
    revised: Callable[..., "Recipe"]
    # those of the starting model and the teachers that are checkpoints, not finished models
    checkpoints_used: tuple[Path, ...]
    documents: dict[str, Documents]  # These are the files of the recipe and of the preset, as they were read.
    taxonomy: Taxonomy | None = None
    time_limit: TimeLimit | None = None
    fork: Path | None = None  # The run or checkpoint that `--fork` starts this run from.

    def settings(self) -> Settings:
        """Return the complete settings, with all defaults filled in. The result is itself a valid recipe."""
        settings = self.config.model_dump(mode="json", exclude={"stages"})
        written = {stage.name: stage for stage in self.config.stages}
        settings["stages"] = []
        for stage in self.stages:
            own = written[stage.name].model_dump(mode="json", exclude_defaults=True)
            implied = {"head", *(["task"] if isinstance(stage, ActionStage) else [])} - own.keys()
            components = {
                key: component.model_dump(mode="json")
                for key, component in stage.components.items()
                if key not in implied
            }
            settings["stages"].append(own | components)
        return settings

    def stored_models(self, stage: Stage | None = None) -> tuple[Path, ...]:
        """Return the paths of the starting model and of teachers from other runs, or only those that `stage` needs."""
        needed = {stage.name} if stage else {stage.name for stage in self.stages}
        for earlier in reversed(self.stages):
            needed |= {other.name for other in earlier.needs if earlier.name in needed}
        return _stored_models(self.config, [stage for stage in self.stages if stage.name in needed])

    def to_yaml(self) -> str:
        document = {"version": VERSION} | self.settings()
        return yaml.safe_dump(document, sort_keys=False, allow_unicode=True, default_flow_style=None, width=120)


def default_preset(manifest: Manifest, run_dir: Path | None = None) -> str:
    """Return the preset to use when none is given.

    A resumed run keeps its preset. Otherwise a known data set, such as iNaturalist, gets the preset of that name, and
    any other gets a preset that suits its image size.
    """
    if run_dir:
        with suppress(OSError, UserError):  # there is no run yet, or the folder holds something else
            if (preset := str(read_document(run_dir / "config.yaml").get("preset"))) in built_in("preset"):
                return preset
    if manifest.dataset in built_in("preset"):
        return str(manifest.dataset)
    side = manifest.splits["train"].longest_side
    if side <= CIFAR_SIDE:
        return "cifar"
    return "thumbnails" if side <= TINY_SIDE else "photos"


def load_recipe(
    name: str,
    manifest: Manifest,
    preset: str | None = None,
    overrides: Sequence[str] = (),
    values: Mapping[str, Any] | None = None,
    chosen: Settings | None = None,
    run_dir: Path | None = None,
) -> Recipe:
    """Resolve the recipe `name` for a shard set.

    Overrides are applied in this order: `overrides` (KEY=VALUE strings), then `values` (already parsed), then `chosen`
    (the image size and length that were picked to fit a time limit). Pass `run_dir` if the recipe may resume a run in
    that folder. The recipe then defaults to that run's preset, and uses the run's own copies of its starting model and
    teachers.
    """
    revised = partial(load_recipe, name, manifest, preset, overrides, values, run_dir=run_dir)
    if "train" not in manifest.splits:
        raise UserError("The set has no 'train' split. Add one with: longtail shard SOURCE --split train --out SET")
    all_counts = manifest.coarse_labels("train").counts
    counts = all_counts[all_counts > 0]
    changes = dict(map(parse_override, overrides)) | copy.deepcopy(dict(values or {}))
    documents = {"recipe": lineage("recipe", name)}
    recipes = [(file, migrated_recipe(copy.deepcopy(document), file)) for file, document in documents["recipe"]]
    named = [document.pop("preset") for _, document in recipes if "preset" in document]
    preset = str(changes.pop("preset", preset or (named[-1] if named else default_preset(manifest, run_dir))))
    presets = documents["preset"] = lineage("preset", preset)

    blocks, last = _block_names([file.stem for file, _ in presets], counts), [changes, chosen or {}]
    written, settings, own = _layered(presets, recipes, blocks, last, run_dir)
    if any(CONVOLUTIONAL in document.get("presets", {}) for _, document in recipes) and is_timm_convnet(
        settings.get("model")
    ):
        written, settings, own = _layered(presets, recipes, [*blocks, CONVOLUTIONAL], last, run_dir)
    code = _run_user_files(written)  # run only the files that the user named, never a file named only by a saved model
    if not settings.get("stages"):
        raise UserError(f"{name} has no 'stages'. List them, or start from a built-in recipe with 'extends: NAME'.")
    settings.setdefault("recipe", recipes[-1][0].stem)
    preset_file = presets[-1][0]
    settings["preset"] = preset_file.stem if preset_file.is_relative_to(CONFIGS) else str(preset_file.resolve())

    is_shipped_batch = not any("batch_size" in layer for layer in own)
    if is_shipped_batch and isinstance(size := settings.get("batch_size"), int) and size > counts.sum():
        # Shrink the default batch size to the largest power of two that the training set can fill.
        settings["batch_size"] = 1 << int(counts.sum()).bit_length() - 1
    expand_shorthands(settings)
    minutes = take_minutes(settings, changes)
    resolve_lengths(settings)
    limit_weight_decay(settings, int(counts.sum()))
    unknown = {key: settings.pop(key) for key in list(settings) if key not in Config.model_fields}
    if isinstance(settings.get("network"), dict):
        settings["network"].setdefault("name", "plain")
    stages = [_stage_config(stage) for stage in settings["stages"]]
    config = validated(Config, settings | {"stages": stages})
    is_resized = any(stage.image_size not in (None, config.image_size) for stage in config.stages)
    options = sized_options(config.model, config.image_size, is_resized) | config.model_options
    config = config.model_copy(update={"model_options": options})
    if not any(key.endswith("crop_fraction") for layer in own for key in flattened(layer)):
        config = _without_box_margin(config, manifest)
    linked = link_stages(config)
    imports = {module: found for name in code for module, found in user_code.imported_checksums(name).items()}
    if minutes and not any(stage.epochs for stage in linked):
        raise UserError(f"{config.recipe} has no epochs for minutes={minutes:g} to choose. Leave it out.")
    is_size_open = not any(layer.get(key) for layer in own[:-1] for key in ("image_size", "start"))
    limit = TimeLimit(minutes, is_size_open) if minutes else None
    checksums, checkpoints = _checksums(config, linked), tuple(filter(is_checkpoint, _stored_models(config, linked)))
    recipe = Recipe(
        config, linked, counts, checksums, imports, revised, checkpoints, documents, _taxonomy(config, manifest), limit
    )
    if unknown:
        raise _unknown_key(next(iter(unknown)), recipe)
    _check_against_set(recipe, manifest)
    return recipe


def _layered(
    presets: Documents, recipes: Documents, blocks: list[str], last: list[Settings], run_dir: Path | None
) -> tuple[Settings, Settings, list[Settings]]:
    """Merge the presets, the recipes and the overrides.

    Returns three things: the merged settings; the same settings plus those inherited from the pretrained or starting
    model; and the layers that the user wrote, as opposed to built-in files.
    """
    preset_layers = [(document, file.parent) for file, document in presets]
    recipe_layers = [layer for file, document in recipes for layer in _layers(document, file, blocks)]
    shipped = [layer for layer in recipe_layers if layer[1].is_relative_to(CONFIGS)]
    own = [*recipe_layers[len(shipped) :], *((layer, Path()) for layer in last)]
    written = settings = _merged([*preset_layers, *shipped, *own], run_dir)
    # Later layers win. Settings from a timm model's pretrained configuration override only the preset. Settings from a
    # longtail model also override built-in recipes. The user's own settings override both.
    repository = read_repository(written["model"]) if is_repository(written.get("model")) else None
    if source := source_model(written.get("start"), written.get("pretrained")):
        is_start = bool(written.get("start"))
        taken = source_settings(source, is_start) | ({"pretrained": False} if is_start else {})
        # The model's options replace a recipe's. Merged with them, they would describe another network.
        cleared: Layer = {"model_options": None}, Path()
        settings = _merged([*preset_layers, *shipped, cleared, (taken, Path()), *own], run_dir)
    elif repository or written.get("pretrained"):
        taken = (
            repository.settings | {"pretrained": True} if repository else pretrained_settings(str(written.get("model")))
        )
        settings = _merged([*preset_layers, (taken, Path()), *shipped, *own], run_dir)
    return written, repository.translated(settings) if repository else settings, [layer for layer, _ in own]


def _without_box_margin(config: Config, manifest: Manifest) -> Config:
    """For a data set of box crops, tighten evaluation's centre crop so that it leaves out the margin around each box.

    The margin is there for training's random crops. In evaluation, whatever lies beside the animal could distract the
    backbone. If the run starts from a model that was trained on crops, the inherited setting already excludes that
    model's margin.
    """
    source = source_model(config.start, config.pretrained)
    margins = manifest.decoding.box_margin or 0, (source and read_metadata(source).decoding.box_margin) or 0
    if margins[0] <= margins[1]:
        return config
    fraction = config.preprocessing.crop_fraction * (1 + 2 * margins[1]) / (1 + 2 * margins[0])
    return config.model_copy(
        update={"preprocessing": config.preprocessing.model_copy(update={"crop_fraction": fraction})}
    )


def _taxonomy(config: Config, manifest: Manifest) -> Taxonomy | None:
    """Return the taxonomy by which the run is scored: that of `taxonomy=`, or else the set's."""
    trained = [name for name in manifest.splits if name == "train" or (config.refit and name == "val")]
    counts = manifest.coarse_labels(*trained).counts.tolist()
    if config.taxonomy:
        return read_taxonomy(Path(config.taxonomy), manifest.classes, counts)
    return manifest.taxonomy.of_trained(counts) if manifest.taxonomy else None


def _check_against_set(recipe: Recipe, manifest: Manifest) -> None:
    config = recipe.config
    if config.refit and "val" not in manifest.splits:
        raise UserError("refit=true adds val to the training images, and this set has no val split.")
    if config.scored_split is not None and config.scored_split not in manifest.splits:
        raise UserError(
            f"The set has no '{config.scored_split}' split to score. {suggest(config.scored_split, manifest.splits)}"
        )
    for splits in [["train"], ["train", "val"]] if config.refit else [["train"]]:
        coarse = manifest.coarse_labels(*splits)
        if coarse.images:
            check_coarse_labels(recipe.stages, list(compress(manifest.classes, coarse.levels)))
        counts = coarse.counts
        classes = [manifest.classes[at] for at in np.flatnonzero(counts)]
        check_recipe(config, recipe.stages, counts[counts > 0], classes, manifest)
    for model in recipe.stored_models():
        read_metadata(model).check_white_level(manifest.white_level, model)


def _stored_models(config: Config, stages: list[Stage]) -> tuple[Path, ...]:
    source, teachers = source_model(config.start, config.pretrained), _outside_teachers(stages)
    return tuple(dict.fromkeys([source, *teachers] if source else teachers))


def _outside_teachers(stages: list[Stage]) -> list[Path]:
    return [stage.teacher for stage in stages if isinstance(stage, TrainingStage) and isinstance(stage.teacher, Path)]


def _run_user_files(settings: Settings) -> list[str]:
    """Execute the user's files that the settings name, and return the names of all components.

    The files are executed afresh for each recipe, so that no module state is left over from another run.
    """
    components = [
        settings.get("network"),
        *(stage.get(key) for stage in settings.get("stages", []) for key in COMPONENT_KEYS),
    ]
    names = [
        str(settings.get("model")),
        *(str(component.get("name")) for component in components if isinstance(component, dict)),
    ]
    optimizers = [holder.get("optimizer") for holder in (settings, *settings.get("stages", []))]
    names += [str(optimizer.get("kind")) for optimizer in optimizers if isinstance(optimizer, dict)]
    files = [Path(name) for name in settings.get("code", []) if not user_code.is_user_code(name)]
    for name in filter(user_code.is_user_code, settings.get("code", [])):
        user_code.allow_stand_in(name)
    for file in dict.fromkeys([*files, *filter(None, map(user_code.file_of, names))]):
        user_code.run_file(file)
    return names


def _checksums(config: Config, stages: list[Stage]) -> dict[str, str]:
    starts = [Path(path) for path in (config.start, config.pretrained) if isinstance(path, str)]
    found = dict(read_latest(path, _with_checksum) for path in (*starts, *_outside_teachers(stages)))
    for name in (
        config.model,
        config.network["name"],
        *(component.name for stage in stages for component in stage.components.values()),
        *(stage.optimizer.kind for stage in stages if isinstance(stage, TrainingStage)),
    ):
        found |= user_code.checksums(name)
    for stage in stages:
        found |= stage.action.checksums() if isinstance(stage, ActionStage) else {}
    return found


def _with_checksum(file: Path) -> tuple[str, str]:
    return str(file), weights_checksum(file)


def _block_names(presets: list[str], counts: np.ndarray) -> list[str]:
    """Return the keys of a recipe's `presets` section that apply to this run.

    For CIFAR, they include keys such as `cifar100` and `cifar100-50`, since the published settings depend on the number
    of classes and the imbalance ratio. The block of a preset that extends `cifar` comes after them, and so wins.
    """
    if "cifar" not in presets:
        return presets
    by_classes, after = f"cifar{len(counts)}", presets.index("cifar") + 1
    return [*presets[:after], by_classes, f"{by_classes}-{round(counts.max() / counts.min())}", *presets[after:]]


def _layers(document: Settings, file: Path, wanted: list[str]) -> list[Layer]:
    document = dict(document)
    blocks = document.pop("presets", {})
    if not isinstance(blocks, dict) or not all(isinstance(block, dict) for block in blocks.values()):
        raise UserError(f"{file}: 'presets' must hold settings under each preset's name.")
    by_name = [(name.strip(), block) for names, block in blocks.items() for name in names.split(",")]
    for name, _ in by_name:
        is_known = name in (*wanted, *built_in("preset"), CONVOLUTIONAL)
        if not is_known and not name.removeprefix("cifar").replace("-", "").isdigit():
            raise UserError(f"{file}: there is no preset '{name}'. {suggest(name, built_in('preset'))}")
    chosen = [block for name in wanted for other, block in by_name if other == name]
    return [(layer, file.parent) for layer in (document, *chosen)]


def _merged(layers: list[Layer], run_dir: Path | None) -> Settings:
    settings: Settings = {"schedule": {"length": "100%"}}
    for layer, folder in layers:
        apply_layer(settings, layer, folder)
    return with_borrowed_models(settings, run_dir) if run_dir else settings


def _stage_config(stage: Settings) -> StageConfig:
    for key in COMPONENT_KEYS:
        default = StageConfig.model_fields[key].default
        if default and isinstance(stage.get(key), dict):
            stage[key] = default | stage[key]
    return validated(StageConfig, stage, f"stages.{stage['name']}")


def _unknown_key(key: str, recipe: Recipe) -> UserError:
    """Return the error for an unknown top-level key. It suggests any nested key that has the same name."""
    places = [dotted for dotted in flattened(recipe.settings()) if dotted.endswith(f".{key}")]
    if not places and key in StageConfig.model_fields:
        places = [f"stages.{stage.name}.{key}" for stage in recipe.stages if isinstance(stage, TrainingStage)]
    known = [*Config.model_fields, *SHORTHANDS, "minutes"]
    hint = f"Did you mean {' or '.join(map(repr, places))}?" if places else suggest(key, known)
    return UserError(f"Unknown key '{key}'. {hint}")
