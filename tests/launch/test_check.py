"""`longtail check` passes a healthy machine, fails a faulty one, and keeps to its time."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest
import torch
import torch.nn.functional as F

from longtail.launch.check import supervisor
from longtail.launch.check.results import read_check
from longtail.launch.check.steps import STEPS
from longtail.launch.check.workbench import MINIATURE, Workbench, scale_for
from longtail.launch.check.worker import take_steps
from longtail.trainer.distributed.group import ProcessGroup
from longtail.trainer.distributed.replica import Replica
from longtail.trainer.engine import cuda_graph
from tests.helpers import ROOT, need, run_process
from tests.pretend_gpu import rehearsal
from tests.pretend_gpu.runtime import IS_KNOWN_BUILD


def take(folder, *steps):
    scale = replace(MINIATURE, model="cifar_resnet8", image_size=16, batch_sizes=(8, 4), seconds=0)
    take_steps(Workbench(ProcessGroup(), scale, folder, folder / "check.json"), steps)
    return read_check(folder / "check.json").steps


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The steps keep their generated sets here, so the tests share them."""
    return tmp_path_factory.mktemp("check")


class Tf32(torch.autograd.Function):
    """Rounds float32 values to TF32's 10 bits of mantissa, on the way forward and on the way back."""

    @staticmethod
    def forward(context, values):
        return ((values.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)

    @staticmethod
    def backward(context, gradient):
        return Tf32.forward(context, gradient)


def emulate_tf32(setattr):
    exact = F.conv2d

    def conv2d(images, filters, *options):
        if images.dtype != torch.float32:
            return exact(images, filters, *options)
        output = Tf32.apply(exact(Tf32.apply(images), Tf32.apply(filters), *options))
        return output * (1 + 1e-7 * torch.randn_like(output))  # A GPU also sums in another order each time.

    setattr(F, "conv2d", conv2d)


def test_tf32_passes(folder, monkeypatch):
    plain = take(folder, "gradients")["gradients"]
    emulate_tf32(monkeypatch.setattr)
    rounded = take(folder, "gradients")["gradients"]
    assert (plain.status, rounded.status) == ("passed", "passed")
    assert max(rounded.figures.values()) > 2 * max(plain.figures.values())


@pytest.mark.parametrize("factor", [0.5, 0.8])
def test_wrong_gradients_fail(folder, monkeypatch, factor):
    backward = Replica.backward
    monkeypatch.setattr(Replica, "backward", lambda replica, loss: backward(replica, loss * factor))
    assert take(folder, "gradients")["gradients"].status == "failed"


def test_the_choices_of_auto_are_recorded(folder):
    figures = take(folder, "auto")["auto"].figures
    assert (figures["compile"], figures["images/s"] > 0) == ("off: there is no GPU", True)


def on_the_pretend_gpu(folder, steps):
    assert scale_for(torch.device("cuda")).batch_sizes[0] == 512
    outcomes = take(folder, *steps)
    assert {name: outcome.note for name, outcome in outcomes.items() if outcome.status != "passed"} == {}


def with_a_graph_that_ignores_new_images(folder):
    call = cuda_graph.GraphedBackward.__call__
    cuda_graph.GraphedBackward.__call__ = lambda own, views, *rest: call(own, getattr(own, "_views", views), *rest)
    assert take(folder, "cuda-graphs")["cuda-graphs"].status == "failed"


@pytest.mark.processes
@pytest.mark.slow
def test_the_cuda_branches_on_the_pretend_gpu(tmp_path):
    need(IS_KNOWN_BUILD, "a CUDA build of torch that the pretend GPU knows")
    # Inductor, nvJPEG and NCCL cannot be pretended. The steps on nodes run here as a job of one rank.
    steps = [name for name in STEPS if name not in ("compile", "auto", "gpu-decode", "ranks", "zero", "all-ranks")]
    tasks = {"sound": (on_the_pretend_gpu, tmp_path, steps), "stale": (with_a_graph_that_ignores_new_images, tmp_path)}
    for found in rehearsal.rehearse(tasks).values():
        assert not [line for line in found if line.startswith("Traceback")], found[0]
    options = read_check(tmp_path / "check.json").steps["options"].figures
    assert {"precision=fp16, images/s", "overlap_copies=true, images/s"} <= options.keys()


# This worker starts at once, since it does not import torch. The file `fates` says how each step ends.
STAND_IN = """
import json, os, sys, time
from pathlib import Path
from longtail.launch.check.results import Outcome, record

for name in sys.argv[3:-1]:
    record(Path(sys.argv[1]), name, Outcome(status="unfinished"))
    with open("taken", "a") as taken:
        print(name, os.getpid(), file=taken)
    fate = json.loads(Path("fates").read_text()).get(name, "passed")
    if fate == "crash":
        print("illegal memory access", flush=True)
        os.abort()
    if fate == "endless":
        time.sleep(600)
    record(Path(sys.argv[1]), name, Outcome(status=fate, advice=[f"advice of {name}"]))
"""


@pytest.fixture
def check(cli, tmp_path, monkeypatch):
    """Runs the command on three steps. Gives its output, the steps that it took, and their statuses."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "stand_in.py").write_text(STAND_IN)
    monkeypatch.setattr(supervisor, "WORKER", "stand_in")
    three = {name: STEPS[name] for name in ("gradients", "fused-optimizer", "cam")}
    monkeypatch.setattr("longtail.launch.check.steps.STEPS", three)

    def run(fates, *words, fails=None):
        (tmp_path / "fates").write_text(json.dumps(fates))
        (tmp_path / "taken").write_text("")
        printed = cli("check", *words, fails=fails).out
        statuses = [outcome.status for outcome in read_check(tmp_path / "longtail-check.json").steps.values()]
        return printed, (tmp_path / "taken").read_text().split()[::2], statuses

    return run


@pytest.mark.processes
def test_a_crash_costs_one_step_and_the_next_command_takes_only_that(check):
    printed, _, statuses = check({"fused-optimizer": "crash"}, fails="1 step failed: fused-optimizer")
    assert statuses == ["passed", "failed", "passed"]
    assert all(text in printed for text in ("illegal memory access", "fused_optimizer=false", "advice of cam"))
    assert check({})[1:] == (["fused-optimizer"], ["passed"] * 3)
    assert check({})[1] == []
    assert check({}, "--only", "cam", "gradients")[1] == ["gradients", "cam"]


@pytest.mark.processes
def test_the_time_limit_ends_a_step_and_the_next_command_begins_with_the_others(check, tmp_path):
    _, _, statuses = check({"gradients": "endless"}, "--minutes=0.1", fails="2 checks did not finish")
    assert statuses == ["unfinished", "not run", "not run"]
    assert not any(psutil.pid_exists(int(pid)) for pid in (tmp_path / "taken").read_text().split()[1::2])
    assert check({})[1] == ["fused-optimizer", "cam", "gradients"]


def test_another_file_or_another_machines_results_are_left_alone(cli, tmp_path):
    file = tmp_path / "out.json"
    for content, error in (({}, "not the result"), ({"longtail_check": 1, "machine": {"gpus": "8"}}, "gpus was 8")):
        file.write_text(json.dumps(content))
        cli("check", "--out", file, fails=error)
        assert json.loads(file.read_text()) == content
    cli("check", "--only", "gradient", "--out", tmp_path / "new.json", fails="Did you mean 'gradients'")
    cli("check", "--only", "collectives", "--out", tmp_path / "new.json", fails="submit check")


@pytest.mark.processes
def test_a_worker_ends_with_its_supervisor(tmp_path):
    words = (supervisor.WORKER, tmp_path / "check.json", tmp_path, "gradients", "--supervised")
    answer = run_process(sys.executable, "-m", *words, stdin=subprocess.DEVNULL)
    assert (answer.returncode, answer.stderr) == (1, "")


@pytest.mark.processes
def test_submit_check_on_two_nodes(slurm, login_node, cli, tmp_path):
    steps = ["software", "shared-folder", "scratch", "collectives", "all-ranks", "scaling", "gradients"]
    with login_node():
        job_id = cli("submit", "check", "--nodes=2", "--gpus-per-node=0", "--only", *steps).out.split()[2]
    ended, log = slurm.wait_until_over(job_id), (tmp_path / "longtail-check" / "slurm.log").read_text()
    assert ended["JobState"] == "COMPLETED", log
    outcomes = read_check(tmp_path / "longtail-check" / "check.json").steps
    assert {name: outcome.status for name, outcome in outcomes.items()} == dict.fromkeys(steps, "passed")
    assert outcomes["software"].figures["hosts"] == "first, second"
    assert outcomes["shared-folder"].advice == []
    assert not (tmp_path / "longtail-check" / "scratch").exists()


@pytest.mark.processes
def test_on_a_real_gpu(tmp_path):
    if not os.access("/dev/nvidiactl", os.R_OK):
        pytest.skip("needs a GPU")
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": os.environ["LONGTAIL_TEST_GPUS"]}
    checks = [name for name, step in STEPS.items() if step.remedy and step.place != "nodes"]
    options = f"OPTIONS=--out {tmp_path / 'check.json'} --minutes 6 --only {' '.join(checks)}"
    answer = run_process("make", "gpu-check", f"PYTHON={sys.executable}", options, cwd=ROOT, env=environment)
    assert answer.returncode == 0, answer.stdout + answer.stderr
