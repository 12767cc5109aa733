"""What a --query must not lose or get wrong, and data frames as sources."""

import unicodedata
from pathlib import Path

import pytest

from longtail.common.errors import UserError
from longtail.data_prep.sources.query import table_of_frame
from tests.data_prep.readings import Reading, write

ROWS = [
    {
        "file": f"scans/{n}.png",
        "id": n,
        "dx": ["cyst", "clear"][n % 2],
        "patient_id": f"p{n // 3}",
        "split": "test" if n >= 18 else "train",
        "votes": 10 * n,
        "quality": "bad" if n % 5 == 0 else "NA",
    }
    for n in range(24)
]
KEPT = [row for row in ROWS if row["quality"] != "bad"]
FILTER = "SELECT file AS path, dx AS label FROM t WHERE quality != 'bad'"


def save(name, *titles, rows=ROWS):
    lines = [titles, *([str(row[title]) for title in titles] for row in rows)]
    write({name: "\n".join(map(",".join, lines))})
    return name


@pytest.fixture(autouse=True)
def scans(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write([row["file"] for row in ROWS])
    save("t.csv", *ROWS[0])


def refused(*sources, **options):
    with pytest.raises(UserError) as error:
        Reading(*sources, **options)
    return str(error.value)


def column(title, rows=KEPT):
    return {row["file"]: row[title] for row in rows}


@pytest.mark.parametrize(
    "query",
    [
        FILTER,
        "FROM t AS x SELECT DISTINCT x.file AS path, dx AS label WHERE quality != 'bad' ORDER BY id;",
        "SELECT 'scans/' || id || '.png' AS path, dx AS label FROM t WHERE quality != 'bad'",
        "WITH ok AS (SELECT file, dx FROM t WHERE quality != 'bad') SELECT file AS path, dx AS label FROM ok",
        "SELECT id || '.png' AS path, mode(dx) AS label FROM t WHERE quality != 'bad' GROUP BY id",
        f"{FILTER} AND dx = 'cyst' UNION {FILTER} AND dx = 'clear'",
        f"CREATE VIEW ok AS {FILTER}; FROM ok",
    ],
)
def test_a_query_keeps_the_groups_and_splits_that_it_does_not_select(query):
    reading = Reading("t.csv", query=query)
    assert (reading.labels, reading.groups, reading.splits) == (column("dx"), column("patient_id"), column("split"))
    assert {group.kind for entry in reading.catalog.entries for group in entry.ids} == {"patient"}


@pytest.mark.parametrize("rows", ["all_rows", "(FROM train UNION ALL FROM test)"])
def test_a_query_keeps_the_splits_that_the_files_names_give(rows):
    sources = [
        save(f"{split}.csv", "file", "dx", "quality", rows=[row for row in ROWS if row["split"] == split])
        for split in ("train", "test")
    ]
    query = FILTER.replace("FROM t", f"FROM {rows}")
    assert Reading(*sources, query=query).splits == column("split")
    assert set(Reading(*sources, query=query, split_column="none").splits.values()) == {None}
    assert set(Reading(*sources, query=FILTER.replace("FROM t", "FROM train")).splits.values()) == {None}


def test_groups_come_from_a_joined_table_or_the_query_is_refused():
    sources = save("t.csv", "file", "votes", "dx", "quality"), save("u.csv", "votes", "patient_id")
    query = FILTER.replace("FROM t", "FROM t JOIN u USING (votes)")
    assert Reading(*sources, query=query).groups == column("patient_id")
    assert "Select 'patient_id' too" in refused(*sources, query=f"FROM ({query})")
    assert set(Reading(*sources, query=f"FROM ({query})", group_column="none").groups.values()) == {None}


def test_a_query_over_a_folder_keeps_what_the_table_inside_it_says():
    write({"d/meta.csv": Path("t.csv").read_text()} | {f"d/{row['file']}": "" for row in ROWS})
    reading = Reading(
        "d", query="SELECT path, 'x' || length(path) % 2 || path[-5] AS label FROM d", split_column="none"
    )
    assert reading.groups == column("patient_id", ROWS)
    assert Reading("d", query="SELECT path, parse_filename(path, true)::INT % 2 AS label FROM d").splits == column(
        "split", ROWS
    )


def test_the_query_and_the_options_still_decide():
    chosen = Reading("t.csv", query=FILTER.replace(" FROM", ", id AS group, NULL AS split FROM"))
    assert chosen.groups == {row["file"]: str(row["id"]) for row in KEPT} and set(chosen.splits.values()) == {None}
    assert Reading("t.csv", query=FILTER, group_column="id").groups == chosen.groups
    assert set(Reading("t.csv", query=f"{FILTER} AND split = 'train'").splits.values()) == {None}
    as_label = Reading("t.csv", query="SELECT file AS path, patient_id AS label FROM t", split_column="none")
    assert set(as_label.groups.values()) == {None}


def test_titles_that_differ_only_in_case():
    write({"t.csv": "file,l,L\nscans/0.png,a,x\nscans/1.png,b,y"})
    assert Reading("t.csv", query='SELECT file AS path, "L" AS label FROM t').classes == ["x", "y"]
    assert "column2 and column3" in refused("t.csv", query='SELECT file AS path, l || "L" AS label FROM t')
    assert Reading("t.csv", query="SELECT file AS path, column2 || column3 AS label FROM t").classes == ["ax", "by"]


@pytest.mark.parametrize("written", ["Übersicht", "übersicht", '"ÜBERSICHT"'])
@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_a_table_is_found_in_any_letter_case(written, form):
    name = save(unicodedata.normalize(form, "Übersicht.csv"), *ROWS[0])
    assert Reading(name, query=FILTER.replace("FROM t", f"FROM {written}")).groups == column("patient_id")


def test_a_query_cannot_make_up_a_path_outside_the_sources():
    write({"d/0.png": "", "d/t.csv": "file,dx\n0.png,a\n../scans/1.png,b"})
    assert list(Reading("d/t.csv", query="SELECT file AS path, dx AS label FROM t").labels.values()) == ["a", "b"]
    for path in ("../scans/2.png", Path("scans/2.png").absolute()):
        assert "is outside d" in refused("d/t.csv", query=f"SELECT '{path}' AS path, dx AS label FROM t LIMIT 1")


def test_na_is_null_unless_the_query_looks_for_it():
    lines = ["scans/0.png,Rosa,NA,NA", "scans/1.png,Rosa,alba,NA", "scans/2.png,Iris,lutea,NA", "scans/3.png,Iris,?,EU"]
    write({"t.csv": "\n".join(["file,genus,species,region", *lines])})
    query = "SELECT file AS path, genus || ' ' || species AS label FROM t WHERE species IS NOT NULL"
    for more in ("", " AND region = 'NA'", " AND region != 'EU'"):
        assert Reading("t.csv", query=query + more).classes == ["Iris lutea", "Rosa alba"]
    renamed = "SELECT file AS path, CASE region WHEN 'NA' THEN 'America' ELSE region END AS label FROM t"
    assert Reading("t.csv", query=renamed).classes == ["America", "EU"]


@pytest.mark.parametrize("join", ["count(*) FROM t a, t b", "* FROM t a JOIN t b USING (dx)"])
def test_a_join_that_matches_everything_is_refused(join, monkeypatch):
    monkeypatch.setattr("longtail.data_prep.sources.query.MAX_ROWS_OF_SMALL_QUERY", 0)
    monkeypatch.setattr("longtail.data_prep.sources.query.MAX_CROSS_JOIN_ROWS", 1000)
    write({"t.csv": "file,dx\n" + "".join(f"{n}.png,a\n" for n in range(100))})
    assert "Give each JOIN a condition" in refused("t.csv", query=f"SELECT {join}")


@pytest.mark.parametrize("sample", ["USING SAMPLE 12", "USING SAMPLE 50% (bernoulli)", "WHERE random() < 0.5"])
def test_a_sample_is_the_same_every_time(sample):
    query = f"SELECT file AS path, dx AS label FROM t {sample}"
    first, *others = (list(Reading("t.csv", query=query, split_column="none").labels) for _ in range(3))
    assert 0 < len(first) < len(ROWS) and others == [first, first]


@pytest.mark.parametrize(
    ("clause", "ids"),
    [
        ("WHERE votes::INT >= (SELECT max({votes})::INT - 10 FROM t)", [22, 23]),
        ("WHERE {votes} > '215'", [22, 23]),
        ("ORDER BY {votes} DESC LIMIT 2", [22, 23]),
        ("QUALIFY row_number() OVER (PARTITION BY dx ORDER BY {votes} DESC) = 1", [22, 23]),
    ],
)
def test_numbers_are_not_ordered_as_text(clause, ids):
    query = f"SELECT file AS path, dx AS label FROM t {clause}"
    assert '"votes"::DOUBLE' in refused("t.csv", query=query.format(votes="votes"))
    assert set(Reading("t.csv", query=query.format(votes="votes::DOUBLE")).labels) == {ROWS[n]["file"] for n in ids}


def test_a_data_frame_is_read_cell_by_cell():
    import pandas

    labels = [7, 8.0] * 2500 + ["007", None, "unknown"]
    frame = pandas.DataFrame({"label": pandas.Series(labels, dtype=object), "month": pandas.Period("2026-05")})
    frame["code"] = pandas.array([2**60 + 1, None, *range(5001)], dtype="Int64")
    table = table_of_frame("frame", frame)
    assert table.titles == ["label", "month", "code"]
    assert list(table.columns[0]) == ["7", "8"] * 2500 + ["007", "", "unknown"]
    assert (table.columns[1][0], table.columns[2][0], table.columns[2][1]) == ("2026-05", str(2**60 + 1), "")
