"""A recipe, a preset and overrides into one `Recipe`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import yaml

from longtail.common.errors import UserError, suggest
from longtail.common.files import file_sha256
from longtail.data_prep.manifest import Manifest
from longtail.trainer.model.backbones import pretrained_settings
from longtail.trainer.model.files import model_file
from longtail.trainer.recipe.checks import check_recipe
from longtail.trainer.recipe.documents import built_in, flattened, lineage, parse_override
from longtail.trainer.recipe.layers import PART_KEYS, apply_layer, resolve_lengths
from longtail.trainer.recipe.stages import Stage, resolve_stages
from longtail.trainer.settings.base import Settings, validated
from longtail.trainer.settings.parts import plugin_file
from longtail.trainer.settings.schema import Config, StageConfig

TINY_SIDE = 64
Layer = tuple[Settings, Path]


@dataclass(frozen=True)
class Recipe:
    config: Config
    stages: list[Stage]
    counts: np.ndarray  # of the classes that have training images

    def settings(self) -> Settings:
        """The configuration with every part's settings spelt out. It reruns as a recipe."""
        settings = self.config.model_dump(mode="json", exclude={"stages"})
        written = {stage.name: stage for stage in self.config.stages}
        settings["stages"] = []
        for stage in self.stages:
            own = written[stage.name].model_dump(mode="json", exclude_defaults=True)
            parts = {key: getattr(stage, key) for key in (["action"] if stage.action else PART_KEYS)}
            parts["head"] = stage.head if "head" in own else None
            settings["stages"].append(own | {key: part.model_dump(mode="json") for key, part in parts.items() if part})
        return settings

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.settings(), sort_keys=False, allow_unicode=True, default_flow_style=None, width=120)

    def outside_files(self, stages: Sequence[Stage]) -> dict[str, str]:
        """The checksum of each file of the user's that the backbone or `stages` depend on."""
        files = [Path(self.config.pretrained)] if isinstance(self.config.pretrained, str) else []
        for stage in stages:
            files += [model_file(stage.teacher)] if isinstance(stage.teacher, Path) else []
            parts = (getattr(stage, key) for key in PART_KEYS)
            files += [file for part in parts if part and (file := plugin_file(part.name))]
        return {str(file): file_sha256(file) for file in files}


def default_preset(manifest: Manifest) -> str:
    if manifest.dataset in built_in("preset"):
        return str(manifest.dataset)
    return "cifar" if manifest.splits["train"].longest_side <= TINY_SIDE else "photos"


def load_recipe(name: str, manifest: Manifest, preset: str | None = None, overrides: Sequence[str] = ()) -> Recipe:
    if "train" not in manifest.splits:
        raise UserError("The set has no 'train' split. Add one with: longtail shard SOURCE --split train --out SET")
    all_counts = np.array(manifest.splits["train"].counts)
    counts = all_counts[all_counts > 0]
    changes = dict(map(parse_override, overrides))
    recipes = lineage("recipe", name)
    named = [document.pop("preset") for _, document in recipes if "preset" in document]
    preset = str(changes.pop("preset", preset or (named[-1] if named else default_preset(manifest))))
    presets = lineage("preset", preset)

    preset_layers = [(document, file.parent) for file, document in presets]
    blocks = _block_names([file.stem for file, _ in presets], counts)
    recipe_layers = [layer for file, document in recipes for layer in _layers(document, file, blocks)]
    settings = _merged([*preset_layers, *recipe_layers, (changes, Path())])
    if settings.get("pretrained"):
        # A pretrained backbone's own preprocessing beats the preset's, but not what the user writes.
        own = (pretrained_settings(str(settings.get("model"))), Path())
        settings = _merged([*preset_layers, own, *recipe_layers, (changes, Path())])
    if not settings.get("stages"):
        raise UserError(f"{name} has no 'stages'. List them, or start from a built-in recipe with 'extends: NAME'.")
    settings.setdefault("recipe", recipes[-1][0].stem)
    settings["preset"] = presets[-1][0].stem if preset.lower() in built_in("preset") else str(presets[-1][0].resolve())

    resolve_lengths(settings)
    unknown = {key: settings.pop(key) for key in list(settings) if key not in Config.model_fields}
    stages = [_stage_config(stage) for stage in settings["stages"]]
    config = validated(Config, settings | {"stages": stages})
    recipe = Recipe(config, resolve_stages(config), counts)
    if unknown:
        raise _unknown_key(next(iter(unknown)), recipe)
    check_recipe(
        recipe.config, recipe.stages, counts, [manifest.classes[label] for label in np.flatnonzero(all_counts)]
    )
    return recipe


def _block_names(presets: list[str], counts: np.ndarray) -> list[str]:
    """Published CIFAR settings also differ by the number of classes and the imbalance."""
    if "cifar" not in presets:
        return presets
    return [*presets, f"cifar{len(counts)}", f"cifar{len(counts)}-{round(counts.max() / counts.min())}"]


def _layers(document: Settings, file: Path, wanted: list[str]) -> list[Layer]:
    blocks = document.pop("presets", {})
    if not isinstance(blocks, dict) or not all(isinstance(block, dict) for block in blocks.values()):
        raise UserError(f"{file}: 'presets' must hold settings under each preset's name.")
    by_name = [(name.strip(), block) for names, block in blocks.items() for name in names.split(",")]
    for name, _ in by_name:
        if name not in (*wanted, *built_in("preset")) and not name.removeprefix("cifar").replace("-", "").isdigit():
            raise UserError(f"{file}: there is no preset '{name}'. {suggest(name, built_in('preset'))}")
    chosen = [block for name in wanted for other, block in by_name if other == name]
    return [(layer, file.parent) for layer in (document, *chosen)]


def _merged(layers: list[Layer]) -> Settings:
    settings: Settings = {"schedule": {"length": "100%"}}
    for layer, folder in layers:
        apply_layer(settings, layer, folder)
    return settings


def _stage_config(stage: Settings) -> StageConfig:
    for key in PART_KEYS:
        default = StageConfig.model_fields[key].default
        if default and isinstance(stage.get(key), dict):
            stage[key] = default | stage[key]
    return validated(StageConfig, stage, f"stages.{stage['name']}")


def _unknown_key(key: str, recipe: Recipe) -> UserError:
    """`temperature=5` is no misspelling: the key is right, but lives further down."""
    places = [dotted for dotted in flattened(recipe.settings()) if dotted.endswith(f".{key}")]
    if not places and key in StageConfig.model_fields:
        places = [f"stages.{stage.name}.{key}" for stage in recipe.stages if not stage.action]
    hint = f"Did you mean {' or '.join(map(repr, places))}?" if places else suggest(key, Config.model_fields)
    return UserError(f"Unknown key '{key}'. {hint}")
