"""`longtail report`: writing the reports of finished runs again, and leaving read-only folders as they are."""

import errno
from collections.abc import Sequence
from pathlib import Path

from longtail.common.errors import UserError
from longtail.common.files import check_new, write_new
from longtail.common.terminal import say
from longtail.trainer.checkpoint.results_file import read_results
from longtail.trainer.report.comparison import Comparison
from longtail.trainer.report.pages import REPORT, report_page, write_report
from longtail.trainer.report.rows import ComparisonRow

READ_ONLY = (errno.EACCES, errno.EPERM, errno.EROFS)


def rewrite_reports(runs: Sequence[Path], out: Path | None) -> tuple[list[Path], Comparison]:
    """Write each run's report again. Return the paths of the pages, and the runs as one table.

    If `out` is given, it receives the report of a single run, or the table of several.
    """
    results = {run: read_results(run) for run in runs}
    if out:
        check_new(out)
    for run in results:
        try:
            write_report(run, results[run])
        except OSError as error:
            if error.errno not in READ_ONLY:
                raise
            say(f"{run} is read-only, so it stays as it is. For a new page: longtail report RUN --out FILE.html")
    pages = [run / REPORT for run in results if (run / REPORT).exists()]
    comparison = Comparison([ComparisonRow(str(run), {run: results[run]}) for run in runs])
    if out:
        write_new(out, comparison.page(out.parent) if len(runs) > 1 else report_page(runs[0], results[runs[0]]))
        pages.append(out)
    elif len(runs) == 1 and not pages:
        raise UserError(f"{runs[0]} has no {REPORT}, and none can be written there. Give --out.")
    return pages, comparison
