"""Where and when a photo was taken, as coarsely as a context uses it. Exact coordinates go no further than here."""

import calendar
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, date, datetime
from typing import NamedTuple

import numpy as np
import xxhash
from PIL import ExifTags, Image

from longtail.data_prep.images.decode import open_image
from longtail.data_prep.images.metadata import shot_of

MISSING = -1
CELLS_PER_DEGREE = 5  # A cell is 0.2° wide, since rare species get poached where their places are known exactly.
WEEKS = 52
_ROWS, _COLUMNS = 180 * CELLS_PER_DEGREE, 360 * CELLS_PER_DEGREE


class Circumstances(NamedTuple):
    cell: int = MISSING  # from `cells_of`
    week: int = MISSING  # from `week_of`
    site: int = MISSING  # from `site_key`

    @classmethod
    def first_known(cls, several: Iterable["Circumstances"]) -> "Circumstances":
        """Take the place, the week and the site each from the first of `several` that has it."""
        return cls(*(next((value for value in own if value != MISSING), MISSING) for own in zip(*several, strict=True)))


UNKNOWN_CIRCUMSTANCES = Circumstances()


def cells_of(latitudes: np.ndarray, longitudes: np.ndarray) -> np.ndarray:
    """Return the number of each point's cell. NaN gives MISSING, and so does 0, 0, which devices write for no fix."""
    is_known = np.isfinite(latitudes + longitudes) & ((latitudes != 0) | (longitudes != 0))
    # The small addition keeps a coordinate such as 36.4 from being rounded into the cell below.
    rows = np.floor((latitudes + 90) * CELLS_PER_DEGREE + 1e-9).clip(0, _ROWS - 1)
    columns = np.floor((longitudes + 180) * CELLS_PER_DEGREE + 1e-9) % _COLUMNS
    return np.where(is_known, rows * _COLUMNS + columns, MISSING).astype(np.int64)


def cell_centres(cells: np.ndarray) -> np.ndarray:
    """Return the cells' centres as points on the unit sphere, on which the date line and the poles are not edges."""
    rows, columns = np.divmod(cells, _COLUMNS)
    north, east = np.radians((rows + 0.5) / CELLS_PER_DEGREE - 90), np.radians((columns + 0.5) / CELLS_PER_DEGREE - 180)
    return np.column_stack([np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)])


def week_of(day: date) -> int:
    """Return the 52nd part of its year that a day falls in, from 0."""
    return WEEKS * (day.timetuple().tm_yday - 1) // (365 + calendar.isleap(day.year))


def week_centres(weeks: np.ndarray) -> np.ndarray:
    """Return the weeks as points on the unit circle, on which December is next to January."""
    return np.column_stack([np.cos(2 * np.pi * weeks / WEEKS), np.sin(2 * np.pi * weeks / WEEKS)])


def site_key(name: str) -> int:
    """Return a hash of a site's name, so that a context need not hold the name."""
    return xxhash.xxh3_64_intdigest(name.encode(errors="backslashreplace")) >> 1


def with_exif(known: Circumstances, photo: Image.Image | bytes) -> Circumstances:
    """Fill in a missing place or week from the EXIF data of a photo that can be read."""
    if MISSING not in (known.cell, known.week):
        return known
    return Circumstances.first_known([known, _in_exif(open_image(photo) if isinstance(photo, bytes) else photo)])


def _in_exif(image: Image.Image) -> Circumstances:
    shot, cell = shot_of(image), MISSING
    with suppress(Exception):  # Missing or damaged EXIF data raises many kinds of error, and means no place.
        gps, tags = image.getexif().get_ifd(ExifTags.IFD.GPSInfo), ExifTags.GPS
        latitude = _degrees(gps[tags.GPSLatitude]) * {"N": 1, "S": -1}[gps[tags.GPSLatitudeRef][0].upper()]
        longitude = _degrees(gps[tags.GPSLongitude]) * {"E": 1, "W": -1}[gps[tags.GPSLongitudeRef][0].upper()]
        if abs(latitude) <= 90 and abs(longitude) <= 180 and gps.get(tags.GPSStatus) != "V":  # V means void.
            cell = int(cells_of(np.array(latitude), np.array(longitude)))
    return Circumstances(cell, week_of(datetime.fromtimestamp(shot.second, UTC)) if shot else MISSING)


def _degrees(parts: Iterable[float]) -> float:
    return sum(float(part) / 60**at for at, part in enumerate(parts))
