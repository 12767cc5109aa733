"""`longtail report`: regenerating the reports of finished runs. Read-only folders are skipped."""

import errno
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from longtail.common.errors import UserError
from longtail.common.files import check_new, write_new
from longtail.common.terminal import say
from longtail.trainer.checkpoint.results_file import read_results
from longtail.trainer.report.comparison import Comparison
from longtail.trainer.report.pages import REPORT, report_page, write_report
from longtail.trainer.report.rows import ComparisonRow
from longtail.trainer.report.run_tables import settings_table, status_table

READ_ONLY = (errno.EACCES, errno.EPERM, errno.EROFS)


class RunsReport(NamedTuple):
    """The pages that `report` wrote, and its tables of the runs."""

    pages: list[Path]
    comparison: Comparison


def rewrite_reports(runs: Sequence[Path], unfinished: Sequence[Mapping[str, Any]], out: Path | None) -> RunsReport:
    """Regenerate each finished run's report, and make tables that compare all the runs.

    Args:
        unfinished: The status of each run that has not finished. Their folders are left as they are.
        out: A new file for the report of a single finished run, or else for the tables.
    """
    finished = [run for run in runs if str(run) not in {status["run"] for status in unfinished}]
    results = {run: read_results(run) for run in finished}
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
    tables = [status_table(unfinished, "Unfinished runs") if unfinished else None, settings_table(runs)]
    rows = [ComparisonRow(str(run), {run: results[run]}) for run in finished]
    comparison, is_single = Comparison(rows, further=list(filter(None, tables))), len(runs) == len(finished) == 1
    if out:
        write_new(out, report_page(runs[0], results[runs[0]]) if is_single else comparison.page(out.parent))
        pages.append(out)
    elif is_single and not pages:
        raise UserError(f"{runs[0]} has no {REPORT}, and none can be written there. Give --out.")
    return RunsReport(pages, comparison)
