"""Checking a run or a comparison, then handing it to SLURM."""

import shlex
from pathlib import Path

from longtail.common.terminal import say, show
from longtail.data_prep.staging import checked_manifest
from longtail.launch import slurm
from longtail.launch.running import COMPARER, TRAINER, study_arguments
from longtail.trainer.compare.study import Study
from longtail.trainer.distributed.stopping import STOP
from longtail.trainer.engine import job as jobs
from longtail.trainer.report.pages import REPORT
from longtail.trainer.run.folder import check_owner, claimed, identity
from longtail.trainer.run.results import RESULTS, read_results, show_scores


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
    from longtail.trainer.compare import runs as compare

    script = slurm.batch_script(resources, COMPARER, study_arguments(out.resolve(), data, cache), out, REPORT)
    runs = compare.check_study(study, checked_manifest(data), out, resources.processes)
    if dry_run:
        print(script, end="")
        return
    slurm.require_sbatch()
    compare.begin_study(study, runs, out)
    _submit(script, out)


def _submit(script: str, out: Path) -> None:
    job_id = slurm.submit_script(script, out)
    show(f"Submitted job {job_id}")
    show(f"Follow it:  tail -F {shlex.quote(str(out / slurm.LOG))}")
    show(f"Stop it:    touch {shlex.quote(str(out / STOP))}    or: scancel {job_id}")
