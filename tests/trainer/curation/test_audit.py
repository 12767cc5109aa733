import json
import shutil

import numpy as np
import pytest
import torch
from sklearn.neighbors import NearestCentroid

from longtail import models, shard
from longtail.trainer.curation.label_noise import doubt_labels
from tests.helpers import train
from tests.samples import COUNTS, fill, write_csv
from tests.stub_network import table

SIZES = np.array([60] * 10 + [3] * 20 + [2] * 10)


def clusters(seed, spread):
    random, labels = np.random.default_rng(seed), np.repeat(np.arange(len(SIZES)), SIZES)
    features = random.normal(size=(len(SIZES), 48))[labels] + random.normal(0, spread, (len(labels), 48))
    return table(features), labels


def test_swapped_labels_are_found_with_their_true_classes():
    features, truth = clusters(0, spread=1.0)
    labels, swapped = truth.copy(), np.arange(0, 600, 20)
    labels[swapped] = (labels[swapped] + np.arange(1, 31)) % len(SIZES)
    _, doubt, suggested, _ = doubt_labels(features, labels)
    assert len(set(np.flatnonzero(doubt > 0.5)) ^ set(swapped)) <= 3
    assert (suggested[swapped] == truth[swapped]).mean() > 0.9


def test_a_class_is_not_doubted_for_being_rare():
    features, labels = clusters(1, spread=1.5)
    doubts = doubt_labels(features, labels)
    assert (doubts.doubt > 0.5).sum() <= 3
    assert 0.35 < np.flatnonzero(SIZES[labels[doubts.order]] < 10).mean() / len(labels) < 0.65


@pytest.mark.parametrize("row", range(0, 600, 75))
def test_a_lone_mistake_in_a_clean_set_is_listed(row):
    features, labels = clusters(2, spread=0.7)
    labels[row] = (labels[row] + 1) % 10
    assert np.flatnonzero(doubt_labels(features, labels).doubt > 0.5).tolist() == [row]


def test_most_swapped_labels_are_listed_where_the_classifier_is_half_right():
    random, truth = np.random.default_rng(0), np.repeat(np.arange(80), 40)
    features = torch.from_numpy(random.normal(size=(80, 128))[truth] + random.normal(0, 3.6, (3200, 128))).float()
    assert 0.4 < NearestCentroid().fit(features[::2], truth[::2]).score(features[1::2], truth[1::2]) < 0.6
    labels, swapped = truth.copy(), random.choice(len(truth), 160, replace=False)
    labels[swapped] = (labels[swapped] + random.integers(1, 80, 160)) % 80
    doubts = doubt_labels(table(features), labels)
    listed = doubts.order[: (doubts.doubt > 0.5).sum()]
    assert np.isin(listed, swapped).sum() > max(0.5 * 160, 0.75 * len(listed))
    assert doubts.error_rate == pytest.approx(0.05, abs=0.015)
    assert (np.diff(doubts.doubt[doubts.order]) <= 1e-9).all()
    assert (doubt_labels(table(features), truth).doubt > 0.5).sum() < 10


def test_features_that_know_nothing_give_no_all_clear(cli, photo_run, tiny_set, tmp_path, monkeypatch):
    noise = torch.randn(sum(COUNTS.values()), 64, generator=torch.Generator().manual_seed(0))
    monkeypatch.setattr("longtail.trainer.curation.audit._features", lambda *arguments: table(noise))
    assert "no all-clear" in cli("audit", photo_run, "--data", tiny_set, "--out", tmp_path / "page.html").err


def test_the_command_names_the_file_and_writes_its_page(cli, photo_run, tmp_path):
    source = fill(tmp_path / "source", {"ant": 12, "<b>bee": 12, "cat": 12, "alone": 1})
    (source / "ant" / "0003.png").rename(source / "cat" / "<i>moved.png")
    cli("shard", source, "--out", tmp_path / "set", "--split", "train")
    run = shutil.copytree(photo_run, tmp_path / "run")
    answer = cli("audit", run, "--data", tmp_path / "set", "--json", "--top", "99")
    rows = json.loads(answer.out)
    assert [rows[0][key] for key in ("source", "label", "suggested")] == ["cat/<i>moved.png", "cat", "ant"]
    assert len(rows) == 36
    assert "alone in their class: 1" in answer.err
    page = (run / "audit.html").read_text()
    assert page.count('"jpeg":') == 36
    assert "<i>" not in page
    assert "<b>" not in page
    assert "0 computed" in cli("audit", run, "--data", tmp_path / "set").err
    cli("audit", run, "--data", tmp_path / "set", "--out", run / "results.json", fails="exists already")


def test_a_wrong_label_in_an_automatic_val_is_found(cli, photo_run, tmp_path):
    source = fill(tmp_path / "source", {"ant": 20, "bee": 20, "cat": 20})
    held_out = shard(source, out=tmp_path / "clean", holdout=0.2, workers=1)
    victim = next(name for name in held_out.split("val").sources() if name.startswith("ant/"))
    changes = write_csv(tmp_path / "changes.csv", [("source", "label"), (victim, "cat")])
    spoilt = shard(held_out.folder, corrections=changes, out=tmp_path / "set", workers=1)
    spoilt.manifest.decisions.clear()  # As if the image had come with the wrong label.
    assert victim in spoilt.split("val").sources()
    found = models.audit(photo_run, spoilt, top=99, out=tmp_path / "page.html")
    assert (len(found), found[0][:3]) == (60, (victim, "cat", "ant"))


@pytest.mark.usefixtures("no_reports")
def test_a_named_val_is_checked_only_if_it_trained_the_run(cli, photo_run, photo_set, tmp_path):
    words = ("--data", photo_set, "--top", "99", "--json", "--out", tmp_path / "page.html")
    assert "only scored: 6 of val and 12 of test." in cli("audit", photo_run, *words).err
    assert "only scored: 6 of val and 12 of test." in (tmp_path / "page.html").read_text()
    answer = cli("audit", train("ce", photo_set, tmp_path / "run", "epochs=1", "refit=true"), *words)
    assert (
        "Images checked: 65 of train and 6 of val. Not checked, since they are only scored: 12 of test." in answer.err
    )
    assert len(json.loads(answer.out)) == 71


def test_training_images_that_the_set_lacks_are_counted(cli, photo_run, photo_set, tmp_path):
    changes = write_csv(tmp_path / "changes.csv", [("source", "remove"), ("cat", "true")])
    shard(photo_set, corrections=changes, out=tmp_path / "set", workers=1)
    said = cli("audit", photo_run, "--data", tmp_path / "set", "--out", tmp_path / "page.html").err
    assert f"trained the model but are not in this set: {COUNTS['cat']}." in said
