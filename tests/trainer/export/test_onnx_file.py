import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F

from longtail import models
from longtail.common.errors import UserError
from longtail.trainer.config.settings.images import Preprocessing
from longtail.trainer.evaluation.ood import MEANS, THRESHOLD, Familiarity
from longtail.trainer.export import onnx_file
from longtail.trainer.model.files import save_model
from longtail.trainer.model.metadata import ModelMetadata
from longtail.trainer.model.network import Architecture, Network

CLASSES = 20_000
pytestmark = pytest.mark.slow


def test_a_model_too_large_for_one_file_has_its_weights_beside_it_and_its_head_once(tmp_path, monkeypatch):
    torch.manual_seed(0)
    shape = {"image_size": 8, "preprocessing": Preprocessing(), "head": {"name": "linear"}, "outputs": CLASSES}
    network = Network.untrained(Architecture(model="cifar_resnet8", norm="batch", **shape)).eval()
    classes = {"classes": list(map(str, range(CLASSES))), "train_counts": [2] * CLASSES, "prior": None}
    pixels = torch.randint(256, (16, 1, 1, 3)).expand(-1, 8, 8, -1).permute(0, 3, 1, 2)
    output = network(pixels)
    means = F.normalize(torch.cat([output.features[:1].detach(), torch.randn(CLASSES - 1, 64)]))
    cosines = (F.normalize(output.features) @ means[0]).detach().sort().values
    extras = {MEANS: means, THRESHOLD: cosines[cosines.diff().argmax() :][:2].mean()}
    metadata = ModelMetadata(architecture=network.architecture, short_side=8, **classes)
    save_model(tmp_path / "model.safetensors", network, metadata, extras)

    monkeypatch.setattr(onnx_file, "LARGEST_FILE", 1 << 20)
    made = []
    monkeypatch.setattr("longtail.trainer.export.export.write_onnx", lambda out, model: made.append(model))
    models.export(tmp_path, format="onnx", out=tmp_path / "out" / "model.onnx")
    (tmp_path / "taken.onnx.data").write_text("mine")
    with pytest.raises(UserError, match=r"taken\.onnx\.data exists"):
        onnx_file.write_onnx(tmp_path / "taken.onnx", made[0])
    onnx_file.write_onnx(tmp_path / "out" / "model.onnx", made[0])

    moved = (tmp_path / "out").rename(tmp_path / "moved")
    sizes = {file.name: file.stat().st_size for file in moved.iterdir()}
    assert sizes.keys() == {"model.onnx", "model.onnx.data"}
    assert sizes["model.onnx"] < 1 << 20
    assert sizes["model.onnx.data"] < 1.6 * network.head.weight.nbytes
    session = onnxruntime.InferenceSession(moved / "model.onnx")
    logits, unfamiliar = session.run(["logits", "unfamiliar"], {"images": network.normalised(pixels).numpy()})
    np.testing.assert_allclose(logits, output.logits.detach(), atol=1e-4)
    assert unfamiliar.tolist() == Familiarity(extras)(output.features, pixels).tolist()
    assert set(unfamiliar) == {True, False}
