"""The commands that run work on a cluster."""

from pathlib import Path
from typing import Annotated

from typer import Context

from longtail import runs
from longtail.common.errors import UserError
from longtail.common.files import AnyPath, local_path
from longtail.launch.commands.generate import Call, Function, command
from longtail.launch.commands.training import COMPARISON_ARGUMENTS
from longtail.launch.options import Count, Range, with_cache_gb
from longtail.launch.slurm.resources import GpuCount, Resources
from longtail.trainer.job import Job

CPUS_PER_WORK_SHARD = 8  # The default number of CPUs for each job of an array, or for each GPU if the job has GPUs.
MAX_JOBS = 1000  # This is SLURM's default limit on the size of an array.
JobCount = Annotated[int, Range(1, MAX_JOBS)]

submit_options = command(runs.compare, Resources, arguments=COMPARISON_ARGUMENTS, without=["processes", "stop"])


@submit_options
def submit(
    compare: Call,
    resources: Call,
    *,
    out: AnyPath,
    fork: AnyPath | None = None,
    parallel: JobCount = 1,
    dry_run: bool = False,
) -> None:
    """Train a recipe as a SLURM job that requeues itself after time limits and pre-emption.

    With several recipes, data sets or seeds, this runs a comparison as one job.

    Args:
        out: The folder of the run or comparison. The same command continues it.
        fork: As for `train`.
        parallel: The maximum number of jobs to spread a comparison's runs over.
        dry_run: Check everything, and print a run's plan and the batch script, without submitting it.
    """
    from longtail.launch.slurm.submitting import submit_run
    from longtail.trainer.compare.study import split_words

    recipes, overrides = split_words(_words(compare))
    data = compare["data"]
    if len(recipes) == len(data) == compare["seeds"] == 1 and not (compare["table"] or compare["vary"]):
        source = None if fork is None else local_path(fork, "--fork")
        job = Job(recipes[0], data[0], compare["preset"], _cache(compare), tuple(overrides), fork=source)
        submit_run(job, local_path(out), resources(), dry_run)
    elif fork:
        raise UserError("--fork continues one run, so it takes one recipe, one set and one seed.")
    else:
        _submit_comparison(compare, out, resources(), parallel, dry_run)


@submit_options
def submit_compare(
    compare: Call,
    resources: Call,
    *,
    parallel: JobCount = MAX_JOBS,
    at_once: Count | None = None,
    dry_run: bool = False,
) -> None:
    """Train a comparison as a SLURM array, with its runs spread over the jobs.

    Runs that begin with identical epochs go in the same job, so that those epochs are trained once. A final job
    finishes any remaining runs and writes the tables.

    Args:
        parallel: The maximum number of jobs to spread the runs over.
        at_once: The maximum number of jobs that may run at the same time.
        dry_run: Check everything and print the batch scripts, without submitting them.
    """
    _submit_comparison(compare, compare["out"], resources(), parallel, dry_run, at_once)


def _submit_comparison(
    compare: Call, out: AnyPath, resources: Resources, jobs: int, dry_run: bool, at_once: int | None = None
) -> None:
    from longtail.launch.slurm.submitting import submit_study
    from longtail.trainer.compare.study import plan_study

    study = plan_study(_words(compare), compare["table"], compare["vary"], compare["seeds"], compare["preset"])
    submit_study(study, compare["data"], _cache(compare), local_path(out), resources, dry_run, jobs, at_once)


def _words(compare: Call) -> list[str]:
    """Return the recipe names and KEY=VALUE overrides, with `--cache-gb` and `--split` converted to overrides."""
    words = list(with_cache_gb(compare["recipes"], compare["cache_gb"]))
    if compare["split"]:
        words.append(f"scored_split={compare['split']}")
    return words


def _cache(compare: Call) -> Path | None:
    return None if compare["cache"] is None else local_path(compare["cache"], "--cache")


def _array_command(name: str, description: str) -> Function:
    """Make the command `submit NAME`: a SLURM array of `longtail NAME --part I/N`, then a job that merges the parts."""

    @command(Resources, without=["nodes", "zero", "stage"])
    def submit_array(
        resources: Call,
        *,
        context: Context,
        parts: Count,
        at_once: Count | None = None,
        gpus_per_node: GpuCount = 0,
        cpus_per_node: Count | None = None,
        logs: AnyPath | None = None,
        dry_run: bool = False,
    ) -> None:
        """Submit the array.

        Args:
            parts: The number of jobs in the array. Each does one part of the work.
            at_once: The maximum number of jobs that may run at the same time.
            gpus_per_node: The number of GPUs for each job.
            cpus_per_node: The number of CPUs for each job. Default: 8, or 8 for each GPU.
            logs: The folder for scripts and logs. Default: --out with .slurm appended. If --out is a URL, the folder is
                made in the current directory.
            dry_run: Print the batch scripts, without submitting them.
        """
        from longtail.launch.slurm.arrays import logs_folder, submit_command

        root = context.find_root()
        inner = root.command.commands[name]  # type: ignore[attr-defined]
        # Parse the wrapped command's options here, so that a typo is reported before the job waits in the queue.
        given = inner.make_context(name, list(context.args), root).params
        if given["part"] or not given["out"]:
            raise UserError(f"`submit {name}` needs --out, and gives each job its --part itself.")
        cpus = cpus_per_node or CPUS_PER_WORK_SHARD * max(1, gpus_per_node)
        wanted = resources(gpus_per_node=gpus_per_node, cpus_per_node=cpus, stage=False)
        folder = local_path(logs, "--logs") if logs else logs_folder(str(given["out"]))
        submit_command([name, *context.args], parts, folder, wanted, dry_run, at_once)

    submit_array.__doc__ = f"{description}\n\nAlso give the arguments and options of `longtail {name}`, with --out."
    submit_array.context_settings = {"allow_extra_args": True, "ignore_unknown_options": True}  # type: ignore[attr-defined]
    return submit_array


submit_shard = _array_command("shard", "Make a shard set with a SLURM array. A last job joins the work into one set.")
submit_predict = _array_command("predict", "Predict with a SLURM array. A last job joins the rows into one file.")


@command(arguments={"name": "NAME"})
def accelerate_config(*, name: str) -> None:
    """Print the path of a built-in configuration file for `accelerate launch --config_file`.

    Args:
        name: multi-gpu, multi-node, deepspeed-zero1 or deepspeed-zero2.
    """
    from longtail.launch.local import configuration

    print(configuration(name))
