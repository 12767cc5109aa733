import json
import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from longtail import models
from longtail.data_prep.images.perceptual_hash import SIGNATURE_BYTES
from longtail.trainer.curation.active_learning import FAR, RANDOM, RARE, Candidates, most_worth_labelling
from tests.samples import COUNTS, fill, photo_size

SIZES = np.array([500, 100, 4, 2])


def pool(labels, seed=0):
    """Of a model that knows each image's class."""
    random, count = np.random.default_rng(seed), len(labels)
    directions = random.normal(size=(count, 32))
    return Candidates(
        paths=np.arange(count),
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
    assert min(rare.values()) >= 8  # the rarest class does not take all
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
