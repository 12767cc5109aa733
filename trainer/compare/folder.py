"""Planning the runs in a comparison's folder, and writing their tables.

A comparison on several data sets has a subfolder `on-NAME` with an ordinary comparison for each, and one table that
covers them all.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path

from longtail.common.errors import UserError
from longtail.common.files import locked, read_json, write_atomically, write_json
from longtail.common.terminal import say
from longtail.data_prep.dataset.manifest import Manifest
from longtail.trainer.checkpoint.identity import IDENTITY, read_identity
from longtail.trainer.checkpoint.results_file import RESULTS, read_results
from longtail.trainer.checkpoint.run_dir import CONFIG, LOCK, LOCK_PATIENCE_SECONDS, check_unused
from longtail.trainer.compare.study import Study, set_names
from longtail.trainer.config.recipe.checks import check_division
from longtail.trainer.config.recipe.resolve import Recipe, load_recipe
from longtail.trainer.distributed.stopping import STOP
from longtail.trainer.report.comparison import Comparison
from longtail.trainer.report.overview import Overview, paper_table
from longtail.trainer.report.pages import REPORT
from longtail.trainer.report.rows import ComparisonRow
from longtail.trainer.workflow.prepare import check_run

STUDY = "compare.json"
HOLDOUT = "holdout.json"  # All runs on one data set validate on the images listed in this file.
PAPER_TABLE = "paper.tex"
# A run that fails on several ranks takes the process group down, and creates this file. The launcher then deletes the
# file and relaunches, to train the remaining runs.
RELAUNCH = "RELAUNCH"
PART_DONE = ".part-{part}.done"  # Each `--part I/N` worker creates this file when it has trained all its runs.
Table = Comparison | Overview


@dataclass(eq=False)
class PlannedRun:
    column: int  # The index of the run's data set.
    row: int
    folder: Path
    recipe: Recipe | None
    refusal: str = ""
    # True if a single-set comparison is gaining more data sets, so this run must move into its set's `on-NAME`
    # subfolder.
    needs_moving: bool = False

    @property
    def failure_file(self) -> Path:
        return self.folder.with_name(f"{self.folder.name}.failed")

    @property
    def failure(self) -> str:
        return self.refusal or (self.failure_file.read_text(encoding="utf-8") if self.failure_file.exists() else "")


def read_study(out: Path) -> Study:
    return Study(**read_json(out / STUDY))


def with_sets(study: Study, data: Sequence[str], out: Path) -> Study:
    """Record the data sets' names in `study`, if there are several or `out` already holds a multi-set comparison."""
    had_sets = (out / STUDY).is_file() and bool(read_study(out).sets)
    return study.on_sets(set_names(data)) if len(data) > 1 or had_sets else study


def set_folders(study: Study, out: Path) -> list[Path]:
    return [out / f"on-{name}" for name in study.sets] or [out]


def planned_runs(study: Study, manifests: Sequence[Manifest], out: Path, processes: int) -> list[PlannedRun]:
    """List the runs by data set and then by seed, so that an interrupted comparison has all recipes for early seeds."""
    runs = []
    for column, (manifest, folder) in enumerate(zip(manifests, set_folders(study, out), strict=True)):
        # Find a run that has already started on this data set, so that new rows use the same default preset. That run
        # may still be in `out`, waiting to be moved into `folder`.
        configs = [*sorted(folder.glob(f"*/{CONFIG}")), *sorted(out.glob(f"*/{CONFIG}"))]
        begun = next((file.parent for file in configs if _trained_on(file.parent, manifest)), None)
        for row, (variant, name) in enumerate(zip(study.variants, study.folder_names(), strict=True)):
            try:
                recipe = load_recipe(variant.recipe, manifest, study.preset, variant.overrides, run_dir=begun)
                check_division(recipe.config, recipe.stages, processes)
                if recipe.time_limit:
                    raise UserError("With minutes, a row's length would depend on the machine's load. Give epochs.")
                if source := next(iter(recipe.checkpoints_used), None):
                    raise UserError(
                        f"All runs of a comparison must learn from the same weights, and {source} is not a finished "
                        "model. Give a file from `longtail export --format safetensors` in its place."
                    )
            except UserError as error:
                runs.append((0, PlannedRun(column, row, folder / name, None, str(error))))
                continue
            for offset, seed in enumerate(range(recipe.config.seed, recipe.config.seed + study.seeds)):
                # Load the recipe again for each seed, so that user code keeps no state from the previous seed.
                if offset:
                    overrides = (*variant.overrides, f"seed={seed}")
                    recipe = load_recipe(variant.recipe, manifest, study.preset, overrides, run_dir=begun)
                runs.append((offset, PlannedRun(column, row, folder / f"{name}-seed{seed}", recipe)))
    return [run for _, run in sorted(runs, key=lambda pair: (pair[1].column, pair[0]))]


def _trained_on(run: Path, manifest: Manifest) -> bool:
    """Return whether the run in this folder trains on the set that `manifest` describes."""
    with suppress(UserError, OSError, KeyError):
        return read_identity(run).training_images["train"] == manifest.splits["train"].fingerprint
    return False


def check_study(study: Study, manifests: Sequence[Manifest], out: Path, processes: int) -> list[PlannedRun]:
    folders = set_folders(study, out)
    is_gaining_sets = bool(study.sets) and (out / STUDY).is_file() and not read_study(out).sets
    has_only_sets = study.sets and out.is_dir() and set(out.iterdir()) <= set(folders)
    for folder in folders if has_only_sets else [out, *folders]:
        if not (folder / STUDY).is_file():
            check_unused(folder, "a comparison")
    runs = planned_runs(study, manifests, out, processes)
    earlier_column = _column_of_only_set(manifests, out) if is_gaining_sets else None
    for column, manifest in enumerate(manifests):
        own, where = [run for run in runs if run.column == column], f"On {study.sets[column]}: " if study.sets else ""
        if not any(run.recipe for run in own):
            raise UserError(where + own[0].refusal)
        for run in own:
            run.needs_moving = column == earlier_column
            if run.recipe:
                is_at_top = run.needs_moving and not run.folder.exists()
                check_run(run.recipe, manifest, out / run.folder.name if is_at_top else run.folder, processes)
            else:
                say(f"warning: {where}{study.variants[run.row].title} cannot run, and is left out: {run.refusal}")
    return runs


def _column_of_only_set(manifests: Sequence[Manifest], out: Path) -> int:
    """Return the index in `manifests` of the data set that the existing single-set comparison in `out` used."""
    # The second pattern finds the runs that an interrupted command has moved already.
    started = [file.parent for pattern in ("*", "on-*/*") for file in out.glob(f"{pattern}/{IDENTITY}")]
    if not started:
        return 0
    trained_on = read_identity(started[0]).training_images["train"]
    columns = [at for at, manifest in enumerate(manifests) if manifest.splits["train"].fingerprint == trained_on]
    if not columns:
        raise UserError(
            f"{out} holds a comparison on a set that is not among those given. "
            "Name that set with --data too, or give another --out."
        )
    return columns[0]


def _move_into_set_folder(out: Path, folder: Path, set_folders: Sequence[Path]) -> None:
    """Move a single-set comparison from `out` into its data set's subfolder. It is safe to repeat if interrupted."""
    folder.mkdir(exist_ok=True)
    write_atomically(folder / STUDY, (out / STUDY).read_bytes())
    for entry in set(out.iterdir()) - {out / STUDY, out / LOCK, *set_folders}:
        entry.replace(folder / entry.name)
    say(f"The runs so far have moved to {folder}.")


def begin_study(study: Study, runs: list[PlannedRun], out: Path) -> None:
    """Save the comparison's plan, and delete the marker files of earlier attempts so that failed runs are retried."""
    out.mkdir(parents=True, exist_ok=True)
    with lock_study(out):
        for folder in {run.folder.parent for run in runs if run.needs_moving}:
            _move_into_set_folder(out, folder, set_folders(study, out))
        for folder in dict.fromkeys([out, *set_folders(study, out)]):
            folder.mkdir(exist_ok=True)
            write_json(folder / STUDY, (study if folder == out else study.on_sets([])).model_dump(), indent=1)
            for stale in (STOP, RELAUNCH, REPORT, HOLDOUT):
                (folder / stale).unlink(missing_ok=True)
        for marker in out.glob(PART_DONE.format(part="*")):
            marker.unlink()
        for run in runs:
            run.failure_file.unlink(missing_ok=True)


def lock_study(out: Path, shared: bool = False) -> AbstractContextManager[None]:
    """Lock the comparison's folder. `--part` workers take a `shared` lock, because they run at the same time."""
    busy = f"A live comparison is using {out}. To stop it: touch {out / STOP}"
    return locked(out / LOCK, busy, LOCK_PATIENCE_SECONDS, shared)


def table_of(study: Study, runs: list[PlannedRun]) -> Table:
    columns = [[ComparisonRow(variant.title, {}) for variant in study.variants] for _ in study.sets or [""]]
    for run in runs:
        row = columns[run.column][run.row]
        # Ignore any results in a failed run's folder. They are from an earlier attempt, on different images.
        if run.failure:
            row.failures.append(run.failure)
        elif (run.folder / RESULTS).exists():
            row.runs[run.folder] = read_results(run.folder)
    tables = [Comparison(rows, study.missing) for rows in columns]
    return Overview(dict(zip(study.sets, tables, strict=True))) if study.sets else tables[0]


def write_tables(study: Study, runs: list[PlannedRun], out: Path) -> Table:
    """Write the tables. The report in `out` is written last, because it marks the comparison as finished."""
    table = table_of(study, runs)
    if isinstance(table, Overview):
        for comparison, folder in zip(table.sets.values(), set_folders(study, out), strict=True):
            comparison.write(folder)
        table.write(out, set_folders(study, out))
    else:
        write_atomically(out / PAPER_TABLE, paper_table(table))
        table.write(out)
    return table
