"""`--context` in `predict` and `eval`, from a table and from EXIF data."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.special import softmax

from longtail import Predictor, evaluate
from longtail.data_prep.images.circumstances import Circumstances, with_exif
from tests.helpers import contents
from tests.samples import COUNTS, exif_of, write_csv

HOMES = {name: (10.1 * at - 25, 31.7 * at - 70) for at, name in enumerate(COUNTS)}
HEADER = ["path", "species", "lat", "lon", "visit"]


@pytest.fixture
def table(cli, photos, tmp_path, monkeypatch):
    """The same pixels are in `tagged`, with a place in their EXIF data, and in `plain`, with a place in the table."""
    monkeypatch.chdir(tmp_path)
    write_csv("records.csv", [["name", "y", "x"], *[[name, *home] for name, home in HOMES.items()] * 40])
    cli("context", "records.csv", "--label-column", "name", "--place-columns", "y,x", "--out", "map")
    rows = []
    for photo, name in ((photo, photo.parent.name) for photo in photos):
        for folder, exif in (("tagged", exif_of(*HOMES[name])), ("plain", b"")):
            Path(folder, name).mkdir(parents=True, exist_ok=True)
            Image.open(photo).save(Path(folder, name, photo.name), exif=exif)
        rows.append([f"plain/{name}/{photo.name}", name, *HOMES[name], name])
    write_csv("table.csv", [HEADER, *rows])
    return rows


def test_a_table_and_exif_data_give_the_same_answers(cli, photo_run, photo_set, table):
    def answers(*arguments):
        answer = cli("predict", photo_run, *arguments, "--json")
        return [(row["label"], round(row["probability"], 5)) for row in json.loads(answer.out)], answer.err

    (expected, said), (without, _) = answers("table.csv", "--context", "map"), answers("plain")
    assert "a place for 100.0% of the answers" in said
    assert answers("tagged", "--context", "map")[0] == expected != without
    found, said = answers("plain", "--context", "map")
    assert (found, "added nothing" in said) == (without, True)
    opened = Predictor(photo_run, context="map").predict(Image.open(table[-1][0].replace("plain", "tagged")))
    assert opened[0].probability == pytest.approx(expected[-1][1], abs=1e-4)

    top1 = 100 * np.mean([label == row[1] for (label, _), row in zip(expected, table, strict=True)])
    assert top1 > evaluate(photo_run, "plain")["top1"]
    for data in ("table.csv", "tagged"):
        assert evaluate(photo_run, data, context="map")["top1"] == pytest.approx(top1)
    cli("eval", photo_run, "--data", photo_set, "--context", "map", fails="a shard set stores none")
    cli("predict", photo_run, photo_set, "--context", "map", fails="a shard set stores none")
    cli("shard", "tagged", "--out", "set", "--workers", 1)
    assert not any(b"Exif" in content for content in contents(Path("set")).values())


def test_a_group_gets_the_context_once(cli, photo_run, table):
    table[0][2:4] = "", ""
    write_csv("table.csv", [HEADER, *table])
    command = ("predict", photo_run, "table.csv", "--pool", "visit", "--top-k", 6, "--json")
    rows = [json.loads(cli(*command, *more).out) for more in ((), ("--context", "map"))]
    without, found = ([row["probability"] for row in sorted(own[:6], key=lambda row: row["label"])] for own in rows)
    place = with_exif(Circumstances(), Path(table[0][0].replace("plain", "tagged")).read_bytes())
    terms = Predictor(photo_run, context="map").context.terms([place])[0].numpy()
    np.testing.assert_allclose(found, softmax(np.log(without) + terms), atol=1e-5)
    scores = evaluate(photo_run, "table.csv", pool="visit", context="map")["calibration"]["bins"]
    confidence = sum(own["images"] * own["confidence"] for own in scores) / 100
    assert confidence == pytest.approx(sum(row["probability"] for row in rows[1][::6]), abs=1e-4)


def test_a_file_follows_the_table_and_the_context(cli, photo_run, table):
    command = ("predict", photo_run, "table.csv", "--out", "rows.csv")
    cli(*command, "--context", "map")
    table[3][2:4] = HOMES["fox"]
    write_csv("table.csv", [HEADER, *table])
    assert "has 11 of the 12 images already" in cli(*command, "--context", "map").err
    cli(*command, fails="another context")
