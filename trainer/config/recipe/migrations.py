"""Migrating the settings in `config.yaml` and `run.json` from earlier formats to the current one."""

from pathlib import Path

from longtail.common.formats import check_version
from longtail.trainer.config.settings.base import Settings
from longtail.trainer.model.migrations import ADDED_TO_ARCHITECTURE, Added, add_old_values

VERSION = 4
# The settings that each format version added, with the values that older runs should get. ADDED_TO_ARCHITECTURE lists
# the settings that models also store. Stages inherit these settings from the run, so they need no entries.
ADDED_TO_SETTINGS: Added = {
    2: {
        "start": None,
        "refit": False,
        "schedule": {"min_warmup_steps": 0, "warmup_from": 1 / 3},
        "optimizer": {"adapter_rate": None, "decay_norms": True, "groups": [], "clip_norm": None, "ema": None},
        "augment": {
            "vertical_flip": False,
            "rotation": 0.0,
            "autoaugment": None,
            "randaugment_deviation": 0.0,
            "hue": 0.0,
            "jitter_probability": 1.0,
            "greyscale": 0.0,
            "cutout_fill": "grey",
        },
    },
    3: {
        "redraw_holdout": False,
        "epoch_images": None,
        "schedule": {"hold": 0},
        "optimizer": {"options": {}, "sam": None},
        "augment": {"zoom": [0.85, 1.4], "shift": 0.1, "shear": 0.15, "stretch": 0.12}
        | dict.fromkeys(("saturation", "contrast", "brightness", "tint"), 0.0),
    },
}
ADDED_TO_COMPONENTS: dict[tuple[str, str], Added] = {  # keyed by the kind of component and its name
    ("action", "class-means"): {2: {"unit_features": True}, 3: {"images_per_class": None}},
}


def migrated_recipe(document: Settings, file: Path) -> Settings:
    """Migrate a `config.yaml` that a run saved. A recipe written by a user is returned unchanged."""
    if "version" in document:
        return migrated_settings(document, check_version(document.pop("version"), VERSION, file, "recipe"))
    # Formats 1 and 2 wrote no version into config.yaml. Such a file is recognised by keys that users' recipes omit.
    is_from_a_run = {"recipe", "preprocessing", "stages"} <= document.keys() and "extends" not in document
    return migrated_settings(document, 1) if is_from_a_run else document


def migrated_settings(settings: Settings, version: int) -> Settings:
    add_old_values(settings, version, ADDED_TO_ARCHITECTURE)
    add_old_values(settings, version, ADDED_TO_SETTINGS)
    for stage in settings["stages"] if isinstance(settings.get("stages"), list) else ():
        for (key, name), added in ADDED_TO_COMPONENTS.items():
            if (
                isinstance(stage, dict)
                and isinstance(component := stage.get(key), dict)
                and component.get("name") == name
            ):
                add_old_values(component, version, added)
    return settings
