import numpy as np
import pytest

from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.data_prep.splits.feature_holdout import redraw_holdout
from longtail.data_prep.splits.name_families import find_name_families
from tests.data_prep.test_holdout import sides
from tests.samples import picture

CASES = [(label, subject, frame) for label in range(10) for subject in range(12) for frame in range(2)]
LABELS = np.array(CASES)[:, 0]


def families(pattern):
    names = [
        pattern.format(
            label=label, subject=subject, frame=frame, n=n, eye=("left", "right")[frame], pair=n // 2, mixed=n % 10
        )
        for n, (label, subject, frame) in enumerate(CASES)
    ]
    return find_name_families(names, LABELS, np.zeros(len(names), np.uint64), report=False)


@pytest.mark.parametrize(
    "pattern",
    [
        "{label}/{label}_{subject:05d}_{frame:05d}.jpg",
        "{label}/{subject:05d}_{frame:05d}.ppm",  # The tracks are counted from 0 in each folder.
        "{mixed}/{pair}_{eye}.jpeg",  # The two eyes have different grades.
        "{pair}_{eye}",
        "june:track {pair}-{n}.png",
    ],
)
def test_the_frames_of_one_subject_are_a_family(pattern):
    found = families(pattern)
    assert (found[::2] == found[1::2]).all() and len(set(found) - {0}) == len(CASES) // 2


@pytest.mark.parametrize(
    "pattern",
    ["{label}/IMG_{n:04d}.JPG", "n0144076{label}/n0144076{label}_{n}.JPEG", "{label}/{n}.png", "2024_{n}.jpg"],
)
def test_running_numbers_make_no_family(pattern):
    assert not families(pattern).any()


def test_families_stay_on_one_side_in_a_set_its_growth_and_a_redrawn_holdout(cli, tmp_path):
    for month, frames in (("may", (0, 1)), ("june", (2,))):
        for track in range(24):
            (folder := tmp_path / month / "ab"[track % 2]).mkdir(parents=True, exist_ok=True)
            for frame in frames:
                picture(track, frame, (8, 8)).save(folder / f"{track}-{frame}.png")
    options = ("--holdout", 0.3, "--workers", 1)
    assert "24 families" in cli("shard", tmp_path / "may", "--out", tmp_path / "set", *options).err
    cli("shard", tmp_path / "set", tmp_path / "june", "--out", tmp_path / "grown", *options)
    assert sides(tmp_path / "grown") == sides(tmp_path / "set")
    assert sorted(set(map(tuple, sides(tmp_path / "set").values()))) == [("train",), ("val",)]

    grown = ShardSet(tmp_path / "grown")
    tracks = np.array([name.partition("-")[0] for split in ("train", "val") for name in grown.split(split).sources()])
    held = redraw_holdout(grown, np.random.default_rng(0).normal(size=(len(tracks), 256)))
    assert held.any() and set(tracks[held]).isdisjoint(tracks[~held])

    cli("shard", tmp_path / "may", "--out", tmp_path / "loose", "--group-column", "none", *options)
    cli("shard", tmp_path / "loose", tmp_path / "june", "--out", tmp_path / "still-loose", *options)
    assert {"train", "val"} in sides(tmp_path / "still-loose").values()
