"""Finds the columns that say where and when a record or a photo was made, and parses their cells."""

import calendar
import math
import re
from collections.abc import Callable, Iterable
from datetime import date
from functools import cache, lru_cache, partial
from itertools import repeat
from operator import indexOf
from typing import NamedTuple

import numpy as np

from longtail.common.errors import UserError
from longtail.common.text import quoted
from longtail.data_prep.images.circumstances import (
    MISSING,
    UNKNOWN_CIRCUMSTANCES,
    Circumstances,
    cells_of,
    site_key,
    week_of,
)
from longtail.data_prep.sources.catalog import NONE
from longtail.data_prep.sources.missing_values import means_no_label
from longtail.data_prep.sources.tables.group_columns import group_values
from longtail.data_prep.sources.tables.table import Table, title_key

# These are the titles of GBIF, iNaturalist, eBird and camera-trap tools. An earlier one is preferred.
_DATE_TITLES = (
    *("eventdate", "observedon", "observationdate", "datetimeoriginal", "datecaptured", "datetaken"),
    *("date", "datetime", "timestamp", "timeobservedat"),
)
_LATITUDE_TITLES = ("decimallatitude", "latitude", "lat", "gpslatitude")
_LONGITUDE_TITLES = ("decimallongitude", "longitude", "lon", "lng", "long", "gpslongitude")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_YEAR_FIRST = re.compile(r"(\d{4})[-/:.](\d\d?)(?:[-/:.](\d\d?))?(?![\d-])|(\d{4})(\d\d)(\d\d)(?!\d)")
_YEAR_LAST = re.compile(r"(\d\d?)([-/.]) ?(\d\d?)[-/.] ?(\d{4}|\d\d)(?!\d)")
_NAMED_MONTH = re.compile(
    r"(?:(\d\d?)\w*[-. /]+)?([a-z]{3})[a-z]*[-. /]+(?:(\d\d?)\w*[-., /]+)?(\d{4}|\d\d)(?!\d)", re.I
)
_LONGEST_PERIOD_DAYS = 62  # A record that is dated to a longer period tells nothing about the season.
_SEXAGESIMAL = re.compile(r"([NSEW]?)\s*([-+]?)((?:\d+(?:\.\d+)?(?:[\s°º'′’\"″”:]|deg)*){1,3}?)([NSEW]?)", re.I)


class ContextTitles(NamedTuple):
    """The titles or numbers of the columns. None means a column with a usual title, or no column for the site."""

    latitude: str | None = None
    longitude: str | None = None
    date: str | None = None
    site: str | None = None

    def known(self) -> list[str]:
        """Return every title that such a column may have. They tell a table's header from its rows."""
        return [*filter(None, self), *_LATITUDE_TITLES, *_LONGITUDE_TITLES, *_DATE_TITLES]


class ContextColumns(NamedTuple):
    """The positions of the columns in a table. None means that the table has no such column."""

    latitude: int | None
    longitude: int | None
    date: int | None
    site: int | None

    @classmethod
    def named(cls, table: Table, titles: ContextTitles) -> "ContextColumns":
        """Find the columns that the user named, and look for the others under their usual titles."""
        usual, options = cls.like(table, ContextTitles()), ("--place-columns",) * 2 + ("--date-column", "--site-column")
        found = (
            own if title is None else None if title == NONE else table.named_by("", title, option)
            for title, own, option in zip(titles, usual, options, strict=True)
        )
        return cls(*found)

    @classmethod
    def like(cls, table: Table, titles: ContextTitles) -> "ContextColumns":
        """Find the columns that have these `titles`, or else the usual ones."""

        def first(title: str | None, usual: tuple[str, ...]) -> int | None:
            return next((at for key in (title_key(title or ""), *usual) if key for at in table.titled(key)), None)

        latitude, longitude, *others = map(first, titles, (_LATITUDE_TITLES, _LONGITUDE_TITLES, _DATE_TITLES, ()))
        return cls(None, None, *others) if None in (latitude, longitude) else cls(latitude, longitude, *others)

    def titles(self, table: Table) -> ContextTitles:
        return ContextTitles(*(None if at is None else table.titles[at] for at in self))

    def described(self, table: Table) -> dict[str, str]:
        """Say which columns give the place, the date and the site, leaving out those that the table lacks."""
        columns = {"place": (self.latitude, self.longitude), "date": (self.date,), "site": (self.site,)}
        shown = {kind: [table.shown(at) for at in own if at is not None] for kind, own in columns.items()}
        return {kind: " and ".join(own) for kind, own in shown.items() if own}

    def read(self, table: Table) -> np.ndarray:
        """Return the `Circumstances` of each row, as rows × 3."""
        values = np.full((len(table), 3), MISSING)
        if self.latitude is not None and self.longitude is not None:
            latitudes = _parsed(table, self.latitude, partial(_degrees, limit=90, signs="NS"))
            values[:, 0] = cells_of(latitudes, _parsed(table, self.longitude, partial(_degrees, limit=360, signs="EW")))
        if self.date is not None:
            week = partial(_week, is_day_first=cache(partial(_is_day_first, table, self.date)))
            values[:, 1] = _parsed(table, self.date, lru_cache(1 << 16)(week))
        if self.site is not None:
            key = cache(lambda name: site_key(name) if name else MISSING)
            values[:, 2] = np.fromiter(map(key, group_values(table.columns[self.site])), np.int64, len(table))
        return values


def circumstances_in(table: Table, titles: ContextTitles | None) -> Iterable[Circumstances]:
    """Return the circumstances of each row in a table of images. `titles` are the context's, if any."""
    if titles is None:
        return repeat(UNKNOWN_CIRCUMSTANCES)
    return list(map(Circumstances._make, ContextColumns.like(table, titles).read(table).tolist()))


def _parsed(table: Table, column: int, parse: Callable[[str], float]) -> np.ndarray:
    """Parse every cell. `parse` raises ValueError with the rest of the sentence that refuses a cell."""

    def value(cell: str) -> float:
        try:
            return parse(cell)
        except ValueError as error:
            place = table.place(indexOf(table.columns[column], cell))
            raise UserError(f"{table.name}, {place}: {quoted(cell)} in {table.described(column)} {error}") from None

    return np.fromiter(map(value, table.columns[column]), np.float64, len(table))


def _degrees(cell: str, limit: int, signs: str) -> float:
    """Parse `-33.86`, `-33,86`, `33.86 S` or `33°51'36"S`. `signs` has the letters of the two hemispheres."""
    try:
        degrees = float(cell)
    except ValueError:
        if means_no_label(cell):
            return math.nan
        match = _SEXAGESIMAL.fullmatch(cell.replace(",", ".").replace("\u2212", "-")) if len(cell) < 40 else None
        if not match or (letter := (match[1] + match[4]).upper()) not in ("", *signs):
            raise ValueError("is no coordinate. Write it in degrees, such as -33.86.") from None
        size = sum(float(part) / 60**at for at, part in enumerate(re.findall(r"[\d.]+", match[3])))
        degrees = -size if match[2] == "-" or letter == signs[1] else size
    if abs(degrees) > limit:
        raise ValueError(f"is beyond {limit}°. Give the latitude and then the longitude, both in degrees.")
    return degrees


def _week(cell: str, is_day_first: Callable[[], bool]) -> int:
    """Return the week of a date. Of a period such as GBIF's `2019-05-01/2019-05-09`, take the middle."""
    if means_no_label(cell) or re.fullmatch(r"\d{4}(/\d{4})?", cell):
        return MISSING
    first, *last = (_day(part, is_day_first) for part in re.split(r"/(?=\d{4}-\d\d)", cell, maxsplit=1))
    length = last[0] - first if last else first - first
    return week_of(first + length / 2) if length.days <= _LONGEST_PERIOD_DAYS else MISSING


def _day(text: str, is_day_first: Callable[[], bool]) -> date:
    """Parse the date that `text` begins with. A month without a day stands for its middle."""
    year = month = day = None
    if match := _YEAR_FIRST.match(text):
        year, month, day = match.groups()[:3] if match[1] else match.groups()[3:]
    elif match := _YEAR_LAST.match(text):
        first, separator, second, year = match.groups()
        day, month = (first, second) if separator == "." or is_day_first() else (second, first)
    elif (match := _NAMED_MONTH.search(text)) and match[2].lower() in _MONTHS:
        year, month, day = match[4], _MONTHS.index(match[2].lower()) + 1, match[1] or match[3]
    if year and month and 1 <= int(month) <= 12:
        number = int(year) if int(year) > 99 else 2000 + int(year)
        if 1 <= int(day or 15) <= calendar.monthrange(number, int(month))[1]:
            return date(number, int(month), int(day or 15))
    raise ValueError("is no date. Write it like 2024-05-31.")


def _is_day_first(table: Table, column: int) -> bool:
    """Tell the order of day and month in a column of dates such as `05/06/2024`, from a day above 12."""
    matches = filter(None, map(_YEAR_LAST.match, table.columns[column]))
    orders = {int(match[1]) > 12 for match in matches if max(int(match[1]), int(match[3])) > 12}
    if len(orders) != 1:
        raise ValueError("may have the day or the month first. Write the dates like 2024-05-31.")
    return orders.pop()
