"""Writing tables as CSV, Markdown and LaTeX, with users' names escaped so that they stay plain text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

from longtail.common.text import is_formula

Rows = Iterable[Sequence[object]]
LATEX_SIGNS = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{sign: f"{{{sign}}}" for sign in "[]*"},  # LaTeX would read these as options of a preceding line break.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "Δ": r"$\Delta$",
    "–": "--",
}


def csv_line(row: Sequence[object], for_spreadsheets: bool = True) -> str:
    """Format one CSV row. With `for_spreadsheets`, a cell that looks like a formula gets a leading apostrophe."""

    def cell(value: object) -> object:
        if not isinstance(value, str):
            return value
        text = value.encode(errors="backslashreplace").decode()
        return f"'{text}" if for_spreadsheets and is_formula(text) else text

    file = io.StringIO()
    # csv.writer quotes a cell with a line break only if that character is in `lineterminator`, so include both.
    csv.writer(file, lineterminator="\r\n").writerow(map(cell, row))
    return file.getvalue().removesuffix("\r\n") + "\n"


def to_csv(header: Sequence[str], rows: Rows) -> str:
    return csv_line(header) + "".join(map(csv_line, rows))


def markdown_text(value: object) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(str(value).split()))


def latex_text(value: object) -> str:
    return " ".join(str(value).split()).translate(str.maketrans(LATEX_SIGNS))


def to_markdown(header: Sequence[str], rows: Rows) -> str:
    return markdown_table([list(map(markdown_text, row)) for row in (header, *rows)])


def to_latex(header: Sequence[str], rows: Rows) -> str:
    return latex_table([list(map(latex_text, row)) for row in (header, *rows)])


def markdown_table(cells: Sequence[Sequence[str]]) -> str:
    """Lay out cells that are already escaped for Markdown. The first row is the header."""
    lines = [" | ".join(row) for row in cells]
    lines.insert(1, " | ".join(["---", *["---:"] * (len(cells[0]) - 1)]))
    return "".join(f"| {line} |\n" for line in lines)


def latex_table(cells: Sequence[Sequence[str]]) -> str:
    """Lay out cells that are already escaped for LaTeX. The first row is the header."""
    title, *body = (" & ".join(row) + r" \\" for row in cells)
    begin = rf"\begin{{tabular}}{{l{'r' * (len(cells[0]) - 1)}}}"
    return "\n".join([begin, r"\hline", title, r"\hline", *body, r"\hline", r"\end{tabular}"]) + "\n"
