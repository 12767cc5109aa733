"""The commands that score a trained model or put it to work."""

from longtail import models, predictions, reports, scores
from longtail.common.errors import UserError
from longtail.common.files import AnyPath
from longtail.common.terminal import say, show, show_json, show_table
from longtail.launch.commands.generate import Call, command


@command(scores.evaluate, arguments={"run": "RUN"})
def evaluate(call: Call, *, as_json: bool = False) -> None:
    from longtail.trainer.report.remarks import show_scores

    if as_json:
        show_json(call())
    else:
        show_scores(call())


@command(reports.status, arguments={"runs": "RUN..."})
def status(call: Call, *, as_json: bool = False) -> None:
    from longtail.trainer.report.run_tables import status_table

    found = call()
    if as_json:
        show_json(found)
        return
    status_table(found).show()
    for run in found:
        if run["error"]:
            show(f"\n{run['run']} failed: {run['error']}")


@command(reports.report, arguments={"runs": "RUN..."})
def report(call: Call) -> None:
    pages, comparison = call()
    if len(comparison.rows) > 1 or comparison.further:
        comparison.show()
    for page in pages:
        show(f"Report: {page}")


@command(predictions.predict, arguments={"run": "RUN", "paths": "[PATH]..."})
def predict(call: Call, *, out: AnyPath | None = None, as_json: bool = False, as_csv: bool = False) -> None:
    """Predict the class of each image, and say whether it is unlike the training images.

    The predictions are printed, unless --out names a file for them.

    Args:
        as_csv: Print CSV only.
    """
    if as_json and as_csv:
        raise UserError("Give --json or --csv, not both.")
    if out:
        if as_json:
            raise UserError("--out writes CSV or Parquet. For JSON, use --json > FILE.")
        call(out=out)
        return
    from longtail.launch.predict_job import print_predictions

    print_predictions("json" if as_json else "csv" if as_csv else "table", **call.values)


@command(predictions.embed, arguments={"run": "RUN", "paths": "[PATH]..."})
def embed(call: Call) -> None:
    call()


@command(models.export, arguments={"run": "RUN"})
def export(call: Call) -> None:
    prior = call()
    say(f"Wrote {call['out']}. Prior: {prior}")


@command(models.audit, arguments={"run": "RUN"})
def audit(call: Call, *, as_json: bool = False) -> None:
    found = call()
    if as_json:
        show_json([item._asdict() for item in found])
    elif found:
        show_table(["source", "label", "suggested", "doubt"], [(*item[:3], f"{item.doubt:.2f}") for item in found], 3)


@command(models.suggest, arguments={"run": "RUN", "paths": "[PATH]..."})
def suggest(call: Call, *, as_json: bool = False) -> None:
    found = call()
    if as_json:
        show_json([item._asdict() for item in found])
    elif not call["out"]:
        show_table(["path", "label", "reason"], found, 3)
