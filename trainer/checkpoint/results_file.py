"""Reading and validating `results.json`."""

import json
from functools import cache
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, TypeAdapter, ValidationError

from longtail.common.errors import UserError
from longtail.trainer.checkpoint.migrations import migrated_results
from longtail.trainer.evaluation.results import Results

RESULTS = "results.json"
PREDICTIONS = "predictions.csv"
SCORES_WITH_INTERVALS = ("top1", "balanced_top1", "head", "medium", "tail", "top5", "macro_precision", "macro_f1")


class DamagedResults(UserError):
    pass


def read_results(run: Path) -> Results:
    file, mend = run / RESULTS, "The command that trained the run writes it again."
    if not file.is_file():
        raise UserError(
            f"{run} is not a finished run: it has no {RESULTS}. If it was started, its command continues it."
        )
    try:
        return _validator().validate_python(migrated_results(json.loads(file.read_bytes()), file))
    except ValidationError as error:
        first = error.errors()[0]
        place = f" at {'.'.join(map(str, first['loc']))}" if first["loc"] else ""
        raise DamagedResults(f"{file} is damaged{place}: {first['msg']}. {mend}") from None
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError):
        raise DamagedResults(f"{file} is damaged, or was not written by longtail. {mend}") from None


def results_if_whole(run: Path) -> Results | None:
    """Return the run's results, or None if they are missing or damaged."""
    try:
        return read_results(run) if (run / RESULTS).is_file() else None
    except DamagedResults:
        return None


@cache
def _validator() -> TypeAdapter[Results]:
    return TypeAdapter(Annotated[Results, AfterValidator(_consistent)])


def _consistent(results: Results) -> Results:
    by_class = [results["predicted_counts"], *(stage["class_draws"] for stage in results["stages"])]
    if any(values is not None and len(values) != len(results["per_class"]) for values in by_class):
        raise ValueError("the lists by class differ in length")
    if not any(row["train_count"] for row in results["per_class"]):
        raise ValueError("no class has training images")
    if any(results.get(key) is not None and key not in results["intervals"] for key in SCORES_WITH_INTERVALS):
        raise ValueError("a score has no interval")
    if results["support"].keys() != {"all", "head", "medium", "tail"}:
        raise ValueError("support lacks a group")
    return results
