"""Upgrading the headers of models and checkpoints from earlier formats.

When an old file lacks a key, the migration fills in the value that applied when the file was written. Changing a
default therefore never changes the meaning of an old file.
"""

from copy import deepcopy

import torch
from torch import Tensor

from longtail.common.formats import check_version
from longtail.data_prep.dataset.migrations import ADDED_TO_DECODING_IN_4, OLD_DECODING
from longtail.trainer.config.settings.base import Settings

VERSION = 4
CLASS_DRAWS = "class_draws"
# maps a format version to the keys that it added, with the values that older files should get
Added = dict[int, Settings]

# These keys also appear in a run's settings, so the migration of those settings reuses this table.
ADDED_TO_ARCHITECTURE: Added = {
    2: {"network": {"name": "plain"}, "preprocessing": {"fit": "crop", "five_crops": False, "resizer": "pillow"}},
    3: {"model_options": {}, "layers": 1},
}
ADDED_TO_MODEL: Added = {
    2: {"white_level": 0, "trained_head": None},
    3: {"prior_fit": None, "prior_is_checked": False, "trained_splits": [], "decoding": OLD_DECODING}
    | {"temperature": 1.0, "taxonomy": None, "confidence": None},
    4: {"decoding": ADDED_TO_DECODING_IN_4, "checklist": None, "class_decisions": None, "checkpoint": None},
}
ADDED_TO_CHECKPOINT: Added = {
    2: {"progress": {"scored_on": ""}},
    3: {"progress": {"cpu_seconds": None, "terms": {}}},
    4: {
        "metadata": None,
        "progress": {"trend": {"smoothed": None, "lowest": None, "sound_step": None}, "speedups": {}},
    },
}


def migrated_description(header: Settings, where: object) -> Settings:
    version, description = check_version(header["version"], VERSION, where, "model"), deepcopy(header["description"])
    if "architecture" in description:  # Files of cached features or of trained-image records have no architecture.
        add_old_values(description["architecture"], version, ADDED_TO_ARCHITECTURE)
        add_old_values(description, version, ADDED_TO_MODEL if "classes" in description else ADDED_TO_CHECKPOINT)
        # A checkpoint's description also contains model metadata, which needs migrating too.
        if description.get("metadata"):
            description["metadata"] = migrated_description(header | {"description": description["metadata"]}, where)
    return description


def migrated_draws(tensors: dict[str, Tensor], epochs_ended: int) -> Tensor:
    """Return how often each class was sampled, as two rows: in the whole stage, and in the current epoch.

    Checkpoints of formats 1 and 2 stored one row for each epoch, so their rows are summed here.
    """
    if CLASS_DRAWS in tensors:
        return tensors[CLASS_DRAWS]
    return torch.stack([tensors["draws"].sum(0), tensors["draws"][epochs_ended:].sum(0)])


def add_old_values(stored: Settings, version: int, added: Added) -> None:
    """Add to `stored`, which was written in format `version`, the keys that later formats introduced."""
    for later, values in added.items():
        if later > version:
            _fill(stored, deepcopy(values))


def _fill(stored: Settings, values: Settings) -> None:
    for key, value in values.items():
        if isinstance(value, dict) and isinstance(stored.get(key), dict):
            _fill(stored[key], value)
        else:
            stored.setdefault(key, value)
