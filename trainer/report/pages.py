"""`report.html`: one file that needs no network."""

import json
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from longtail.common.files import read_json, write_atomically
from longtail.trainer.run.results import SCORE_TITLES, percent

REPORT = "report.html"


def render(template: str, **values: Any) -> str:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined
    )
    environment.filters |= {"percent": percent, "count": "{:,}".format}
    return environment.get_template(template).render(titles=SCORE_TITLES, **values)


def write_report(run: Path, results: dict[str, Any]) -> Path:
    from longtail.trainer.report import charts  # Matplotlib is slow to import, and one process needs it

    epochs = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    watched = {"val_balanced_top1": "balanced", "val_head": "head", "val_medium": "medium", "val_tail": "tail"}
    pictures = {
        "by_count": charts.accuracy_by_count(results),
        "draws": charts.draws_by_class(results),
        "loss": charts.curves(epochs, {"loss": "loss"}, "training loss"),
        "val": charts.curves(epochs, watched, "val accuracy (%)"),
        "calibration": charts.calibration(results),
    }
    page = render("report.html.j2", results=results, charts=pictures, examples=read_json(run / "examples.json"))
    write_atomically(run / REPORT, page)
    return run / REPORT
