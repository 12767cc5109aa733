"""Choosing the images that a run holds out for validation.

`longtail shard` runs no network, so its automatic `val` split may contain different photos of the same objects as
`train`. That leakage inflates the scores. A pretrained backbone's features can find such photos, so a run with a
pretrained backbone chooses its validation images (its holdout) again before it trains.
"""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from longtail.common.errors import UserError
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.data_prep.splits.feature_holdout import redraw_holdout
from longtail.data_prep.splits.resplit import ResplitSet
from longtail.trainer.checkpoint.identity import Holdout, read_identity, write_identity
from longtail.trainer.checkpoint.run_dir import has_begun
from longtail.trainer.checkpoint.stored_holdout import (
    RedrawnSet,
    among_pooled,
    carried_over,
    holdout_of,
    holdouts_behind,
)
from longtail.trainer.config.recipe.checks import check_recipe
from longtail.trainer.engine.run_data import RunData
from longtail.trainer.engine.session import Session
from longtail.trainer.evaluation.features import FeatureCache
from longtail.trainer.workflow.trained_images import learnt_from

ChooseHoldout = Callable[[], Holdout | None]


def split_for_run(session: Session, choose: ChooseHoldout | None = None) -> ShardSet:
    """Return the data set, divided into train and val for this run. Collective: call on all ranks.

    The division is stored in `run.json`, and never changes once training has begun.
    """
    group, folder, shard_set = session.group, session.folder, session.data.shard_set
    stored, is_training = group.on_main(lambda: (read_identity(folder), has_begun(folder)))
    if stored.holdout:
        return RedrawnSet(shard_set, stored.holdout)
    if is_training or not stored.settings["redraw_holdout"]:
        return shard_set
    holdout = choose() if choose else choose_holdout(session, session.recipe.stored_models())
    if holdout is None:
        return shard_set
    redrawn = RedrawnSet(shard_set, holdout)
    data = RunData(redrawn, session.config, group, folder)
    try:
        check_recipe(session.config, session.recipe.stages, data.counts, data.class_names, shard_set.manifest)
    except UserError as error:
        session.log.say(f"The set's own holdout is kept, since the recipe cannot run beside a redrawn one. {error}")
        return shard_set
    group.on_main(lambda: write_identity(folder, stored.model_copy(update={"holdout": holdout})))
    return redrawn


def choose_holdout(session: Session, models: Sequence[Path]) -> Holdout | None:
    """Choose validation images that none of `models` was trained on. Collective: call on all ranks.

    Returns None to keep the data set's own val split.
    """
    group, config, shard_set = session.group, session.config, session.data.shard_set
    if not shard_set.manifest.automatic_holdout:
        return None

    def from_models() -> tuple[Holdout | None, np.ndarray | None]:
        """Return the validation images that the models' runs used, and a mask of the models' training images.

        The mask is None if the training images are not all known, or if too few other images remain to choose a new val
        split from.
        """
        trained = learnt_from(models, shard_set)
        is_trained = among_pooled(shard_set, trained)
        has_room = trained.complete and is_trained.mean() < 0.5
        return carried_over(shard_set, holdouts_behind(models), trained), is_trained if has_room else None

    inherited, is_trained = session.on_main_until_stopped(from_models)
    if inherited or is_trained is None or not (config.pretrained or config.start):
        return inherited
    pool = RunData(ResplitSet(shard_set), config, group, session.folder).loader("train")
    # Use a separate FeatureCache, so that this table is freed afterwards. The stages will read the same features from
    # the on-disk cache.
    cache = FeatureCache(group, session.evaluator.batch_size, session.stop_if_asked)
    started, cpu_started = time.monotonic(), time.process_time()
    network = session.networks.feature_extractor(session.recipe.stages[0])
    features, width = cache.of(network, pool).joined(), network.backbone.widths[-1]
    cost = {"seconds": time.monotonic() - started, "cpu_seconds": time.process_time() - cpu_started}
    holdout = session.on_main_until_stopped(
        lambda: holdout_of(shard_set, redraw_holdout(shard_set, features, width), is_trained, config.model)
    )
    return holdout and holdout.model_copy(update=cost)
