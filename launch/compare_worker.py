"""The entry point of the processes that train a comparison. Do not rename it: queued SLURM scripts refer to it."""

from pathlib import Path
from typing import Annotated

from typer import Option

from longtail.common.work_shard import parse_work_shard
from longtail.launch.app import new_app, run_app
from longtail.launch.signals import as_member

app = new_app()


@app.command()
def compare(
    out: Path,
    data: Annotated[list[str], Option()],
    cache: Path | None = None,
    quiet: bool = False,
    part: str | None = None,
) -> None:
    """Train the unfinished runs of the comparison in OUT, and write its tables. --part trains only a share of them."""
    with as_member() as stop:
        from longtail.trainer.compare.runs import train_study

        table = train_study(out, data, cache, stop, parse_work_shard(part))
        if table and not quiet:
            table.show()


if __name__ == "__main__":
    run_app(app)
