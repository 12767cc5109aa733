from types import SimpleNamespace

import pytest

from longtail.trainer.distributed import group

VIT = "timm/vit_small_patch14_dinov2.lvd142m"


@pytest.mark.parametrize(
    ("changes", "native", "chosen"),
    [
        ({}, True, "bf16"),
        ({"pretrained": False, "start": "run"}, True, "bf16"),
        ({"model": "timm/resnet50.a1_in1k"}, True, "bf16"),
        ({}, False, "fp32"),
        ({"pretrained": False}, True, "fp32"),
        ({"pretrained": False, "precision": "half"}, True, "bf16"),
        ({"precision": "half"}, False, "fp32"),
        ({"precision": "fp32"}, True, "fp32"),
        ({"model": "timm/efficientnet_b0"}, True, "fp32"),
        ({"model": "cifar_resnet32", "pretrained": "file"}, True, "fp32"),
    ],
)
def test_a_cpu_tunes_in_bf16_only_where_that_is_faster(changes, native, chosen, monkeypatch):
    monkeypatch.setattr("longtail.trainer.distributed.precision.has_native_bf16", lambda: native)
    monkeypatch.setattr("torch.ops.mkldnn._is_mkldnn_bf16_supported", lambda: True)
    config = SimpleNamespace(**{"precision": "auto", "model": VIT, "pretrained": True, "start": None} | changes)
    assert group.ProcessGroup().precision(config) == chosen
