"""What each launched process of a comparison runs."""

from pathlib import Path

from longtail.launch.app import new_app, run_app
from longtail.launch.commands.options import Cache, Data, Quiet
from longtail.launch.signals import as_member
from longtail.trainer.compare.runs import train_study

app = new_app()


@app.command()
def compare(out: Path, data: Data, cache: Cache = None, quiet: Quiet = False) -> None:
    """Train what is left of the comparison that was begun in OUT, and write its tables."""
    with as_member() as stop:
        table = train_study(out, data, cache, stop)
    if table and not quiet:
        table.show()


if __name__ == "__main__":
    run_app(app)
