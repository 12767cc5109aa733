"""Spreadsheets (CSV, TSV) and `path label` lists."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from longtail.common.errors import UserError
from longtail.data_prep.images import SUFFIXES
from longtail.data_prep.sources.catalog import Catalog, Entry, Origin, split_name, without_repeats
from longtail.data_prep.sources.classes import clean_name
from longtail.data_prep.sources.label_files import class_id, clean_path, is_integer, read_text
from longtail.data_prep.sources.sheets import WORKBOOK_SUFFIXES, likely_separators, text_rows, workbook_sheets

SEPARATORS = ",;\t|"
MAX_TITLE_ROWS = 50
# The first name of each column wins over the others.
COLUMN_NAMES = {
    "path": ("path", "file", "filename", "filepath", "fpath", "image", "imagepath", "imagefile", "photo"),
    "label": ("label", "labels", "class", "classname", "category", "species"),
    "split": ("split", "subset"),
    "group": ("group", "groupid"),
}
_SUFFIX = "|".join(re.escape(suffix) for suffix in sorted(SUFFIXES))
_LIST_LINE = re.compile(rf"(.*(?:{_SUFFIX})\"?)\s+(\S.*)", re.IGNORECASE)


def read_rows(file: Path) -> list[list[str]]:
    """The rows of a CSV, TSV or .xlsx file (its first sheet that is not empty), as text.

    Cells are stripped. Empty rows, and empty cells at the end of a row, are left out, so rows may differ in length.
    Titles and the header are rows like any other.

    Raises:
        UserError: The file is not UTF-8 text or a workbook, or is over a limit.
    """
    if file.suffix.lower() in WORKBOOK_SUFFIXES:
        rows = next(filter(None, workbook_sheets(str(file), file.read_bytes()).values()), [])
    else:
        text = read_text(file)
        rows = list(text_rows(str(file), text, [*likely_separators(text), ","][0]))
    return [row.cells for row in rows]


def read_table(file: Path, origin: Origin) -> Catalog:
    text = read_text(file)
    layout = _find_header(file, text)
    if layout is None and file.suffix.lower() not in (".csv", ".tsv"):
        return Catalog(list_entries(file, text, origin, None))
    layout = layout or _without_header(file, text)
    return Catalog(without_repeats(file, _table_entries(file, text, origin, *layout)))


def list_entries(file: Path, text: str, origin: Origin, split: str | None) -> list[Entry]:
    """`path label` lines. Labels are class ids if they are integers, and otherwise names."""

    def rows() -> Iterator[tuple[str, Entry]]:
        has_ids = None
        for number, line in enumerate(io.StringIO(text, newline=None), start=1):
            line, where = line.strip(), f"{file}, line {number}"
            if not line or (line.startswith("#") and not _LIST_LINE.fullmatch(line)):
                continue
            match = _LIST_LINE.fullmatch(line)
            cells = match.groups() if match else line.rsplit(maxsplit=1)
            path, label = clean_path(cells[0].strip('"')), cells[-1]
            is_title = has_ids is None and not match and not _is_image_name(line) and origin.stamp(path) == "missing"
            if is_title and number <= MAX_TITLE_ROWS:
                continue
            if len(cells) < 2 or _is_image_name(label):
                raise UserError(f"{where}: expected a path, a space and a label, but found '{line[:200]}'.")
            if has_ids is None:
                has_ids = is_integer(label)
            if not has_ids and is_integer(label):
                raise UserError(f"{where}: '{label}' is a class id, but earlier lines have names. Use a CSV for names.")
            yield f"line {number}", Entry(path, class_id(label, where) if has_ids else clean_name(label), split, origin)

    return without_repeats(file, rows())


Layout = tuple[str, int, list[str], dict[str, int]]  # separator, last line above the data, header, columns by role


def _rows(file: Path, text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield reader.line_num, cells
    except csv.Error as error:
        raise UserError(f"{file}, line {reader.line_num}: {error}. Is a quotation mark left open?") from None


def _find_header(file: Path, text: str) -> Layout | None:
    for separator in SEPARATORS:
        for number, cells in islice(_rows(file, text[: csv.field_size_limit()], separator), MAX_TITLE_ROWS):
            titles = [re.sub(r"[\W_]", "", cell).lower() for cell in cells]
            found = {
                role: [i for i, title in enumerate(titles) if title == names[0]]
                or [i for i, title in enumerate(titles) if title in names]
                for role, names in COLUMN_NAMES.items()
            }
            if found["path"] and found["label"]:
                for role, columns in found.items():
                    if len(columns) > 1:
                        both = " and ".join(f"'{cells[i]}'" for i in columns)
                        raise UserError(f"{file}, line {number}: {both} could each be the {role}. Name one '{role}'.")
                return separator, number, cells, {role: columns[0] for role, columns in found.items() if columns}
    return None


def _without_header(file: Path, text: str) -> Layout:
    """Two columns need no header, if the first plainly holds images."""
    for separator in SEPARATORS:
        for _, cells in islice(_rows(file, text, separator), 1):
            if len(cells) == 2 and _is_image_name(cells[0]):
                return separator, 0, ["path", "label"], {"path": 0, "label": 1}
    raise UserError(f"{file} has no header row with the columns 'path' and 'label' ('split' and 'group' are optional).")


def _table_entries(
    file: Path, text: str, origin: Origin, separator: str, start: int, header: list[str], columns: dict[str, int]
) -> Iterator[tuple[str, Entry]]:
    rows = [(number, cells) for number, cells in _rows(file, text, separator) if number > start and cells != header]
    names_splits = "split" in columns and any(
        len(cells) > columns["split"] and cells[columns["split"]] for _, cells in rows
    )
    for number, cells in rows:
        where = f"{file}, line {number}"
        if len(cells) > len(header):
            raise UserError(
                f"{where} has more cells than the header. Put a cell with '{separator}' in quotation marks."
            )
        row = {role: cells[column] if column < len(cells) else "" for role, column in columns.items()}
        for role in ("path", "label", "split")[: 2 + names_splits]:
            if not row[role]:
                raise UserError(f"{where} has no {role}. Fill it in or delete the row.")
            if "\n" in row[role]:
                raise UserError(f"{where}: the {role} runs over several lines. Is a quotation mark left open above?")
        try:
            split = split_name(row["split"]) if names_splits else None
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
        group = clean_name(row.get("group", "")).casefold() or None
        yield f"line {number}", Entry(clean_path(row["path"]), clean_name(row["label"]), split, origin, group)


def _is_image_name(text: str) -> bool:
    return text[text.rfind(".") :].lower() in SUFFIXES
