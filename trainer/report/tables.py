"""Rows as CSV, Markdown and LaTeX, in which a name stays text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

Rows = Iterable[Sequence[object]]
LATEX_SIGNS = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{sign: f"{{{sign}}}" for sign in "[]*"},  # after \\ they would be read as its options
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


def csv_line(row: Sequence[object]) -> str:
    def cell(value: object) -> object:
        if not isinstance(value, str):
            return value
        text = value.encode(errors="backslashreplace").decode()
        return f"'{text}" if text.startswith(tuple("=+-@\t\r")) else text  # or a spreadsheet runs it as a formula

    file = io.StringIO()
    csv.writer(file, lineterminator="\r\n").writerow(map(cell, row))  # it quotes only the terminator's line breaks
    return file.getvalue().removesuffix("\r\n") + "\n"


def to_csv(header: Sequence[str], rows: Rows) -> str:
    return csv_line(header) + "".join(map(csv_line, rows))


def markdown_text(value: object) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(str(value).split()))


def latex_text(value: object) -> str:
    return " ".join(str(value).split()).translate(str.maketrans(LATEX_SIGNS))


def to_markdown(header: Sequence[str], rows: Rows) -> str:
    lines = [" | ".join(map(markdown_text, row)) for row in (header, *rows)]
    lines.insert(1, " | ".join(["---", *["---:"] * (len(header) - 1)]))
    return "".join(f"| {line} |\n" for line in lines)


def to_latex(header: Sequence[str], rows: Rows) -> str:
    title, *body = (" & ".join(map(latex_text, row)) + r" \\" for row in (header, *rows))
    lines = [
        rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}",
        r"\hline",
        title,
        r"\hline",
        *body,
        r"\hline",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"
