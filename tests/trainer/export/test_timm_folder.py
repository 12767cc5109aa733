import re

import numpy as np
import pytest
import torch

import longtail
from longtail.trainer.model.files import read_model, write_model
from tests.helpers import results, train

pytestmark = pytest.mark.usefixtures("no_reports")
LORA = ("model=timm/test_vit", "image_size=32", "network={name: lora, rank: 2}")


def by_the_card(folder, photo):
    """Run the model card's own code, which imports only timm and Pillow, and return each class's probability."""
    (code,) = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)
    exec(code.replace("FOLDER", str(folder)).replace("photo.jpg", str(photo)), names := {})
    return dict(zip(names["model"].pretrained_cfg["label_names"], names["probabilities"].tolist(), strict=True))


def with_large_adapters(run):
    stored, random = read_model(run), torch.Generator().manual_seed(0)
    large = {name: torch.randn(B.shape, generator=random) for name, B in stored.weights.items() if name.endswith(".B")}
    write_model(run / "model.safetensors", stored._replace(weights=stored.weights | large))


@pytest.mark.parametrize(
    "settings",
    [
        (*LORA, "stages.0.head=cosine", "preprocessing={fit: squash, mean: [0.1, 0.9, 0.5]}"),
        ("model=resnet10", "image_size=32", "preprocessing={fit: pad}"),
        ("model=timm/test_convnext", "image_size=32", "preprocessing={crop_fraction: 0.8, interpolation: bicubic}"),
    ],
    ids=["lora-cosine", "resnet10", "convnext"],
)
def test_timm_gives_predicts_probabilities(settings, photo_set, tmp_path, cli):
    run, folder = train("ce", photo_set, tmp_path / "run", "epochs=1", "lr=0.002", *settings), tmp_path / "hub"
    with_large_adapters(run)
    cli("export", run, "--format", "timm", "--out", folder, "--prior", "balanced")
    predictor = longtail.Predictor(run, prior="balanced")
    for photo in sorted(photo_set.parent.glob("source/test/*/*"))[::5]:
        ours = {row.label: row.probability for row in predictor.predict(photo, top_k=6)}
        assert np.ptp(list(ours.values())) > 0.05
        assert by_the_card(folder, photo) == pytest.approx(ours, abs=0.01)
    card = (folder / "README.md").read_text()
    assert f"| top-1 | {results(run)['top1']:.1f} |" in card
    assert "65 images of 6 classes" in card and str(tmp_path) not in card


def test_finetune_with_its_default_adapters_goes_to_timm(photo_set, tmp_path, cli):
    run = train("finetune", photo_set, tmp_path / "run", "model=timm/test_vit", "pretrained=false", "image_size=32")
    assert any(".adapter." in name for name in read_model(run).weights)
    cli("export", run, "--format", "timm", "--out", tmp_path / "hub")
    photo = next(photo_set.parent.glob("source/test/*/*"))
    ours = {row.label: row.probability for row in longtail.Predictor(run).predict(photo, top_k=6)}
    assert by_the_card(tmp_path / "hub", photo) == pytest.approx(ours, abs=0.05)


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ((*LORA, "network=adaptformer"), "Train with network=lora"),
        (("model=timm/test_resnet", "layers=3"), "Train with layers=1"),
        (("model=timm/test_resnet", "network=standardised"), "has network=standardised"),
        ((), "Train with model=timm/NAME"),
    ],
)
def test_a_model_that_timm_cannot_hold_is_refused_with_the_setting_to_change(settings, advice, tiny_set, tmp_path, cli):
    run = train("ce", tiny_set, tmp_path / "run", "stages=[{action: class-means, head: cosine}]", *settings)
    cli("export", run, "--format", "timm", "--out", tmp_path / "hub", fails=advice)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
