import json
import random
from collections import defaultdict

import openpyxl
import pytest

from longtail.common.errors import UserError
from longtail.data_prep.sources.tables.taxonomy import read_taxonomy_table

TITLES = ["name", "genus", "family", "kingdom"]
ROWS = [
    ["Sorex araneus", "Sorex", "Soricidae", "Animalia"],
    ["Morus bassanus", "Morus", "Sulidae", "Animalia"],
    ["Morus capensis", "Morus", "Sulidae", "Animalia"],
    ["Morus alba", "Morus", "Moraceae", "Plantae"],
    ["Ficus carica", "Ficus", "Moraceae", "Plantae"],
    ["Tyto alba", "Tyto", "Tytonidae", "Animalia"],
]
CLASSES = [row[0] for row in ROWS[1:]]
RANKS = [
    (["Morus (Animalia)", "Morus (Plantae)", "Ficus", "Tyto"], [0, 0, 1, 2, 3]),
    (["Sulidae", "Moraceae", "Tytonidae"], [0, 0, 1, 1, 2]),
    (["Animalia", "Plantae"], [0, 0, 1, 1, 0]),
]
RECORDS = [dict(zip(TITLES, row, strict=True)) for row in ROWS]


def text(rows, separator=","):
    return "\n".join(separator.join(row) for row in rows)


@pytest.fixture
def read(tmp_path):
    def read(content, classes=CLASSES, name="ranks.csv"):
        (tmp_path / name).write_text(content)
        return read_taxonomy_table(tmp_path / name, classes)

    return read


def grouping(table):
    classes = list(table.lineages.by_class)
    return table.lineages.taxonomy(classes).grouping_ranks(len(classes))


def ranks_of(table):
    return [(rank.names, rank.parents) for rank in grouping(table)]


@pytest.mark.parametrize(
    "content",
    [
        text([TITLES, *ROWS]),
        text([["Checklist of 2026"], [], TITLES, *ROWS], ";"),
        text([["Art", "Gattung", "Familie", "Reich"], *ROWS], "\t"),
        text([row[::-1] for row in [TITLES, *ROWS]]),
        json.dumps(RECORDS),
        json.dumps({"images": [], "annotations": [], "categories": RECORDS}),
        json.dumps({record["name"]: {title: record[title] for title in TITLES[1:]} for record in RECORDS}),
    ],
)
def test_a_taxon_is_known_by_its_ancestors_in_every_form_of_table(read, content):
    assert ranks_of(read(content)) == RANKS


def test_a_workbook(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["About this list"])
    sheet = book.create_sheet()
    for row in [TITLES, *ROWS]:
        sheet.append(row)
    book.save(tmp_path / "ranks.xlsx")
    assert ranks_of(read_taxonomy_table(tmp_path / "ranks.xlsx", CLASSES)) == RANKS


@pytest.mark.parametrize("others", [1, 3000])
def test_a_first_row_of_another_class_is_not_the_header(read, others):
    rows = [[f"Sorex n{n}", *ROWS[0][1:]] for n in range(others)] + ROWS[1:]
    table = read(text(rows))
    assert [rank.title for rank in grouping(table)] == ["column 2", "column 3", "column 4"]
    assert ranks_of(table) == RANKS


@pytest.mark.parametrize(
    ("title", "cells"),
    [
        ("species", [row[0].split()[1] for row in ROWS]),
        ("part", [row[0].split()[1] for row in ROWS]),
        ("status", ["LC"] * 5 + ["VU"]),
        ("review", ["ACCEPTED"] * 5 + ["DOUBTFUL"]),
        ("region", ["north", "north", "south", "south", "north", "south"]),
        ("familyKey", ["1", "2", "2", "3", "3", "4"]),
    ],
)
def test_a_column_that_is_no_rank_is_named_and_not_used(read, title, cells):
    table = read(text([*row, cell] for row, cell in zip([TITLES, *ROWS], [title, *cells], strict=True)))
    assert ranks_of(table) == RANKS
    assert f"Not used: {title} (" in table.reading


@pytest.mark.parametrize("mark", ["", "NA", "#N/A", "?", "incertae sedis"])
def test_a_missing_value_is_no_taxon_and_splits_none(read, mark):
    table = read(f"name,genus,family\na,X,F\nb,X,{mark}\nc,Y,{mark}\nd,Z,F", list("abcd"))
    assert ranks_of(table) == [(["X", "Y", "Z"], [0, 0, 1, 2]), (["F", "b", "c"], [0, 1, 2, 0])]


def test_two_columns_that_cross_are_refused(read):
    with pytest.raises(UserError, match="'kind' and 'colour' cut across each other"):
        read("name,kind,colour\na,pear,red\nb,pear,green\nc,plum,red\nd,plum,green", list("abcd"))


@pytest.mark.parametrize("spelling", ["Morus_bassanus", "Morus basanus", "Morus bassanus (Linnaeus 1758)"])
@pytest.mark.parametrize("classes", [CLASSES, CLASSES[:1]])
def test_a_near_match_is_shown(read, spelling, classes):
    with pytest.raises(UserError) as error:
        read(text([TITLES, *ROWS]).replace("Morus bassanus", spelling), classes)
    assert f"'{spelling}' for 'Morus bassanus'" in str(error.value)


def groups(keys):
    members = defaultdict(list)
    for label, key in enumerate(keys):
        members[key].append(label)
    return sorted(members.values())


@pytest.mark.parametrize("seed", range(20))
def test_random_trees_with_homonyms_are_recovered(read, seed):
    rng = random.Random(seed)
    lineages = [tuple(f"{rank}{rng.randrange(3)}" for rank in "kfg") for _ in range(60)]
    classes = [f"taxon {n}" for n in range(60)]
    order = rng.sample(range(4), 4)
    rows = [("name", "kingdom", "family", "genus"), *((n, *own) for n, own in zip(classes, lineages, strict=True))]
    table = read(text([row[at] for at in order] for row in rows), classes)
    assert [groups(rank.parents) for rank in grouping(table)] == [
        groups(own[:n] for own in lineages) for n in (3, 2, 1)
    ]
    assert all(len(set(rank.names)) == len(rank.names) for rank in grouping(table))


def test_the_taxonomy_of_inaturalist(read, real_data):
    content = (real_data("split_lists.tar.xz") / "inat2018" / "categories.json").read_text()
    categories = json.loads(content)
    table = read(content, [category["name"] for category in categories], "categories.json")
    titles = ["genus", "family", "order", "class", "phylum", "kingdom"]
    assert [rank.title for rank in grouping(table)] == titles
    for at, rank in enumerate(grouping(table)):
        keys = (c["id"] if c[rank.title] == "NA" else tuple(c[title] for title in titles[at:]) for c in categories)
        assert groups(rank.parents) == groups(keys)
    assert {"Prunella (Animalia)", "Prunella (Plantae)"} <= set(grouping(table)[0].names)
