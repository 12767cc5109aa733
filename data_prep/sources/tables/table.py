"""`Table`, which holds a label file's cells as strings. Every label file format is parsed into one."""

import marshal
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from longtail.common.errors import UserError
from longtail.common.prefetch import batched
from longtail.common.text import clipped, counted, quoted, some
from longtail.data_prep.sources.catalog import GroupId
from longtail.data_prep.sources.files.places import WORKBOOK_SUFFIXES, read_bytes
from longtail.data_prep.sources.split_names import words_of
from longtail.data_prep.sources.tables.sheets import ROWS_SAMPLED, likely_separators, text_rows, workbook_sheets

MAX_CELLS = 100_000_000
ROWS_PER_CHUNK = 1024
COLUMNS_LISTED = 8
BY_QUERY = "--query can join tables, combine cells or take part of one: see docs/label-files.md."
SEVERAL = "\x1f"  # This separates the values of a cell that held a list.


class NoLabels(UserError):
    """Raised for a file that lists no images or no labels. Such a file is ignored if found inside a source folder."""


class UnclearLabels(UserError):
    """The table names images, but it is unclear which of its columns holds the labels."""


def read_rows(file: Path) -> list[list[str]]:
    """Read the rows of a CSV, a TSV or a workbook's first sheet. Empty rows and trailing empty cells are dropped."""
    if file.suffix.lower() in WORKBOOK_SUFFIXES:
        rows = next(filter(None, workbook_sheets(str(file), read_bytes(file)).values()), [])
    else:
        data = read_bytes(file)
        rows = list(text_rows(str(file), data, [*likely_separators(data), ","][0]))
    return [row.cells for row in rows]


class Found(NamedTuple):
    """The split or group of each row, and the columns that they were read from."""

    values: Sequence[str | None]
    columns: list[int]
    described: str
    ids: Sequence[tuple[GroupId, ...]] = ()  # Each row's group ids, in a form that is comparable across tables.


class Column(Sequence[str]):
    """A column stored in compressed chunks, which takes a tenth of the memory of a list of strings.

    Iterating over it is fast, but indexing is slow.
    """

    def __init__(self, empty_chunks: int) -> None:
        self.chunks, self.size = [zlib.compress(marshal.dumps([""] * ROWS_PER_CHUNK))] * empty_chunks, 0

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[str]:
        return chain.from_iterable(marshal.loads(zlib.decompress(chunk)) for chunk in self.chunks)

    def __getitem__(self, row: Any) -> Any:
        return marshal.loads(zlib.decompress(self.chunks[row // ROWS_PER_CHUNK]))[row % ROWS_PER_CHUNK]


@dataclass
class Table:
    """A label file's cells as text, stored by column. A column is referred to by its position."""

    name: str
    titles: list[str]  # The title is "" for an untitled column.
    columns: list[Sequence[str]]
    numbers: Sequence[object]  # Each row's line or record number in the file, for messages.
    unit: str = "line {}"
    # The columns whose role is fixed by the file format. For COCO, "label" maps to the `category_id` column.
    roles: dict[str, int] = field(default_factory=dict)
    # For each column of class ids, a map from id to class name.
    class_names: dict[int, dict[int, str]] = field(default_factory=dict)
    integers_are_ids: bool = False
    is_nested: bool = False  # If true, a title such as `outer.inner` names a nested field.
    splits_optional: bool = False  # If true, a row may leave its split empty, and is then assigned one automatically.
    notes: list[str] = field(default_factory=list)
    has_boxes: bool = False  # True for a COCO file that --boxes could take.
    categories: "Table | None" = None  # These are a COCO-style file's categories, if they have taxonomic ranks.

    def __len__(self) -> int:
        return len(self.numbers)

    def nothing(self) -> Found:
        """Return a `Found` with None for every row, for a table that has no split column or no group column."""
        return Found([None] * len(self), [], "")

    def place(self, row: int) -> str:
        """Say where a row is in the file, such as `line 17`."""
        return self.unit.format(self.numbers[row])

    def shown(self, column: int) -> str:
        return quoted(self.titles[column]) if self.titles[column] else f"column {column + 1}"

    def described(self, column: int) -> str:
        return f"column {self.shown(column).removeprefix('column ')}"

    def option(self, role: str, column: int) -> str:
        return f"--{role}-{self.described(column)}"

    def words(self, column: int) -> list[str]:
        return words_of(self.titles[column])

    def titled(self, *keys: str, among: Iterable[int] | None = None) -> list[int]:
        """Return the indices of the columns whose title is one of `keys`, ignoring letter case and punctuation."""
        columns = range(len(self.titles)) if among is None else among
        return [column for column in columns if title_key(self.titles[column]) in keys]

    def named_by(self, role: str, name: str, option: str = "") -> int:
        """Return the column that an option such as --label-column names, by its title or its number."""
        found = [at for at, title in enumerate(self.titles) if title == name]
        found = found or (self.titled(title_key(name)) if title_key(name) else [])
        if not found and name.isdecimal() and 0 < int(name) <= len(self.titles):
            found = [int(name) - 1]
        if len(found) != 1:
            problem = "no column" if not found else "several columns, which count from 1, called"
            option = option or f"--{role}-column"
            raise NoLabels(f"{self.name} has {problem} {quoted(name)} for {option}. It has:{self.listed()}")
        return found[0]

    def listed(self, columns: Iterable[int] | None = None) -> str:
        """Describe columns for a message: a line for each, with its number of distinct values and two examples."""
        columns = list(range(len(self.titles)) if columns is None else columns)
        lines = []
        for at in columns[:COLUMNS_LISTED]:
            values = dict.fromkeys(filter(None, self.columns[at]))
            examples = some(quoted(clipped(value, 40)) for value in islice(values, 2))
            line = f"{self.shown(at)}: {counted(len(values), 'value')}"
            lines.append(f"{line}, such as {examples}" if examples else line)
        if others := columns[COLUMNS_LISTED:]:
            lines.append(f"also {some(map(self.shown, others))}")
        return "".join(f"\n  {line}" for line in lines) + "\n"

    def ambiguity(self, role: str, columns: Iterable[int]) -> UnclearLabels:
        return UnclearLabels(
            f"{self.name}: these columns could each be the {role}:{self.listed(columns)}"
            f"Choose one with --{role}-column, by its title or number. {BY_QUERY}"
        )

    def sample(self, column: int) -> list[str]:
        """Return a few hundred of the column's cells, evenly spaced through the file."""
        return list(islice(self.columns[column], 0, None, max(1, len(self) // ROWS_SAMPLED)))

    def few_values(self, column: int, most: int) -> set[str]:
        """Return the column's distinct values, or an empty set if there are more than `most`."""
        values = set(self.columns[column]) if len(set(self.sample(column))) <= most else set()
        return values if len(values) <= most else set()

    def example(self, column: int) -> str:
        return next(filter(None, self.columns[column]), "")

    def divides(self, finer: int, coarser: int) -> bool:
        """Whether each value of the `finer` column appears with only one value of the `coarser` column."""
        pairs = {pair for pair in zip(self.columns[finer], self.columns[coarser], strict=True) if all(pair)}
        return max(Counter(value for value, _ in pairs).values(), default=0) == 1


def title_key(title: str) -> str:
    """Return a key for comparing titles, under which `File Name`, `file_name` and `filename` are equal."""
    return "".join(character for character in title.casefold() if character.isalnum())


def check_cells(name: str, cells: int) -> None:
    if cells > MAX_CELLS:
        raise UserError(f"{name} is over the limit of {MAX_CELLS:,} cells. Keep only the columns that are needed.")


def columns_of(name: str, rows: Iterable[Sequence[str]], width: int = 0) -> list[Sequence[str]]:
    """Transpose rows into at least `width` columns. Short rows are padded with empty cells."""
    columns: list[Column] = []
    size = 0
    for batch in batched(rows, ROWS_PER_CHUNK):
        width = max(width, *map(len, batch))
        columns += [Column(size // ROWS_PER_CHUNK) for _ in range(width - len(columns))]
        check_cells(name, (size := size + len(batch)) * width)
        for column, (_, *cells) in zip(columns, zip_longest(columns, *batch, fillvalue=""), strict=True):
            column.chunks.append(zlib.compress(marshal.dumps(cells), 1))
            column.size = size
    return list(columns)


def stacked(name: str, tables: Sequence[Table], **constants: Sequence[str]) -> Table:
    """Concatenate the rows of several tables, matching their columns by title.

    Each keyword argument adds a column of that name. Its value is a list with one string for each table, which fills
    all the rows from that table.
    """
    keys = [[(title, table.titles[:at].count(title)) for at, title in enumerate(table.titles)] for table in tables]
    every = list(dict.fromkeys(chain(*keys)))

    def rows(at: int) -> Iterable[Sequence[str]]:
        own, size = dict(zip(keys[at], tables[at].columns, strict=True)), len(tables[at])
        added = [[values[at]] * size for values in constants.values()]
        return zip(*(own.get(key) or [""] * size for key in every), *added, strict=True)

    columns = columns_of(name, chain.from_iterable(map(rows, range(len(tables)))))
    titles, numbers = [title for title, _ in every], [number for table in tables for number in table.numbers]
    return replace(tables[0], name=name, titles=[*titles, *constants], columns=columns, numbers=numbers)
