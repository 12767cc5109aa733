"""The `longtail` command. `--help` answers without importing torch, so each command imports what it needs."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from longtail.data_prep import commands as data_commands
from longtail.data_prep.terminal import new_app, run_app
from longtail.trainer import commands as trainer_commands
from longtail.trainer.commands import Cache, Data, Overrides, Preset, RecipeName, RunOut
from longtail.trainer.job import Job

Processes = Annotated[int, Option(min=1, help="One for each GPU to use; without GPUs, CPU processes.")]
Zero = Annotated[int | None, Option(min=1, max=2, help="Use DeepSpeed with this ZeRO stage.")]
Words = Annotated[list[str] | None, Argument(metavar="RECIPE... [KEY=VALUE]...")]
Seeds = Annotated[int, Option(min=1, help="Runs of each recipe, counting up from `seed`.")]
Table = Annotated[str | None, Option(help="A list of recipes: bag-of-tricks, graded-distillation or a YAML file.")]
Vary = Annotated[list[str] | None, Option(metavar="KEY=A,B,C", help="A row for each value. May be repeated.")]


def demo(out: Annotated[Path, Option(help="Where to put its set and runs.")] = Path("longtail-demo")) -> None:
    """Shard a small real set and train it three ways, on two processes."""
    from longtail.launch.demo import run_demo

    raise Exit(run_demo(out))


def train(
    recipe: RecipeName,
    data: Data,
    out: RunOut,
    overrides: Overrides = None,
    preset: Preset = None,
    cache: Cache = None,
    processes: Processes = 1,
    zero: Zero = None,
) -> None:
    """Train a recipe through all its stages. The same command continues an unfinished run."""
    from longtail.launch.running import train_here

    raise Exit(train_here(Job(recipe, data, preset, cache, tuple(overrides or ())), out, processes, zero))


def compare(
    data: Data,
    out: Annotated[Path, Option(help="The comparison's folder. The same command continues it.")],
    words: Words = None,
    seeds: Seeds = 1,
    table: Table = None,
    vary: Vary = None,
    preset: Preset = None,
    cache: Cache = None,
    processes: Processes = 1,
    zero: Zero = None,
) -> None:
    """Train recipes times seeds into one table. Epochs that they have in common are trained once."""
    from longtail.launch.running import compare_here
    from longtail.trainer.config.study import plan_study

    raise Exit(
        compare_here(plan_study(words or (), table, vary or (), seeds, preset), data, cache, out, processes, zero)
    )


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
    from longtail.launch.running import submit_run, submit_study
    from longtail.launch.slurm import Resources
    from longtail.trainer.config.study import plan_study, split_words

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


app = new_app(help="Train image classifiers on long-tailed data, from a laptop to SLURM.", no_args_is_help=True)
for name, command in {
    "demo": demo,
    "shard": data_commands.shard,
    "inspect": data_commands.inspect,
    "recipes": trainer_commands.recipes,
    "train": train,
    "submit": submit,
    "compare": compare,
    "eval": trainer_commands.evaluate,
    "predict": trainer_commands.predict,
    "export": trainer_commands.export,
    "report": trainer_commands.report,
    "bench": trainer_commands.bench,
    "accelerate-config": accelerate_config,
}.items():
    app.command(name)(command)  # type: ignore[type-var]


def main() -> None:
    run_app(app)


if __name__ == "__main__":
    main()
