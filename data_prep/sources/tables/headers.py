"""From the rows of a spreadsheet or list to a table: which is the header, and which rows are only titles."""

import re
from array import array
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path

from longtail.common.errors import UserError
from longtail.common.text import quoted, some
from longtail.data_prep.sources.catalog import SPLIT_NAMES
from longtail.data_prep.sources.files.locating import Locator
from longtail.data_prep.sources.files.places import SEPARATED_SUFFIXES, is_image_name
from longtail.data_prep.sources.split_names import split_names_among
from longtail.data_prep.sources.tables import sheets
from longtail.data_prep.sources.tables.label_columns import mentions_label
from longtail.data_prep.sources.tables.path_columns import PATH_TITLES
from longtail.data_prep.sources.tables.sheets import Rows, SheetRow
from longtail.data_prep.sources.tables.table import NoLabels, Table, columns_of, stacked, title_key

MAX_TITLE_ROWS = 50
MAX_FOOTER_ROWS = 5
ROWS_COMPARED = 1000  # with a row that may be a header or a footer
_LOST_ROW = re.compile(r"[\r\n].*\.(jpe?g|png|tiff?|webp|bmp|heic)\s*([,;|\t]|$)", re.IGNORECASE | re.MULTILINE)
_has_digit = re.compile("[0-9]").search
_BRACKETED = re.compile(r"([(\[].*[)\]]|-)?")

NamesImage = Callable[[str], object]


def text_table(name: str, data: bytes, locator: Locator | None, named: Collection[str]) -> Table:
    """A CSV, a TSV or a list, parted in the first way that gives a column of images."""
    is_list = Path(name).suffix.lower() not in SEPARATED_SUFFIXES

    def separated(separator: str) -> Iterator[SheetRow]:
        return (row for row in sheets.text_rows(name, data, separator) if not (is_list and _is_comment(row)))

    readings: list[Rows] = [partial(separated, separator) for separator in sheets.likely_separators(data)]
    lists = sheets.list_readings(name, data) if locator or not readings else ()
    rows, column, names_image = _best_reading(chain(readings, lists), locator)
    table = _table(name, rows(), column, names_image, named, "line {}")
    table.integers_are_ids = is_list and not (any(table.titles) and rows in readings)
    for cells in table.columns if b'"' in data else ():
        for row in (at for at, cell in enumerate(cells) if "\n" in cell and _LOST_ROW.search(cell)):
            raise UserError(f"{name}, {table.place(row)}: a cell runs over other rows. Is a quotation mark left open?")
    return table


def workbook_table(name: str, data: bytes, locator: Locator | None, named: Collection[str]) -> Table:
    """The one sheet that names images, or several that are called train, val and test."""
    book = sheets.workbook_sheets(name, data)
    rows, column, names_image = _best_reading([sheet.__iter__ for sheet in book.values()], locator)
    tables = {
        title: _table(name, iter(sheet), at, names_image, named, "row {}")
        for title, sheet in book.items()
        if (at := _image_column(_sample(sheet), names_image)) is not None
    }
    if len(tables) < 2:
        return _table(name, rows(), column, names_image, named, "row {}")
    splits = split_names_among(tables)
    if len(splits) < len(tables) or len({tuple(table.titles) for table in tables.values()}) > 1:
        raise UserError(f"{name}: the sheets {some(map(quoted, tables))} each name images. Hide or delete all but one.")
    for title, table in tables.items():
        table.numbers = [f"{title}!{number}" for number in table.numbers]
    return stacked(name, list(tables.values()), sheet=[splits[title] for title in tables])


def _best_reading(readings: Iterable[Rows], locator: Locator | None) -> tuple[Rows, int | None, NamesImage]:
    """The first reading with a column of images, that column, and the test that found it.

    If no image exists, it is the first with what looks like images' names, or else the first with several columns.
    """
    failed: list[tuple[Rows, int | None, bool]] = [(partial(iter, ()), None, False)]
    for rows in readings:
        sample = _sample(rows())
        for test in (locator.as_written, locator.matches) if locator else (is_image_name,):
            if (column := _image_column(sample, cache(test))) is not None:
                return rows, column, test
        failed.insert(-1, (rows, _image_column(sample, is_image_name), any(row.cells[1:] for row in sample)))
    rows, column, _ = max(failed, key=lambda reading: (reading[1] is not None, reading[2]))
    return rows, column, is_image_name


def _sample(rows: Iterable[SheetRow]) -> list[SheetRow]:
    """Rows at even steps through the file."""
    kept, step = [], 1
    for at, row in enumerate(rows):
        if at % step == 0:
            kept.append(row)
            if len(kept) == 2 * sheets.ROWS_SAMPLED:
                kept, step = kept[::2], 2 * step
    return kept


def _image_column(sample: list[SheetRow], names_image: NamesImage) -> int | None:
    """The column that names most images. Most of a list may be missing, but one stray cell proves nothing."""
    found = {(at, cell) for row in sample for at, cell in enumerate(row.cells[:1000]) if cell and names_image(cell)}
    column, count = [*Counter(at for at, _ in sorted(found)).most_common(1), (None, 0)][0]
    return column if 10 * count >= len(sample) - min(MAX_TITLE_ROWS, len(sample) // 2) else None


def _table(
    name: str, rows: Iterator[SheetRow], column: int | None, names_image: NamesImage, named: Collection[str], unit: str
) -> Table:
    if not (head := list(islice(rows, MAX_TITLE_ROWS + ROWS_COMPARED))):
        raise NoLabels(f"{name} is empty.")
    table = Table(name, [], [], numbers := array("L"), unit)
    # Lines such as `test,a.jpg,oak` may leave their split out, as in `b.jpg,elm`.
    has_splits = any(row.cells[0].lower() in SPLIT_NAMES and is_image_name(_cell(row, 1)) for row in head)
    if has_splits and any(is_image_name(row.cells[0]) for row in head):
        rows = (_shifted(row) if is_image_name(row.cells[0]) else row for row in chain(head, rows))
        head, column, table.splits_optional = list(islice(rows, len(head))), 1, True

    def is_data(row: SheetRow) -> bool:
        cell = "" if column is None else _cell(row, column)
        return bool(cell) and (is_image_name(cell) or bool(names_image(cell)))

    first = next((at for at, row in enumerate(head[: MAX_TITLE_ROWS + 2]) if is_data(row)), MAX_TITLE_ROWS + 1)
    header, start = _header(head[:first], head[first:] or head[-1:], column, named)
    titles, head = header and header.cells, [row for row in head[start:] if not _is_comment(row)]
    # R's `write.table` begins each row with its name, and gives that column no title.
    is_one_short = header and column and all(row.width == header.width + 1 for row in head)
    usual = header or SheetRow(0, [], Counter(row.width for row in head).most_common(1)[0][0] if head else 0)
    if is_one_short and column and title_key(_cell(usual, column - 1)) in PATH_TITLES:
        usual = _shifted(usual)

    def body() -> Iterator[list[str]]:
        below = (row for row in chain(head, rows) if not _is_comment(row) and row.cells != titles)
        for row in below if column is None else _without_footer(below, column, is_data, table):
            if 0 < usual.width < row.width and len(row.cells) > (len(usual.cells) or usual.width):
                raise UserError(
                    f"{name}, line {row.number} has more cells than the {'header' if header else 'other lines'}. "
                    "Put a cell that holds the separator in quotation marks."
                )
            numbers.append(row.number)
            yield row.cells

    table.columns = columns_of(name, body(), len(usual.cells))
    if not numbers:
        raise NoLabels(f"{name} has a header and no rows.")
    table.titles = usual.cells + [""] * (len(table.columns) - len(usual.cells))
    return table


def _header(
    above: list[SheetRow], data: list[SheetRow], column: int | None, named: Collection[str]
) -> tuple[SheetRow | None, int]:
    """The header among the rows `above` the first image that was found, and the position of the first row of data.

    A row with titles that the user has `named` is the header, whatever the others look like.
    """
    hits = [(len(set(map(title_key, row.cells)).intersection(named)), len(row.cells)) for row in above]
    if fits := [at for at, (count, width) in enumerate(hits) if count and width > 1]:
        best = max(fits, key=hits.__getitem__)
    elif column is not None:
        best, start = _likeliest_header(above, data, column)
        if best < 0:
            return None, start
    elif any(re.fullmatch("column[0-9]+", title) for title in named):  # as a query calls columns without titles
        return None, 0
    else:
        best = max(range(len(above)), key=lambda at: len(above[at].cells))
    return above[best], best + 1 + any(_gives_units(row, column) for row in above[best + 1 : best + 2])


def _likeliest_header(above: list[SheetRow], data: list[SheetRow], column: int) -> tuple[int, int]:
    """Its position, or -1, and that of the first row that looks like data."""
    values = {(at, cell) for row in data for at, cell in enumerate(row.cells)}
    width = Counter(len(row.cells) for row in data).most_common(1)[0][0]

    def known_titles(row: SheetRow) -> int:
        has_path = not PATH_TITLES.isdisjoint(map(title_key, row.cells))
        return has_path + (len(row.cells) > 1 and any(map(mentions_label, row.cells)))

    def is_like_data(row: SheetRow) -> bool:
        """Its image is missing, but it shares a value with the data, or has an id of the same form."""
        shares_value = any((at, cell) in values for at, cell in enumerate(row.cells) if cell and at != column)
        forms = {re.sub("[0-9a-f]+", "0", _cell(own, column)) for own in (row, data[0])}
        is_id = _has_digit(_cell(row, column)) and len(forms) == 1
        return not known_titles(row) and bool(shares_value or is_id)

    start = next((at for at, row in enumerate(above) if is_like_data(row)), len(above))
    fits = {at: row for at, row in enumerate(above[:start]) if len(row.cells) >= max(min(width, 2), column + 1)}
    ranks = {at: (len(row.cells) >= width, not _gives_units(row), known_titles(row), at) for at, row in fits.items()}
    return max(fits, key=lambda at: (ranks[at][2] == 2, ranks[at]), default=-1), start


def _gives_units(row: SheetRow, column: int | None = None) -> bool:
    """Whether it is a row of units or types, such as `[t] [f]`, that stands below a header."""
    return all(map(_BRACKETED.fullmatch, row.cells if column is None else [_cell(row, column)]))


def _shifted(row: SheetRow) -> SheetRow:
    return SheetRow(row.number, ["", *row.cells], row.width + 1)


def _is_comment(row: SheetRow) -> bool:
    return row.cells[0].startswith("# ") and not any(map(is_image_name, row.cells))


def _without_footer(
    rows: Iterable[SheetRow], column: int, is_data: Callable[[SheetRow], bool], table: Table
) -> Iterator[SheetRow]:
    """Drops last rows such as `Total, 120`, if they look like no image's name and share no value with the data."""
    held: deque[SheetRow] = deque()
    for row in rows:
        held.append(row)
        if len(held) > ROWS_COMPARED:
            yield held.popleft()
    body = list(held)
    end = next((at + 1 for at in reversed(range(len(body))[-MAX_FOOTER_ROWS - 1 :]) if is_data(body[at])), len(body))
    values = {pair for row in body[:end] for pair in enumerate(row.cells) if pair[1]}

    def is_footer(row: SheetRow) -> bool:
        cell, last = _cell(row, column), _cell(body[end - 1], column)
        looks_unlike = is_image_name(last) or not cell or " " in cell or (_has_digit(last) and not _has_digit(cell))
        return bool(looks_unlike) and values.isdisjoint(enumerate(row.cells))

    if body[end:] and all(map(is_footer, body[end:])):
        where = table.unit.format(body[end].number)
        table.notes.append(f"Passed over {where} ({quoted(' '.join(body[end].cells).strip())}) as a footer.")
        del body[end:]
    yield from body


def _cell(row: SheetRow, column: int) -> str:
    return row.cells[column] if column < len(row.cells) else ""
