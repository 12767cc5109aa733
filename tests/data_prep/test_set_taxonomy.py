"""A set keeps its taxonomy through growth and corrections."""

import json
from pathlib import Path

import pytest

from longtail import UserError, shard
from tests.samples import fill, write_csv

ROWS = [
    ["species", "genus", "family", "kingdom"],
    ["Canis lupus", "Canis", "Canidae", "Animalia"],
    ["Vulpes lagopus", "Vulpes", "Canidae", "Animalia"],
    ["Vulpes vulpes", "Vulpes", "Canidae", "Animalia"],
    ["Meles meles", "Meles", "Mustelidae", "Animalia"],
]
LINEAGES = {name: tuple(lineage) for name, *lineage in ROWS[1:]}


def lineages(shard_set):
    return {name: shard_set.manifest.taxonomy.lineage(label) for label, name in enumerate(shard_set.classes)}


@pytest.fixture
def first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photos = fill(Path("photos"), dict.fromkeys(LINEAGES, 2))
    return shard(photos, taxonomy=write_csv("ranks.csv", ROWS), out="first", workers=1, holdout=0)


def test_a_set_keeps_every_rank_of_its_taxonomy(cli, first):
    assert lineages(first) == LINEAGES
    assert "Taxonomy: genus (3), family (2), kingdom (1)" in cli("inspect", "first").out
    assert lineages(shard(fill(Path("more"), {"Meles meles": 1}, 50), split="test", out="first")) == LINEAGES


def test_growth_and_corrections_keep_the_lineages(cli, first, capsys):
    changes = [["source", "label", "remove"], ["Canis lupus", "wolf", ""], ["Vulpes lagopus", "Meles meles", ""]]
    new = fill(Path("new"), {"Alces alces": 2, "Vulpes sp.": 1}, first=100)
    grown = shard(first, new, corrections=write_csv("changes.csv", changes), out="grown", workers=1)
    assert "The taxonomy lacks 1 class: 'Alces alces'" in capsys.readouterr().err
    assert lineages(grown) == {
        "wolf": LINEAGES["Canis lupus"],
        "Vulpes vulpes": LINEAGES["Vulpes vulpes"],
        "Meles meles": LINEAGES["Meles meles"],
        "Vulpes sp.": LINEAGES["Vulpes vulpes"],
        "Alces alces": ("Alces alces",) * 3,
    }


def test_a_taxonomy_that_cannot_be_stored_is_an_error(first):
    with pytest.raises(UserError, match="no row for 1 of the classes: 'Meles meles'"):
        shard("photos", taxonomy=write_csv("short.csv", ROWS[:-1]), out="never")
    assert not Path("never").exists()
    other = write_csv("other.csv", [row[:3] for row in ROWS])
    with pytest.raises(UserError, match="finished without this taxonomy"):
        shard("photos", taxonomy=other, out="first", holdout=0)
    assert shard(first, taxonomy=other, out="copy").manifest.taxonomy.titles == ["genus", "family"]


@pytest.mark.parametrize("is_named", [False, True])
def test_inaturalists_categories_are_a_taxonomy(tmp_path, is_named):
    folder = fill(tmp_path / "train_val2018", dict.fromkeys("0123", 2))
    categories = [dict(zip(["name", *ROWS[0][1:]], row, strict=True), id=at) for at, row in enumerate(ROWS[1:])]
    for number, split in enumerate(["train", "val"]):
        images = [{"id": at, "file_name": f"{folder.name}/{at}/000{number}.png"} for at in range(4)]
        annotations = [{"image_id": at, "category_id": at} for at in range(4)]
        document = {"images": images, "annotations": annotations, "categories": categories}
        (tmp_path / f"{split}2018.json").write_text(json.dumps(document))
    (tmp_path / "categories.json").write_text(json.dumps(categories))
    source = "inat2018" if is_named else tmp_path / "train2018.json"
    assert lineages(shard(source, root=tmp_path, out=tmp_path / "set", workers=1)) == LINEAGES
