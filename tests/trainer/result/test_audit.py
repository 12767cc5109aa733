import json
import shutil

import numpy as np
import torch

from longtail.trainer.result.doubts import doubt_labels
from tests.samples import fill

SIZES = np.array([60] * 10 + [3] * 20 + [2] * 10)


def clusters(seed, spread):
    random, labels = np.random.default_rng(seed), np.repeat(np.arange(len(SIZES)), SIZES)
    features = random.normal(size=(len(SIZES), 48))[labels] + random.normal(0, spread, (len(labels), 48))
    return torch.from_numpy(features).float(), labels


def test_swapped_labels_are_found_with_their_true_classes():
    features, truth = clusters(0, spread=1.0)
    labels, swapped = truth.copy(), np.arange(0, 600, 20)
    labels[swapped] = (labels[swapped] + np.arange(1, 31)) % len(SIZES)
    log_odds, suggested = doubt_labels(features, labels)
    assert len(set(np.flatnonzero(log_odds > 0)) ^ set(swapped)) <= 3
    assert (suggested[swapped] == truth[swapped]).mean() > 0.9


def test_a_class_is_not_doubted_for_being_rare():
    features, labels = clusters(1, spread=1.5)
    log_odds, _ = doubt_labels(features, labels)
    is_rare = SIZES[labels] < 10
    assert (log_odds > 0).sum() <= 3
    assert abs(np.median(log_odds[is_rare]) - np.median(log_odds[~is_rare])) < log_odds.std() / 2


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
    assert page.count("<img") == 3 * 36
    assert "<i>" not in page
    assert "<b>" not in page
    assert "0 computed" in cli("audit", run, "--data", tmp_path / "set").err
    cli("audit", run, "--data", tmp_path / "set", "--out", run / "results.json", fails="exists already")
