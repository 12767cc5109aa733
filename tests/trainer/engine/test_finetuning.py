"""The recipes for pretrained backbones, from training to export."""

import shutil
from itertools import islice

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import longtail
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.trainer.model.files import load_model
from longtail.trainer.plan.samplers import Pool
from tests.group import Fault, finish, run_group
from tests.helpers import ROOT, assert_same_weights, job, metrics, need_extra, results, train
from tests.samples import COUNTS, fill

VIT = ("model=timm/test_vit", "pretrained=false", "image_size=32", "epochs=1", "batch_size=16", "lr=0.02")
RUNS = {
    "adaptformer": ("finetune", "network={name: adaptformer, rank: 16}"),
    "lora": ("lift", "network=lora", "network.rank=2"),
}
ZERO = {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_ZERO_STAGE": "2"}
NO_ADAPTERS = "takes no adapters"
pytestmark = [pytest.mark.processes, pytest.mark.usefixtures("no_reports")]


def runs_in(folder, data):
    return [(job(recipe, data, *VIT, *overrides), folder / name) for name, (recipe, *overrides) in RUNS.items()]


@pytest.fixture(scope="module")
def tuned(tiny_set, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    assert NO_ADAPTERS not in finish(runs_in(folder, tiny_set))
    return folder


def changes(run):
    """How far training moved each tensor that it changed."""
    before, after = (load_file(file) for file in sorted((run / "checkpoints").glob("*.end.safetensors")))
    moved = {name: (after[name] - value).abs().max().item() for name, value in before.items() if "backbone" in name}
    return {name: distance for name, distance in moved.items() if distance}


def test_finetune_trains_adapters_norms_and_biases_and_lift_only_adapters(tuned):
    moved = changes(tuned / "adaptformer")
    others = [name for name in moved if "adapter" not in name]
    assert any("norm1.weight" in name for name in others)
    assert all("norm" in name or name.endswith("bias") for name in others)
    # Adam moves a weight by about its rate at each step.
    assert max(moved.values()) > 2 * max(moved[name] for name in others)
    assert {name.rpartition(".adapter.")[2] for name in changes(tuned / "lora")} == {"q.A", "q.B", "v.A", "v.B"}


@pytest.mark.parametrize("environment", [{}, ZERO], ids=["ddp", "zero"])
def test_resuming_on_two_processes_gives_the_same_adapters(tuned, tiny_set, tmp_path, environment):
    if environment:
        need_extra("deepspeed")
    runs = runs_in(tmp_path, tiny_set)
    assert "Saved tune at step 2" in run_group(runs[:1], 1, Fault("term", "tune", count=2)).log
    finish(runs, 2, environment)
    assert_same_weights(tuned / "lora", tmp_path / "lora", 1e-6)
    # Adam turns the rounding in a gradient that should be zero, such as the keys' bias's, into whole steps.
    ours, theirs = (load_model(folder / "adaptformer")[0] for folder in (tuned, tmp_path))
    pixels = torch.randint(256, (4, 3, 32, 32), generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(ours(pixels).logits, theirs(pixels).logits, rtol=0, atol=2e-3)


@pytest.mark.parametrize("name", RUNS)
def test_a_new_run_starts_from_the_tuned_adapters(tuned, tiny_set, tmp_path, name):
    train("finetune", tiny_set, tmp_path, *VIT, f"start={tuned / name}", "lr=1e-9")
    before, after = (load_model(run)[0].state_dict() for run in (tuned / name, tmp_path))
    torch.testing.assert_close(before, after, rtol=0, atol=1e-6)


def test_onnx_holds_the_adapters(cli, tuned, tmp_path):
    need_extra("onnxscript")
    import onnxruntime

    cli("export", tuned / "adaptformer", "--format", "onnx", "--out", tmp_path / "model.onnx")
    network, metadata = load_model(tuned / "adaptformer")
    pixels = torch.randint(256, (3, 3, 32, 32), generator=torch.Generator().manual_seed(0))
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (exported,) = session.run(["logits"], {"images": network.normalised(pixels).contiguous().numpy()})
    exported *= metadata.temperature
    with torch.no_grad():
        np.testing.assert_allclose(exported, network(pixels).logits, atol=1e-4)
        for key, parameter in network.named_parameters():
            parameter *= "adapter" not in key
        assert np.abs(exported - network(pixels).logits.numpy()).max() > 1e-3


def test_finetune_says_that_a_convolutional_backbone_gets_no_adapters(cli, tiny_set, tmp_path):
    words = ("train", "finetune", "--data", tiny_set, "model=cifar_resnet8", "pretrained=false", "epochs=1")
    assert NO_ADAPTERS in cli(*words, "--out", tmp_path / "run").err
    cli(*words, "network=adaptformer", "--out", tmp_path / "refused", fails="cifar_resnet8 has none")
    assert not (tmp_path / "refused").exists()


def test_finetune_takes_a_users_module_and_fewer_images_than_a_batch(tmp_path):
    fill(tmp_path / "photos" / "train", dict(zip(COUNTS, (9, 3, 2), strict=False)))
    fill(tmp_path / "photos" / "test", dict(zip(COUNTS, (2, 2, 2), strict=False)), first=100)
    photos = longtail.shard(tmp_path / "photos", out=tmp_path / "set")
    colours = nn.Sequential(nn.Conv2d(3, 3, 1, bias=False), nn.BatchNorm2d(3))
    nn.init.dirac_(colours[0].weight)
    longtail.train("finetune", data=photos, out=tmp_path / "run", model=colours, epochs=2)
    assert results(tmp_path / "run")["stages"][-1]["steps"] == 2
    assert results(tmp_path / "run")["top1"] == 100


def test_the_warm_up_lasts_an_epoch_or_30_steps(tiny_set):
    shard_set = ShardSet(tiny_set)

    def first_lrs(*overrides):
        recipe = job("finetune", tiny_set, "pretrained=false", "epochs=10", *overrides).load_recipe(shard_set.manifest)
        plan = recipe.stages[-1].plan(Pool(shard_set.split("train").labels, recipe.counts), recipe.config)
        return np.array([step.lr for step in islice(plan.steps(), 40)])

    without = "schedule.min_warmup_steps=0"
    steps = np.arange(40) + 0.5  # of which 4 make an epoch
    shares = first_lrs("batch_size=16") / first_lrs("batch_size=16", without)
    np.testing.assert_allclose(shares, np.minimum(1, steps / 30) / np.minimum(1, steps / 4))
    np.testing.assert_array_equal(first_lrs("batch_size=2"), first_lrs("batch_size=2", without))


def test_a_finetune_that_was_stopped_under_0_1_0_continues_as_the_refusal_says(cli, tmp_path):
    data = ROOT / "tests" / "data"
    run = shutil.copytree(data / "finetune-0.1.0", tmp_path / "run")
    where = ("--data", data / "format-1" / "set", "--out", run)
    first_given = ("model=cifar_resnet8", "pretrained=false", "image_size=16", "batch_size=4", "epochs=2")
    cli("train", "finetune", *where, *first_given, fails=f"give {run / 'config.yaml'} as the recipe")
    assert "Resuming tune at step 1" in cli("train", run / "config.yaml", *where).err
    # The losses of the same run under 0.1.0, unbroken.
    assert [epoch["loss"] for epoch in metrics(run)] == pytest.approx([0.2051324, 0.1659007], rel=1e-4)
