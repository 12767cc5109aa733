"""What would run on a GPU, rehearsed on a pretend one: no mixed devices, and no wait for the device within a step."""

from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import longtail
from longtail.trainer.inference import streaming
from tests.helpers import SELF_CONTAINED_RECIPES, assert_same_weights, job, need, train
from tests.pretend_gpu import rehearsal
from tests.pretend_gpu.runtime import IS_KNOWN_BUILD
from tests.trainer.engine.test_curves import short

pytestmark = pytest.mark.processes

TWO_STEPS = ("epochs=1", "batch_size=24", "workers=0")
FP32 = ("precision=fp32", "workers=0", "norm=group", "lr=0.002", "epochs=1")
OPTIONS = {
    "patches": ("finetune", *short("lift"), "batch_size=24", "workers=0", "cuda_graphs=true"),
    "float32": ("drw", *FP32),
    "graphs": ("drw", *FP32, "cuda_graphs=true", "fused_optimizer=true", "overlap_copies=true"),
    "hooks": ("ce", *TWO_STEPS, "optimizer.ema=0.5", "optimizer.clip_norm=1", "optimizer.kind=adamw"),
    "two passes": ("bcl", *TWO_STEPS, "accumulate=2", "optimizer.sam=0.05"),
    "sam in graphs": ("drw", *FP32, "cuda_graphs=true", "optimizer.sam=0.05"),
    "augmentations": ("ce", *TWO_STEPS, "augment={crop: resized, jitter: 0.4, randaugment_ops: 2, cutout: 0.3}"),
}


class ReadsItsValue(longtail.Loss):
    def per_sample(self, logits, labels, batch):
        return logits[:, 0] * logits.max().item()


def train_with_a_wait(data, out):
    longtail.train(
        "ce", *job("ce", data, *TWO_STEPS).overrides, data=data, out=out, stages={"0": {"loss": ReadsItsValue}}
    )


class Overflows(longtail.Loss):
    def per_sample(self, logits, labels, batch):
        return 1e20 * logits[:, 0]


def train_with_skipped_steps(data, out):
    settings = job("ce", data, *TWO_STEPS, "precision=fp16", "fused_optimizer=true").overrides
    torch.use_deterministic_algorithms(True)  # which fills uninitialised memory with NaN
    try:
        longtail.train("ce", *settings, data=data, out=out, stages={"0": {"loss": Overflows}})
    finally:
        torch.use_deterministic_algorithms(False)


def predict_on_the_device(run, photos):
    predictor = longtail.Predictor(run)
    assert predictor.device.type == "cuda"
    assert predictor.predict(photos)
    with mock.patch.object(streaming, "LARGEST_GPU_BATCH", 8):
        for name in ("computed.csv", "partly-cached.csv"):
            longtail.predict(run, photos, out=run / name, precision="half")


def audit_on_the_device(run, data):
    assert len(longtail.audit(run, data, top=3)) == 3


@pytest.fixture(scope="module")
def rehearsed(tiny_set, tmp_path_factory):
    need(IS_KNOWN_BUILD, "a CUDA build of torch that the pretend GPU knows")
    top = tmp_path_factory.mktemp("rehearsed")
    settings = {name: (name, *short(name), *TWO_STEPS) for name in SELF_CONTAINED_RECIPES} | OPTIONS
    settings["under-sampling"] += ("batch_size=6",)
    tasks = {
        name: (rehearsal.train, job(recipe, tiny_set, *rest), top / name) for name, (recipe, *rest) in settings.items()
    }
    taught = (
        f"teacher={top / 'ce'}",
        f"unlabelled={tiny_set.parent / 'source' / 'train'}",
        "model=timm/test_resnet",
        "image_size=64",
    )
    tasks["student"] = rehearsal.train, job("student", tiny_set, *short("student"), *TWO_STEPS, *taught), top / "small"
    tasks["predict"] = predict_on_the_device, top / "ce", tiny_set.parent / "source" / "test"
    tasks["audit"] = audit_on_the_device, top / "ce", tiny_set
    tasks["float16"] = train_with_skipped_steps, tiny_set, top / "float16"
    tasks["a wait"] = train_with_a_wait, tiny_set, top / "wait"
    tasks["mixed devices"] = (rehearsal.mix_devices,)
    return top, rehearsal.rehearse(tasks)


@pytest.mark.parametrize("name", [*SELF_CONTAINED_RECIPES, *OPTIONS, "student", "float16", "predict", "audit"])
def test_it_runs_without_waiting_for_the_device(rehearsed, name):
    _, faults = rehearsed
    assert not faults[name], "\n".join(faults[name])


def test_the_rehearsal_notices_both_kinds_of_fault(rehearsed):
    _, faults = rehearsed
    assert faults["a wait"][0].startswith("_local_scalar_dense")
    assert "found cuda:0 and cpu" in faults["mixed devices"][0]


def test_the_device_and_its_faster_options_give_the_weights_of_the_cpu(rehearsed, tiny_set, tmp_path, no_reports):
    top, _ = rehearsed
    train("drw", tiny_set, tmp_path, *FP32)
    for name in ("float32", "graphs"):
        assert_same_weights(tmp_path, top / name, 2e-4)


def test_fused_sgd_survives_a_skipped_first_step(rehearsed):
    run = rehearsed[0] / "float16"
    checkpoint = load_file(run / "checkpoints" / "01-train.end.safetensors")
    momenta = [value for name, value in checkpoint.items() if "momentum" in name]
    assert momenta
    assert all(torch.equal(value, torch.zeros_like(value)) for value in momenta)
