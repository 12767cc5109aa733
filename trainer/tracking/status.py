"""Reading how far a run has come from its folder. This needs no torch and changes nothing, so the run may be live."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, TypedDict

from longtail.common.errors import UserError
from longtail.common.files import is_locked
from longtail.trainer.checkpoint.identity import IDENTITY
from longtail.trainer.checkpoint.results_file import RESULTS, results_if_whole
from longtail.trainer.checkpoint.run_dir import LOCK, REFIT_FOLDER
from longtail.trainer.config.settings.base import Settings
from longtail.trainer.tracking.status_files import METRICS, read_position, read_records, read_starts

SCORES = ("top1", "balanced_top1", "tail", "images")
State = Literal["queued", "running", "stopped", "failed", "finished"]


class SlurmJob(NamedTuple):
    id: str
    state: str  # This is SLURM's own word, such as PENDING.
    folder: Path  # The job was submitted from this folder.


class RunStatus(TypedDict):
    """What `longtail status --json` prints for a run. `longtail.status` describes the keys."""

    run: str
    state: State
    stage: str | None
    step: int | None
    steps: int | None
    loss: float | None
    scores: Settings | None
    seconds_left: float | None
    slurm_job: str | None
    slurm_state: str | None
    error: str | None


def runs_in(folder: Path) -> list[Path]:
    """Return `[folder]` if it is a run, and otherwise the runs inside it, as for a comparison's folder."""
    if (folder / IDENTITY).is_file() or (folder / RESULTS).is_file():
        return [folder]
    if not folder.exists():
        raise UserError(f"{folder} does not exist.")
    if not (files := sorted([*folder.glob(f"*/{IDENTITY}"), *folder.glob(f"on-*/*/{IDENTITY}")])):
        raise UserError(f"{folder} is not a run, and holds none that has begun.")
    return [file.parent for file in files]


def read_status(run: Path, queued_jobs: Callable[[], Sequence[SlurmJob]]) -> RunStatus:
    """Describe a run. `queued_jobs` asks SLURM for its jobs, and is called only if the run has had one."""
    results, position, starts = results_if_whole(run), read_position(run), read_starts(run)
    last_job = starts[-1].get("slurm_job") if starts else None
    jobs = queued_jobs() if last_job or any(run.glob("*.sbatch")) else ()
    own_job = next((job for job in jobs if job.folder == run.resolve()), None)
    job = own_job or next((job for job in jobs if job.id == last_job), None)
    # Ask SLURM as well as the lock. A job takes the lock only after copying the data set, and some file systems do not
    # show locks held by other machines.
    is_running = is_locked(run / LOCK) or (own_job is not None and own_job.state == "RUNNING" and not results)
    state: State
    if is_running:
        state = "running"
    elif job and job.state == "PENDING" and (own_job or not results):
        state = "queued"
    elif position.get("error"):
        state = "failed"
    else:
        state = "finished" if results else "stopped"
    if state != "finished" and (refitting := read_position(run / REFIT_FOLDER)):
        position |= refitting | {"stage": f"{refitting['stage']} (refit)"}

    epochs = read_records(run / METRICS)
    scores = None
    if results:
        scores = {"split": results["split"]} | {key: results.get(key) for key in SCORES}
    elif validated := [epoch for epoch in epochs if "val_top1" in epoch]:
        scores = {"split": "val"} | {key: validated[-1].get(f"val_{key}") for key in SCORES}
    return RunStatus(
        run=str(run),
        state=state,
        stage=position.get("stage"),
        step=position.get("step"),
        steps=position.get("steps"),
        loss=epochs[-1].get("loss") if epochs else None,
        scores=scores,
        seconds_left=None if state == "finished" else position.get("seconds_left"),
        slurm_job=job.id if job else last_job,
        slurm_state=job.state if job else None,
        error=position.get("error") if state == "failed" else None,
    )
