"""`auto` for compiling, the fused optimiser and the copy stream, with the CPU standing in for a GPU."""

import math
import shutil
from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters

from longtail.trainer.checkpoint.manager import Checkpoint
from longtail.trainer.engine import speedup_trials, speedups
from longtail.trainer.model import network
from tests.group import finish
from tests.helpers import assert_same_weights, job, need, stopping_after, train
from tests.pretend_gpu import rehearsal
from tests.pretend_gpu.runtime import IS_KNOWN_BUILD

pytestmark = pytest.mark.usefixtures("no_reports")

SHORT = ("epochs=1", "batch_size=16")
TAUGHT = "stages=[{name: teacher}, {name: student, start: scratch, distill: {name: kd, teacher: teacher}}]"
# Every stage counts as long and every speed-up as faster, because a test cannot rely on timings.
ALWAYS_TRIED = {"FEWEST_STEPS": 0, "SHORTEST_STAGE_MINUTES": 0, "LEAST_GAIN": dict.fromkeys(speedups.LEAST_GAIN, 0)}
TINY_BACKBONE = """
from torch import nn

def tiny():
    return nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.3))
"""
# A run executes this file on each rank.
BROKEN_ON_RANK_1 = """
import os, torch
from longtail.trainer.engine import speedups
from tests.trainer.engine.test_speedups import ALWAYS_TRIED

def backend(graph, inputs):
    if os.environ["RANK"] == "1" and os.environ["BROKEN"]:
        raise OSError("no compiler on this node")
    return graph

vars(speedups).update(ALWAYS_TRIED, DEVICE_TYPE="cpu")
torch.compile = lambda function, **options: torch._dynamo.optimize(backend, dynamic=False)(function)
"""


@pytest.fixture(autouse=True)
def long_stages():
    network._compiled_call.cache_clear()
    counters.clear()
    with (
        mock.patch.multiple(speedups, **ALWAYS_TRIED, DEVICE_TYPE="cpu"),
        mock.patch.multiple(speedup_trials, TIMED_STEPS=1, TIMED_ROUNDS=1),
    ):
        yield
    network._compiled_call.cache_clear()


@pytest.fixture
def compile_with(monkeypatch):
    """Keep Dynamo, with its guards and graph breaks, but replace Inductor, which would only take time."""

    def use(backend):
        compile_function = torch.compile
        monkeypatch.setattr(
            torch, "compile", lambda function, options, **rest: compile_function(function, backend=backend, **rest)
        )

    return use


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    (file := tmp_path_factory.mktemp("backbone") / "backbone.py").write_text(TINY_BACKBONE)
    return f"model={file}:tiny"


def choices(run):
    """Return the speed-ups that the run's last finished stage recorded."""
    return Checkpoint.load(max(run.glob("checkpoints/*.end.safetensors"))).progress.speedups


def switched_on(run):
    return {name for name, choice in choices(run).items() if choice["on"]}


@pytest.mark.slow
def test_inductor_passes_the_check_and_trains_the_eager_weights(tiny_set, tiny_model, tmp_path):
    need(shutil.which("g++"), "a C++ compiler")
    settings = ("ce", tiny_set)
    compiled = train(*settings, tmp_path / "auto", *SHORT, tiny_model, TAUGHT)
    assert switched_on(compiled) == {"compile", "fused_optimizer", "overlap_copies"}, choices(compiled)
    assert "student: compile is on: a step is" in (compiled / "train.log").read_text()
    # One graph trains the teacher, one runs it and one trains the student. Trials and validation add none.
    assert counters["stats"]["unique_graphs"] == 3
    assert not counters["graph_break"]
    off = [f"{name}=false" for name in speedups.LEAST_GAIN]
    assert_same_weights(compiled, train(*settings, tmp_path / "plain", *SHORT, tiny_model, TAUGHT, *off), 1e-4)


@pytest.mark.parametrize(("recipe", "graphs"), [("bag-of-tricks", 3), ("graded-distillation", 4), ("sprint", 3)])
def test_a_recipe_compiles_one_unbroken_graph_for_each_stage_and_teacher(
    tiny_set, tmp_path, compile_with, recipe, graphs
):
    compile_with("eager")
    model = ("model=wide8", "precision=fp32", "epochs=12", "epoch_images=16") if recipe == "sprint" else ()
    train(recipe, tiny_set, tmp_path, *SHORT, *model, "compile=true", "fused_optimizer=false", "overlap_copies=false")
    assert counters["stats"]["unique_graphs"] == graphs
    assert not counters["graph_break"]


def test_a_compiled_backbone_still_mixes_in_a_later_stage_and_trials_change_nothing(tiny_set, tmp_path, compile_with):
    compile_with("eager")
    stages = "stages=[{name: plain}, {name: mixed, mixing: {name: manifold-mixup, at: stage1}}]"
    for name in ("false", "true", "auto"):
        settings = f"compile={name}", "fused_optimizer=false", "overlap_copies=false"
        train("ce", tiny_set, tmp_path / name, stages, *SHORT, *settings)
    assert switched_on(tmp_path / "auto") == {"compile"}
    assert_same_weights(tmp_path / "false", tmp_path / "true", 1e-6)
    assert_same_weights(tmp_path / "true", tmp_path / "auto")


def halving_gradients(graph, inputs):
    return lambda *arguments: [(output + output.detach()) / 2 for output in graph(*arguments)]


def shifting_features(graph, inputs):
    return lambda *arguments: [output + 0.5 for output in graph(*arguments)]


def failing(graph, inputs):
    raise OSError("no compiler")


@pytest.mark.parametrize(
    ("backend", "reason"),
    [(halving_gradients, "its gradient"), (shifting_features, "its losses differ"), (failing, "no compiler")],
)
def test_a_faulty_compiler_is_not_used(tiny_set, tiny_model, tmp_path, compile_with, backend, reason):
    compile_with(backend)
    run = train("ce", tiny_set, tmp_path / "auto", *SHORT, tiny_model)
    assert switched_on(run) == {"fused_optimizer", "overlap_copies"}
    assert reason in choices(run)["compile"]["reason"]
    assert f"compile is off: {choices(run)['compile']['reason']}" in (run / "train.log").read_text()
    assert_same_weights(run, train("ce", tiny_set, tmp_path / "eager", *SHORT, tiny_model, "compile=false"))


def in_float32(backbone, images):
    with torch.autocast("cpu", enabled=False):
        return backbone(images).bfloat16()


def with_a_fifth_less_gradient(backbone, images):
    feature_map = backbone(images)
    return feature_map - 0.2 * (feature_map - feature_map.detach())


@pytest.mark.parametrize(("call", "is_right"), [(in_float32, True), (with_a_fifth_less_gradient, False)])
def test_in_a_deep_network_in_bf16_a_fault_is_told_from_rounding(tiny_set, tmp_path, call, is_right):
    deep = (
        "model=resnet50",
        "model_options={channels: [8, 16, 32, 64]}",
        "image_size=48",
        "precision=bf16",
        "epoch_images=48",
        "fused_optimizer=false",
        "overlap_copies=false",
    )
    with mock.patch.object(network, "_compiled_call", lambda: call):
        run = train("ce", tiny_set, tmp_path, *SHORT, *deep)
    assert choices(run)["compile"]["on"] == is_right, choices(run)


def test_a_faulty_fused_optimiser_or_copy_stream_is_not_used(tiny_set, tiny_model, tmp_path, monkeypatch):
    def arriving_late(batches, device, overlap):
        return (torch.zeros_like(batch) if overlap else batch for batch in batches)

    monkeypatch.setattr(speedup_trials, "copied", arriving_late)
    monkeypatch.setattr(torch, "_fused_sgd_", lambda *arguments, **options: None)
    run = train("ce", tiny_set, tmp_path, *SHORT, tiny_model, "compile=false")
    assert not switched_on(run)
    assert choices(run)["fused_optimizer"]["reason"] == "its updates differ by 100.0%"
    assert "had not arrived" in choices(run)["overlap_copies"]["reason"]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"DEVICE_TYPE": "cuda"}, "there is no GPU"),
        ({"FEWEST_STEPS": 5}, "the stage is short"),
        ({"SHORTEST_STAGE_MINUTES": 1000}, "the stage is short"),
    ],
)
def test_nothing_is_tried_on_a_cpu_or_in_a_short_stage(tiny_set, tiny_model, tmp_path, changes, reason):
    with mock.patch.multiple(speedups, **changes):
        run = train("ce", tiny_set, tmp_path, *SHORT, tiny_model)
    assert list(choices(run).values()) == [{"on": False, "reason": reason}] * 3
    assert not counters["stats"]


@pytest.mark.parametrize("was_faster", [True, False])
def test_a_resumed_stage_keeps_its_choice(tiny_set, tiny_model, tmp_path, compile_with, monkeypatch, was_faster):
    compile_with("eager")
    command = ("ce", tiny_set, tmp_path, tiny_model, "epochs=8")
    gains = dict.fromkeys(speedups.LEAST_GAIN, 0 if was_faster else math.inf)
    with stopping_after(30), mock.patch.object(speedups, "LEAST_GAIN", gains):
        train(*command)
    assert not (tmp_path / "results.json").exists()
    counters.clear()
    monkeypatch.delattr(speedups, "Trials")
    train(*command, "overlap_copies=false")
    assert switched_on(tmp_path) == ({"compile", "fused_optimizer"} if was_faster else set())
    assert "times as fast" in choices(tmp_path)["compile"]["reason"]
    assert counters["stats"]["unique_graphs"] == was_faster


@pytest.mark.processes
@pytest.mark.parametrize("broken", ["", "yes"])
def test_all_ranks_follow_one_ranks_objection(tiny_set, tiny_model, tmp_path, broken):
    (code := tmp_path / "setup.py").write_text(BROKEN_ON_RANK_1)
    run = tmp_path / "run"
    finish([(job("ce", tiny_set, *SHORT, tiny_model, f"code=[{code}]"), run)], 2, {"BROKEN": broken})
    assert switched_on(run) == {"fused_optimizer", "overlap_copies", *([] if broken else ["compile"])}
    assert choices(run)["compile"]["reason"].startswith("on rank 1, it failed" if broken else "a step is")


def train_as_a_long_stage(job, out):
    with mock.patch.multiple(speedups, **ALWAYS_TRIED), mock.patch.object(speedup_trials, "TIMED_STEPS", 1):
        rehearsal.train(job, out)


@pytest.mark.processes
def test_the_trials_run_on_the_pretend_gpu(tiny_set, tiny_model, tmp_path):
    need(IS_KNOWN_BUILD, "a CUDA build of torch that the pretend GPU knows")
    settings = job("ce", tiny_set, *SHORT, tiny_model, "compile=false", "workers=0")
    faults = rehearsal.rehearse({"trials": (train_as_a_long_stage, settings, tmp_path)})["trials"]
    assert all("speedup_trials.py" in fault and "Traceback" not in fault for fault in faults), "\n".join(faults)
    assert switched_on(tmp_path) == {"fused_optimizer", "overlap_copies"}, choices(tmp_path)
