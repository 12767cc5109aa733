"""Places and dates, as people and programs write them."""

from datetime import date

import numpy as np
import pytest
from PIL import ExifTags, Image

from longtail.common.errors import UserError
from longtail.data_prep.images.circumstances import MISSING, Circumstances, cell_centres, cells_of, week_of, with_exif
from longtail.data_prep.sources.records import read_records
from longtail.data_prep.sources.tables.context_columns import ContextTitles, circumstances_in
from longtail.data_prep.sources.tables.table import Table
from tests.samples import encoded, exif_of

SYDNEY = int(cells_of(np.array(-33.86), np.array(151.21)))


def read(**columns):
    rows = range(2, 2 + len(next(iter(columns.values()))))
    return circumstances_in(Table("t.csv", list(columns), list(columns.values()), rows), ContextTitles())


@pytest.mark.parametrize(
    "cell",
    [
        *("2024-05-31", "2024-05-31T23:10:00+02:00", "2024/5/31", "2024:05:31 10:00:00", "20240531", "31.05.2024"),
        *("31/05/2024", "5/31/24 9:15", "31 May 2024", "31-May-24", "Friday, May 31st, 2024", "2024-05-21/2024-06-10"),
    ],
)
def test_a_date(cell):
    assert read(eventDate=[cell])[0].week == week_of(date(2024, 5, 31)) == 21


def test_dates_that_say_little_or_are_ambiguous():
    cells = ["", "NA", "2024", "2024-01-01/2024-12-31", "2024-07", "2024-12-31", "2025-01-01"]
    assert [own.week for own in read(date=cells)] == [MISSING] * 4 + [27, 51, 0]
    assert [read(date=["02/07/2024", other])[0].week for other in ("13/01/2024", "01/13/2024")] == [26, 5]
    with pytest.raises(UserError, match="line 2: '02/07/2024' in column 'date' may have the day or the month first"):
        read(date=["02/07/2024"])
    for cell in ("spring", "2023-02-29", "45443"):
        with pytest.raises(UserError, match=f"line 3: '{cell}' in column 'date' is no date"):
            read(date=["2024-01-01", cell])


def test_coordinates():
    latitudes = ["-33.86", "-33,86", "33.86 S", "S 33° 51.6'", "33°51'36\"S", "\u221233.86"]
    assert {own.cell for own in read(lat=latitudes, lon=["151.21", "151°12'36\"E", "-208.79"] * 2)} == {SYDNEY}
    assert {own.cell for own in read(lat=["0", "", "NA", "1"], lon=["0.0", "", "5", ""])} == {MISSING}
    east, west, pole = read(lat=["1", "1", "90"], lon=["180", "-180", "0"])
    assert east == west
    assert cell_centres(np.array([pole.cell]))[0, 2] == pytest.approx(1, abs=1e-5)
    for cell, problem in [("151.21", "is beyond 90°"), ("33 E", "is no coordinate"), ("north", "is no coordinate")]:
        with pytest.raises(UserError, match=problem):
            read(lat=[cell], lon=["1"])


def test_exif_fills_in_what_a_table_lacks():
    exif, image = exif_of(-33.86, 151.21, "2024:05:31"), Image.new("RGB", (8, 8))
    assert with_exif(Circumstances(), encoded(image, exif=exif)) == (SYDNEY, 21, MISSING)
    assert with_exif(Circumstances(week=3, site=7), encoded(image, exif=exif)) == (SYDNEY, 3, 7)
    exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSStatus] = "V"
    assert with_exif(Circumstances(), encoded(image, exif=exif)).cell == MISSING
    assert with_exif(Circumstances(), encoded(image)) == Circumstances()


def test_a_download_from_gbif(tmp_path):
    rows = [
        "gbifID|class|genus|species|scientificName|occurrenceStatus|decimalLatitude|decimalLongitude|eventDate|locality",
        '1|Aves|Tyto|Tyto alba|Tyto alba (Scopoli, 1769)|PRESENT|-33.86|151.21|2024-05-31|"The Rocks',
        "2|Aves|Tyto|Tyto alba|Tyto alba guttata|PRESENT|||2024-01-01|",
        "3|Aves|Pica|Pica pica|Pica pica|ABSENT|-33.86|151.21|2024-05-31|",
        "4|Aves|Pica||Pica|PRESENT|-33.86|151.21|2024-05-31|",
    ]
    (file := tmp_path / "0012345.csv").write_text("\n".join(rows).replace("|", "\t"))
    records = read_records(file, ContextTitles(), None, print)
    assert (records.classes, records.circumstances.tolist()) == (["Tyto alba"], [[SYDNEY, 21, -1], [-1, 0, -1]])
    assert read_records(file, ContextTitles("none", "none"), None, print).circumstances[:, 0].tolist() == [-1, -1]
    with pytest.raises(UserError, match="no column 'camera' for --site-column"):
        read_records(file, ContextTitles(site="camera"), None, print)
