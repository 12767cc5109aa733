import os
import re
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.special import softmax

from longtail import models
from longtail.common.errors import UserError
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.trainer.config.settings import user_code
from longtail.trainer.evaluation.ood import MEANS, THRESHOLD
from longtail.trainer.export import export as exporting
from longtail.trainer.inference.predictor import Predictor
from longtail.trainer.model.files import load_model, read_model, save_model
from tests.helpers import ROOT, results, train
from tests.samples import COUNTS, class_folders
from tests.trainer.inference.views import probabilities_of, view_of

OWN_HEADS = """
from pathlib import Path

from longtail.trainer.model.heads import Head, LinearClassifier

Path(__file__).with_name("ran").touch()


class Doubled(LinearClassifier):
    def folded(self):
        return 2 * self.weight, self.bias


class Bent(LinearClassifier):
    def forward(self, features, feature_map):
        return super().forward(features.tanh(), feature_map)


class Own(Head):
    bent: bool = False

    def build(self, backbone, outputs, previous):
        return (Bent if self.bent else Doubled)(backbone.width, outputs)
"""
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_reports")]


def snippet(page, holding):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    return next(block for block in blocks if holding in block)


def probabilities(predictor, files):
    return probabilities_of(predictor, np.stack([view_of(predictor, file.read_bytes()) for file in files])).numpy()


def flag_some(run, files):
    """Move the threshold into the widest gap between these images, where rounding cannot change a flag."""
    stored, features = read_model(run), torch.from_numpy(Predictor(run).embed(files))
    cosines = (torch.nn.functional.normalize(features) @ stored.extras[MEANS].T).amax(1).sort().values
    threshold = cosines[cosines.diff().argmax() :][:2].mean()
    save_model(run / "model.safetensors", stored.network(), stored.metadata, stored.extras | {THRESHOLD: threshold})


@pytest.mark.processes
@pytest.mark.parametrize(
    ("recipe", "model", "prior", "kind"),
    [
        ("three-head", "cifar_resnet8", "other", "onnx"),
        ("crt", "cifar_resnet8", "balanced", "pt2"),
        ("ldam", "timm/test_vit", "other", "onnx"),
    ],
)
def test_the_manuals_snippets_give_what_predict_does(
    cli, photo_set, photos, tmp_path, monkeypatch, capsys, recipe, model, prior, kind
):
    monkeypatch.chdir(tmp_path)
    run = train(recipe, photo_set, tmp_path / "my-run", f"model={model}", "image_size=32")
    assert results(run)["prior"] == prior
    flag_some(run, photos)
    wanted = "train" if prior == "balanced" else "balanced"
    for each in ("safetensors", kind):
        cli("export", run, "--format", each, "--out", f"model.{each}", "--prior", wanted)
    assert b"site-packages" not in (tmp_path / f"model.{kind}").read_bytes()
    predictor = Predictor(run, wanted)
    expected, rows = probabilities(predictor, photos), predictor.predict(photos)
    flags = [row.unfamiliar for row in rows]
    assert set(flags) == {True, False}

    exported = Predictor("model.safetensors")
    assert (exported.prior, exported.metadata.architecture.head["name"]) == (wanted, "linear")
    np.testing.assert_allclose(probabilities(exported, photos), expected, atol=1e-4)
    assert [row.unfamiliar for row in exported.predict(photos)] == flags

    shutil.copy(photos[0], "photo.jpg")
    names = {}
    for page, holding in (
        ("images.md", "def fitted"),
        ("models.md", "def network_input"),
        ("models.md", f"model.{kind}"),
    ):
        exec(snippet(page, holding), names)
    assert capsys.readouterr().out == f"{rows[0].label} {flags[0]}\n"
    assert (names["about"]["classes"], names["about"]["prior"]) == (list(COUNTS), wanted)
    images = np.concatenate([names["network_input"](file, names["about"]["preprocessing"]) for file in photos])
    if kind == "onnx":
        logits, unfamiliar = names["session"].run(["logits", "unfamiliar"], {"images": images})
    else:
        logits, unfamiliar = (values.numpy() for values in names["model"](torch.from_numpy(images)).values())
    np.testing.assert_allclose(softmax(logits, 1), expected, atol=5e-3)
    assert unfamiliar.tolist() == flags
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)).save("photo.jpg")
    exec(snippet("models.md", f"model.{kind}"), names)
    assert capsys.readouterr().out.endswith(" True\n")


def test_the_manuals_python_example_runs(photo_run, photos, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my-run").symlink_to(photo_run)
    shutil.copy(photos[0], "photo.jpg")
    exec(snippet("models.md", "longtail.Predictor"), {})
    assert len({line.split()[-2][:5] for line in capsys.readouterr().out.splitlines()}) == 2


def test_an_export_with_some_classes_ruled_out_can_be_shifted_back(photo_run, photos, tmp_path):
    out = tmp_path / "model.safetensors"
    assert models.export(photo_run, format="safetensors", out=out, prior={"eel": 3, "fox": 1}) == "custom"
    assert {row.label for row in Predictor(out).predict(photos, top_k=6)} == {"eel", "fox"}
    own, shifted_back = (probabilities(Predictor(model, "train"), photos) for model in (photo_run, out))
    np.testing.assert_allclose(shifted_back, own, atol=1e-4)


@pytest.mark.parametrize("kind", ["safetensors", "pt2"])
def test_an_export_holds_no_thumbnail_or_full_hash_of_an_image(photo_run, photo_set, tmp_path, kind):
    models.export(photo_run, format=kind, out=tmp_path / "model")
    train_split = ShardSet(photo_set).split("train")
    records = [record.tobytes() for record in (*train_split.signatures(), *train_split.index["content"])]
    (kept,) = photo_run.glob("trained-images-*")
    assert all(record in kept.read_bytes() for record in records)
    for model in (tmp_path / "model", photo_run / "model.safetensors"):
        assert not any(record in model.read_bytes() for record in records)


def test_an_export_that_dies_before_it_is_named_leaves_no_file(photo_run, tmp_path, monkeypatch):
    def die(*arguments):
        assert not (tmp_path / "model").exists()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        for name in ("link", "replace"):
            patch.setattr(os, name, die)
        with pytest.raises(KeyboardInterrupt):
            models.export(photo_run, format="safetensors", out=tmp_path / "model")
    assert models.export(photo_run, format="safetensors", out=tmp_path / "model") == "train"


def test_of_two_exports_to_one_file_the_later_fails(photo_run, tmp_path, monkeypatch):
    def overtaken(*arguments, made=exporting.model_bytes):
        monkeypatch.undo()
        models.export(photo_run, format="safetensors", out=tmp_path / "model", prior="train")
        return made(*arguments)

    monkeypatch.setattr(exporting, "model_bytes", overtaken)
    with pytest.raises(UserError, match="exists already"):
        models.export(photo_run, format="safetensors", out=tmp_path / "model", prior="balanced")
    assert Predictor(tmp_path / "model").prior == "train"


def with_own_head(data, folder, monkeypatch, bent):
    """The run and the file, as another process would find them."""
    (file := folder / "heads.py").write_text(OWN_HEADS)
    run = train("ce", data, folder / "run", f"stages.0.head={{name: '{file}:Own', bent: {bent}}}", "epochs=1")
    (folder / "ran").unlink()
    monkeypatch.setattr(user_code, "_files", {})
    return run, file


def test_a_linear_head_of_ones_own_is_shipped_without_its_code(tiny_set, photos, tmp_path, monkeypatch):
    run, _ = with_own_head(tiny_set, tmp_path, monkeypatch, bent=False)
    settings, weights = read_model(run).trained_head()
    assert settings["name"].endswith("heads.py:Own")
    assert torch.equal(load_model(run)[0].head.weight, 2 * weights["weight"])
    assert Predictor(run).predict(photos[0])
    assert not (tmp_path / "ran").exists()


def test_any_other_head_runs_only_when_its_file_is_named(cli, photos, tmp_path, monkeypatch):
    source = class_folders(tmp_path / "source")
    shutil.rmtree(source / "train" / "bee")  # a class id without an output
    cli("shard", source, "--out", tmp_path / "set")
    run, file = with_own_head(tmp_path / "set", tmp_path, monkeypatch, bent=True)
    commands = [
        ("predict", run, photos[0]),
        ("audit", run, "--data", tmp_path / "set"),
        ("export", run, "--format", "pt2", "--out", tmp_path / "model.pt2"),
    ]
    for words in commands:
        monkeypatch.setattr(user_code, "_files", {})
        cli(*words, fails="--code heads.py")
        assert not (tmp_path / "ran").exists()
        cli(*words, "--code", file)
        (tmp_path / "ran").unlink()
    cli("export", run, "--format", "safetensors", "--out", tmp_path / "plain", fails="not one linear layer")

    predictor = Predictor(run)
    pixels = torch.from_numpy(view_of(predictor, photos[0].read_bytes()).copy()).permute(2, 0, 1)[None]
    logits = torch.export.load(tmp_path / "model.pt2").module()(predictor.network.normalised(pixels))["logits"]
    by_name = dict(zip(predictor.metadata.classes, logits.softmax(1)[0].tolist(), strict=True))
    expected = {row.label: row.probability for row in predictor.predict(photos[0], top_k=6)}
    assert by_name == pytest.approx(expected | {"bee": 0}, abs=1e-5)
