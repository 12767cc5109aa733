"""The commands for clusters."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from longtail.common.errors import UserError
from longtail.common.files import local_path
from longtail.common.machine import cache_folder
from longtail.common.terminal import say, show, show_json, show_table
from longtail.launch.commands.options import (
    Cache,
    CacheGb,
    Preset,
    RunOut,
    ScoredSplit,
    Seeds,
    Sets,
    Table,
    Vary,
    Words,
    Zero,
    with_cache_gb,
)
from longtail.trainer.job import Job

CPUS_OF_A_PART = 8  # for each GPU, if it has any
MAX_JOBS = 1000  # in an array, by SLURM's default

Time = Annotated[str, Option(help="The limit of each start; the job requeues until it is done.")]
Memory = Annotated[str | None, Option("--memory", "--mem", help="For each node, such as 200G.")]
Sbatch = Annotated[list[str] | None, Option(help="A further #SBATCH option. May be repeated.")]
Setup = Annotated[list[str] | None, Option(help="A shell line to run first, such as 'module load cuda'.")]


def submit(
    context: Context,
    data: Sets,
    out: RunOut,
    gpus_per_node: Annotated[int, Option(min=0, help="0 gives one CPU process on each node.")],
    words: Words = None,
    nodes: Annotated[int, Option(min=1, help="For each job.")] = 1,
    time: Time = "4:00:00",
    cpus_per_node: Annotated[
        int | None, Option("--cpus-per-node", "--cpus", min=1, help="Default: sized from the set and the model.")
    ] = None,
    memory: Memory = None,
    partition: str | None = None,
    account: str | None = None,
    qos: str | None = None,
    sbatch: Sbatch = None,
    setup: Setup = None,
    stage: Annotated[bool, Option(help="Copy the set to each node's disk, if there is room.")] = True,
    zero: Zero = None,
    preset: Preset = None,
    cache: Cache = None,
    cache_gb: CacheGb = None,
    seeds: Seeds = 1,
    table: Table = None,
    vary: Vary = None,
    split: ScoredSplit = None,
    parallel: Annotated[
        int | None,
        Option(
            min=1, max=MAX_JOBS, help="At most so many jobs share a comparison. Default: 1, but for submit compare."
        ),
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Check everything and print the script.")] = False,
) -> None:
    """Run a recipe as a SLURM job that outlasts time limits and pre-emption.

    Several recipes or sets make a comparison. `submit compare` shares one out among the jobs of an array.
    """
    from longtail.launch.slurm.script import Resources
    from longtail.launch.slurm.submitting import submit_run, submit_study
    from longtail.trainer.compare.study import plan_study, split_words

    out, cache = local_path(out), cache and local_path(cache, "--cache")
    machines = nodes, gpus_per_node, time, cpus_per_node, memory
    resources = Resources(*machines, partition, account, qos, sbatch or (), setup or (), zero, stage)
    words = [*with_cache_gb(words, cache_gb), *([f"scored_split={split}"] if split else [])]
    recipes, overrides = split_words(words)
    is_array = context.info_name == "submit compare"
    if len(recipes) == len(data) == seeds == 1 and not (table or vary or is_array):
        submit_run(Job(recipes[0], data[0], preset, cache, tuple(overrides)), out, resources, dry_run)
    else:
        study, jobs = plan_study(words, table, vary or (), seeds, preset), parallel or (MAX_JOBS if is_array else 1)
        submit_study(study, data, cache, out, resources, dry_run, jobs)


def submit_in_parts(
    context: Context,
    parts: Annotated[int, Option(min=1, help="How many jobs share the work. A last one joins their shares.")],
    gpus_per_node: Annotated[int, Option(min=0, help="For each job.")] = 0,
    cpus_per_node: Annotated[
        int | None, Option("--cpus-per-node", "--cpus", min=1, help=f"Default: {CPUS_OF_A_PART}, or so many a GPU.")
    ] = None,
    time: Time = "4:00:00",
    memory: Memory = None,
    partition: str | None = None,
    account: str | None = None,
    qos: str | None = None,
    sbatch: Sbatch = None,
    setup: Setup = None,
    logs: Annotated[
        Path | None, Option(help="The folder for scripts and logs. Default: --out with .slurm added; for a URL, here.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the scripts.")] = False,
) -> None:
    """Run that command as a SLURM array. Give its own arguments and options too."""
    from longtail.launch.slurm.arrays import logs_folder, submit_command
    from longtail.launch.slurm.script import Resources

    name, root = str(context.info_name).removeprefix("submit "), context.find_root()
    command = root.command.commands[name]  # type: ignore[attr-defined]
    given = command.make_context(name, list(context.args), root).params  # a mistyped option fails now, not in line
    if given["part"] or not given["out"]:
        raise UserError(f"`submit {name}` needs --out, and gives each job its --part itself.")
    cpus = cpus_per_node or CPUS_OF_A_PART * max(1, gpus_per_node)
    resources = Resources(
        1, gpus_per_node, time, cpus, memory, partition, account, qos, sbatch or (), setup or (), stage=False
    )
    folder = local_path(logs, "--logs") if logs else logs_folder(str(given["out"]))
    submit_command([name, *context.args], parts, folder, resources, dry_run)


submit_in_parts.context_settings = {"allow_extra_args": True, "ignore_unknown_options": True}  # type: ignore[attr-defined]


def accelerate_config(
    name: Annotated[str, Argument(help="multi-gpu, multi-node, deepspeed-zero1 or deepspeed-zero2.")],
) -> None:
    """Print the path of a ready file for `accelerate launch --config_file`."""
    from longtail.launch.local import configuration

    print(configuration(name))


def cache(
    names: Annotated[
        list[str] | None, Argument(metavar="[NAME]...", help="Only these entries, by the names that are listed.")
    ] = None,
    clear: Annotated[bool, Option("--clear", help="Delete them, except for sets that are in use.")] = False,
    folder: Annotated[Path | None, Option("--cache", help="Default: ~/.cache/longtail.")] = None,
    as_json: Annotated[bool, Option("--json")] = False,
) -> None:
    """List or clear the copies of sets and the computed features that are kept on this machine."""
    from longtail.data_prep.storage.cache_dir import cache_entries, clear_cache

    folder = folder and local_path(folder, "--cache")
    if clear:
        freed, in_use = clear_cache(folder, names or ())
        say(f"Freed {freed / 1e6:,.1f} MB.")
        if in_use:
            raise UserError(f"A run is using {', '.join(map(str, in_use))}. Clear that when the run has ended.")
    entries = cache_entries(folder, () if clear else names or ())
    rows = [(entry.folder.name, entry.origin, f"{entry.last_used:%Y-%m-%d %H:%M}", entry.bytes) for entry in entries]
    if as_json:
        show_json([dict(zip(("name", "origin", "last_used", "bytes"), row, strict=True)) for row in rows])
    elif not clear:
        if rows:
            show_table(("name", "origin", "last used", "MB"), [(*row[:3], f"{row[3] / 1e6:,.1f}") for row in rows], 3)
        show(f"{sum(entry.bytes for entry in entries) / 1e6:,.1f} MB in {folder or cache_folder()}")


COMMANDS = {
    "submit": submit,
    "submit predict": submit_in_parts,
    "submit compare": submit,
    "submit shard": submit_in_parts,
    "cache": cache,
    "accelerate-config": accelerate_config,
}
