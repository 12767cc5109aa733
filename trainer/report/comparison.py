"""A comparison of recipes on one set, as a table for the terminal, HTML, Markdown, LaTeX and CSV."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from longtail.common.files import write_atomically
from longtail.common.terminal import show, show_table
from longtail.common.text import counted
from longtail.trainer.report.examples import set_name
from longtail.trainer.report.formatting import SCORE_TITLES, interval_text, percent
from longtail.trainer.report.pages import REPORT, render
from longtail.trainer.report.remarks import remarks
from longtail.trainer.report.rows import ComparisonRow, Difference
from longtail.trainer.report.run_tables import TextTable
from longtail.trainer.report.tables import latex_text, markdown_text, to_csv, to_latex, to_markdown
from longtail.trainer.report.verdict import direction, verdict

DIFFERENCES_SHOWN = ("top1", "balanced_top1", "tail")
# For each cost column: its key in the results, the divisor that gives its unit, and its number format.
COSTS = {
    "epochs": ("total_epochs", 1, ".0f"),
    "passes": ("forward_passes", 1, ",.0f"),
    "parameters": ("parameters", 1, ",.0f"),
    "minutes": ("seconds", 60, ".1f"),
}
LEGEND = (
    "Accuracy in percent, with 95% intervals over images and seeds. Δ is the difference from the first row, paired "
    "image by image. If its interval includes 0, it is unclear which of the two is better. sd is top-1's standard "
    "deviation over seeds. Passes count the training images sent through a backbone, including every view and teacher. "
    "Minutes are what a run would take alone."
)


class Cell(NamedTuple):
    """One figure of the table. A difference also has a `direction`: "better", "worse" or "unclear"."""

    value: str = ""
    interval: str = ""
    direction: str = ""

    def __str__(self) -> str:
        return f"{self.value} ({self.interval})" if self.interval else self.value


@dataclass
class Comparison:
    """Several recipes that were trained on one set.

    Attributes:
        rows: One row for each recipe, with its finished runs and its failures.
        missing: The methods in a published table that longtail has no recipe for.
        further: Extra tables to show after the scores and costs, in the terminal and on the HTML page.
    """

    rows: list[ComparisonRow]
    missing: Sequence[str] = ()
    further: Sequence[TextTable] = ()

    @cached_property
    def differences(self) -> list[dict[str, Difference]]:
        """Each row's paired differences from the baseline, which is the first row that has a finished run."""
        first = next((row for row in self.rows if row.runs), None)
        return [row.differences(first) if first and row is not first else {} for row in self.rows]

    @cached_property
    def verdict(self) -> list[str]:
        """Sentences that say which recipe won, and whether its lead could be chance."""
        return verdict(self.rows)

    def notes(self) -> list[str]:
        """Return the sentences under the table: what was scored, how to read the figures, and what failed."""
        finished = [row for row in self.rows if row.runs]
        results = [results for row in finished for results in row.runs.values()]
        folders = {run["fingerprint"]: folder for row in finished for folder, run in row.runs.items()}
        sets = {fingerprint: set_name(folder, fingerprint) for fingerprint, folder in folders.items()}
        scored = {f"{counted(run['images'], run['split'] + ' image')} of {sets[run['fingerprint']]}" for run in results}
        notes = [f"Scored on {' and '.join(sorted(scored))}. {LEGEND}"] if results else []
        images = "split_fingerprint" if all(run["split_fingerprint"] is not None for run in results) else "fingerprint"
        if len({(run[images], run["split"]) for run in results}) > 1:
            notes.append("These runs were not all scored on the same images.")
        elif len({run["images"] for run in results}) > 1:
            notes.append("These runs left out different images. Δ covers those that both rows scored.")
        if len({bool(run["refit"] and run["refit"]["scored"]) for run in results}) > 1:
            notes.append("A refitted run also counts val's images when it groups classes into head, medium and tail.")
        if len(finished) > 1 and (unpaired := [row.title for row in finished if not row.answers]):
            notes.append(f"No Δ can be given with {', '.join(unpaired)}: no predictions were saved.")
        if any(len(row.runs) == 1 for row in finished):
            notes.append("With one seed, an interval covers only the choice of images.")
        titles = defaultdict(list)
        for row in finished:
            # Leave out the remark about the val score, since only the first seed's results are passed here.
            for remark in remarks({**next(iter(row.runs.values())), "val": None}):
                titles[remark].append(row.title)
        notes += [text if len(own) == len(finished) else f"{', '.join(own)}: {text}" for text, own in titles.items()]
        notes += [f"{row.title} failed: {failure}" for row in self.rows for failure in row.failures]
        if self.missing:
            notes.append(f"Missing, since they have no recipe: {'; '.join(self.missing)}.")
        return notes

    def show(self) -> None:
        """Print the scores, the differences and the costs as separate tables, so that each fits a terminal."""
        header = self._table[0]
        scores = [title for title in header if title in SCORE_TITLES.values()]
        differences = [title for title in header if title.startswith("Δ")]
        costs = [title for title in header if title not in scores + differences]
        for titles in filter(None, (scores, differences, costs)):
            show_table(*self._columns(titles))
            show("")
        for table in self.further:
            table.show()
            show("")
        show("\n".join(self.verdict + self.notes()))

    def write(self, folder: Path) -> None:
        """Write the table into `folder` as Markdown, LaTeX, CSV and HTML."""
        header, rows = self._columns(self._table[0])
        notes = self.verdict + self.notes()
        write_atomically(
            folder / "table.md", to_markdown(header, rows) + "".join(f"\n{markdown_text(n)}\n" for n in notes)
        )
        write_atomically(folder / "table.tex", to_latex(header, rows) + "".join(f"% {latex_text(n)}\n" for n in notes))
        numbers = self.numbers()
        write_atomically(folder / "table.csv", to_csv(list(numbers[0]), (list(row.values()) for row in numbers)))
        write_atomically(folder / REPORT, self.page(folder))

    def numbers(self) -> list[dict[str, object]]:
        """Return the rows of `table.csv`, each as a dictionary by column."""
        return [_csv_row(row, differences) for row, differences in zip(self.rows, self.differences, strict=True)]

    def page(self, folder: Path) -> str:
        """Return the table as an HTML page. Its links to the runs' reports are relative to `folder`."""

        def link(run: Path) -> str:
            return quote(os.fsencode(os.path.relpath(run / REPORT, folder)))

        header, cells = self._table
        main_titles = [title for title in header if title.removeprefix("Δ ") in (*SCORE_TITLES.values(), "epochs")]
        return render(
            "comparison.html.j2",
            verdict=self.verdict,
            main_titles=main_titles,
            other_titles=[title for title in header if title not in main_titles],
            rows=list(zip(self.rows, cells, strict=True)),
            further=self.further,
            notes=self.notes(),
            link=link,
        )

    def _columns(self, titles: list[str]) -> tuple[list[str], list[list[object]]]:
        rows = zip(self.rows, self._table[1], strict=True)
        return ["recipe", *titles], [[row.title, *(cells[title] for title in titles)] for row, cells in rows]

    @cached_property
    def _table(self) -> tuple[list[str], list[dict[str, Cell]]]:
        """The titles of the columns that are not empty, and each row's cells by title."""
        cells = [_cells(row, differences) for row, differences in zip(self.rows, self.differences, strict=True)]
        titles = [title for title in next(iter(cells), ()) if any(own[title].value for own in cells)]
        models = {model for row in self.rows for model in row.values("model")}
        return [title for title in titles if title != "model" or len(models) > 1], cells


def _cells(row: ComparisonRow, differences: dict[str, Difference]) -> dict[str, Cell]:
    cells = {}
    for key, title in SCORE_TITLES.items():
        cells[title] = (
            Cell() if row.mean(key) is None else Cell(percent(row.mean(key)), interval_text(row.interval(key)))
        )
    if not cells["top-1"].value:
        cells["top-1"] = Cell("no score" if row.runs else "failed")
    for key in DIFFERENCES_SHOWN:
        cells[f"Δ {SCORE_TITLES[key]}"] = _difference_cell(differences[key]) if key in differences else Cell()
    cells["model"] = Cell(" ".join(sorted(set(row.values("model")))))
    cells["sd"] = Cell("" if (spread := row.spread("top1")) is None else percent(spread))
    for title, (key, unit, style) in COSTS.items():
        cells[title] = Cell("" if (mean := row.mean(key)) is None else format(mean / unit, style))
    return cells | {"seeds": Cell(str(len(row.runs)))}


def _difference_cell(difference: Difference) -> Cell:
    points, (low, high) = difference
    return Cell(f"{points:+z.1f}", f"{low:+z.1f} to {high:+z.1f}", direction(difference))


def _csv_row(row: ComparisonRow, differences: dict[str, Difference]) -> dict[str, object]:
    numbers: dict[str, object] = {"recipe": row.title}
    for key in SCORE_TITLES:
        numbers |= {key: row.mean(key), f"{key}_sd": row.spread(key)}
    numbers |= {key: row.mean(key) for key in ("total_epochs", "parameters", "seconds")}
    numbers |= {"seeds": len(row.runs), "fingerprint": " ".join(sorted(set(row.values("fingerprint"))))}
    numbers |= {key: row.mean(key) for key in ("images", "classes_scored", "forward_passes")}
    numbers["model"] = " ".join(sorted(set(row.values("model"))))
    numbers["before_refitting"] = any(not refit["scored"] for refit in row.values("refit"))
    for key in SCORE_TITLES:
        difference, interval = differences.get(key, (None, None))
        numbers[f"{key}_difference"] = difference
        for name, ends in ((key, row.interval(key)), (f"{key}_difference", interval)):
            numbers |= {f"{name}_low": ends and ends[0], f"{name}_high": ends and ends[1]}
    return numbers
