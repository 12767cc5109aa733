"""What each launched process of a comparison runs."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from longtail.common.work_shard import parse_work_shard
from longtail.launch.app import new_app, run_app
from longtail.launch.side_by_side import STOPPED_STATUS, follow_first_worker
from longtail.launch.signals import as_member

app = new_app()


@app.command()
def compare(
    out: Path,
    data: Annotated[list[str], Option()],
    cache: Path | None = None,
    quiet: bool = False,
    part: str | None = None,
    claims: Path | None = None,
) -> None:
    """Train what is left of the comparison that was begun in OUT. Unless it takes only a share, write the tables."""
    with as_member() as stop:
        from longtail.trainer.compare import runs

        if claims:
            follow_first_worker(stop)
            if not runs.train_beside_others(out, data, cache, stop, claims):
                sys.exit(STOPPED_STATUS)
        elif share := parse_work_shard(part):
            runs.train_part(out, data, cache, stop, share)
        elif (table := runs.train_study(out, data, cache, stop)) and not quiet:
            table.show()


if __name__ == "__main__":
    run_app(app)
