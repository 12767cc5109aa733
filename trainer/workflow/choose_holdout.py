"""Choosing the holdout that a run trains beside.

`shard` has no network, so its automatic `val` may hold other photos of the very objects in `train`, and flatter the
model. A pretrained backbone can tell, so a run that has one draws the holdout again before it trains.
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
    """The session's set as the run divides it. That is decided before it trains, and kept in `run.json`."""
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
    """One that none of the stored `models` has trained on, or None for the set's own. Every process calls this."""
    group, config, shard_set = session.group, session.config, session.data.shard_set
    if not shard_set.manifest.automatic_holdout:
        return None

    def from_models() -> tuple[Holdout | None, np.ndarray | None]:
        """Their holdout; and their images in this set, or None if they leave no room for a new draw."""
        trained = learnt_from(models, shard_set)
        is_trained = among_pooled(shard_set, trained)
        has_room = trained.complete and is_trained.mean() < 0.5
        return carried_over(shard_set, holdouts_behind(models), trained), is_trained if has_room else None

    inherited, is_trained = session.on_main_until_stopped(from_models)
    if inherited or is_trained is None or not (config.pretrained or config.start):
        return inherited
    pool = RunData(ResplitSet(shard_set), config, group, session.folder).loader("train")
    # A cache of its own, so that this table is deleted. The stages find the features in the store.
    cache = FeatureCache(group, session.evaluator.batch_size, session.stop_if_asked)
    started, cpu_started = time.monotonic(), time.process_time()
    network = session.networks.feature_extractor(session.recipe.stages[0])
    features, width = cache.of(network, pool).joined(), network.backbone.widths[-1]
    cost = {"seconds": time.monotonic() - started, "cpu_seconds": time.process_time() - cpu_started}
    holdout = session.on_main_until_stopped(
        lambda: holdout_of(shard_set, redraw_holdout(shard_set, features, width), is_trained, config.model)
    )
    return holdout and holdout.model_copy(update=cost)
