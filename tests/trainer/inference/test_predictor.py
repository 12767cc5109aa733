import csv
import io
import json
import pickle
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas
import pytest
import torch
from PIL import ExifTags, Image, ImageCms
from scipy.special import softmax

import longtail
from longtail.trainer.inference.predictor import Prediction, Predictor
from longtail.trainer.model.files import load_model, read_model, save_model
from tests.helpers import ROOT, results, train
from tests.samples import COUNTS, class_folders, fill, photo_size, picture
from tests.trainer.inference.views import view_of

HOSTILE = ["<b>x", "=1+1", "a_b%", "蘭", "[red]x"]


def predicted(cli, *words):
    return json.loads(cli("predict", *words, "--json").out)


def right_by_class(rows):
    return Counter(row["label"] for row in rows if row["label"] == row["path"].split("/")[-2])


def test_predict_agrees_with_evaluation_on_images_that_sharding_shrank(cli, tmp_path, no_reports):
    source = class_folders(tmp_path / "source", suffix="jpg", size=photo_size)
    cli("shard", source, "--out", tmp_path / "set", "--short-side", "20")
    found = results(train("ce", tmp_path / "set", tmp_path / "run", "preprocessing.five_crops=true"))
    rows = predicted(cli, tmp_path / "run", source / "test")
    assert right_by_class(rows) == {row["name"]: row["correct"] for row in found["per_class"] if row["correct"]}
    confidence = sum(bucket["confidence"] * bucket["images"] for bucket in found["calibration"]["bins"])
    assert 100 * sum(row["probability"] for row in rows) == pytest.approx(confidence, rel=1e-5)


def test_a_prior_shifts_probabilities_by_bayes_rule_and_is_named(cli, photo_run, photo_set):
    image = photo_set.parent / "source" / "test" / "fox" / "2000.jpg"
    own, balanced = (
        predicted(cli, photo_run, image, "--top-k", "6", *option) for option in ((), ("--prior", "balanced"))
    )
    assert (own[0]["prior"], balanced[0]["prior"]) == ("train", "balanced")
    shifted = {row["label"]: row["probability"] / COUNTS[row["label"]] for row in own}
    expected = {label: value / sum(shifted.values()) for label, value in shifted.items()}
    assert {row["label"]: row["probability"] for row in balanced} == pytest.approx(expected, rel=1e-4)
    hits = right_by_class(predicted(cli, photo_run, image.parent.parent, "--prior", "balanced")).total()
    assert results(photo_run)["by_prior"]["balanced"]["top1"] == pytest.approx(100 * hits / 12)


def test_a_prior_file_shifts_probabilities_and_rules_out_the_classes_it_lacks(cli, photo_run, photos, tmp_path):
    (tmp_path / "mix.csv").write_text("class,count\neel,30\nbee,10\n")
    own = {row["label"]: row["probability"] for row in predicted(cli, photo_run, photos[0], "--top-k", "6")}
    shifted = {name: own[name] * count / COUNTS[name] for name, count in (("eel", 30), ("bee", 10))}
    rows = predicted(cli, photo_run, photos[0], "--top-k", "6", "--prior", tmp_path / "mix.csv")
    expected = {name: value / sum(shifted.values()) for name, value in shifted.items()}
    assert {row["label"]: row["probability"] for row in rows} == pytest.approx(expected, rel=1e-4)
    assert rows[0]["prior"] == "mix.csv"
    cli("predict", photo_run, photos[0], "--prior", "balance", fails="must be 'balanced', 'train' or a table")


def test_a_bad_image_is_named_and_the_rest_are_predicted(cli, photo_run, tmp_path):
    fill(tmp_path, {"a": 2})
    (tmp_path / "a" / "broken.jpg").write_text("no")
    assert len(json.loads(cli("predict", photo_run, tmp_path, "--json", fails="broken.jpg").out)) == 2
    cli("predict", tmp_path, tmp_path, fails="has no model.safetensors")


def test_an_image_gives_the_same_in_every_form(photo_run, tmp_path):
    upright, exif = picture(0, 77, (60, 40)), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    file = tmp_path / "turned.png"
    upright.transpose(Image.Transpose.ROTATE_90).save(file, exif=exif)
    array, predictor = np.asarray(upright), Predictor(longtail.Run(photo_run))
    forms = [file, str(file), file.read_bytes(), Image.open(file), upright.convert("RGBA"), array]
    with ThreadPoolExecutor(1) as other_thread:
        rows = other_thread.submit(predictor.predict, forms).result()
    assert [row.path for row in rows] == [str(file)] * 2 + [f"<image {at}>" for at in range(2, 6)]
    assert [row.probability for row in rows] == pytest.approx([rows[0].probability] * 6, abs=1e-6)
    assert [len(predictor.predict(one)) for one in (*forms, np.stack([array] * 3))] == [1] * 6 + [3]
    features = predictor.embed([array, picture(1, 77)])
    weight, bias = (values.detach().numpy() for values in predictor.network.head.folded())
    assert softmax((features @ weight.T + bias) / predictor.metadata.temperature, 1)[0].max() == pytest.approx(
        rows[0].probability, abs=1e-5
    )
    for wrong in (array / 255, array.transpose(2, 0, 1), b"no", 3):
        with pytest.raises(longtail.UserError, match=r"no image|not an image|not int"):
            predictor.predict(wrong)


@pytest.mark.parametrize(
    ("images", "cause"),
    [
        (Image.new("RGB", (9, 9)).crop((5, 5, 5, 9)), "<image 0>: it has no pixels"),
        (np.zeros((4, 0, 3), np.uint8), "is no image"),
        (np.uint8(3), "not uint8"),
        (pandas.DataFrame({"path": ["a.jpg"]}), "not DataFrame"),
        (pandas.Series(["gone.jpg"]), "gone.jpg does not exist"),
        (np.array(["gone.jpg"]), "gone.jpg does not exist"),
        ({"a.jpg": 1}, "not dict"),
        (io.BytesIO(b"a\nb"), "not BytesIO"),
        (torch.tensor(1), "not Tensor"),
        ([None], "not NoneType"),
        ("", "'' does not exist"),
    ],
)
def test_what_is_no_image_is_named(photo_run, images, cause):
    with pytest.raises(longtail.UserError, match=cause):
        Predictor(photo_run).predict(images)


def test_an_image_of_any_mode_is_read_and_keeps_its_metadata(photo_run):
    images = [Image.new(mode, (4, 4)) for mode in Image.MODES]
    for image in images:
        image.info["comment"] = "kept"
    assert len(Predictor(photo_run).predict(images)) == len(images)
    assert [image.mode for image in images if image.info != {"comment": "kept"}] == []


def test_an_argument_of_the_wrong_kind_is_named(photo_run, photos):
    for call, cause in (
        (lambda: Predictor(None), "The run must be a path"),
        (lambda: Predictor(photo_run, device="gpu"), "device='gpu'"),
        (lambda: Predictor(photo_run, device="cuda"), "device='cuda'"),
        (lambda: Predictor(photo_run, np.ones(6)), "The prior must be"),
        (lambda: Predictor(photo_run).predict(photos, top_k=1.5), "top_k must be a whole number"),
        (lambda: longtail.evaluate(photo_run, photos), "not a list"),
        (lambda: longtail.export(photo_run, format=None, out="model"), "format must be"),
    ):
        with pytest.raises(longtail.UserError, match=cause):
            call()
    assert Predictor(photo_run, pandas.Series({"eel": 1})).predict(photos[0])[0].label == "eel"


def test_a_generator_may_refill_its_array(photo_run):
    frames, buffer = [np.asarray(picture(label, 0)) for label in range(6)], np.zeros((16, 16, 3), np.uint8)
    refilled = (np.copyto(buffer, frame) or buffer for frame in frames)
    assert Predictor(photo_run).predict(refilled) == Predictor(photo_run).predict(frames)


def test_a_prediction_unpacks_as_four_and_keeps_its_flag():
    prediction = Prediction("a.jpg", "ant", 0.5, "train", True)
    assert list(prediction) == ["a.jpg", "ant", 0.5, "train"]
    assert pickle.loads(pickle.dumps(prediction)).unfamiliar is prediction._replace(label="bee").unfamiliar is True


def test_a_colour_that_no_class_has_is_unfamiliar(photo_run, photo_set):
    predictor = Predictor(photo_run)
    assert sum(row.unfamiliar for row in predictor.predict(photo_set.parent / "source" / "train")) <= 1
    stripes = np.tile(np.array([[0, 0, 0], [255, 0, 255]], np.uint8).repeat(2, 0), (16, 4, 1))
    assert predictor.predict(stripes)[0].unfamiliar is True


def test_a_model_from_scratch_flags_noise_or_gives_no_answer(photo_run, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (20, 32, 32, 3), np.uint8)
    stored = read_model(photo_run)
    extras = stored.extras | {"unfamiliar_below": torch.tensor(-1.0)}  # features to which everything is familiar
    for kept, expected in (
        (extras, True),
        ({name: extras[name] for name in ("class_means", "unfamiliar_below")}, None),
    ):
        save_model(tmp_path / "model.safetensors", stored.network(), stored.metadata, kept)
        assert {row.unfamiliar for row in Predictor(tmp_path).predict(noise)} == {expected}


def test_a_model_of_format_1_says_that_it_cannot_tell(cli, photos):
    answer = cli("predict", ROOT / "tests/data/format-1/finished", photos[0], "--json")
    assert json.loads(answer.out)[0]["unfamiliar"] is None
    assert "cannot tell" in answer.err


def test_logits_that_are_not_finite_are_an_error(cli, photo_run, photos, tmp_path):
    network, metadata = load_model(photo_run)
    network.head.weight.data[0] = 3e38
    save_model(tmp_path / "model.safetensors", network, metadata)
    assert json.loads(cli("predict", tmp_path, photos[0], "--json", fails="not finite").out) == []


def test_deep_images_are_scaled_as_the_training_images_were(cli, tmp_path, no_reports):
    for label, name in enumerate("ab"):
        (tmp_path / "scans" / name).mkdir(parents=True)
        for number in range(4):
            values = np.asarray(picture(label, number).convert("L")).astype(np.uint16) * 16
            Image.fromarray(values).save(tmp_path / "scans" / name / f"{number}.png")
    cli("shard", tmp_path / "scans", "--out", tmp_path / "set", "--split", "train")
    predictor = Predictor(train("ce", tmp_path / "set", tmp_path / "run", "epochs=1"))
    assert abs(view_of(predictor, (tmp_path / "scans/b/3.png").read_bytes()).mean() - values.mean() / 16) < 3


def test_a_colour_profile_is_applied_unless_the_model_was_trained_without(photo_run, tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    red_for_blue = srgb.replace(b"rXYZ", b"temp").replace(b"bXYZ", b"rXYZ").replace(b"temp", b"bXYZ")
    plain, tagged, image = tmp_path / "plain.png", tmp_path / "tagged.png", Image.new("RGB", (16, 16), (200, 0, 0))
    image.save(plain)
    image.save(tagged, icc_profile=red_for_blue)
    new, old = Predictor(photo_run), Predictor(ROOT / "tests/data/format-2/finished")
    assert view_of(new, tagged.read_bytes())[0, 0].tolist() == pytest.approx([0, 0, 200], abs=2)
    assert np.array_equal(view_of(old, tagged.read_bytes()), view_of(old, plain.read_bytes()))
    for predictor in (new, old):
        assert np.array_equal(predictor.embed(Image.open(tagged)), predictor.embed(tagged))


def test_class_names_stay_text(cli, tmp_path):
    source = class_folders(tmp_path / "source", dict(zip(HOSTILE, (9, 5, 3, 2, 2), strict=True)))
    assert all(name in cli("shard", source, "--out", tmp_path / "set").out for name in HOSTILE)
    run = train("ce", tmp_path / "set", tmp_path / "run", "lr=1e-9", "epochs=1")
    page = (run / "report.html").read_text()
    assert "&lt;b&gt;x" in page
    assert "<b>x" not in page
    assert not re.search(r"""(src|href)="(?!data:|#)""", page)
    words = ("predict", run, source / "val", "--top-k", "5")
    assert all(name in cli(*words).out for name in HOSTILE)
    assert {row["label"] for row in csv.DictReader(io.StringIO(cli(*words, "--csv").out))} == {*HOSTILE, "'=1+1"} - {
        "=1+1"
    }
