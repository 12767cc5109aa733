"""Splits a text table, a list such as `path label`, or an Excel workbook into rows of cells."""

import csv
import io
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice, takewhile
from typing import NamedTuple

from longtail.common.errors import UserError
from longtail.common.text import quoted
from longtail.data_prep.images.decode import SUFFIXES
from longtail.data_prep.sources.catalog import SPLIT_NAMES
from longtail.data_prep.sources.files.places import text_lines

SEPARATORS = "\t;|,"  # On a tie the first wins. The comma is last because it often occurs inside cells.
ROWS_SAMPLED = 200
MAX_WORKBOOK_CELLS = 30_000_000
MAX_SHEET_ROWS = 1 << 20  # This is Excel's own limit.
MAX_WORKBOOK_BYTES = 1 << 30
MAX_WORKBOOK_RATIO = 100  # Real workbooks unpack to 5 to 30 times their size.
SMALL_WORKBOOK_BYTES = 4 << 20
_SUFFIX = "|".join(re.escape(suffix) for suffix in sorted(SUFFIXES))
_PATH_END = re.compile(rf"(?:{_SUFFIX})\"?(?=\s|$)", re.IGNORECASE)
_OPEN_QUOTE = re.compile(r'(?<![^\t]) *"(?!(?:[^"\t]|"")*+")"*')
_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?")


class SheetRow(NamedTuple):
    number: int
    cells: list[str]  # The cells are stripped, and trailing empty ones are dropped.
    width: int = 0  # In a text table, this counts the trailing empty cells too.


# A function that returns a fresh iterator over a file's rows. Each call parses the file again, so a large file's rows
# are never all in memory.
Rows = Callable[[], Iterator[SheetRow]]


def likely_separators(data: bytes) -> list[str]:
    """Return the separators that split the file's first rows into columns, most consistent column count first."""
    text = data[: csv.field_size_limit()].decode("utf-8-sig", errors="replace")

    def regularity(separator: str) -> int:
        rows = csv.reader(io.StringIO(text, newline=""), delimiter=separator)
        widths = Counter(len(row) for row in islice(rows, ROWS_SAMPLED) if len(row) > 1)
        return widths.total() + max(widths.values(), default=0)

    return sorted(filter(regularity, SEPARATORS), key=regularity, reverse=True)


def text_rows(name: str, data: bytes, separator: str) -> Iterator[SheetRow]:
    lines = text_lines(name, data)
    # If every line has the same number of tabs, no quoted cell contains a tab or a newline. An unclosed quotation mark
    # is then just a stray character, so drop it. GBIF's exports have such marks.
    if separator == "\t" and len({line.count("\t") for line in text_lines(name, data) if line.strip()}) == 1:
        lines = (_OPEN_QUOTE.sub("", line) if '"' in line else line for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    start = 1
    try:
        for written in reader:
            if cells := _trimmed([cell.strip() for cell in written]):
                yield SheetRow(start, cells, len(written))
            start = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{name}, line {start}: {error}. Is a quotation mark left open?") from None


def workbook_sheets(name: str, data: bytes) -> dict[str, list[SheetRow]]:
    """Return the rows of each visible sheet, keyed by its title. A formula gives its last computed value."""
    import openpyxl

    sheets: dict[str, list[SheetRow]] = {}
    cells_read = 0
    try:
        _check_unpacked_size(name, data)
        # openpyxl warns about styles and extensions, which are not used.
        with warnings.catch_warnings(action="ignore"):
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True, keep_links=False)
            for sheet in (sheet for sheet in book.worksheets if sheet.sheet_state == "visible"):
                sheet.reset_dimensions()  # Some programs store a wrong size for the sheet.
                sheets[sheet.title] = rows = []
                for number, values in enumerate(sheet.iter_rows(values_only=True), start=1):
                    cells_read += len(values)
                    if number > MAX_SHEET_ROWS or cells_read > MAX_WORKBOOK_CELLS:
                        raise UserError(
                            f"{name} is over the limit of {MAX_SHEET_ROWS:,} rows or {MAX_WORKBOOK_CELLS:,} cells "
                            "for a workbook. Keep only what is needed, or save it as CSV."
                        )
                    if cells := _trimmed(list(map(cell_text, values))):
                        rows.append(SheetRow(number, cells))
    except (UserError, MemoryError):
        raise
    except Exception:  # openpyxl, the XML parser and zipfile raise many different exceptions.
        raise UserError(f"{name} is damaged, has a password or is not an .xlsx workbook. Save it again.") from None
    return sheets


def cell_text(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None else str(value).strip()


def _trimmed(cells: list[str]) -> list[str]:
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
        # Openpyxl loads some zip members fully into memory, so check that no member is larger than its header says.
        for part in book.infolist():
            declared, part.file_size = part.file_size, part.file_size + 1
            if part.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise zipfile.BadZipFile
            with book.open(part) as file:
                if sum(map(len, iter(partial(file.read, 1 << 20), b""))) != declared:
                    raise zipfile.BadZipFile


def list_rows(name: str, data: bytes, split: Callable[[str], list[str]]) -> Iterator[SheetRow]:
    """Split each line of a text file into cells with the function `split`. Skip empty lines and comments."""
    for number, line in enumerate(map(str.strip, text_lines(name, data)), start=1):
        if line and not (line.startswith("#") and not _PATH_END.search(line)):
            yield SheetRow(number, split(line))


def list_readings(name: str, data: bytes) -> Iterator[Rows]:
    """Yield the possible ways to parse a space-separated file into rows of cells, the likeliest first.

    Spaces separate the columns, but paths and class names may contain spaces too.
    """
    split_rows = partial(list_rows, name, data)
    has_header = [any(map(_PATH_END.search, row.cells)) for row in islice(split_rows(str.split), 2)] == [False, True]
    if has_header and len({len(row.cells) for row in split_rows(str.split)}) == 1:
        yield partial(split_rows, str.split)
    yield _with_columns(name, partial(split_rows, _path_and_rest))
    yield _with_columns(name, partial(split_rows, partial(str.split, maxsplit=1)))
    yield partial(split_rows, str.split)
    yield partial(split_rows, partial(str.rsplit, maxsplit=1))


def _path_and_rest(line: str) -> list[str]:
    end = max((match.end() for match in _PATH_END.finditer(line)), default=len(line))
    return [cell for cell in (line[:end].strip('"'), line[end:].strip()) if cell] or [line]


def _with_columns(name: str, rows: Rows) -> Rows:
    """Given rows of (path, rest of line), split numbers and split names off the end of the rest, as extra columns.

    This is done only if every line ends in such fields. A class name that ends in one number, such as `Boeing 737`, is
    not split.
    """
    uses = Counter(row.cells[1] for row in rows() if row.cells[1:])
    rests = {rest: rest.split() for rest in uses}
    # If all lines end in the same word, such as `train`, that word is part of the class name (`bullet train`) and is
    # not a split column.
    endings = {word.lower() for words in rests.values() for word in words[-1:]}
    ends_names = len(endings) == 1 and not all(_NUMBER.fullmatch(words[0]) for words in rests.values())
    splits = () if ends_names else SPLIT_NAMES
    is_column = [[bool(_NUMBER.fullmatch(w)) or w.lower() in splits for w in words[::-1]] for words in rests.values()]
    extra = min((len(list(takewhile(bool, flags))) for flags in is_column), default=0)
    is_name = [len(words) > 1 and words[-1].isdecimal() and not _NUMBER.fullmatch(words[0]) for words in rests.values()]
    if extra == 0 or (extra == 1 and any(is_name)):
        return rows
    _refuse_merged_classes(name, [rests[rest] for rest in uses.elements()], extra)
    cells = {rest: [*filter(None, [" ".join(words[:-extra])]), *words[-extra:]] for rest, words in rests.items()}
    return lambda: (SheetRow(r.number, [r.cells[0], *cells[r.cells[1]]]) if r.cells[1:] else r for r in rows())


def _refuse_merged_classes(name: str, rests: list[list[str]], extra: int) -> None:
    """Raise if treating trailing numbers as columns could merge classes, like `Boeing 737 800` and `Boeing 747 400`.

    No error is raised if the numbers are clearly separate columns. That is the case if they rarely repeat, like box
    coordinates, or if several classes share them, like image sizes.
    """
    named = [words for words in rests if len(words) > extra and not _NUMBER.fullmatch(words[0])]
    wholes = [(" ".join(words[:-extra]), " ".join(takewhile(str.isdecimal, words[-extra:]))) for words in named]
    distinct = dict.fromkeys(wholes)
    endings_of = Counter(stem for stem, _ in distinct)
    merged = next(((stem, ending) for stem, ending in distinct if ending and endings_of[stem] > 1), None)
    if merged and 2 * len(distinct) <= len(wholes) and 2 * len({ending for _, ending in distinct}) > len(distinct):
        raise UserError(
            f"{name}: {quoted(' '.join(merged))} may be one class, or the class {quoted(merged[0])} and more columns. "
            "Separate the columns with tabs or commas."
        )
