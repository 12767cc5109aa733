"""Checking a run or a comparison, then starting it here or handing it to SLURM."""

import shlex
from pathlib import Path

from longtail.data_prep.errors import UserError
from longtail.data_prep.terminal import say, show
from longtail.launch import slurm
from longtail.launch.processes import launch
from longtail.trainer import job as jobs
from longtail.trainer.config.study import Study
from longtail.trainer.result.report import REPORT
from longtail.trainer.result.results import RESULTS, read_results, show_scores
from longtail.trainer.step.run_folder import check_owner, claimed, identity
from longtail.trainer.step.stopping import STOP

TRAINER = "longtail.trainer"
COMPARER = "longtail.trainer.compare"


def train_here(job: jobs.Job, out: Path, processes: int, zero: int | None) -> int:
    if processes == 1 and not zero:
        jobs.train(job, out)
        return 0
    recipe, manifest = job.checked(processes)
    check_owner(out, identity(recipe, manifest))
    return launch(TRAINER, [*job.arguments(), f"--out={out}"], processes, zero)


def compare_here(study: Study, data: str, cache: Path | None, out: Path, processes: int, zero: int | None) -> int:
    from longtail.trainer import compare

    runs = compare.check_study(study, jobs.checked_manifest(data), out, processes)
    compare.begin_study(study, runs, out)
    status = 0
    if processes == 1 and not zero:
        compare.train_study(out, data, cache)
    else:
        while (status := launch(COMPARER, _study_arguments(out, data, cache), processes, zero)) and (
            out / compare.RELAUNCH
        ).exists():
            (out / compare.RELAUNCH).unlink()
    if (out / REPORT).exists():
        show(f"Tables and report.html are in {out}")
    if failed := sum(bool(run.failure) for run in runs):
        raise UserError(f"{failed} of the {len(runs)} runs failed. The same command tries them again.")
    return status


def submit_run(job: jobs.Job, out: Path, resources: slurm.Resources, dry_run: bool) -> None:
    from longtail.trainer.model.backbones import build_backbone

    script = slurm.batch_script(resources, TRAINER, [*job.arguments(), f"--out={out.resolve()}"], out, RESULTS)
    recipe, manifest = job.checked(resources.processes)
    check_owner(out, identity(recipe, manifest))
    config = recipe.config
    say(f"{config.recipe} with preset {config.preset}: batch {config.batch_size} over {resources.processes} rank(s).")
    if dry_run:
        print(script, end="")
    elif (out / RESULTS).exists():
        show_scores(read_results(out))
    else:
        slurm.require_sbatch()
        if config.pretrained:  # fetch the weights now: compute nodes often have no network
            build_backbone(config.model, config.norm, config.image_size, config.pretrained)
        with claimed(out, recipe, manifest):
            _submit(script, out)


def submit_study(
    study: Study, data: str, cache: Path | None, out: Path, resources: slurm.Resources, dry_run: bool
) -> None:
    from longtail.trainer import compare

    script = slurm.batch_script(resources, COMPARER, _study_arguments(out.resolve(), data, cache), out, REPORT)
    runs = compare.check_study(study, jobs.checked_manifest(data), out, resources.processes)
    if dry_run:
        print(script, end="")
        return
    slurm.require_sbatch()
    compare.begin_study(study, runs, out)
    _submit(script, out)


def _study_arguments(out: Path, data: str, cache: Path | None) -> list[str]:
    return [str(out.absolute()), f"--data={data}", *([f"--cache={cache}"] if cache else [])]


def _submit(script: str, out: Path) -> None:
    job_id = slurm.submit_script(script, out)
    show(f"Submitted job {job_id}")
    show(f"Follow it:  tail -F {shlex.quote(str(out / slurm.LOG))}")
    show(f"Stop it:    touch {shlex.quote(str(out / STOP))}    or: scancel {job_id}")
