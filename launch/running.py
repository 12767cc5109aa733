"""Checking a run or a comparison, then training it on this machine."""

from pathlib import Path

from longtail.common.errors import UserError
from longtail.common.terminal import show
from longtail.data_prep.staging import checked_manifest
from longtail.launch.processes import launch
from longtail.trainer.compare.study import Study
from longtail.trainer.engine import job as jobs
from longtail.trainer.report.pages import REPORT
from longtail.trainer.run.folder import check_owner, identity

TRAINER = "longtail.trainer"
COMPARER = "longtail.launch.compare_worker"


def train_here(job: jobs.Job, out: Path, processes: int, zero: int | None) -> int:
    if processes == 1 and not zero:
        jobs.train(job, out)
        return 0
    recipe, manifest = job.checked(processes)
    check_owner(out, identity(recipe, manifest))
    return launch(TRAINER, [*job.arguments(), f"--out={out}"], processes, zero)


def compare_here(study: Study, data: str, cache: Path | None, out: Path, processes: int, zero: int | None) -> int:
    from longtail.trainer.compare import runs as compare

    runs = compare.check_study(study, checked_manifest(data), out, processes)
    compare.begin_study(study, runs, out)
    status = 0
    if processes == 1 and not zero:
        compare.train_study(out, data, cache)
    else:
        while (status := launch(COMPARER, study_arguments(out, data, cache), processes, zero)) and (
            out / compare.RELAUNCH
        ).exists():
            (out / compare.RELAUNCH).unlink()
    if (out / REPORT).exists():
        show(f"Tables and report.html are in {out}")
    if failed := sum(bool(run.failure) for run in runs):
        raise UserError(f"{failed} of the {len(runs)} runs failed. The same command tries them again.")
    return status


def study_arguments(out: Path, data: str, cache: Path | None) -> list[str]:
    return [str(out.absolute()), f"--data={data}", *([f"--cache={cache}"] if cache else [])]
