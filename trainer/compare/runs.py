"""Training a comparison's runs in one group of processes: all of them, or a share beside other groups."""

import traceback
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing, suppress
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
    RELAUNCH,
    PlannedRun,
    Table,
    holding,
    planned_runs,
    read_study,
    set_folders,
    write_tables,
)
from longtail.trainer.compare.scheduler import claimed_runs, families
from longtail.trainer.compare.shared_prefix import Keys, SharedFolder, epoch_keys
from longtail.trainer.config.recipe.resolve import Recipe
from longtail.trainer.distributed.group import ProcessGroup
from longtail.trainer.distributed.stopping import STOP, Stopped, StopRequests, lost_peer
from longtail.trainer.engine.session import Session
from longtail.trainer.job import agreed_manifest, staged_set
from longtail.trainer.train import run_recipe
from longtail.trainer.workflow.choose_holdout import choose_holdout

PART_DONE = ".part-{part}.done"


def train_study(out: Path, data: Sequence[str], cache: Path | None, stop: StopRequests) -> Table | None:
    """Train what is left of the comparison that was begun in `out`. The main process writes and returns its table."""
    group, table = ProcessGroup(), None
    with suppress(Stopped), ExitStack() as stack:
        group.on_main(lambda: stack.enter_context(holding(out)))
        worker = _Worker(out, data, cache, group, stop)
        worker.train(worker.left)
        if group.is_main:
            table = write_tables(worker.study, worker.runs, out)
    group.close()
    return table


def train_part(out: Path, data: Sequence[str], cache: Path | None, stop: StopRequests, share: WorkShard) -> None:
    """Train one job's share of an array. It needs nothing of the other shares, which may run at any time."""
    group = ProcessGroup()
    with suppress(Stopped), ExitStack() as stack:
        group.on_main(lambda: stack.enter_context(holding(out, shared=True)))
        worker = _Worker(out, data, cache, group, stop)
        own = {run for at, family in enumerate(families(worker.runs)) if share.takes(at) for run in family}
        worker.train(run for run in worker.left if run in own)
        group.on_main((out / PART_DONE.format(part=share.number)).touch)
    group.close()


def train_beside_others(out: Path, data: Sequence[str], cache: Path | None, stop: StopRequests, claims: Path) -> bool:
    """Train whichever runs no other worker on this machine has claimed. Returns False if it was stopped."""
    with suppress(Stopped), holding(out, shared=True):
        worker = _Worker(out, data, cache, ProcessGroup(), stop)
        with closing(claimed_runs(worker.left, claims, lambda run: worker.shared(run).awaited(), stop)) as runs:
            for run in runs:
                with prefixed(f"{run.folder.relative_to(out)}: "):
                    worker.train([run])
        return True
    return False


class _Worker:
    """A set is opened, and perhaps copied, only when the first of its runs is wanted."""

    def __init__(
        self, out: Path, data: Sequence[str], cache: Path | None, group: ProcessGroup, stop: StopRequests
    ) -> None:
        self._out, self._data, self._cache, self._group, self._stop = out, data, cache, group, stop
        stop.files.append(out / STOP)
        self.study = read_study(out)
        self._manifests = [agreed_manifest(location, cache, group, stop) for location in data]
        self.runs = planned_runs(self.study, self._manifests, out, group.size)
        failed = group.on_main(lambda: {run.folder for run in self.runs if run.failure})
        self.left = [run for run in self.runs if run.folder not in failed]
        self._opened, self.shared = memoised(self._open), memoised(self._shared)

    def train(self, runs: Iterable[PlannedRun]) -> None:
        for run in runs:
            self._train(run, *self._opened(run.column)[:2])

    def _open(self, column: int) -> tuple[ShardSet, Holdout | None, dict[Path, Keys]]:
        group, stop, file = self._group, self._stop, set_folders(self.study, self._out)[column] / HOLDOUT
        recipes = {run.folder: run.recipe for run in self.runs if run.recipe and run.column == column}
        cache_gb = next((recipe.config.cache_gb for recipe in recipes.values()), None)
        shard_set = staged_set(self._data[column], self._cache, self._manifests[column], group, stop, cache_gb)
        redrawing = {folder: recipe for folder, recipe in recipes.items() if recipe.config.redraw_holdout}
        if not group.on_main(file.exists) and (drawn := _common_holdout(redrawing, shard_set, group, stop)):
            with suppress(UserError):  # another worker was first, and all keep to its draw
                group.on_main(lambda: write_atomically(file, drawn.model_dump_json(), new=True))
        holdout = group.on_main(lambda: Holdout.model_validate_json(file.read_bytes()) if file.exists() else None)
        images = digest([shard_set.split("train").record.fingerprint, holdout and holdout.contents])
        return shard_set, holdout, {folder: epoch_keys(recipe, images) for folder, recipe in recipes.items()}

    def _shared(self, run: PlannedRun) -> SharedFolder:
        assert run.recipe is not None
        keys = self._opened(run.column)[2]
        trained = {stage.name: keys[run.folder][stage.name] for stage in run.recipe.stages if stage.epochs}
        others = [theirs for folder, theirs in keys.items() if folder != run.folder]
        return SharedFolder(run.folder.parent / "shared", trained, others, self._group)

    def _train(self, run: PlannedRun, shard_set: ShardSet, holdout: Holdout | None) -> None:
        assert run.recipe is not None
        try:
            run_recipe(run.recipe, shard_set, run.folder, self._group, self._stop, self.shared(run), lambda: holdout)
        except Stopped:
            raise
        except Exception as error:
            if lost_peer(error):
                raise
            is_expected = isinstance(error, UserError | OSError)
            reason = explain(error) if is_expected else f"{type(error).__name__}: {error}"  # type: ignore[arg-type]
            run.failure_file.write_text(reason, encoding="utf-8")
            if self._group.size > 1:  # the others may be waiting for this process, so the group cannot go on
                (self._out / RELAUNCH).touch()
                raise
            say(f"{run.folder.name} failed: {reason if is_expected else traceback.format_exc()}")


def _common_holdout(
    recipes: dict[Path, Recipe], shard_set: ShardSet, group: ProcessGroup, stop: StopRequests
) -> Holdout | None:
    """That of any run which has begun. Otherwise the first pretrained backbone draws it, for the other rows too."""
    if begun := group.on_main(lambda: [read_identity(folder).holdout for folder in recipes if has_begun(folder)]):
        return begun[0]
    models = list(dict.fromkeys(model for recipe in recipes.values() for model in recipe.stored_models()))
    for recipe in sorted(recipes.values(), key=lambda recipe: not (recipe.config.pretrained or recipe.config.start)):
        quiet = replace(recipe, config=recipe.config.model_copy(update={"trackers": []}))
        with suppress(UserError):  # that row will fail for the same reason, and say so
            group.check(recipe.config)
            return choose_holdout(Session(quiet, shard_set, group, next(iter(recipes)), stop), models)
    return None
