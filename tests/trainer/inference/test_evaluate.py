import csv
import json
import signal
import tempfile

import pytest

from longtail.scores import evaluate
from longtail.sets import shard
from longtail.trainer.inference.predictor import Predictor
from tests.helpers import results, train
from tests.samples import COUNTS, fill, write_csv


@pytest.fixture(scope="module")
def run(tiny_set, tmp_path_factory):
    return train("ce", tiny_set, tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="module")
def field(tmp_path_factory):
    """Photos from elsewhere, with one class in capitals and one that the model lacks."""
    return fill(tmp_path_factory.mktemp("field"), {"ant": 12, "BEE": 8, "yak": 3}, first=5000)


def test_eval_repeats_a_runs_own_results(cli, run, tiny_set):
    printed = json.loads(cli("eval", run, "--data", tiny_set, "--json").out)
    assert printed == evaluate(run, tiny_set)
    for key in ("top1", "tail", "macro_f1", "intervals", "images", "left_out", "per_class"):
        assert printed[key] == results(run)[key]


def test_a_folder_a_label_file_and_a_set_cut_by_default_are_scored_whole(run, field, tmp_path):
    files = sorted(field.glob("*/*.png"))
    labels = write_csv(tmp_path / "labels.csv", [("path", "label"), *((file, file.parent.name) for file in files)])
    known = [file for file in files if file.parent.name != "yak"]
    right = [
        row.label == file.parent.name.lower() for row, file in zip(Predictor(run).predict(known), known, strict=True)
    ]
    assert evaluate(run, labels, query="SELECT * FROM labels WHERE label = 'ant'")["images"] == 12
    for data in (field, labels, shard(field, out=tmp_path / "set", workers=1)):
        found = evaluate(run, data)
        assert (found["images"], found["classes_scored"], found["unknown_classes"]) == (20, 2, ["yak"])
        assert found["left_out"] == {"trained_on": 0, "unknown_class": 3}
        assert found["top1"] == pytest.approx(100 * sum(right) / 20)
    assert evaluate(run, tmp_path / "set", split="val")["other_splits"] == {"train": 20}


def test_every_printed_score_has_its_interval_images_and_classes(cli, run, field):
    found, lines = evaluate(run, field), cli("eval", run, "--data", field).out.splitlines()
    low, high = found["intervals"]["tail"]
    tail = next(line for line in lines if line.startswith("tail"))
    assert " ".join(tail.split()) == f"tail {found['tail']:.1f} {low:.1f} to {high:.1f} 8 1 of 5"
    assert "Only some classes have images to score: balanced 2 of 6, tail 1 of 5." in lines
    assert "Left out: 3 images of classes that the model lacks: 'yak'." in lines


def test_a_folder_with_splits_is_scored_on_test_unless_another_is_named(cli, run, tiny_set):
    source = tiny_set.parent / "source"
    assert evaluate(run, source)["per_class"] == results(run)["per_class"]
    everything = evaluate(run, source, split="all")
    assert (everything["images"], everything["left_out"]["trained_on"]) == (18, sum(COUNTS.values()))
    cli("eval", run, "--data", source, "--split", "tset", fails="Did you mean 'test'")
    cli("eval", run, "--data", tiny_set, "--root", source, fails="--root would have no effect")


def test_an_unreadable_image_stops_eval_or_is_counted(cli, run, tmp_path):
    (fill(tmp_path, {"ant": 2, "bee": 1}, first=6000) / "ant" / "cut.png").write_bytes(b"\x89PNG")
    cli("eval", run, "--data", tmp_path, fails="cut.png")
    assert "Left out: 1 image that could not be used" in cli("eval", run, "--data", tmp_path, "--skip-bad").out


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_no_copy_of_the_images(run, field, tmp_path, monkeypatch, number):
    def signalled(*arguments):
        assert list(tmp_path.rglob("*.tar"))
        assert signal.getsignal(number) != signal.SIG_DFL  # which would end the tests
        signal.raise_signal(number)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr("longtail.trainer.inference.evaluate.select", signalled)
    before = signal.signal(number, signal.SIG_DFL)
    with pytest.raises(SystemExit, match=str(128 + number)):
        evaluate(run, field)
    assert signal.signal(number, before) == signal.SIG_DFL
    assert not list(tmp_path.glob("longtail*"))


def test_a_prior_and_a_taxonomy_reach_the_scores(cli, run, tiny_set, tmp_path):
    mix = write_csv(tmp_path / "mix.csv", [("class", "count"), ("fox", 9)])
    ranks = write_csv(tmp_path / "ranks.csv", [("class", "kind"), *zip(COUNTS, "iimmfm", strict=True)])
    words = ("eval", run, "--data", tiny_set, "--prior", mix, "--taxonomy", ranks)
    found = json.loads(cli(*words, "--json").out)
    assert (found["prior"], found["predicted_counts"]) == ("mix.csv", [0, 0, 0, 0, 0, 12])
    assert found["taxonomy"]["kind"]["top1"] == 50
    assert "kind: balanced" in cli(*words).out


def test_a_runs_predictions_name_their_files_and_give_its_score(run):
    with (run / "predictions.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert 100 * sum(row["label"] == row["predicted"] for row in rows) / len(rows) == pytest.approx(
        results(run)["top1"]
    )
    assert all(f"{row['label']}/" in row["source"] for row in rows)
