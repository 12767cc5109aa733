"""The images that a stage's network has trained on, itself or through other models, and those that may score it."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from longtail.data_prep.dataset.shard_set import Split
from longtail.data_prep.images.perceptual_hash import SIGNATURE_BYTES
from longtail.data_prep.splits.resplit import PooledSplit, ResplitSet
from longtail.trainer.config.recipe.stages import Stage
from longtail.trainer.engine.session import Session
from longtail.trainer.evaluation.selection import UNKNOWN, Selection, TrainedImages, select


def trained_images(session: Session, stage: Stage) -> TrainedImages:
    """Its own split's, and those of the models behind its teachers, `start` and `pretrained`."""
    return _images_of(session.data.train) | learnt_from(session, session.recipe.stored_models(stage))


def learnt_from(session: Session, models: Sequence[Path]) -> TrainedImages:
    """The images that trained these stored models. An export knows only which splits did, so those count whole."""
    images = TrainedImages(np.empty((0, SIGNATURE_BYTES), np.uint8), np.empty(0, np.uint64))
    shard_set = session.data.shard_set
    stored_set = shard_set.stored if isinstance(shard_set, ResplitSet) else shard_set
    for model in models:
        stored = session.stored_model(model)
        images |= (theirs := TrainedImages.of_model(model, stored.extras))
        for name, record in stored_set.manifest.splits.items():
            if not len(theirs.signatures) and record.fingerprint in stored.metadata.trained_splits:
                images |= _images_of(stored_set.split(name))
    return images


def _images_of(split: Split) -> TrainedImages:
    return TrainedImages(split.signatures(), split.index["content"])


def trained_splits(session: Session, stage: Stage) -> list[str]:
    """The fingerprints of the stored splits of which any image is among them."""
    train = session.data.train
    own = [part.record.fingerprint for part in (train.parts if isinstance(train, PooledSplit) else [train])]
    others = (session.stored_model(model).metadata.trained_splits for model in session.recipe.stored_models(stage))
    return sorted(set(own).union(*others))


def held_out(session: Session, stage: Stage, split: str) -> Selection:
    """The split's images that did not train the stage's network. Every process calls this."""

    def selected() -> Selection:
        class_ids = np.full(len(session.data.shard_set.classes), UNKNOWN)
        class_ids[session.data.class_ids] = session.data.class_ids
        return select(session.data.shard_set, [split], class_ids, trained_images(session, stage))

    key = split, session.recipe.stored_models(stage)
    return session.evaluator.selection(key, lambda: session.stop.interruptible(selected))
