"""The commands for clusters."""

from typing import Annotated

from typer import Argument, Option

from longtail.launch.commands.options import Cache, Data, Preset, RunOut, Seeds, Table, Vary, Words, Zero
from longtail.trainer.engine.job import Job


def submit(
    data: Data,
    out: RunOut,
    nodes: Annotated[int, Option(min=1)],
    gpus_per_node: Annotated[int, Option(min=0, help="0 gives one CPU process on each node.")],
    words: Words = None,
    time: Annotated[str, Option(help="The limit of each start; the job requeues until it is done.")] = "4:00:00",
    cpus_per_node: Annotated[
        int | None, Option("--cpus-per-node", "--cpus", min=1, help="Default: 8 for each GPU.")
    ] = None,
    memory: Annotated[str | None, Option("--memory", "--mem", help="For each node, such as 200G.")] = None,
    partition: str | None = None,
    account: str | None = None,
    qos: str | None = None,
    sbatch: Annotated[list[str] | None, Option(help="A further #SBATCH option. May be repeated.")] = None,
    setup: Annotated[list[str] | None, Option(help="A shell line to run first, such as 'module load cuda'.")] = None,
    stage: Annotated[bool, Option(help="Copy the set to each node's disk, if there is room.")] = True,
    zero: Zero = None,
    preset: Preset = None,
    cache: Cache = None,
    seeds: Seeds = 1,
    table: Table = None,
    vary: Vary = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Check everything and print the script.")] = False,
) -> None:
    """Run a recipe as a SLURM job that outlasts time limits and pre-emption. Several recipes make a comparison."""
    from longtail.launch.slurm import Resources
    from longtail.launch.submitting import submit_run, submit_study
    from longtail.trainer.compare.study import plan_study, split_words

    resources = Resources(
        nodes,
        gpus_per_node,
        time,
        cpus_per_node,
        memory,
        partition,
        account,
        qos,
        sbatch or (),
        setup or (),
        zero,
        stage,
    )
    recipes, overrides = split_words(words or ())
    if len(recipes) == 1 and seeds == 1 and not table and not vary:
        submit_run(Job(recipes[0], data, preset, cache, tuple(overrides)), out, resources, dry_run)
    else:
        submit_study(plan_study(words or (), table, vary or (), seeds, preset), data, cache, out, resources, dry_run)


def accelerate_config(
    name: Annotated[str, Argument(help="multi-gpu, multi-node, deepspeed-zero1 or deepspeed-zero2.")],
) -> None:
    """Print the path of a ready file for `accelerate launch --config_file`."""
    from longtail.launch.processes import configuration

    print(configuration(name))


COMMANDS = {"submit": submit, "accelerate-config": accelerate_config}
