"""Prints the results of a finished run or comparison."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from longtail.common.errors import UserError
from longtail.common.terminal import show

if TYPE_CHECKING:
    from longtail.trainer.compare.folder import Table


def show_finished(run: Path) -> None:
    from longtail.trainer.checkpoint.results_file import read_results
    from longtail.trainer.report.remarks import show_scores

    show_scores(read_results(run))
    show(f"Report: {run / 'report.html'}\nTry it: longtail predict {shlex.quote(str(run))} PHOTO...")


def show_comparison(comparison: "Table", out: Path) -> None:
    comparison.show()
    show(f"Tables and report.html are in {out}")
    if failed := sum(len(row.failures) for row in comparison.rows):
        total = failed + sum(len(row.runs) for row in comparison.rows)
        raise UserError(f"{failed} of the {total} runs failed. The same command tries them again.")
