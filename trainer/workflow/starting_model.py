"""Scoring the model that a run started from, so that the report can list the classes that got worse."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from longtail.common.errors import UserError
from longtail.trainer.config.recipe.resolve import Recipe
from longtail.trainer.data.loader import Loader
from longtail.trainer.engine.run_data import RunData, scored_split
from longtail.trainer.evaluation.evaluator import Evaluator
from longtail.trainer.evaluation.selection import UNKNOWN, Selection
from longtail.trainer.model.class_mapping import current_class_names, rename_classes
from longtail.trainer.model.files import StoredModel


def correct_at_start(
    recipe: Recipe,
    data: RunData,
    evaluator: Evaluator,
    scored: Selection,
    read_model: Callable[[Path], StoredModel],
    say: Callable[[str], None],
) -> list[int | None] | None:
    """Count, for each class, the `scored` images that the `start=` model gets right. Collective: call on all ranks.

    A class that the starting model does not have gets None. The whole result is None if there is no starting model, or
    it cannot be loaded.
    """
    config, group, shard_set = recipe.config, evaluator.group, data.shard_set
    if not config.start or not len(scored.rows):
        return None
    try:
        stored = read_model(Path(config.start))
        network, metadata = stored.network(), stored.metadata
    except UserError as error:  # The model may have a head that the user wrote, whose code this run did not load.
        say(f"The starting model cannot be scored beside this one. {error}")
        return None
    metadata = rename_classes(network, metadata, current_class_names(metadata, shard_set.manifest))
    old_ids = {metadata.classes[label]: label for label in np.flatnonzero(metadata.train_counts).tolist()}
    old_labels = np.array([old_ids.get(name, UNKNOWN) for name in shard_set.classes])

    split, architecture = shard_set.split(scored_split(config, shard_set)), metadata.architecture
    loader = Loader(split, architecture.image_size, architecture.preprocessing, group.device, group.workers(config))
    selection, frozen = Selection(scored.rows, old_labels[scored.labels]), recipe.stages[-1].uses_cached_features
    is_right = evaluator.predictions(group.place(network, config), metadata, loader, selection, frozen=frozen).is_right
    correct = np.bincount(scored.labels[is_right], minlength=len(old_labels)).tolist()
    return [None if old == UNKNOWN else right for old, right in zip(old_labels, correct, strict=True)]
