"""Reading and printing `results.json`."""

from pathlib import Path
from typing import Any

from longtail.common.errors import UserError
from longtail.common.files import read_json
from longtail.common.terminal import show, show_table

VERSION = 1
RESULTS = "results.json"
SCORE_TITLES = {"top1": "top-1", "balanced_top1": "balanced", "head": "head", "medium": "medium", "tail": "tail"}


def read_results(run: Path) -> dict[str, Any]:
    if not (run / RESULTS).is_file():
        raise UserError(
            f"{run} is not a finished run: it has no {RESULTS}. If it was started, its command continues it."
        )
    results = read_json(run / RESULTS)
    if results.get("version") != VERSION:
        raise UserError(f"{run / RESULTS} has format {results.get('version')}; this longtail reads {VERSION}.")
    return results


def percent(value: float | None) -> str:
    return "–" if value is None else f"{value:.1f}"


def show_scores(results: dict[str, Any]) -> None:
    show_table(
        ["split", *SCORE_TITLES.values()], [[results["split"], *(percent(results[key]) for key in SCORE_TITLES)]]
    )
    for difference in results.get("differences", ()):
        show(f"The set differs from the published {results['dataset']}: {difference}")
