"""Looking at runs from Python, whether they have finished or not."""

from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from longtail.common.errors import UserError
from longtail.common.files import AnyPath, local_path

if TYPE_CHECKING:
    from longtail.trainer.report.rewriting import RunsReport
    from longtail.trainer.tracking.status import RunStatus


def status(*runs: AnyPath) -> "list[RunStatus]":
    """Show each run's stage, step, last scores, time left and SLURM job.

    Args:
        runs: The folders of runs or comparisons.

    Returns:
        A dictionary for each `run`. Its `state` is queued, running, stopped, failed or finished. `step` counts towards
        the `steps` of the `stage`, and `loss` is the last epoch's. `scores` holds the final scores or else the latest
        on val, with their `split` and number of `images`. `seconds_left` is the training time that remains.
        `slurm_job` is the current or last job, `slurm_state` is what SLURM says of it, and `error` is why the run
        failed. A value that is not known is None.

    Raises:
        UserError: A folder holds no run.
    """
    from longtail.launch.slurm.queue import queued_jobs
    from longtail.trainer.tracking.status import read_status

    folders, jobs = _run_folders(runs), cache(queued_jobs)
    return [read_status(folder, jobs) for folder in folders]


def report(*runs: AnyPath, out: AnyPath | None = None) -> "RunsReport":
    """Regenerate each finished run's report.html. Several runs are also compared, with the settings that differ.

    Args:
        runs: The folders of runs or comparisons. Unfinished runs are listed with their latest scores on val.
        out: A new HTML file, for one run's report or the tables of several.

    Returns:
        The `pages` that were written, and the `comparison`, whose `rows` are the finished runs.

    Raises:
        UserError: A folder holds no run or damaged results, or `out` exists.
    """
    from longtail.trainer.checkpoint.results_file import RESULTS
    from longtail.trainer.report.rewriting import rewrite_reports

    folders = _run_folders(runs)
    unfinished = [folder for folder in folders if not (folder / RESULTS).exists()]
    return rewrite_reports(folders, status(*unfinished) if unfinished else [], None if out is None else local_path(out))


def _run_folders(given: tuple[AnyPath, ...]) -> list[Path]:
    from longtail.trainer.tracking.status import runs_in

    if not given:
        raise UserError("Give at least one run.")
    return [run for folder in given for run in runs_in(local_path(folder, "A run"))]
