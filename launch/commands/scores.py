"""The commands that score a model or show its scores."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from longtail.common.terminal import show, show_json
from longtail.launch.commands.models import Prior
from longtail.launch.commands.options import AsJson, Cache, CacheGb, Code, Confidence, Run, Taxonomy


def evaluate(
    context: Context,
    run: Run,
    data: Annotated[str, Option(help="A shard set or its URL, class folders, or a label file.")],
    split: Annotated[
        str | None, Option(help="A split's name, or all. Default: test, or else val, or else all.")
    ] = None,
    prior: Prior = None,
    taxonomy: Taxonomy = None,
    confidence: Confidence = None,
    root: Annotated[Path | None, Option(help="Where a label file's images lie.")] = None,
    path_column: Annotated[str | None, Option(help="A label file's column of images, by title or number.")] = None,
    label_column: Annotated[str | None, Option(help="Its column of labels.")] = None,
    split_column: Annotated[str | None, Option(help="Its column of splits, or none.")] = None,
    query: Annotated[str | None, Option(help="SQL that gives `path` and `label`, as for `shard`.")] = None,
    class_depth: Annotated[int | None, Option(help="The level of folders that names the classes.")] = None,
    skip_bad: Annotated[bool, Option("--skip-bad", help="Leave out the images that cannot be read.")] = False,
    cache: Cache = None,
    cache_gb: CacheGb = None,
    code: Code = None,
    as_json: AsJson = False,
) -> None:
    """Score a model on labelled images, without those that trained it. Classes are matched by name."""
    from longtail import scores
    from longtail.trainer.report.remarks import show_scores

    given = {name: value for name, value in context.params.items() if value is not None and name != "as_json"}
    (show_json if as_json else show_scores)(scores.evaluate(**given))


def report(
    runs: Annotated[list[Path], Argument(help="Finished runs.")],
    out: Annotated[Path | None, Option(help="A new HTML file, for one run's report or the table of several.")] = None,
) -> None:
    """Write each run's report.html again. Several runs are also shown as one table."""
    from longtail.trainer.report.rewriting import rewrite_reports

    pages, comparison = rewrite_reports(runs, out)
    if len(runs) > 1:
        comparison.show()
    for page in pages:
        show(f"Report: {page}")


COMMANDS = {"eval": evaluate, "report": report}
