"""Scoring the model that a run started from, to tell which classes got worse."""

from pathlib import Path

import numpy as np

from longtail.common.errors import UserError
from longtail.trainer.data.loader import Loader
from longtail.trainer.engine.session import Session
from longtail.trainer.evaluation.selection import UNKNOWN, Selection


def correct_at_start(session: Session, scored: Selection) -> list[int | None] | None:
    """For each class, how many of the `scored` images that model gets right, or None if it lacks the class.

    Every process calls this.
    """
    config, group, shard_set = session.config, session.group, session.data.shard_set
    if not config.start or not len(scored.rows):
        return None
    stored = session.stored_model(Path(config.start))
    try:
        network = group.place(stored.network(), config)
    except UserError as error:  # a head of the user's own, which this run did not need
        session.log.say(f"The starting model cannot be scored beside this one. {error}")
        return None
    metadata, architecture = stored.metadata, stored.metadata.architecture
    names = shard_set.manifest.current_names(metadata.classes)
    old_ids = {names[label]: label for label in np.flatnonzero(metadata.train_counts).tolist()}
    old_labels = np.array([old_ids.get(name, UNKNOWN) for name in shard_set.classes])
    split = shard_set.split(session.scored_split)
    loader = Loader(split, architecture.image_size, architecture.preprocessing, group.device, group.workers(config))
    selection, frozen = (
        Selection(scored.rows, old_labels[scored.labels]),
        session.recipe.stages[-1].uses_cached_features,
    )
    is_right = session.evaluator.predictions(network, metadata, loader, selection, frozen=frozen).is_right
    correct = np.bincount(scored.labels[is_right], minlength=len(old_labels)).tolist()
    return [None if old == UNKNOWN else right for old, right in zip(old_labels, correct, strict=True)]
