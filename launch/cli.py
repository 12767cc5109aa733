"""The `longtail` command. `--help` must not import torch, so the commands import it only when they run."""

from typing import Annotated

import typer

import longtail
from longtail.launch.app import new_app, run_app
from longtail.launch.commands import bench, checks, clusters, models, sets, training

COMMANDS = {
    "Prepare data": {"shard": sets.shard, "inspect": sets.inspect, "context": sets.context, "cache": sets.cache},
    "Train on this machine": {
        "demo": training.demo,
        "recipes": training.recipes,
        "train": training.train,
        "compare": training.compare,
        "bench": bench.bench,
        "check": checks.check,
    },
    "Run on a cluster": {
        "submit": clusters.submit,
        "submit compare": clusters.submit_compare,
        "submit shard": clusters.submit_shard,
        "submit predict": clusters.submit_predict,
        "status": models.status,
        "submit check": checks.submit_check,
        "accelerate-config": clusters.accelerate_config,
    },
    "Score and use a model": {
        "eval": models.evaluate,
        "report": models.report,
        "predict": models.predict,
        "embed": models.embed,
        "export": models.export,
    },
    "Improve the labels": {"audit": models.audit, "suggest": models.suggest},
}

app = new_app(help="Train image classifiers on long-tailed data, from a laptop to SLURM.", no_args_is_help=True)
for heading, commands in COMMANDS.items():
    for name, command in commands.items():
        app.command(name, rich_help_panel=heading, context_settings=getattr(command, "context_settings", None))(command)


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        print(f"longtail {longtail.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    run_app(app)


if __name__ == "__main__":
    main()
