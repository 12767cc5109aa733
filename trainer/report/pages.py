"""Rendering HTML pages from their templates, and a run's `report.html`. Each page is one self-contained file."""

import base64
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePath
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from longtail.common.files import write_atomically
from longtail.common.text import counted
from longtail.trainer.evaluation.intervals import wilson_interval
from longtail.trainer.report.advice import CLASSES_SHOWN, neediest_classes, worse_classes
from longtail.trainer.report.formatting import FURTHER_TITLES, SCORE_TITLES, interval_text, percent, support_of
from longtail.trainer.report.remarks import remarks

REPORT = "report.html"
LONG_WORD = 14  # A word with more characters than this may wrap at its punctuation.
THRESHOLDS_SHOWN = (0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)


def render(template: str, **values: Any) -> str:
    """Render a template from this package. Invalid UTF-8 bytes in file names are shown as backslash escapes."""
    page = _environment().get_template(template).render(titles=SCORE_TITLES, **values)
    return page.encode(errors="backslashreplace").decode()


def write_report(run: Path, results: Mapping[str, Any]) -> None:
    write_atomically(run / REPORT, report_page(run, results))


def report_page(run: Path, results: Mapping[str, Any]) -> str:
    """Return a run's report as HTML."""
    # These imports are slow, and commands that only need the report's file name should not wait for them.
    from longtail.trainer.report.charts import run_charts
    from longtail.trainer.report.examples import read_examples, set_name

    return render(
        "report.html.j2",
        results=results,
        run_name=run.resolve().name,
        set_name=set_name(run, results["fingerprint"]),
        further_titles=FURTHER_TITLES,
        remarks=remarks(results),
        charts=run_charts(results, _epochs(run)),
        thresholds=[row for row in results["thresholds"] if row["threshold"] in THRESHOLDS_SHOWN],
        classes=list(_class_rows(results)),
        examples=read_examples(run, len(results["per_class"])),
        neediest=neediest_classes(results),
        worse=worse_classes(results),
        classes_shown=CLASSES_SHOWN,
        **inline_script("sorting.js.j2"),
    )


def inline_script(*names: str) -> dict[str, Markup]:
    """Concatenate these script files. Return the script, and its hash for the page's Content-Security-Policy."""
    script = "\n".join((Path(__file__).parent / name).read_text(encoding="utf-8") for name in names)
    return {
        "script": Markup(script),
        "script_hash": Markup(base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()),
    }


@cache
def _environment() -> Environment:
    """Return the process's one Jinja environment, which compiles each template only once."""
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters |= {
        "percent": percent,
        "count": "{:,}".format,
        "counted": counted,
        "interval": interval_text,
        "support": support_of,
        "breakable": _breakable,
        "file_name": lambda source: PurePath(source).name,
    }
    return environment


def _breakable(name: str) -> Markup:
    """Let a long name, such as Plantae_Rosales_Rosaceae_Rosa, wrap between its parts."""
    is_long = max(map(len, name.split()), default=0) > LONG_WORD
    return Markup("<wbr>").join(re.split(r"(?<=[_/,;|])(?=\w)", name) if is_long else [name])


def _epochs(run: Path) -> list[dict[str, Any]]:
    """Return the epoch records in `metrics.jsonl`, or [] if the file is missing or damaged."""
    with suppress(FileNotFoundError, ValueError, TypeError, KeyError):
        epochs = [json.loads(line) for line in (run / "metrics.jsonl").read_bytes().splitlines()]
        if all(isinstance(epoch["stage"], str) and isinstance(epoch["epoch"], int) for epoch in epochs):
            return epochs
    return []


def _class_rows(results: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield each class's row of `per_class`, with its recall, precision and F1 added."""
    predicted_counts = results["predicted_counts"] or [None] * len(results["per_class"])
    for row, predicted in zip(results["per_class"], predicted_counts, strict=True):
        support, correct = row["support"], row["correct"]
        recall = 100 * correct / support if support else None
        yield row | {
            "recall": recall,
            "interval": None if recall is None else wilson_interval(recall, support),
            "predicted": predicted,
            "precision": 100 * correct / predicted if predicted else None,
            "f1": 200 * correct / (support + predicted) if support and predicted is not None else None,
        }
