import json
import re
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from longtail import models, shard
from longtail.common.errors import UserError
from longtail.data_prep.images.perceptual_hash import SIGNATURE_BYTES
from longtail.trainer.curation.active_learning import FAR, RANDOM, RARE, Candidates, most_worth_labelling
from longtail.trainer.evaluation.ood import MEANS
from longtail.trainer.inference.predictor import Predictor
from longtail.trainer.model.files import read_model
from tests.samples import COUNTS, fill, photo_size, picture, write_csv

SIZES = np.array([500, 100, 4, 2])


def pool(labels, seed=0):
    """Make up the candidates of a model that is sure of each image's true class."""
    random, count = np.random.default_rng(seed), len(labels)
    directions = random.normal(size=(count, 32))
    return Candidates(
        paths=np.arange(count),
        ids=np.zeros(count, np.uint64),
        contents=random.integers(2**64, size=count, dtype=np.uint64),
        signatures=random.integers(256, size=(count, SIGNATURE_BYTES), dtype=np.uint8),
        classes=np.array(labels)[:, None],
        probabilities=np.ones((count, 1)),
        doubt=np.zeros(count),
        nearness=np.full(count, 0.9),
        directions=directions / np.linalg.norm(directions, axis=1, keepdims=True),
    )


def chosen_from(candidates, count, chunks=1, seed=0):
    parts = (candidates[rows] for rows in np.array_split(np.arange(len(candidates)), chunks))
    chosen, reasons = most_worth_labelling(parts, count, SIZES, seed)
    return {reason: chosen.paths[np.array(reasons) == reason] for reason in (RARE, FAR, RANDOM)}


@settings(max_examples=8)
@given(st.integers(0, 100), st.integers(1, 6))
def test_each_share_gets_its_own_however_the_files_are_chunked(seed, chunks):
    labels = np.random.default_rng(seed).permutation(np.repeat(range(4), [300, 100, 40, 40]))
    candidates, odd = pool(labels, seed), np.flatnonzero(labels == 0)[::30]
    candidates.nearness[odd] = 0.1
    chosen = chosen_from(candidates, 30, chunks)
    assert [len(rows) for rows in chosen.values()] == [21, 6, 3]
    assert len(set(np.concatenate(list(chosen.values())))) == 30
    rare = Counter(labels[chosen[RARE]].tolist())
    assert rare.keys() == {2, 3}
    assert min(rare.values()) >= 8  # The rarest class does not take the whole share.
    assert set(chosen[FAR]) <= set(odd)
    assert (
        set(chosen[RANDOM])
        == set(chosen_from(candidates, 30)[RANDOM])
        != set(chosen_from(candidates, 30, seed=1)[RANDOM])
    )


def test_of_a_rare_class_the_doubtful_images_come_first():
    candidates = pool([3] * 50 + [0] * 50)
    candidates.doubt[[7, 30, 70]] = 0.5
    assert set(chosen_from(candidates, 2)[RARE]) == {7, 30}


def test_a_burst_gives_one_image_while_others_are_left():
    candidates = pool([3] * 50 + [0] * 50)
    burst = replace(candidates, directions=candidates.directions[np.r_[[0] * 50, 50:100]])
    assert (np.concatenate(list(chosen_from(burst, 4).values())) < 50).sum() == 1
    assert sum(map(len, chosen_from(burst, 100).values())) == 100


def test_copies_labelled_images_and_bad_files_are_left_out(cli, photo_run, photo_set, tmp_path):
    new = fill(tmp_path / "new", dict.fromkeys(COUNTS, 1), first=500, suffix="jpg", size=photo_size)
    shutil.copy(new / "ant" / "0500.jpg", new / "ant" / "copy.jpg")
    Image.open(new / "fox" / "0500.jpg").save(new / "fox" / "saved again.jpg", quality=90)
    (new / "broken.jpg").write_bytes(b"not an image")
    (tmp_path / "list.txt").write_text(f"{photo_set.parent / 'source'}\n{tmp_path / 'gone.jpg'}\n")
    answer = cli("suggest", photo_run, new, "--list", tmp_path / "list.txt", "--count", 20, "--json")
    rows = json.loads(answer.out)
    assert sorted(row["path"].split("/")[-2] for row in rows) == list(COUNTS)
    assert all(row["label"] in COUNTS and row["reason"] in (RARE, FAR, RANDOM) for row in rows)
    assert all(text in answer.err for text in ("broken.jpg", "gone.jpg", "2 unusable", "83 labelled already"))
    cli("suggest", photo_run, photo_set.parent / "source", "--count", 5, fails="No image is left")


def test_an_export_needs_the_set_to_know_what_is_labelled(cli, photo_run, photo_set, photos, tmp_path):
    models.export(photo_run, format="safetensors", out=(model := tmp_path / "model.safetensors"))
    assert "--data" in cli("suggest", model, *photos, "--count", 3, "--out", tmp_path / "page.html").err
    cli("suggest", model, *photos, "--count", 3, "--data", photo_set, fails="No image is left")


@pytest.mark.parametrize(
    ("words", "cause"), [(("--count", 2001), "at most 2,000"), (("--count", 1, "--out", "."), "exists")]
)
def test_what_cannot_be_done_is_refused_before_any_image_is_read(cli, photo_run, words, cause):
    cli("suggest", photo_run, "missing", *words, fails=cause)


@pytest.fixture
def plant(monkeypatch):
    """Replace the network's features and logits by those that `of_file` gives for each file's stem."""

    def planting(of_file):
        def outputs(predictor, *arguments, **options):
            for batch in real_outputs(predictor, *arguments, **options):
                features, logits = zip(*(of_file(Path(name).stem) for name in batch.names), strict=True)
                yield batch._replace(features=torch.stack(features), logits=torch.stack(logits))

        real_outputs = Predictor.outputs
        monkeypatch.setattr(Predictor, "outputs", outputs)

    return planting


def test_labels_are_proposed_as_if_all_classes_were_equally_common(photo_run, plant, tmp_path):
    model = read_model(photo_run)
    assert model.metadata.prior == pytest.approx(np.array(list(COUNTS.values())) / sum(COUNTS.values()))
    # Ants were 15 times as common as foxes, so odds of 5 to 1 for an ant are odds of 3 to 1 for a fox.
    odds = {"0500": [5, 0.01, 0.01, 0.01, 0.01, 1], "0501": [45, 0.01, 0.01, 0.01, 0.01, 1]}
    plant(lambda stem: (model.extras[MEANS][0], torch.tensor(odds[stem]).log() * model.metadata.temperature))
    found = models.suggest(photo_run, fill(tmp_path, {"new": 2}, first=500), count=2)
    assert {Path(row.path).stem: row.label for row in found} == {"0500": "fox", "0501": "ant"}


def test_the_far_share_is_far_from_every_class_and_not_just_from_one(photo_run, plant, tmp_path):
    means = read_model(photo_run).extras[MEANS]
    centred = means - means.mean(0)
    opposite = torch.cosine_similarity(centred, centred[-1:]).argmin()
    # The outlier is at right angles to every class. The decoy is further than that from the rarest class, from which
    # the other images are chosen, but it lies on another class's mean.
    unused_axes = torch.linalg.svd(means).Vh[len(means) :]
    outlier = means.mean(0) + unused_axes[-1]
    commonest, rarest = 50 * torch.eye(len(COUNTS))[[0, -1]]
    planted = {"0503": (means[opposite], commonest), "0507": (outlier, commonest)}
    spread = 0.7 * centred[-1].norm()  # This keeps the other images from being redundant with each other.
    plant(lambda stem: planted.get(stem, (means[-1] + spread * unused_axes[int(stem) - 500], rarest)))
    found = models.suggest(photo_run, fill(tmp_path, {"new": 12}, first=500), count=5)
    assert [Path(row.path).stem for row in found if row.reason == FAR] == ["0507"]


def test_nothing_is_suggested_that_shard_would_refuse_as_a_test_leak(cli, photo_run, photo_set, photos, tmp_path):
    new = fill(tmp_path / "new", dict.fromkeys(COUNTS, 1), first=500, suffix="jpg", size=photo_size)
    for photo in photos:
        with Image.open(photo) as image:
            image.crop((5, 5, image.width, image.height)).save(new / photo.parent.name / f"crop{photo.stem}.png")
    with pytest.raises(UserError, match="--tied-to-test"):
        shard(photo_set, new, out=tmp_path / "refused", workers=1)
    answer = cli("suggest", photo_run, new, "--count", 50, "--json")
    assert "too like a test image" in answer.err
    paths = [Path(row["path"]) for row in json.loads(answer.out)]
    assert sum(path.stem == "0500" for path in paths) == len(COUNTS)
    labels = write_csv(tmp_path / "labels.csv", [("path", "label"), *((path, path.parent.name) for path in paths)])
    shard(photo_set, labels, out=tmp_path / "grown", workers=1)


def test_another_frame_of_a_test_track_is_not_suggested(photo_run, tmp_path):
    def save_track(folder, track, frames):
        folder.mkdir(parents=True, exist_ok=True)
        for frame in frames:
            picture(track % 2, 100 * track + frame + 5000).save(folder / f"{track:05d}_{frame:05d}.png")

    for track in range(20):
        save_track(tmp_path / "signs" / ("test" if track < 4 else "train") / f"class{track % 2}", track, range(2))
    signs = shard(tmp_path / "signs", out=tmp_path / "set", workers=1)
    for track in (1, 9, 30):
        save_track(tmp_path / "new", track, [7])
    found = models.suggest(photo_run, tmp_path / "new", count=9, data=signs)
    assert sorted(Path(row.path).stem for row in found) == ["00009_00007", "00030_00007"]


def test_only_an_earlier_page_of_suggest_is_replaced(cli, photo_run, photo_set, tmp_path):
    new, page = fill(tmp_path / "new", {"a": 3}, first=500), tmp_path / "review.html"
    cli("suggest", photo_run, new, "--count", 1, "--out", page)
    assert "Replaced the earlier" in cli("suggest", photo_run, new, "--count", 3, "--out", page).err
    assert page.read_text().count('"jpeg":') == 3
    cli("audit", photo_run, "--data", photo_set, "--out", page, fails="exists already")


def test_merged_and_removed_classes_are_not_proposed(photo_run, photo_set, tmp_path):
    changes = [("source", "label", "remove"), ("bee", "ant", ""), ("cat", "", "true")]
    corrected = shard(photo_set, corrections=write_csv(tmp_path / "c.csv", changes), out=tmp_path / "set", workers=1)
    new = fill(tmp_path / "new", dict.fromkeys(COUNTS, 1), first=500)
    models.suggest(photo_run, new, count=6, data=corrected, out=tmp_path / "page.html")
    offered = list(map(json.loads, re.findall(r'"labels": (\[.*?\])', (tmp_path / "page.html").read_text())))
    assert len(offered) == 6
    assert all(len(set(labels)) == len(labels) and set(labels) <= set(corrected.classes) for labels in offered)
