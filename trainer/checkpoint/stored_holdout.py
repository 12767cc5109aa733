"""A run can choose and store its own validation images (its holdout), in place of the data set's automatic `val`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from longtail.common.errors import UserError
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.data_prep.splits.feature_holdout import leakage_groups_of
from longtail.data_prep.splits.resplit import POOLED, ResplitSet, pooled
from longtail.trainer.checkpoint.identity import IDENTITY, Holdout, read_identity
from longtail.trainer.checkpoint.resume import BEFORE_REFIT
from longtail.trainer.evaluation.selection import TrainedImages
from longtail.trainer.model.checkpoint_layout import CHECKPOINTS, run_folder
from longtail.trainer.model.files import MODEL, model_file


class RedrawnSet(ResplitSet):
    def __init__(self, shard_set: ShardSet, holdout: Holdout) -> None:
        if holdout.cut_from != _fingerprints(shard_set):
            raise UserError(
                "This run drew its holdout from the set's train and val, which have changed since. Give the set as it "
                "was, or another --out."
            )
        super().__init__(shard_set, _is_listed(shard_set, [holdout]))
        self.holdout = holdout


def redrawn_with(shard_set: ShardSet) -> str | None:
    """Return the backbone whose features were used to choose `val` again, or None if `val` is the data set's own."""
    return shard_set.holdout.drawn_with if isinstance(shard_set, RedrawnSet) else None


def split_as_in(run: Path, shard_set: ShardSet, trained: TrainedImages) -> ShardSet:
    """Return the data set, divided into train and val as `run` divided it. `trained` lists its training images."""
    holdout = carried_over(shard_set, holdouts_behind([run]), trained)
    return RedrawnSet(shard_set, holdout) if holdout else shard_set


def holdouts_behind(models: Sequence[Path]) -> list[Holdout]:
    """Return the stored holdouts of the runs that these folders, model files or checkpoints belong to."""
    files = map(model_file, models)
    runs = [run_folder(file) for file in files if file.name in (MODEL, BEFORE_REFIT) or file.parent.name == CHECKPOINTS]
    return [holdout for run in runs if (run / IDENTITY).is_file() and (holdout := read_identity(run).holdout)]


def carried_over(shard_set: ShardSet, earlier: Sequence[Holdout], trained: TrainedImages) -> Holdout | None:
    """Adapt an earlier run's validation images (its holdout) to this data set. Return None if none of them are in it.

    If the data set has grown since, its new `val` images are held out too. Related images, such as copies, are held out
    together, and never if one of them is in `trained`.
    """
    if not (earlier and shard_set.manifest.automatic_holdout):
        return None
    if same := next((holdout for holdout in earlier if holdout.cut_from == _fingerprints(shard_set)), None):
        return same.model_copy(update={"seconds": 0.0, "cpu_seconds": 0.0})
    if not (is_held := _is_listed(shard_set, earlier)).any():
        return None
    is_held[len(shard_set.split("train")) :] = True
    return holdout_of(shard_set, is_held, among_pooled(shard_set, trained), earlier[0].drawn_with)


def holdout_of(shard_set: ShardSet, is_held: np.ndarray, is_trained: np.ndarray, drawn_with: str) -> Holdout | None:
    """Build a holdout from the `is_held` images and all related images, such as copies (their leakage groups).

    A group stays in train if any of its images `is_trained`, or if holding it out would leave a class with no training
    images.
    """
    units, labels = leakage_groups_of(pooled(shard_set)), _pooled(shard_set, "label")
    is_held = np.isin(units, units[is_held]) & ~np.isin(units, units[is_trained])
    is_held &= ~np.isin(units, units[~np.isin(labels, labels[~is_held])])
    contents = np.unique(_pooled(shard_set, "content")[is_held]).tolist()
    return Holdout(drawn_with=drawn_with, cut_from=_fingerprints(shard_set), contents=contents) if contents else None


def among_pooled(shard_set: ShardSet, trained: TrainedImages) -> np.ndarray:
    """Return a mask, over train followed by val, of the images that are in `trained`."""
    return np.concatenate([trained.among(shard_set, name) for name in POOLED])


def _is_listed(shard_set: ShardSet, holdouts: Sequence[Holdout]) -> np.ndarray:
    listed = np.array([content for holdout in holdouts for content in holdout.contents], np.uint64)
    return np.isin(_pooled(shard_set, "content"), listed)


def _pooled(shard_set: ShardSet, column: str) -> np.ndarray:
    return np.concatenate([shard_set.split(name).index[column] for name in POOLED])


def _fingerprints(shard_set: ShardSet) -> list[str]:
    return [shard_set.manifest.splits[name].fingerprint for name in POOLED if name in shard_set]
