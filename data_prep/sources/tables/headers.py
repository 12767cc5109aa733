"""Turns the rows of a spreadsheet or list into a table, by finding its header, title rows and footer.

The data rows are recognised by the *key column*. That is the column of image names or, in a table with one row for each
class, the column of class names.
"""

import re
from array import array
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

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
ROWS_COMPARED = 1000  # A possible header or footer is compared with this many rows.
_LOST_ROW = re.compile(r"[\r\n].*\.(jpe?g|png|tiff?|webp|bmp|heic)\s*([,;|\t]|$)", re.IGNORECASE | re.MULTILINE)
_has_digit = re.compile("[0-9]").search
_BRACKETED = re.compile(r"([(\[].*[)\]]|-)?")
_NUMBER_OR_FAMILY = re.compile(r"[-+]?[0-9.,][0-9.,\s]*(e[-+]?[0-9]+)?%?|\w+(idae|aceae)", re.IGNORECASE)

IsKey = Callable[[str], object]


class ClassNames(NamedTuple):
    """Tells the parser to recognise data rows by a class name, for a table with one row for each class.

    `is_class` tests whether a cell names a known class. It may be false for most rows, because the table may list many
    other classes.
    """

    is_class: IsKey


class _Parse(NamedTuple):
    """One way to split a file into rows and cells."""

    rows: Rows
    column: int | None  # The index of the column of image or class names, if one was found.
    is_key: IsKey
    has_classes: bool = False


def text_table(name: str, data: bytes, keys: Locator | ClassNames | None, named: Collection[str]) -> Table:
    """Read a CSV, TSV or space-separated file, using the first separator that reveals a column of image names.

    If `keys` is a `ClassNames`, a column of class names is looked for instead.
    """
    is_list = Path(name).suffix.lower() not in SEPARATED_SUFFIXES

    def separated(separator: str) -> Iterator[SheetRow]:
        return (row for row in sheets.text_rows(name, data, separator) if not (is_list and _is_comment(row)))

    readings: list[Rows] = [partial(separated, separator) for separator in sheets.likely_separators(data)]
    if isinstance(keys, ClassNames):
        name_and_value = partial(sheets.list_rows, name, data, partial(str.rsplit, maxsplit=1))
        parse = _parse_with_most_classes([*readings, name_and_value], keys.is_class)
    else:
        lists = sheets.list_readings(name, data) if keys or not readings else ()
        parse = _first_parse_with_images(chain(readings, lists), keys)
    table = _table(name, parse, named, "line {}")
    table.integers_are_ids = is_list and not (any(table.titles) and parse.rows in readings)
    if b'"' in data:
        for row, cell in chain.from_iterable(map(enumerate, table.columns)):
            if "\n" in cell and _LOST_ROW.search(cell):
                place = table.place(row)
                raise UserError(f"{name}, {place}: a cell runs over other rows. Is a quotation mark left open?")
    return table


def workbook_table(name: str, data: bytes, keys: Locator | ClassNames | None, named: Collection[str]) -> Table:
    """Read the workbook's sheet that lists the images (or classes).

    Several sheets may list images only if they have names like train, val and test. They are then concatenated.
    """
    book = sheets.workbook_sheets(name, data)
    readings = [sheet.__iter__ for sheet in book.values()]
    if isinstance(keys, ClassNames):
        return _table(name, _parse_with_most_classes(readings, keys.is_class), named, "row {}")
    parse = _first_parse_with_images(readings, keys)
    tables = {
        title: _table(name, _Parse(sheet.__iter__, at, parse.is_key), named, "row {}")
        for title, sheet in book.items()
        if (at := _image_column(_sample(sheet), parse.is_key)) is not None
    }
    if len(tables) < 2:
        return _table(name, parse, named, "row {}")
    splits = split_names_among(tables)
    if len(splits) < len(tables) or len({tuple(table.titles) for table in tables.values()}) > 1:
        raise UserError(f"{name}: the sheets {some(map(quoted, tables))} each name images. Hide or delete all but one.")
    for title, table in tables.items():
        table.numbers = [f"{title}!{number}" for number in table.numbers]
    return stacked(name, list(tables.values()), sheet=[splits[title] for title in tables])


def _first_parse_with_images(readings: Iterable[Rows], locator: Locator | None) -> _Parse:
    """Return the first of `readings` (alternative ways to parse a file) in which a column names existing images.

    If there is none, return the first that has a column of image-like file names, or else the first that has several
    columns.
    """
    failed: list[tuple[Rows, int | None, bool]] = []
    for rows in readings:
        sample = _sample(rows())
        for test in (locator.as_written, locator.matches) if locator else (is_image_name,):
            if (column := _image_column(sample, cache(test))) is not None:
                return _Parse(rows, column, test)
        failed.append((rows, _image_column(sample, is_image_name), any(len(row.cells) > 1 for row in sample)))
    if not failed:
        return _Parse(partial(iter, ()), None, is_image_name)
    rows, column, _ = max(failed, key=lambda reading: (reading[1] is not None, reading[2]))
    return _Parse(rows, column, is_image_name)


def _parse_with_most_classes(readings: list[Rows], is_class: IsKey) -> _Parse:
    """Of `readings` (alternative ways to parse a file), return the one whose best column names the most classes."""
    best, most = _Parse(readings[0] if readings else partial(iter, ()), None, is_class, has_classes=True), 0
    for rows in readings:
        found = {(at, cell) for row in rows() for at, cell in enumerate(row.cells) if is_class(cell)}
        for column, count in Counter(at for at, _ in sorted(found)).items():
            if count > most:
                best, most = _Parse(rows, column, is_class, has_classes=True), count
    return best


def _sample(rows: Iterable[SheetRow]) -> list[SheetRow]:
    """Return a few hundred rows, evenly spaced through a file whose length is not known in advance."""
    kept, step = [], 1
    for at, row in enumerate(rows):
        if at % step == 0:
            kept.append(row)
            if len(kept) == 2 * sheets.ROWS_SAMPLED:
                kept, step = kept[::2], 2 * step
    return kept


def _image_column(sample: list[SheetRow], names_image: IsKey) -> int | None:
    """Return the column that names the most images, or None if it does so in under about 10% of the sampled rows.

    The threshold is low because most of the listed images may be missing. It is above zero because a single match may
    be a coincidence.
    """
    found = {(at, cell) for row in sample for at, cell in enumerate(row.cells[:1000]) if cell and names_image(cell)}
    if not found:
        return None
    [(column, count)] = Counter(at for at, _ in sorted(found)).most_common(1)
    return column if 10 * count >= len(sample) - min(MAX_TITLE_ROWS, len(sample) // 2) else None


def _table(name: str, parse: _Parse, named: Collection[str], unit: str) -> Table:
    rows, column = parse.rows(), parse.column
    if not (head := list(islice(rows, MAX_TITLE_ROWS + ROWS_COMPARED))):
        raise NoLabels(f"{name} is empty.")
    table = Table(name, [], [], numbers := array("L"), unit)
    # A file may mix lines that begin with a split, such as `test,a.jpg,oak`, with lines such as `b.jpg,elm`.
    has_splits = any(row.cells[0].lower() in SPLIT_NAMES and is_image_name(_cell(row, 1)) for row in head)
    if has_splits and any(is_image_name(row.cells[0]) for row in head):
        rows = (_shifted(row) if is_image_name(row.cells[0]) else row for row in chain(head, rows))
        head, column, table.splits_optional = list(islice(rows, len(head))), 1, True

    def is_data(row: SheetRow) -> bool:
        cell = "" if column is None else _cell(row, column)
        return bool(cell) and (is_image_name(cell) or bool(parse.is_key(cell)))

    first = next((at for at, row in enumerate(head[: MAX_TITLE_ROWS + 2]) if is_data(row)), MAX_TITLE_ROWS + 1)
    header, start = _header(head[:first], head[first:] or head[-1:], parse, named)
    titles, head = header and header.cells, [row for row in head[start:] if not _is_comment(row)]
    # R's `write.table` starts each data row with a row name, so its header is one cell shorter than the data rows.
    is_one_short = header and column and all(row.width == header.width + 1 for row in head)
    template = header or SheetRow(0, [], Counter(row.width for row in head).most_common(1)[0][0] if head else 0)
    if is_one_short and column and title_key(_cell(template, column - 1)) in PATH_TITLES:
        template = _shifted(template)

    def body() -> Iterator[list[str]]:
        below = (row for row in chain(head, rows) if not _is_comment(row) and row.cells != titles)
        # Footers are not removed from a table of classes, because its last rows may be classes that the model lacks.
        for row in below if column is None or parse.has_classes else _without_footer(below, column, is_data, table):
            if 0 < template.width < row.width and len(row.cells) > (len(template.cells) or template.width):
                raise UserError(
                    f"{name}, line {row.number} has more cells than the {'header' if header else 'other lines'}. "
                    "Put a cell that holds the separator in quotation marks."
                )
            numbers.append(row.number)
            yield row.cells

    table.columns = columns_of(name, body(), len(template.cells))
    if not numbers:
        raise NoLabels(f"{name} has a header and no rows.")
    table.titles = template.cells + [""] * (len(table.columns) - len(template.cells))
    return table


def _header(
    above: list[SheetRow], data: list[SheetRow], parse: _Parse, named: Collection[str]
) -> tuple[SheetRow | None, int]:
    """Return the header, if there is one, and the position of the first data row.

    `above` holds the rows that precede the first row with a recognised image or class name. If one of them contains
    column titles from `named`, it is always taken as the header.
    """
    column = parse.column
    hits = [(len(set(map(title_key, row.cells)).intersection(named)), len(row.cells)) for row in above]
    if fits := [at for at, (count, width) in enumerate(hits) if count and width > 1]:
        best = max(fits, key=hits.__getitem__)
    elif column is not None:
        best, start = (_header_above_classes if parse.has_classes else _likeliest_header)(above, data, column)
        if best < 0:
            return None, start
    # The user's query refers to columns as `column1`, `column2` and so on, so the file has no header.
    elif any(re.fullmatch("column[0-9]+", title) for title in named):
        return None, 0
    else:
        best = max(range(len(above)), key=lambda at: len(above[at].cells))
    has_units = best + 1 < len(above) and _gives_units(above[best + 1], column)
    return above[best], best + 2 if has_units else best + 1


def _header_above_classes(above: list[SheetRow], data: list[SheetRow], column: int) -> tuple[int, int]:
    """Find the header of a table with one row for each class. Return its index (or -1) and the first data row's.

    `above` holds the rows before the first known class, and they may be data rows for unknown classes. So only the
    first row that is about as wide as the data is considered as the header.
    """
    width = Counter(len(row.cells) for row in data).most_common(1)[0][0]
    for at, row in enumerate(above):
        if _cell(row, column) and 2 * sum(map(bool, row.cells)) > width:
            later = (other for other in chain(above[at + 1 :], data) if other.cells != row.cells)
            forms = {(i, re.sub("[0-9]+", "0", cell).lower()) for other in later for i, cell in enumerate(other.cells)}
            is_data = any(
                (i, re.sub("[0-9]+", "0", cell).lower()) in forms
                or _NUMBER_OR_FAMILY.fullmatch(cell)
                or (cell.istitle() and re.fullmatch(f"{re.escape(cell)} [a-z-]+", row.cells[column]))  # It is a genus.
                for i, cell in enumerate(row.cells)
                if cell
            )
            return (-1, at) if is_data else (at, at + 1)
    return -1, len(above)


def _likeliest_header(above: list[SheetRow], data: list[SheetRow], column: int) -> tuple[int, int]:
    """Return the header's position in `above`, or -1 if there is none, and the position of the first data row."""
    values = {(at, cell) for row in data for at, cell in enumerate(row.cells)}
    width = Counter(len(row.cells) for row in data).most_common(1)[0][0]

    def count_known_titles(row: SheetRow) -> int:
        has_path = not PATH_TITLES.isdisjoint(map(title_key, row.cells))
        has_label = len(row.cells) > 1 and any(map(mentions_label, row.cells))
        return [has_path, has_label].count(True)

    def is_like_data(row: SheetRow) -> bool:
        """Return whether `row` looks like a data row, even though its image was not found.

        It does if it shares a value with the data rows, or if its image id has the same pattern as theirs.
        """
        shares_value = any((at, cell) in values for at, cell in enumerate(row.cells) if cell and at != column)
        forms = {re.sub("[0-9a-f]+", "0", _cell(own, column)) for own in (row, data[0])}
        is_id = _has_digit(_cell(row, column)) and len(forms) == 1
        return not count_known_titles(row) and bool(shares_value or is_id)

    start = next((at for at, row in enumerate(above) if is_like_data(row)), len(above))
    fits = {at: row for at, row in enumerate(above[:start]) if len(row.cells) >= max(min(width, 2), column + 1)}
    ranks = {
        at: (len(row.cells) >= width, not _gives_units(row), count_known_titles(row), at) for at, row in fits.items()
    }
    return max(fits, key=lambda at: (ranks[at][2] == 2, ranks[at]), default=-1), start


def _gives_units(row: SheetRow, column: int | None = None) -> bool:
    """Whether the row gives units or types, such as `[t] [f]`, as some exports do below the header."""
    return all(map(_BRACKETED.fullmatch, row.cells if column is None else [_cell(row, column)]))


def _shifted(row: SheetRow) -> SheetRow:
    return SheetRow(row.number, ["", *row.cells], row.width + 1)


def _is_comment(row: SheetRow) -> bool:
    return row.cells[0].startswith("# ") and not any(map(is_image_name, row.cells))


def _without_footer(
    rows: Iterable[SheetRow], column: int, is_data: Callable[[SheetRow], bool], table: Table
) -> Iterator[SheetRow]:
    """Yield the rows without a footer such as `Total, 120`.

    The last few rows count as a footer if none of them seems to name an image or shares a value with the data.
    """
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
