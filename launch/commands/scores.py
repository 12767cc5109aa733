"""The commands that score a model or show its scores."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from longtail.common.errors import UserError
from longtail.common.terminal import show, show_json
from longtail.launch.commands.options import AsJson, Cache, Data, Run


def evaluate(
    run: Run,
    data: Data,
    split: Annotated[str | None, Option(help="Default: test, or else val.")] = None,
    cache: Cache = None,
    as_json: AsJson = False,
) -> None:
    """Score a run on any set with its classes, matched by name."""
    from longtail.data_prep.staging import open_set
    from longtail.trainer.result.evaluate import evaluate_run
    from longtail.trainer.run.results import show_scores

    (show_json if as_json else show_scores)(evaluate_run(run, open_set(data, cache), split))


def report(
    runs: Annotated[list[Path], Argument(help="Finished runs.")],
    out: Annotated[Path | None, Option(help="A new HTML file that sets the runs side by side.")] = None,
) -> None:
    """Write each run's report.html again. Several runs are also shown as one table."""
    from longtail.trainer.report.comparison import Comparison, Row
    from longtail.trainer.report.pages import write_report
    from longtail.trainer.run.results import read_results

    results = {run: read_results(run) for run in runs}
    if out and out.exists():
        raise UserError(f"{out} exists already. Give a new file as --out.")
    for run in runs:
        show(f"Report: {write_report(run, results[run])}")
    comparison = Comparison([Row(str(run), {run: results[run]}) for run in runs])
    if len(runs) > 1:
        comparison.show()
    if out:
        comparison.write_page(out)


COMMANDS = {"eval": evaluate, "report": report}
