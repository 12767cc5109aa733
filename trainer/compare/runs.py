"""Training a comparison's runs in one process group: all of the runs, or one worker's share (`--part I/N`)."""

import traceback
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache as memoised
from pathlib import Path

from longtail.common.errors import UserError
from longtail.common.files import digest, write_atomically
from longtail.common.terminal import explain, prefixed, say
from longtail.common.work_shard import WorkShard
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.trainer.checkpoint.identity import Holdout, read_identity
from longtail.trainer.checkpoint.run_dir import has_begun
from longtail.trainer.compare.folder import (
    HOLDOUT,
    PART_DONE,
    RELAUNCH,
    PlannedRun,
    Table,
    lock_study,
    planned_runs,
    read_study,
    set_folders,
    write_tables,
)
from longtail.trainer.compare.scheduler import runs_of
from longtail.trainer.compare.shared_prefix import Keys, SharedFolder, epoch_keys
from longtail.trainer.config.recipe.resolve import Recipe
from longtail.trainer.distributed.group import ProcessGroup
from longtail.trainer.distributed.stopping import STOP, Stopped, StopRequests, lost_peer
from longtail.trainer.engine.session import Session
from longtail.trainer.job import agreed_manifest, staged_set, watched_run
from longtail.trainer.train import run_recipe
from longtail.trainer.workflow.choose_holdout import choose_holdout


def train_study(
    out: Path, data: Sequence[str], cache: Path | None, stop: StopRequests, work_shard: WorkShard | None = None
) -> Table | None:
    """Train the unfinished runs of the comparison in `out`. Collective: call on all ranks.

    Args:
        work_shard: Train only this worker's share of the runs, and create a marker file when they are done. The shares
            are independent, so `--parallel` workers or the jobs of a SLURM array can train them at once.

    Returns:
        The table, which rank 0 also writes to disk. None on other ranks, with `work_shard`, or after a stop.
    """
    group, table = ProcessGroup(), None
    with suppress(Stopped), ExitStack() as stack:
        group.on_main(lambda: stack.enter_context(lock_study(out, shared=work_shard is not None)))
        runner = _StudyRunner(out, data, cache, group, stop)
        if work_shard:
            for run in runs_of(work_shard, runner.runs):
                with prefixed(f"{run.folder.relative_to(out)}: "):
                    runner.train(run)
            group.on_main((out / PART_DONE.format(part=work_shard.number)).touch)
        else:
            for run in runner.runs:
                runner.train(run)
            if group.is_main:
                table = write_tables(runner.study, runner.runs, out)
    group.close()
    return table


class _StudyRunner:
    """Trains a comparison's runs one by one. Each data set is opened, and perhaps copied, when a run first needs it."""

    def __init__(
        self, out: Path, data: Sequence[str], cache: Path | None, group: ProcessGroup, stop: StopRequests
    ) -> None:
        self._out, self._data, self._cache, self._group, self._stop = out, data, cache, group, stop
        stop.files.append(out / STOP)
        self.study = read_study(out)
        self._manifests = [agreed_manifest(location, cache, group, stop) for location in data]
        self.runs = planned_runs(self.study, self._manifests, out, group.size)
        self._failed = group.on_main(lambda: {run.folder for run in self.runs if run.failure})
        self._opened = memoised(self._open)

    def train(self, run: PlannedRun) -> None:
        """Train a run unless it has already failed. A failure is recorded, and does not end the comparison."""
        if run.folder in self._failed:
            return
        assert run.recipe is not None
        with watched_run(run.recipe, run.folder, self._group, self._stop):
            self._train(run)

    def _train(self, run: PlannedRun) -> None:
        assert run.recipe is not None
        shard_set, holdout, keys = self._opened(run.column)
        own_keys = {stage.name: keys[run.folder][stage.name] for stage in run.recipe.stages if stage.epochs}
        other_keys = [theirs for folder, theirs in keys.items() if folder != run.folder]
        shared = SharedFolder(run.folder.parent / "shared", own_keys, other_keys, self._group)
        try:
            run_recipe(run.recipe, shard_set, run.folder, self._group, self._stop, shared, lambda: holdout)
        except Stopped:
            raise
        except Exception as error:
            if lost_peer(error):
                raise
            is_expected = isinstance(error, UserError | OSError)
            reason = explain(error) if is_expected else f"{type(error).__name__}: {error}"  # type: ignore[arg-type]
            run.failure_file.write_text(reason, encoding="utf-8")
            if self._group.size > 1:  # The other ranks may be waiting in a collective, so the group must restart.
                (self._out / RELAUNCH).touch()
                raise
            say(f"{run.folder.name} failed: {reason if is_expected else traceback.format_exc()}")

    def _open(self, column: int) -> tuple[ShardSet, Holdout | None, dict[Path, Keys]]:
        """Open data set number `column`. Return it, the val images that its runs share, and each run's `epoch_keys`."""
        group, stop, file = self._group, self._stop, set_folders(self.study, self._out)[column] / HOLDOUT
        recipes = {run.folder: run.recipe for run in self.runs if run.recipe and run.column == column}
        cache_gb = next((recipe.config.cache_gb for recipe in recipes.values()), None)
        shard_set = staged_set(self._data[column], self._cache, self._manifests[column], group, stop, cache_gb)
        redrawing = {folder: recipe for folder, recipe in recipes.items() if recipe.config.redraw_holdout}
        if not group.on_main(file.exists) and (drawn := _common_holdout(redrawing, shard_set, group, stop)):
            # If another worker wrote the file first, keep that version, so that all workers agree.
            with suppress(UserError):
                group.on_main(lambda: write_atomically(file, drawn.model_dump_json(), new=True))
        holdout = group.on_main(lambda: Holdout.model_validate_json(file.read_bytes()) if file.exists() else None)
        images = digest([shard_set.split("train").record.fingerprint, holdout and holdout.contents])
        return shard_set, holdout, {folder: epoch_keys(recipe, images) for folder, recipe in recipes.items()}


def _common_holdout(
    recipes: dict[Path, Recipe], shard_set: ShardSet, group: ProcessGroup, stop: StopRequests
) -> Holdout | None:
    """Return the validation images (holdout) for all runs on one data set, or None to use the set's own.

    If a run has already started, its holdout is used. Otherwise the first recipe with a pretrained backbone chooses it.
    """
    if begun := group.on_main(lambda: [read_identity(folder).holdout for folder in recipes if has_begun(folder)]):
        return begun[0]
    models = list(dict.fromkeys(model for recipe in recipes.values() for model in recipe.stored_models()))
    for recipe in sorted(recipes.values(), key=lambda recipe: not (recipe.config.pretrained or recipe.config.start)):
        quiet = replace(recipe, config=recipe.config.model_copy(update={"trackers": []}))
        # Try the next recipe. This one will fail again when it is trained, and report the error then.
        with suppress(UserError):
            group.check(recipe.config)
            return choose_holdout(Session(quiet, shard_set, group, next(iter(recipes)), stop), models)
    return None
