"""From camera-trap frames to one answer for each sequence, as docs/wildlife.md has it."""

import csv
import json
from pathlib import Path

import pytest
from PIL import Image

from longtail import Predictor, evaluate
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.trainer.config.recipe.resolve import load_recipe
from tests.samples import picture, write_csv, write_megadetector
from tests.test_manual_examples import NO_DOWNLOAD, blocks, commands

SPECIES = {"Vulpes vulpes": "Canidae", "Canis lupus": "Canidae", "Meles meles": "Mustelidae"}
LEFT, RIGHT = [0.125, 0.25, 0.25, 0.5], [0.625, 0.25, 0.25, 0.5]


def frame(path, animals, number):
    """Save a frame that has an animal of each given label, from the left. Return its detections."""
    image = picture(9, number, (128, 64))
    for label, left in zip(animals, (16, 80), strict=False):
        image.paste(picture(label + 1, number, (32, 32)), (left, 16))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path)
    return [("1", 0.9, box) for box in (LEFT, RIGHT)[: len(animals)]]


def rows_of(file):
    with Path(file).open() as lines:
        return list(csv.DictReader(lines))


@pytest.mark.processes
def test_the_page(cli, tmp_path, monkeypatch, no_reports):
    monkeypatch.chdir(tmp_path)
    detections, labelled, new = {}, [], []
    for number in range(72):
        label, path = number // 2 % 3, f"frames/2025/{number}.png"
        detections[path] = frame(path, [label], number)
        labelled.append([path, list(SPECIES)[label], f"s{number // 2}", f"camera {label}", "2025-06-01"])
    for number, (sequence, animals) in enumerate([("a", [0]), ("a", []), ("a", [0, 0]), ("b", [2]), ("c", [])]):
        path = f"frames/2026/{number}.png"
        detections[path] = frame(path, animals, 100 + number)
        new.append([path, sequence, "camera 2" if sequence == "b" else "camera 0", "2026-06-03"])
    write_csv("labelled.csv", [["path", "species", "sequence", "camera", "date"], *labelled])
    write_csv("new.csv", [["path", "sequence", "camera", "date"], *new])
    write_csv("ranks.csv", [["species", "family"], *SPECIES.items()])
    write_megadetector("detections.json", {path.removeprefix("frames/"): own for path, own in detections.items()})
    Path("checklist.txt").write_text("Vulpes vulpes\nMustelidae\nLynx lynx\n")

    for words in commands(blocks("wildlife.md", "sh")[0].replace("\\\n", "")):
        cli(*words, *((*NO_DOWNLOAD, "batch_size=16") if words[0] == "train" else ()))
    answers = [(row["group"], row["label"], row["rank"], row["box"]) for row in rows_of("answers.csv")]
    assert answers == [
        ("a", "Vulpes vulpes", "species", "3 pooled"),
        ("b", "Meles meles", "species", "1 pooled"),
        ("c", "", "none", "none"),
    ]

    cli(*words[:-1], "by-two.csv", "--processes", 2)
    assert [row | {"probability": ""} for row in rows_of("by-two.csv")] == [
        row | {"probability": ""} for row in rows_of("answers.csv")
    ]

    fractions = [
        load_recipe("ce", ShardSet("traps").manifest, "photos", own).config.preprocessing.crop_fraction
        for own in ([], ["start=traps-run"], ["preprocessing.crop_fraction=1"])
    ]
    assert fractions == pytest.approx([0.875 / 1.2, 1 / 1.2, 1])  # The run has the preset for thumbnails.

    # Each box gets the answer that its crop would get alone, and a changed detection is predicted again.
    command = ("predict", "traps-run", "frames/2026", "--boxes", "detections.json", "--out", "boxes.csv")
    cli(*command)
    left, right = (" ".join(map(str, box)) for box in (LEFT, RIGHT))
    assert [row["box"] for row in rows_of("boxes.csv")] == [left, "none", left, right, left, "none"]
    [alone] = Predictor("traps-run").predict(Image.open("frames/2026/2.png").crop((77, 13, 115, 51)))
    assert float(rows_of("boxes.csv")[3]["probability"]) == pytest.approx(alone.probability, abs=1e-5)
    assert "has 2 of the 5 images already" in cli(*command, "--box-threshold", 0.95).err
    assert [(row["box"], row["probability"]) for row in rows_of("boxes.csv")] == [("none", "")] * 5
    frame("frames/2026/late.png", [0], 200)
    assert "no detection" in cli(*command[:-2], fails="late.png: is not in detections.json").out

    cli("predict", "traps-run", "frames/2026", fails="trained on crops")
    cli("eval", "traps-run", "--data", "labelled.csv", fails="trained on crops")
    assert len(json.loads(cli("predict", "traps-run", "frames/2026", "--boxes", "none", "--json").out)) == 6
    from_frames = evaluate("traps-run", "labelled.csv", boxes="detections.json", pool="sequence")
    from_set = evaluate("traps-run", "traps", pool="sequence")
    assert from_frames["by_group"] == from_set["by_group"]
