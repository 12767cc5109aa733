"""Dividing a comparison's runs among workers, so that epochs that several runs share are trained only once."""

from collections.abc import Sequence

import numpy as np

from longtail.common.work_shard import WorkShard
from longtail.data_prep.splits.graphs import components
from longtail.trainer.compare.folder import PlannedRun
from longtail.trainer.compare.shared_prefix import epoch_keys


def families(runs: Sequence[PlannedRun]) -> list[list[PlannedRun]]:
    """Group the runs that share epochs into families. Different families can train independently."""
    first_with: dict[str, int] = {}
    links = []
    for at, run in enumerate(runs):
        if run.recipe:
            keys = epoch_keys(run.recipe, str(run.column))
            firsts = (keys[stage.name][0] for stage in run.recipe.stages if stage.epochs)
            links += [(at, first_with.setdefault(key, at)) for key in firsts]
    found: dict[int, list[PlannedRun]] = {}
    for run, number in zip(runs, components(len(runs), np.array(links, np.int64).reshape(-1, 2)), strict=True):
        if run.recipe:
            found.setdefault(number, []).append(run)
    return list(found.values())


def runs_of(work_shard: WorkShard, runs: Sequence[PlannedRun]) -> list[PlannedRun]:
    """Return one worker's runs, in their planned order. Runs that share epochs (a family) go to the same worker."""
    own = {run for number, family in enumerate(families(runs)) if work_shard.takes(number) for run in family}
    return [run for run in runs if run in own]
