"""Tracking which images a stage's network was trained on, so that they are left out of its scores."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from longtail.common.errors import UserError
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.data_prep.splits.resplit import PooledSplit, ResplitSet
from longtail.trainer.checkpoint.resume import BEFORE_REFIT
from longtail.trainer.config.recipe.resolve import Recipe
from longtail.trainer.config.recipe.stages import ActionStage, Stage
from longtail.trainer.engine.run_data import RunData, scored_split
from longtail.trainer.evaluation.evaluator import Evaluator
from longtail.trainer.evaluation.selection import UNKNOWN, Selection, TrainedImages, select
from longtail.trainer.model.files import model_file, read_extras, read_metadata
from longtail.trainer.posthoc.unlabelled import Unlabelled


def trained_images(recipe: Recipe, data: RunData, stage: Stage) -> TrainedImages:
    """Return all images that the stage's network has learnt from.

    These are the train split, any unlabelled images, and the training images of its teachers and of the `start` or
    `pretrained` model.
    """
    models, records = list(recipe.stored_models(stage)), [TrainedImages.of(data.train.keys())]
    for source in _image_sources(stage):
        folder = data.generated(source).folder
        records.append(TrainedImages.of_generated(folder))
        if isinstance(source.action, Unlabelled):
            models.append(Path(source.action.teacher))
            # If the user has deleted the folder, mark the record as incomplete.
            records.append(TrainedImages(complete=folder.exists()))
    return TrainedImages.union([*records, learnt_from(list(dict.fromkeys(models)), data.shard_set)])


def _image_sources(stage: Stage) -> list[ActionStage]:
    """Return the earlier stages that generated images for this stage, or for a stage that it depends on."""
    found: dict[str, ActionStage] = {}
    for earlier in stage.needs:
        found |= {source.name: source for source in _image_sources(earlier)}
        if isinstance(earlier, ActionStage) and earlier.action.makes_images:
            found[earlier.name] = earlier
    return list(found.values())


def learnt_from(models: Sequence[Path], shard_set: ShardSet) -> TrainedImages:
    """Return the images that these saved models were trained on.

    If a model does not record its training images, it still lists the splits that it was trained on. All images of
    those splits are then included.
    """
    stored_set = shard_set.stored if isinstance(shard_set, ResplitSet) else shard_set
    records = []
    for model in models:
        records.append(record := TrainedImages.of_model(model, read_extras(model)).with_signatures_from(stored_set))
        fingerprints = read_metadata(model).trained_splits if record.is_empty else []
        for name, split in stored_set.manifest.splits.items():
            if split.fingerprint in fingerprints:
                records.append(TrainedImages.of(stored_set.split(name).keys()))
    return TrainedImages.union(records)


def trained_splits(recipe: Recipe, data: RunData, stage: Stage) -> list[str]:
    """Return the fingerprints of the splits that contain any of the training images of the stage's network."""
    parts = data.train.parts if isinstance(data.train, PooledSplit) else [data.train]
    inherited = (read_metadata(model).trained_splits for model in recipe.stored_models(stage))
    return sorted({part.record.fingerprint for part in parts}.union(*inherited))


def held_out(recipe: Recipe, data: RunData, evaluator: Evaluator, stage: Stage, split: str) -> Selection:
    """Select the split's images that the stage's network was not trained on. Collective: call on all ranks."""

    def choose() -> Selection:
        class_ids = np.full(len(data.shard_set.classes), UNKNOWN)
        class_ids[data.class_ids] = data.class_ids
        return select(data.shard_set, [split], class_ids, trained_images(recipe, data, stage))

    sources = tuple(source.name for source in _image_sources(stage))
    return evaluator.selection((split, recipe.stored_models(stage), sources), choose)


def check_held_out_images(recipe: Recipe, data: RunData, say: Callable[[str], None]) -> None:
    """Refuse a run if its teacher or starting model was trained on every image of the split to be scored.

    If that is true only of `val`, just warn, since the run can still be scored, though not calibrated.
    """
    shard_set, scored = data.shard_set, scored_split(recipe.config, data.shard_set)
    for model in recipe.stored_models(recipe.stages[-1]):
        trained = learnt_from([model], shard_set)
        first_model = model_file(model).with_name(BEFORE_REFIT)
        has_first = first_model.exists() and first_model != model
        remedy = f"Give {first_model} in its place" if has_first else "Add new images to that split"
        if scored != "train" and trained.among(shard_set, scored).all():
            raise UserError(
                f"Every image of the '{scored}' split trained {model}, so this run could not be scored. {remedy}, "
                "or set scored_split=train to train without a score."
            )
        if scored != "val" and "val" in shard_set and trained.among(shard_set, "val").all():
            say(f"warning: Every val image trained {model}, so this run cannot be calibrated. {remedy}.")
