"""One table that compares recipes across several data sets, as in a paper: scores for each data set, then costs."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from longtail.common.files import write_atomically
from longtail.common.terminal import show, show_table
from longtail.trainer.report.comparison import COSTS, Comparison
from longtail.trainer.report.formatting import SCORE_TITLES, percent
from longtail.trainer.report.pages import REPORT, render
from longtail.trainer.report.rows import ComparisonRow
from longtail.trainer.report.tables import latex_table, latex_text, markdown_table, markdown_text, to_csv
from longtail.trainer.report.verdict import DECIDING_SCORE

COSTS_SHOWN = ("passes", "minutes")
LEGEND = (
    "Accuracy in percent: the mean over seeds ± their standard deviation. A set whose scored classes are equally "
    "large has one column, since its top-1 is also its balanced accuracy. The highest balanced accuracy on each set is "
    "bold in the files, whether or not it differs beyond chance: each set's own table has the intervals. Passes and "
    "minutes are those of one seed, added up over the sets."
)


class OverviewCell(NamedTuple):
    text: str
    is_best: bool = False


@dataclass
class Overview:
    """The same recipes on several sets.

    Attributes:
        sets: Each set's own table, by name. All have the same rows.
    """

    sets: dict[str, Comparison]

    @property
    def rows(self) -> list[ComparisonRow]:
        """The rows of all the sets' tables."""
        return [row for table in self.sets.values() for row in table.rows]

    def verdicts(self) -> list[str]:
        """Return a line for each set that says which recipe won there."""
        return [f"Set {name}. {' '.join(table.verdict)}" for name, table in self.sets.items() if table.verdict]

    def notes(self) -> list[str]:
        """Return the sentences under the table: how to read it, and what failed."""
        notes = [LEGEND]
        for name, table in self.sets.items():
            where = f" on {name}" if name else ""
            splits = sorted({split for row in table.rows for split in row.values("split")} - {"test"})
            notes += [f"{name or 'The set'} is scored on {split}, not on test." for split in splits]
            notes += [f"{row.title} failed{where}: {failure}" for row in table.rows for failure in row.failures]
        if counts := sorted({len(row.runs) for row in self.rows} - {0}):
            notes.append(f"Seeds behind each figure: {' or '.join(map(str, counts))}.")
        return notes

    def show(self) -> None:
        """Print the table, the verdicts and the notes."""
        header, *body = self._cells()
        show_table([entry.text for entry in header], [[entry.text for entry in row] for row in body])
        show("\n" + "\n".join(self.verdicts() + self.notes()))

    def latex(self) -> str:
        """Return the table as a LaTeX `tabular`, with the notes as comments."""
        cells = [
            [rf"\textbf{{{latex_text(text)}}}" if is_best else latex_text(text) for text, is_best in row]
            for row in self._cells()
        ]
        return latex_table(cells) + "".join(f"% {latex_text(note)}\n" for note in self.notes())

    def write(self, folder: Path, set_folders: Sequence[Path]) -> None:
        """Write the table into `folder` as Markdown, LaTeX, CSV and HTML. The page links to `set_folders`."""
        cells, verdicts, notes = self._cells(), self.verdicts(), self.notes()
        markdown = [[f"**{text}**" if is_best else markdown_text(text) for text, is_best in row] for row in cells]
        paragraphs = "".join(f"\n{markdown_text(line)}\n" for line in verdicts + notes)
        write_atomically(folder / "table.md", markdown_table(markdown) + paragraphs)
        write_atomically(folder / "table.tex", self.latex())
        numbers = [{"set": name} | row for name, table in self.sets.items() for row in table.numbers()]
        write_atomically(folder / "table.csv", to_csv(list(numbers[0]), (list(row.values()) for row in numbers)))
        pages = (quote(os.fsencode(os.path.relpath(own / REPORT, folder))) for own in set_folders)
        links = dict(zip(self.sets, pages, strict=True))
        page = render("overview.html.j2", cells=cells, links=links, verdicts=verdicts, notes=notes)
        write_atomically(folder / REPORT, page)

    def _cells(self) -> list[list[OverviewCell]]:
        """Return the header, followed by a row for each recipe."""
        columns: dict[str, list[OverviewCell]] = {}
        for name, table in self.sets.items():
            columns |= _score_columns(name, table.rows)
        cells = [list(map(OverviewCell, ("recipe", *columns, "network", *COSTS_SHOWN)))]
        for at, rows in enumerate(zip(*(table.rows for table in self.sets.values()), strict=True)):
            scores = [column[at] for column in columns.values()]
            models = " ".join(dict.fromkeys(model for row in rows for model in row.values("model")))
            costs = [OverviewCell(_total_cost(rows, *COSTS[title])) for title in COSTS_SHOWN]
            cells.append([OverviewCell(rows[0].title), *scores, OverviewCell(models), *costs])
        return cells


def paper_table(comparison: Comparison) -> str:
    """Return a single-set comparison as LaTeX, in the same paper layout as a comparison on several data sets."""
    return Overview({"": comparison}).latex()


def _score_columns(set_name: str, rows: Sequence[ComparisonRow]) -> dict[str, list[OverviewCell]]:
    """Return a data set's score columns by title: top-1 and balanced, or just one if the test set is balanced."""
    class_sizes = {score["support"] for row in rows for scores in row.values("per_class") for score in scores}
    if len(class_sizes - {0}) <= 1:
        return {set_name or "top-1": _score_cells(rows, DECIDING_SCORE)}
    return {f"{set_name} {SCORE_TITLES[key]}".strip(): _score_cells(rows, key) for key in ("top1", DECIDING_SCORE)}


def _score_cells(rows: Sequence[ComparisonRow], key: str) -> list[OverviewCell]:
    """Return each row's cell for the score `key`. For DECIDING_SCORE, the highest mean and any ties are marked best."""
    highest = max((mean for row in rows if (mean := row.mean(key)) is not None), default=None)
    cells = []
    for row in rows:
        if (mean := row.mean(key)) is None:
            cells.append(OverviewCell("no score" if row.runs else "failed"))
        else:
            spread = "" if row.spread(key) is None else f" ± {percent(row.spread(key))}"
            is_best = key == DECIDING_SCORE and percent(mean) == percent(highest)
            cells.append(OverviewCell(percent(mean) + spread, is_best))
    return cells


def _total_cost(rows: Sequence[ComparisonRow], key: str, unit: int, style: str) -> str:
    """Sum one recipe's cost over the data sets. Return "" if any is missing, since the sum would be too small."""
    means = [row.mean(key) for row in rows]
    return "" if None in means else format(sum(filter(None, means)) / unit, style)
