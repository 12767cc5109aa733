"""Quantised ONNX exports, and `eval` of an ONNX file."""

import json

import numpy as np
import pytest

from tests.helpers import need_extra, results, train
from tests.samples import fill

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_reports")]
RUNS = {
    "convolutional": ("ce", "epochs=6"),
    "transformer": (
        "finetune",
        "model=timm/test_vit",
        "pretrained=false",
        "image_size=32",
        "epochs=1",
        "batch_size=16",
    ),
}


@pytest.fixture(autouse=True)
def quick_timing(monkeypatch):
    need_extra("onnxscript")
    monkeypatch.setattr("longtail.trainer.export.int8_export.TIMED_SECONDS", 0)


@pytest.mark.parametrize("kind", RUNS)
def test_an_int8_file_is_quantised_and_scores_as_export_says(cli, tiny_set, tmp_path, kind):
    import onnx

    recipe, *settings = RUNS[kind]
    run, file = train(recipe, tiny_set, tmp_path / "run", *settings), tmp_path / "small.onnx"
    table = cli("export", run, "--format", "onnx", "--int8", "--data", tiny_set, "--out", file).out
    rows = {line.split()[0]: line.split() for line in table.splitlines()}
    assert float(rows["float32"][3]) == pytest.approx(results(run)["top1"], abs=0.05)

    sizes = [(weight.data_type, np.prod(weight.dims)) for weight in onnx.load(file).graph.initializer]
    assert sum(size for kind, size in sizes if kind == onnx.TensorProto.INT8) > 0.7 * sum(size for _, size in sizes)
    assert_sums_cannot_overflow(onnx.load(file))
    ours, theirs = (json.loads(cli("eval", model, "--data", tiny_set, "--json").out) for model in (file, run))
    assert ours["top1"] == pytest.approx(float(rows["int8"][3]), abs=0.05)
    assert ours["top1"] == theirs["top1"]
    assert confidence(ours) == pytest.approx(confidence(theirs), abs=3)
    assert confidence(ours) != confidence(theirs)
    cli("eval", file, "--data", tiny_set, "--split", "train", fails="trained")


def assert_sums_cannot_overflow(model):
    """Without VNNI, x86 adds two products of a uint8 activation and an int8 weight in a saturating int16."""
    from onnx import numpy_helper

    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    inputs = [node.input[0] for node in model.graph.node if node.op_type == "DequantizeLinear"]
    weights = [stored[name].astype(int) for name in inputs if name in stored and stored[name].dtype == np.int8]
    assert 2 * 255 * max(np.abs(values).max() for values in weights) <= np.iinfo(np.int16).max


def test_no_score_covers_the_images_that_calibrated_an_int8_file(cli, tiny_set, tmp_path, monkeypatch):
    monkeypatch.setattr("longtail.trainer.export.int8_export.CALIBRATION_IMAGES", 8)
    run, file = train("ce", tiny_set, tmp_path / "run", "epochs=1"), tmp_path / "small.onnx"
    cli("shard", fill(tmp_path / "field", {"ant": 10, "bee": 10}, first=700), "--out", tmp_path / "set")
    said = cli("export", run, "--format", "onnx", "--int8", "--data", tmp_path / "set", "--out", file).err
    assert "Scored on 12 " in said
    assert json.loads(cli("eval", file, "--data", tmp_path / "field", "--json").out)["left_out"]["trained_on"] == 8


def confidence(scores):
    return sum(row["confidence"] * row["images"] for row in scores["calibration"]["bins"]) / scores["images"]


def test_an_onnx_file_keeps_its_prior_and_takes_another(cli, tiny_set, tmp_path):
    run, file = train("ce", tiny_set, tmp_path / "run", "epochs=2"), tmp_path / "MODEL.ONNX"
    cli("export", run, "--format", "onnx", "--prior", "balanced", "--out", file)
    for of_file, of_run in (((), ("--prior", "balanced")), (("--prior", "train"), ())):
        ours, theirs = (
            json.loads(cli("eval", model, "--data", tiny_set, "--json", *words).out)
            for model, words in ((file, of_file), (run, of_run))
        )
        assert (ours["per_class"], ours["prior"]) == (theirs["per_class"], theirs["prior"])
        assert confidence(ours) == pytest.approx(confidence(theirs), rel=1e-4)

    cli("audit", file, "--data", tiny_set, fails="an export for another runtime")

    import onnx

    assert (onnx.load(file).ir_version, onnx.load(file).opset_import[0].version) == (8, 18)
    foreign = onnx.load(file)
    del foreign.metadata_props[:]
    onnx.save(foreign, tmp_path / "foreign.onnx")
    cli("eval", tmp_path / "foreign.onnx", "--data", tiny_set, fails="Export it again")
    (tmp_path / "damaged.onnx").write_bytes(file.read_bytes()[:999])
    cli("eval", tmp_path / "damaged.onnx", "--data", tiny_set, fails="cannot open")
    where = ("--out", tmp_path / "refused")
    cli("export", run, "--format", "onnx", "--int8", *where, fails="Give both")
    cli("export", run, "--format", "pt2", "--int8", "--data", tiny_set, *where, fails="is for --format onnx")


def mobile_like(huge_channel=1.0, huge_input=1.0):
    """Convolutions whose function is the same for any sizes of one channel of the middle map, and of the first."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    first, second, expand, project, wide = (
        nn.Conv2d(*sides, 1) for sides in ((3, 8), (8, 8), (8, 256), (256, 32), (32, 256))
    )
    with torch.no_grad():
        for maker, reader, factor in ((first, second, huge_input), (project, wide, huge_channel)):
            maker.weight[0] *= factor
            maker.bias[0] *= factor
            reader.weight[:, 0] /= factor
    return nn.Sequential(
        first, nn.ReLU(), second, nn.ReLU(), expand, nn.ReLU(), project, wide, nn.ReLU(), nn.Conv2d(256, 64, 1)
    )


@pytest.mark.parametrize("fault", [{"huge_channel": 300}, {"huge_input": 300}], ids=str)
def test_what_int8_would_ruin_stays_in_float(tmp_path, fault):
    import onnx
    import onnxruntime
    import torch

    from longtail.trainer.export.int8 import quantised

    network, images = mobile_like(**fault).eval(), torch.randn(24, 3, 8, 8)
    model = torch.onnx.export(network, (images[:8],), input_names=["images"], verbose=False).model_proto
    small = quantised(model, [images[:8].numpy(), images[8:16].numpy()], tmp_path)
    assert_sums_cannot_overflow(small)
    (ours,) = onnxruntime.InferenceSession(small.SerializeToString()).run(None, {"images": images[16:].numpy()})
    exact = network(images[16:]).detach().numpy()
    assert (ours - exact).std((0, 2, 3)).mean() < 0.2 * exact.std((0, 2, 3)).mean()
    assert [64, 256, 1, 1] in [one.dims for one in small.graph.initializer if one.data_type == onnx.TensorProto.INT8]
