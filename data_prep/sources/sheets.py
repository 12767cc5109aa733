"""A text table or an Excel workbook as rows of cells."""

import csv
import io
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

from longtail.common.errors import UserError

SEPARATORS = "\t;|,"  # on a tie the first wins: a comma is the likeliest to stand inside a cell
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
ROWS_SAMPLED = 200
MAX_WORKBOOK_CELLS = 30_000_000
MAX_SHEET_ROWS = 1 << 20  # Excel's own
MAX_WORKBOOK_BYTES = 1 << 30
MAX_WORKBOOK_RATIO = 100  # real workbooks unpack to 5 to 30 times their size
SMALL_WORKBOOK_BYTES = 4 << 20


class Row(NamedTuple):
    number: int
    cells: list[str]  # stripped, and without the empty ones at the end
    width: int = 0  # with them, in a text table


def likely_separators(text: str) -> list[str]:
    """The separators that part the first rows into columns, the most regular first."""

    def regularity(separator: str) -> int:
        rows = csv.reader(io.StringIO(text[: csv.field_size_limit()], newline=""), delimiter=separator)
        widths = Counter(len(row) for row in islice(rows, ROWS_SAMPLED) if len(row) > 1)
        return widths.total() + max(widths.values(), default=0)

    scores = {separator: regularity(separator) for separator in SEPARATORS}
    return sorted((separator for separator in SEPARATORS if scores[separator]), key=lambda s: -scores[s])


def text_rows(name: str, text: str, separator: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    start = 1
    try:
        for written in reader:
            if cells := trimmed([cell.strip() for cell in written]):
                yield Row(start, cells, len(written))
            start = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{name}, line {start}: {error}. Is a quotation mark left open?") from None


def workbook_sheets(name: str, data: bytes) -> dict[str, list[Row]]:
    """The rows of each visible sheet, by its title. A formula gives its last computed value."""
    import openpyxl

    sheets: dict[str, list[Row]] = {}
    cells_read = 0
    try:
        _check_unpacked_size(name, data)
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which are not used
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True, keep_links=False)
            for sheet in (sheet for sheet in book.worksheets if sheet.sheet_state == "visible"):
                sheet.reset_dimensions()  # some programs state a wrong size
                sheets[sheet.title] = rows = []
                for number, values in enumerate(sheet.iter_rows(values_only=True), start=1):
                    cells_read += len(values)
                    if number > MAX_SHEET_ROWS or cells_read > MAX_WORKBOOK_CELLS:
                        raise UserError(
                            f"{name} is over the limit of {MAX_SHEET_ROWS:,} rows or {MAX_WORKBOOK_CELLS:,} cells "
                            "for a workbook. Keep only what is needed, or save it as CSV."
                        )
                    if cells := trimmed(["" if value is None else cell_text(value) for value in values]):
                        rows.append(Row(number, cells))
    except (UserError, MemoryError):
        raise
    except Exception:  # openpyxl, the XML parser and zipfile each fail in several ways
        raise UserError(f"{name} is damaged, has a password or is not an .xlsx workbook. Save it again.") from None
    return sheets


def cell_text(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None else str(value).strip()


def trimmed(cells: list[str]) -> list[str]:
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _check_unpacked_size(name: str, data: bytes) -> None:
    with zipfile.ZipFile(io.BytesIO(data)) as book:
        size = sum(part.file_size for part in book.infolist())
        if size > min(MAX_WORKBOOK_BYTES, max(SMALL_WORKBOOK_BYTES, MAX_WORKBOOK_RATIO * len(data))):
            raise UserError(
                f"{name} unpacks to {size >> 20:,} MiB, over the limit for a workbook of "
                f"{MAX_WORKBOOK_BYTES >> 30} GiB or {MAX_WORKBOOK_RATIO} times its size. Save its labels as CSV."
            )
        for part in book.infolist():  # openpyxl reads some parts at once, so none may be longer than it declares
            declared, part.file_size = part.file_size, part.file_size + 1
            if part.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise zipfile.BadZipFile
            with book.open(part) as file:
                if sum(map(len, iter(partial(file.read, 1 << 20), b""))) != declared:
                    raise zipfile.BadZipFile
