"""Upgrading the headers of models and checkpoints from earlier formats.

For each key that an old file lacks, a migration writes the value that the file implied. Defaults can therefore change.
"""

from copy import deepcopy

import torch
from torch import Tensor

from longtail.common.formats import check_version
from longtail.data_prep.dataset.migrations import OLD_DECODING, OLD_RESIZER
from longtail.trainer.config.settings.base import Settings

VERSION = 4
CLASS_DRAWS = "class_draws"
Added = dict[int, Settings]  # This maps a format to the keys that it added, and their values for earlier files.

# These keys are also settings of a run.
ADDED_TO_ARCHITECTURE: Added = {
    2: {"network": {"name": "plain"}, "preprocessing": {"fit": "crop", "five_crops": False, "resizer": "pillow"}},
    3: {"model_options": {}, "layers": 1},
}
ADDED_TO_MODEL: Added = {
    2: {"white_level": 0, "trained_head": None},
    3: {"prior_fit": None, "prior_is_checked": False, "trained_splits": [], "decoding": OLD_DECODING}
    | {"temperature": 1.0, "taxonomy": None, "confidence": None},
    4: {"decoding": OLD_RESIZER, "class_decisions": None, "checkpoint": None},
}
ADDED_TO_CHECKPOINT: Added = {
    2: {"progress": {"scored_on": ""}},
    3: {"progress": {"cpu_seconds": None, "terms": {}}},
    4: {"metadata": None},
}


def migrated_description(header: Settings, where: object) -> Settings:
    version, description = check_version(header["version"], VERSION, where, "model"), deepcopy(header["description"])
    if "architecture" in description:  # Cached features and records of training images have none.
        add_old_values(description["architecture"], version, ADDED_TO_ARCHITECTURE)
        add_old_values(description, version, ADDED_TO_MODEL if "classes" in description else ADDED_TO_CHECKPOINT)
        if description.get("metadata"):  # A checkpoint holds a model's description within its own.
            description["metadata"] = migrated_description(header | {"description": description["metadata"]}, where)
    return description


def migrated_draws(tensors: dict[str, Tensor], epochs_ended: int) -> Tensor:
    """Return how often each class was drawn in the stage and in the current epoch.

    Formats 1 and 2 stored the draws of every epoch instead.
    """
    if CLASS_DRAWS in tensors:
        return tensors[CLASS_DRAWS]
    return torch.stack([tensors["draws"].sum(0), tensors["draws"][epochs_ended:].sum(0)])


def add_old_values(stored: Settings, version: int, added: Added) -> None:
    """Give `stored`, which is of format `version`, the keys that later formats added."""
    for later, values in added.items():
        if later > version:
            _fill(stored, deepcopy(values))


def _fill(stored: Settings, values: Settings) -> None:
    for key, value in values.items():
        if isinstance(value, dict) and isinstance(stored.get(key), dict):
            _fill(stored[key], value)
        else:
            stored.setdefault(key, value)
