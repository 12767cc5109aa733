"""Checking a run or a comparison, and then submitting it to SLURM."""

import shlex
from collections.abc import Sequence
from dataclasses import fields, replace
from functools import partial
from pathlib import Path

from longtail.common.terminal import say, show
from longtail.common.text import counted
from longtail.common.urls import without_secrets
from longtail.data_prep.storage.staging import checked_manifest, open_set
from longtail.launch.dry_run import plan_run, scaling_advice, useful_gpus
from longtail.launch.local import COMPARER, TRAINER, study_arguments
from longtail.launch.options import as_arguments
from longtail.launch.slurm.nodes import with_memory
from longtail.launch.slurm.resources import Resources
from longtail.launch.slurm.sbatch import hand_over, require_sbatch
from longtail.launch.slurm.scaling import scaled_to_gpus
from longtail.launch.slurm.script import batch_script
from longtail.launch.slurm.sizing import image_bytes, with_cpus
from longtail.trainer.checkpoint.results_file import RESULTS, read_results
from longtail.trainer.compare.folder import PART_DONE, PlannedRun, begin_study, check_study, with_sets
from longtail.trainer.compare.scheduler import families
from longtail.trainer.compare.study import Study
from longtail.trainer.config.recipe.documents import lineage
from longtail.trainer.config.recipe.frozen import SUBMITTED, freeze
from longtail.trainer.config.recipe.resolve import Recipe
from longtail.trainer.distributed.stopping import STOP
from longtail.trainer.job import Job
from longtail.trainer.model.weights import initial_backbone
from longtail.trainer.report.pages import REPORT
from longtail.trainer.report.remarks import show_scores
from longtail.trainer.train import is_finished
from longtail.trainer.workflow.prepare import check_run, prepare_run


def submit_run(job: Job, out: Path, resources: Resources, dry_run: bool) -> None:
    """Submit one run. If it has already finished, show its scores instead."""
    manifest = checked_manifest(job.data, job.cache)
    if resources.gpus_per_node and resources.processes > 1:
        job = scaled_to_gpus(job, manifest, resources.processes, out)
    requested = job.load_recipe(manifest, out)
    recipe = check_run(requested, manifest, out, resources.processes, resources.zero)
    config, options = recipe.config, _as_options(resources)
    say(f"{config.recipe} with preset {config.preset}: batch {config.batch_size} over {resources.processes} rank(s).")
    if dry_run:
        say(str(plan_run(recipe, open_set(job.data, splits=()), out, resources.processes)))
    elif resources.gpus_per_node and resources.processes > (useful := useful_gpus(recipe)):
        say(scaling_advice(resources.processes, useful))
    resources = with_memory(with_cpus(resources, [config], manifest))
    # The job needs no --fork, because the checkpoint is copied before it is queued.
    frozen = job.without("preset")
    frozen = replace(
        frozen, recipe=str(out.resolve() / SUBMITTED), preset=None, fork=None, data=without_secrets(job.data)
    )
    arguments = [*frozen.arguments(), f"--out={out.resolve()}"]
    script = batch_script(resources, TRAINER, arguments, out, RESULTS, has_secret=frozen.data != job.data)
    if dry_run:
        print(script, end="")
    elif (out / RESULTS).exists() and is_finished(out, recipe, open_set(job.data, splits=())):
        show_scores(read_results(out))
    else:
        require_sbatch()
        _fetch_weights([recipe])
        with prepare_run(requested, manifest, out, resources.processes, resources.zero):
            freeze(out / SUBMITTED, requested.documents, options)
            _submit(script, job.data, out)


def _as_options(resources: Resources) -> list[str]:
    """Return the command-line options that request these resources."""
    given = {
        field.name: value for field in fields(resources) if (value := getattr(resources, field.name)) != field.default
    }
    return as_arguments(given | {"stage": None}) + ([] if resources.stage else ["--no-stage"])


def submit_study(
    study: Study,
    data: Sequence[str],
    cache: Path | None,
    out: Path,
    resources: Resources,
    dry_run: bool,
    jobs: int = 1,
    at_once: int | None = None,
) -> None:
    """Submit a comparison as an array of at most `jobs` jobs, and a final job that finishes any remaining runs."""
    study, manifests = with_sets(study, data, out), [checked_manifest(location, cache) for location in data]
    runs = check_study(study, manifests, out, resources.processes)
    recipes = [run.recipe for run in runs if run.recipe]
    heaviest = max(manifests, key=image_bytes)
    resources = with_memory(with_cpus(resources, [recipe.config for recipe in recipes], heaviest))
    public = [without_secrets(location) for location in data]
    arguments = study_arguments(out.resolve(), public, cache)
    script_for = partial(batch_script, resources, COMPARER, arguments, out, has_secret=public != list(data))
    parts = min(jobs, len(families(runs)))
    script, array = script_for(REPORT), script_for(PART_DONE, parts=parts, at_once=at_once) if parts > 1 else None
    if jobs > 1:
        say(f"{counted(parts, 'job')} for {counted(len(recipes), 'run')}. Those with epochs in common share a job.")
    if dry_run:
        print(f"{array}\n{script}" if array else script, end="")
        return
    require_sbatch()
    _fetch_weights(recipes)
    begin_study(study, runs, out)
    begin_study(_frozen_study(study, runs, out), [], out)
    _submit(script, "\n".join(data), out, array)


def _frozen_study(study: Study, runs: Sequence[PlannedRun], out: Path) -> Study:
    """Copy the comparison's recipe and preset files into its folder, and return a study that uses the copies."""
    (folder := out.resolve() / Path(SUBMITTED).stem).mkdir(exist_ok=True)
    variants, preset = list(study.variants), study.preset
    for row, recipe in {run.row: run.recipe for run in runs if run.recipe}.items():
        freeze(file := folder / f"{study.folder_names()[row]}.yaml", {"recipe": recipe.documents["recipe"]})
        variants[row] = variants[row].model_copy(update={"recipe": str(file)})
    if preset:
        freeze(file := folder / ".preset.yaml", {"preset": lineage("preset", preset)})
        preset = str(file)
    return study.model_copy(update={"variants": variants, "preset": preset})


def _fetch_weights(recipes: Sequence[Recipe]) -> None:
    """Download and check pretrained weights before the job is queued, because compute nodes often have no network."""
    distinct = {(recipe.config.model, recipe.config.pretrained, recipe.config.start): recipe for recipe in recipes}
    for (_, pretrained, start), recipe in distinct.items():
        if pretrained or start:
            initial_backbone(recipe.config, len(recipe.counts))


def _submit(script: str, data: str, out: Path, array: str | None = None) -> None:
    hand_over(script, out, data, array, after="afterany")
    show(f"Or let it save and stop: touch {shlex.quote(str(out / STOP))}")
