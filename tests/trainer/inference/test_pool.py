"""`--pool` in `predict`, `eval` and a run's report."""

import csv
import json
import shutil
from pathlib import Path

import duckdb
import numpy as np
import pytest
from scipy.special import softmax

from longtail import Predictor, evaluate, predict, shard
from tests.helpers import results, train
from tests.samples import write_csv

TRACKS = ["007", "7", "=b", "=b", "c", "d", "d", "c", "e", "e", "", ""]


@pytest.fixture
def table(photos, tmp_path, monkeypatch):
    """Two tracks hold two classes each, and two photos have no track."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(photos[0].parent.parent, "photos")
    rows = [[f"photos/{p.parent.name}/{p.name}", p.parent.name, own] for p, own in zip(photos, TRACKS, strict=True)]
    write_csv("table.csv", [["file", "species", "track_id"], *rows])
    return rows


def expected_answers(run, table):
    """The mean of the images' log probabilities differs from the mean of their logits only by a constant."""
    predictor, members = Predictor(run, "balanced"), {}
    for path, _, track in table:
        members.setdefault({"7": "007", "": path}.get(track, track), []).append(path)
    answers = {}
    for track, paths in members.items():
        rows = sorted(predictor.predict(paths, top_k=6), key=lambda row: (row.path, row.label))
        pooled = softmax(np.log([row.probability for row in rows]).reshape(-1, 6).mean(0))
        answers[track] = predictor.classes[pooled.argmax()], pytest.approx(pooled.max(), abs=1e-5)
    return answers


def test_predict_gives_a_row_for_each_group(cli, photo_run, table, monkeypatch):
    monkeypatch.setattr("longtail.trainer.inference.streaming.CPU_BATCH_SIZE", 3)  # Groups then span batches.
    expected, command = expected_answers(photo_run, table), ("predict", photo_run, "table.csv", "--prior", "balanced")
    rows = json.loads(cli(*command, "--pool", "track_id", "--json").out)
    assert {row["group"]: (row["label"], row["probability"]) for row in rows} == expected
    assert list(rows[0]) == ["group", "label", "probability", "prior", "unfamiliar"]
    cli(*command, "--pool", "track_id", "--out", "rows.parquet")
    assert duckdb.sql("""SELECT "group", label FROM 'rows.parquet'""").fetchall() == [
        (g, a[0]) for g, a in expected.items()
    ]
    assert [row["path"] for row in json.loads(cli(*command, "--json").out)] == [path for path, _, _ in table]
    [row] = Predictor(photo_run, "balanced").predict([table[2][0], table[3][0]], pool=True)
    assert (row.label, row.probability) == expected["=b"]
    cli(*command, "--pool", "visit", fails="no column 'visit' for --pool")
    cli("predict", photo_run, "photos", "--pool", "track", fails="--pool needs a table")


def test_a_file_of_groups_is_continued_in_parts(cli, photo_run, table):
    command = ("predict", photo_run, "table.csv", "--pool", "track_id", "--out", "rows.csv")
    Path(table[4][0]).rename("away.jpg")
    cli(*command, "--part", "1/2")
    assert "so its group has no answer" in cli(*command, fails="1 of the groups got no prediction").err
    Path("away.jpg").rename(table[4][0])
    table[0][2] = "e"
    write_csv("table.csv", [["file", "species", "track_id"], *table[:1], *table[2:], [*table[1][:2], "007"]])
    assert "has 4 of the 7 groups already" in cli(*command).err
    with Path("rows.csv").open() as continued, predict(photo_run, "table.csv", pool=3, out="new.csv").open() as new:
        one, other = (
            {row["group"]: float(row["probability"]) for row in csv.DictReader(own)} for own in (continued, new)
        )
    assert one == pytest.approx(other, abs=1e-5)
    assert "'=b" in one


def test_eval_and_the_report_score_what_predict_answers(cli, photo_run, photo_set, table):
    answers = {track: label for track, (label, _) in expected_answers(photo_run, table).items()}
    pairs = {({"7": "007", "": path}.get(track, track), label) for path, label, track in table}
    top1 = pytest.approx(100 * np.mean([answers[track] == label for track, label in pairs]))
    shard(photo_set.parent / "source" / "train", split="train", out="set", workers=1)
    grouped = shard("table.csv", split="test", group_column="track_id", out="set", workers=1)
    for data in ("table.csv", grouped):
        scores, plain = (evaluate(photo_run, data, pool=pool, prior="balanced") for pool in ("track_id", None))
        assert (scores["top1"], scores["images"], scores["by_group"]["groups"]) == (top1, 9, 7)
        assert (scores["by_image"]["top1"], scores["by_group"]) == (plain["top1"], plain["by_group"])
    assert "for one answer for each track (7 groups)" in cli("eval", photo_run, "--data", "set", "--pool", "track").out
    rows = json.loads(cli("predict", photo_run, "set", "--pool", "track", "--prior", "balanced", "--json").out)
    assert sorted(row["label"] for row in rows) == sorted(answers.values())
    cli("eval", photo_run, "--data", "photos", "--pool", "track", fails="no groups called 'track'")

    run = train("ce", "set", Path("run"), "epochs=1")
    assert results(run)["by_group"] == evaluate(run, "set", pool="track")["by_group"]
    assert "With one answer for each track (7 groups)" in (run / "report.html").read_text()
