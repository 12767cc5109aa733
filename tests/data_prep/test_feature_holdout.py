import numpy as np
import pytest

from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.data_prep.splits import feature_holdout
from longtail.data_prep.splits.feature_holdout import redraw_holdout, similar_pairs
from longtail.data_prep.splits.graphs import components
from tests.samples import picture, write_csv


def features_of(scenes, labels):
    """Photos of one scene are far more alike than other photos of their class."""
    random = np.random.default_rng(0)
    by_scene, by_class = random.normal(size=(max(scenes) + 1, 96)), random.normal(size=(max(labels) + 1, 96))
    return by_scene[scenes] + 0.1 * by_class[labels] + 0.1 * random.normal(size=(len(scenes), 96))


class Recorded:
    def __init__(self, values):
        self.values, self.shape, self.reads = values, values.shape, []

    def __getitem__(self, rows):
        assert (np.diff(rows) > 0).all()
        self.reads.append(len(rows))
        return self.values[rows]


def test_scenes_and_groups_stay_on_one_side(cli, tmp_path):
    def patient(number):
        return (number + 1) // 2 if number % 30 < 6 else ""

    rows = [("path", "label", "group")]
    for number in range(240):
        picture(number // 30, number).save(tmp_path / f"{number}.png")
        rows.append((f"{number}.png", f"class{number // 30}", patient(number)))
    cli("shard", write_csv(tmp_path / "a.csv", rows), "--out", tmp_path / "set", "--holdout", 0.4, "--workers", 1)
    shard_set = ShardSet(tmp_path / "set")
    numbers = np.array([int(source[:-4]) for name in ("train", "val") for source in shard_set.split(name).sources()])
    scenes, labels = numbers // 2, numbers // 30
    assert set(scenes[: len(shard_set.split("train"))]) & set(scenes[len(shard_set.split("train")) :])

    held = redraw_holdout(shard_set, features_of(scenes, labels))
    assert set(scenes[held]).isdisjoint(scenes[~held])
    assert set(map(patient, numbers[held])) & set(map(patient, numbers[~held])) == {""}
    assert set(labels[held]) == set(labels[~held]) == set(range(8))
    assert held.mean() == pytest.approx(0.4, abs=0.1)


def test_a_large_class_is_read_in_blocks_and_not_compared_pair_by_pair(monkeypatch):
    monkeypatch.setattr(feature_holdout, "BLOCK", 64)
    scenes = np.arange(2000) // 2
    labels = (scenes >= 300).astype(int) + (scenes >= 600)
    features = Recorded(features_of(scenes, labels))
    units = components(len(scenes), similar_pairs(features, labels))
    assert max(features.reads) <= 64
    assert sum(features.reads) < 6 * len(scenes)
    assert (units[::2] == units[1::2]).mean() > 0.9
    assert len(set(units)) > 800


def test_images_that_are_only_typical_of_their_class_are_not_tied():
    random, labels = np.random.default_rng(0), np.arange(600) % 20
    features = 0.8 * random.normal(size=(20, 256))[labels] + random.normal(size=(600, 256))
    assert not len(similar_pairs(features, labels))
