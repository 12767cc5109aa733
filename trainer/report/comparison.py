"""Several runs as one table: the mean over seeds, and their standard deviation."""

import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

from longtail.common.files import write_atomically
from longtail.common.terminal import show, show_table
from longtail.trainer.report.pages import REPORT, render
from longtail.trainer.report.tables import latex_text, markdown_text, to_csv, to_latex, to_markdown
from longtail.trainer.run.results import SCORE_TITLES, percent

HEADER = ["recipe", *SCORE_TITLES.values(), "epochs", "parameters", "minutes", "seeds"]


@dataclass
class Row:
    title: str
    runs: dict[Path, dict[str, Any]]  # the results of each finished seed
    failures: list[str] = field(default_factory=list)

    def mean(self, key: str) -> float | None:
        return statistics.mean(values) if (values := self._values(key)) else None

    def spread(self, key: str) -> float | None:
        return statistics.stdev(values) if len(values := self._values(key)) > 1 else None

    def cells(self) -> list[str]:
        if not self.runs:
            return [self.title, "failed", *[""] * (len(HEADER) - 2)]
        scores = [
            percent(self.mean(key)) + ("" if self.spread(key) is None else f" ± {self.spread(key):.1f}")
            for key in SCORE_TITLES
        ]
        epochs, parameters, seconds = (self.mean(key) or 0 for key in ("total_epochs", "parameters", "seconds"))
        return [self.title, *scores, f"{epochs:.0f}", f"{parameters:,.0f}", f"{seconds / 60:.1f}", str(len(self.runs))]

    def numbers(self) -> dict[str, object]:
        return {
            "recipe": self.title,
            **{
                name: value
                for key in SCORE_TITLES
                for name, value in ((key, self.mean(key)), (f"{key}_sd", self.spread(key)))
            },
            **{key: self.mean(key) for key in ("total_epochs", "parameters", "seconds")},
            "seeds": len(self.runs),
            "fingerprint": " ".join(sorted(set(self._values("fingerprint")))),
        }

    def _values(self, key: str) -> list[Any]:
        return [results[key] for results in self.runs.values() if results[key] is not None]


@dataclass
class Comparison:
    rows: list[Row]
    missing: Sequence[str] = ()  # rows of a published table that have no recipe

    def notes(self) -> list[str]:
        results = [results for row in self.rows for results in row.runs.values()]
        sets = sorted({f"{run['split']} of set {run['fingerprint']}" for run in results})
        notes = (
            [f"Accuracy in percent on {' and '.join(sets)}; ± is the standard deviation over seeds."] if sets else []
        )
        if len(sets) > 1:
            notes.append("These runs were not all scored on the same images.")
        notes += sorted(
            {f"The set differs from the published one: {text}." for run in results for text in run["differences"]}
        )
        notes += [f"{row.title} failed: {failure}" for row in self.rows for failure in row.failures]
        if self.missing:
            notes.append(f"Missing, since they have no recipe: {'; '.join(self.missing)}.")
        return notes

    def show(self) -> None:
        show_table(HEADER, [row.cells() for row in self.rows])
        show("\n".join(self.notes()))

    def write(self, folder: Path) -> None:
        cells, numbers, notes = [row.cells() for row in self.rows], [row.numbers() for row in self.rows], self.notes()
        write_atomically(
            folder / "table.md", to_markdown(HEADER, cells) + "".join(f"\n{markdown_text(n)}\n" for n in notes)
        )
        write_atomically(folder / "table.tex", to_latex(HEADER, cells) + "".join(f"% {latex_text(n)}\n" for n in notes))
        write_atomically(folder / "table.csv", to_csv(list(numbers[0]), (list(row.values()) for row in numbers)))
        self.write_page(folder / REPORT)

    def write_page(self, path: Path) -> None:
        def link(run: Path) -> str:
            return quote(os.path.relpath(run / REPORT, path.parent))

        write_atomically(
            path, render("comparison.html.j2", header=HEADER, rows=self.rows, notes=self.notes(), link=link)
        )
