"""How many device operations a step takes. A fast GPU waits for the host to launch each one, so a step must not grow.

Run this file with -s to see the counts.
"""

import json

import pytest
import timm
import torch

from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.trainer.config.recipe.resolve import load_recipe
from longtail.trainer.distributed.group import ProcessGroup
from longtail.trainer.engine.run_time import backbone_stages
from longtail.trainer.optim.muon import Muon
from longtail.trainer.workflow.timing import StageBench, trial_session
from tests.helpers import need
from tests.pretend_gpu import rehearsal
from tests.pretend_gpu.device import GpuTensor, record
from tests.pretend_gpu.runtime import IS_KNOWN_BUILD

pytestmark = pytest.mark.processes

# The ResNet-50 has all its layers, but is narrow and sees small images. That does not change what is launched.
RESNET_50 = ("inat2018", "model_options={channels: [8, 16, 32, 64]}", "image_size=68")
RUNS = {
    "bag-of-tricks": ("bag-of-tricks", *RESNET_50),
    "graded-distillation": ("graded-distillation", *RESNET_50),
    "sprint": ("sprint", *RESNET_50),
    "sprint on CIFAR": ("sprint", "cifar", "model=wide8"),
}
# These are up to 5% above the counts, for the stage of each recipe that has the most.
BUDGETS = {"bag-of-tricks": 665, "graded-distillation": 1060, "sprint": 975, "sprint on CIFAR": 360, "Muon": 300}


def operations_of(work):
    work()  # The first call also allocates the optimiser's state.
    before = record.operations
    work()
    return record.operations - before


def count_steps(data, out, recipe_name, preset, *overrides):
    shard_set, counts = ShardSet(data), {}
    recipe = load_recipe(recipe_name, shard_set.manifest, preset, [*overrides, "batch_size=2", "workers=0"])
    with trial_session(recipe, shard_set, ProcessGroup()) as session:
        for stage in backbone_stages(recipe):
            bench = StageBench(session, stage, seconds=0)
            batches, updater = bench._batches(), bench._updater
            bench._network.start_training(stage.update_bn)
            counts[stage.name] = operations_of(lambda: updater.update(*next(batches)))  # noqa: B023
    out.write_text(json.dumps(counts))


def count_muon(out):
    """Muon batches matrices by shape, so this ResNet-50 has its full width. No value is computed."""
    with torch.device("meta"):
        shapes = timm.create_model("resnet50", num_classes=8142).to(memory_format=torch.channels_last).parameters()
    parameters = [GpuTensor(parameter.detach()) for parameter in shapes]
    for parameter in parameters:
        parameter.grad = torch.empty_like(parameter)
    groups = [
        {"params": [parameter for parameter in parameters if (parameter.ndim == 4) == flag], "orthogonal": flag}
        for flag in (True, False)
    ]
    optimizer = Muon(groups, lr=0.02, momentum=0.9, nesterov=True, steps=4, dtype=torch.bfloat16)
    out.write_text(json.dumps({"step": operations_of(optimizer.step)}))


@pytest.fixture(scope="module")
def counted(photo_set, tmp_path_factory):
    need(IS_KNOWN_BUILD, "a CUDA build of torch that the pretend GPU knows")
    top = tmp_path_factory.mktemp("operations")
    tasks = {name: (count_steps, photo_set, top / name, *settings) for name, settings in RUNS.items()}
    return top, rehearsal.rehearse(tasks | {"Muon": (count_muon, top / "Muon")})


@pytest.mark.parametrize("name", BUDGETS)
def test_a_step_stays_within_its_budget_of_device_operations(counted, name):
    top, faults = counted
    assert (top / name).exists(), "\n".join(faults[name])
    counts = json.loads((top / name).read_text())
    print(name, counts)
    assert 0.5 * BUDGETS[name] < max(counts.values()) <= BUDGETS[name]
