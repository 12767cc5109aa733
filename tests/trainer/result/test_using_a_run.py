import csv
import io
import json
import re
from collections import Counter

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from torchvision import transforms

from longtail.trainer.result.predictor import Predictor
from tests.helpers import results, train
from tests.samples import COUNTS, class_folders, fill, photo_size

HOSTILE = ["<b>x", "=1+1", "a_b%", "蘭", "[red]x"]


@pytest.fixture(scope="module")
def run(photo_set, tmp_path_factory):
    return train("ce", photo_set, tmp_path_factory.mktemp("run"), "epochs=4")


def predicted(cli, *words):
    return json.loads(cli("predict", *words, "--json").out)


def right_by_class(rows):
    return Counter(row["label"] for row in rows if row["label"] == row["path"].split("/")[-2])


def test_predict_agrees_with_evaluation_on_images_that_sharding_shrank(cli, tmp_path):
    source = class_folders(tmp_path / "source", suffix="jpg", size=photo_size)
    cli("shard", source, "--out", tmp_path / "set", "--short-side", "20")
    found = results(train("ce", tmp_path / "set", tmp_path / "run"))
    rows = predicted(cli, tmp_path / "run", source / "test")
    assert right_by_class(rows) == {row["name"]: row["correct"] for row in found["per_class"] if row["correct"]}
    confidence = sum(bucket["confidence"] * bucket["images"] for bucket in found["calibration"]["bins"])
    assert 100 * sum(row["probability"] for row in rows) == pytest.approx(confidence, rel=1e-5)


def test_a_prior_shifts_probabilities_by_bayes_rule_and_is_named(cli, run, photo_set):
    image = photo_set.parent / "source" / "test" / "fox" / "2000.jpg"
    own, balanced = (predicted(cli, run, image, "--top-k", "6", *option) for option in ((), ("--prior", "balanced")))
    assert (own[0]["prior"], balanced[0]["prior"]) == ("train", "balanced")
    shifted = {row["label"]: row["probability"] / COUNTS[row["label"]] for row in own}
    expected = {label: value / sum(shifted.values()) for label, value in shifted.items()}
    assert {row["label"]: row["probability"] for row in balanced} == pytest.approx(expected, rel=1e-4)
    hits = right_by_class(predicted(cli, run, image.parent.parent, "--prior", "balanced")).total()
    assert results(run)["by_prior"]["balanced"]["top1"] == pytest.approx(100 * hits / 12)


def test_a_bad_image_is_named_and_the_rest_are_predicted(cli, run, tmp_path):
    fill(tmp_path, {"a": 2})
    (tmp_path / "a" / "broken.jpg").write_text("no")
    assert len(json.loads(cli("predict", run, tmp_path, "--json", fails="broken.jpg").out)) == 2
    cli("predict", tmp_path, tmp_path, fails="has no model.safetensors")


@pytest.mark.parametrize(
    ("recipe", "model", "prior"),
    [
        ("three-head", "cifar_resnet8", "balanced"),
        ("lws", "cifar_resnet8", "balanced"),
        ("ldam", "timm/test_vit", "train"),
    ],
)
def test_exports_give_the_runs_probabilities(cli, photo_set, tmp_path, recipe, model, prior):
    run = train(recipe, photo_set, tmp_path / "run", f"model={model}", "image_size=32")
    assert results(run)["prior"] == prior
    wanted = "train" if prior == "balanced" else "balanced"
    files = sorted((photo_set.parent / "source" / "test").glob("*/*"))
    predictor = Predictor(run, wanted)
    views = np.stack([predictor.view(file.read_bytes()) for file in files])
    expected = predictor.probabilities(views).numpy()
    for kind in ("safetensors", "onnx"):
        cli("export", run, "--format", kind, "--out", tmp_path / f"model.{kind}", "--prior", wanted)
    cli("export", run, "--format", "onnx", "--out", tmp_path / "model.onnx", fails="exists already")
    exported = Predictor(tmp_path / "model.safetensors")
    assert (exported.prior, exported.metadata.architecture.head["name"]) == (wanted, "linear")
    np.testing.assert_allclose(exported.probabilities(views), expected, atol=1e-4)

    # As someone would who has only the ONNX file.
    assert b"site-packages" not in (tmp_path / "model.onnx").read_bytes()
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    about = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    steps = about["preprocessing"]
    prepare = transforms.Compose(
        [
            transforms.Resize(steps["resize_short_side"]),
            transforms.CenterCrop(steps["image_size"]),
            transforms.ToTensor(),
            transforms.Normalize(steps["mean"], steps["std"]),
        ]
    )
    images = np.stack([prepare(Image.open(file)) for file in files])
    logits = np.concatenate([session.run(None, {"images": batch})[0] for batch in (images[:1], images[1:])])
    assert about["classes"] == list(COUNTS)
    np.testing.assert_allclose(np.exp(logits) / np.exp(logits).sum(1, keepdims=True), expected, atol=5e-3)


def test_class_names_stay_text(cli, tmp_path):
    source = class_folders(tmp_path / "source", dict(zip(HOSTILE, (9, 5, 3, 2, 2), strict=True)))
    assert all(name in cli("shard", source, "--out", tmp_path / "set").out for name in HOSTILE)
    run = train("ce", tmp_path / "set", tmp_path / "run", "lr=1e-9", "epochs=1")
    page = (run / "report.html").read_text()
    assert "&lt;b&gt;x" in page
    assert "<b>x" not in page
    assert not re.search(r"""(src|href)="(?!data:)""", page)
    words = ("predict", run, source / "val", "--top-k", "5")
    assert all(name in cli(*words).out for name in HOSTILE)
    assert {row["label"] for row in csv.DictReader(io.StringIO(cli(*words, "--csv").out))} == {*HOSTILE, "'=1+1"} - {
        "=1+1"
    }
