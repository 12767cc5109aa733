"""Comparisons on several sets as one table, as papers print it: a column for each set, and the cost beside them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from longtail.common.files import write_atomically
from longtail.common.terminal import show, show_table
from longtail.trainer.report.comparison import COSTS, Comparison
from longtail.trainer.report.formatting import percent
from longtail.trainer.report.pages import REPORT, render
from longtail.trainer.report.rows import ComparisonRow
from longtail.trainer.report.tables import latex_table, latex_text, markdown_table, markdown_text, to_csv

COSTS_SHOWN = ("passes", "minutes")
LEGEND = (
    "Top-1 accuracy in percent: the mean over seeds ± their standard deviation. The highest mean on each set is bold "
    "in the files, whether or not it differs beyond chance: each set's own table has the intervals. Passes and minutes "
    "are those of one seed, added up over the sets."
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
        """Those of every set."""
        return [row for table in self.sets.values() for row in table.rows]

    def notes(self) -> list[str]:
        notes = [LEGEND]
        for name, table in self.sets.items():
            splits = sorted({split for row in table.rows for split in row.values("split")} - {"test"})
            notes += [f"{name} is scored on {split}, not on test." for split in splits]
            notes += [f"{row.title} failed on {name}: {failure}" for row in table.rows for failure in row.failures]
        if counts := sorted({len(row.runs) for row in self.rows} - {0}):
            notes.append(f"Seeds behind each figure: {' or '.join(map(str, counts))}.")
        return notes

    def show(self) -> None:
        header, *body = self._entries()
        show_table([entry.text for entry in header], [[entry.text for entry in row] for row in body])
        show("\n" + "\n".join(self.notes()))

    def latex(self) -> str:
        cells = [
            [rf"\textbf{{{latex_text(text)}}}" if is_best else latex_text(text) for text, is_best in row]
            for row in self._entries()
        ]
        return latex_table(cells) + "".join(f"% {latex_text(note)}\n" for note in self.notes())

    def write(self, folder: Path, set_folders: Sequence[Path]) -> None:
        entries, notes = self._entries(), self.notes()
        cells = [[f"**{text}**" if is_best else markdown_text(text) for text, is_best in row] for row in entries]
        write_atomically(folder / "table.md", markdown_table(cells) + "".join(f"\n{markdown_text(n)}\n" for n in notes))
        write_atomically(folder / "table.tex", self.latex())
        numbers = [{"set": name} | row for name, table in self.sets.items() for row in table.numbers()]
        write_atomically(folder / "table.csv", to_csv(list(numbers[0]), (list(row.values()) for row in numbers)))
        pages = (quote(os.fsencode(os.path.relpath(own / REPORT, folder))) for own in set_folders)
        links = dict(zip(self.sets, pages, strict=True))
        write_atomically(folder / REPORT, render("overview.html.j2", entries=entries, links=links, notes=notes))

    def _entries(self) -> list[list[OverviewCell]]:
        """The header, and then a row for each recipe."""
        columns = [_scores(table.rows) for table in self.sets.values()]
        entries = [list(map(OverviewCell, ("recipe", *self.sets, "network", *COSTS_SHOWN)))]
        for at, rows in enumerate(zip(*(table.rows for table in self.sets.values()), strict=True)):
            models = " ".join(dict.fromkeys(model for row in rows for model in row.values("model")))
            costs = [OverviewCell(_cost(rows, *COSTS[title])) for title in COSTS_SHOWN]
            entries.append(
                [OverviewCell(rows[0].title), *(column[at] for column in columns), OverviewCell(models), *costs]
            )
        return entries


def _scores(rows: Sequence[ComparisonRow]) -> list[OverviewCell]:
    """All whose mean is printed like the highest are the best."""
    best = max((mean for row in rows if (mean := row.mean("top1")) is not None), default=None)
    entries = []
    for row in rows:
        if (mean := row.mean("top1")) is None:
            entries.append(OverviewCell("no score" if row.runs else "failed"))
        else:
            spread = "" if row.spread("top1") is None else f" ± {percent(row.spread('top1'))}"
            entries.append(OverviewCell(percent(mean) + spread, percent(mean) == percent(best)))
    return entries


def _cost(rows: Sequence[ComparisonRow], key: str, unit: int, style: str) -> str:
    """Nothing where a set is missing, since the sum would then look too small."""
    means = [row.mean(key) for row in rows]
    return "" if None in means else format(sum(filter(None, means)) / unit, style)
