"""longtail from Python: in a script, a thread and a notebook's kernel."""

import os
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pandas
import pytest
import torch
import torch.nn.functional as F
import yaml
from jupyter_client.manager import start_new_kernel
from pydantic import PrivateAttr

import longtail
from longtail.launch.local import process_count
from longtail.trainer.engine.step import Updater
from tests.group import FLOAT64, Fault, finish, run_group
from tests.helpers import NO_BATCH_NORM, ROOT, SMALL, assert_same_weights, job, metrics, need_extra, run_process
from tests.samples import COUNTS, fill, photo_size
from tests.trainer.distributed.test_processes import EXACT, ROUNDING, ZERO

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_reports")]

PARTS = """
import torch, torch.nn.functional as F, longtail
from torch import nn

class Hardness(longtail.Loss):
    momentum: float = 0.8

    def build(self, counts, width):
        state = nn.Module()
        state.margin = nn.Parameter(torch.zeros(len(counts)))
        state.register_buffer("running", torch.ones(len(counts)))
        state.register_buffer("pending", torch.zeros(len(counts)))
        return state

    def per_sample(self, logits, labels, batch):
        losses = F.cross_entropy(logits + batch.state.margin, labels, reduction="none")
        batch.state.pending.index_add_(0, labels, losses.detach())
        return batch.state.running[labels] * losses

    def after_step(self, state, sum_over_processes):
        state.running.lerp_(sum_over_processes(state.pending).clamp(max=2), 1 - self.momentum)
        state.pending.zero_()

def make_backbone():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.1))
"""
NOTEBOOK = """
import pathlib, time
from longtail.trainer.engine.step import Updater

def train(out):
    settings = dict(model=make_backbone, image_size=16, batch_size=8, epochs=3, checkpoint_steps=2)
    return longtail.train("drw", data={data!r}, out=out, stages={{"*": {{"loss": Hardness(momentum=0.5)}}}}, **settings)

def interrupted_at(count, interrupt):
    update, steps = Updater.update, []
    def counting(*arguments):
        steps.append(1)
        if len(steps) == count:
            interrupt()
        return update(*arguments)
    Updater.update = counting
    try:
        return train("run")
    finally:
        Updater.update = update
"""


@pytest.mark.processes
def test_importing_longtail_does_not_load_torch():
    code = "import sys, longtail; longtail.train, longtail.shard, longtail.evaluate; assert 'torch' not in sys.modules"
    answer = run_process(sys.executable, "-c", code)
    assert answer.returncode == 0, answer.stderr
    assert all(getattr(longtail, name).__doc__ for name in longtail.__all__)


def run_cells(folder, *cells):
    manager, client = start_new_kernel(cwd=str(folder))
    try:
        for cell in cells:
            reply = client.execute_interactive(cell, timeout=300, output_hook=lambda message: None)["content"]
            assert reply["status"] == "ok", "\n".join(reply["traceback"])
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.mark.processes
def test_a_notebooks_loss_and_backbone_stop_and_continue_to_the_unbroken_bits(tiny_set, tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    definitions = (PARTS, NOTEBOOK.format(data=str(tiny_set)))
    stop = "assert not interrupted_at(5, lambda: (pathlib.Path('run/STOP').touch(), time.sleep(0.2))).finished"
    interrupt = (
        "import contextlib, signal\n"
        "with contextlib.suppress(KeyboardInterrupt):\n"
        "    interrupted_at(15, lambda: signal.raise_signal(signal.SIGINT))"
    )
    run_cells(tmp_path, *definitions, "train('unbroken')", stop, interrupt)
    predict = f"assert longtail.Predictor('run').predict({str(tiny_set.parent / 'source' / 'test')!r})"
    run_cells(tmp_path, *definitions, "assert train('run').finished", predict)
    assert re.findall(r"Resuming (.*)\.", (tmp_path / "run" / "train.log").read_text()) == [
        "plain at step 5",
        "reweight at step 2",
    ]
    assert_same_weights(tmp_path / "unbroken", tmp_path / "run")


@pytest.mark.processes
def test_a_losss_state_and_the_hooks_are_the_same_on_any_processes(tiny_set, tmp_path):
    (tmp_path / "parts.py").write_text(PARTS)
    settings = (*NO_BATCH_NORM, f"stages.*.loss={tmp_path}/parts.py:Hardness", "optimizer={ema: 0.7, clip_norm: 0.5}")

    def runs(name, *more):
        return [(job("drw", tiny_set, *settings, "batch_size=16", *more), tmp_path / name)]

    finish(runs("one"), 1, FLOAT64)
    assert (
        "Saved reweight" in run_group(runs("two", "accumulate=2"), 2, Fault("term", "reweight", count=2), FLOAT64).log
    )
    finish(runs("two"), 2, FLOAT64)
    assert_same_weights(tmp_path / "one", tmp_path / "two", EXACT)
    need_extra("deepspeed")
    finish(runs("ddp"), 2)
    finish(runs("zero"), 2, ZERO[2])
    assert_same_weights(tmp_path / "ddp", tmp_path / "zero", ROUNDING)


class Counting(longtail.Loss):
    _steps: int = PrivateAttr(0)
    _seen: torch.Tensor = PrivateAttr(default_factory=lambda: torch.ones(len(COUNTS)))

    def per_sample(self, logits, labels, batch):
        self._steps += 1
        self._seen += labels.bincount(minlength=len(COUNTS))
        return F.cross_entropy(logits + self._seen.log(), labels, reduction="none") * (1 + 1 / self._steps)


class Killed(BaseException):
    pass


def test_private_attributes_of_a_loss_are_resumed_and_do_not_leak_between_seeds(tiny_set, tmp_path, monkeypatch):
    settings = {"data": tiny_set, "epochs": 1, "checkpoint_steps": 3, "stages": {"train": {"loss": Counting}}}
    table = longtail.compare("ce", *SMALL, out=tmp_path / "seeds", seeds=2, **settings)
    assert len(table.rows[0].runs) == 2
    update = Updater.update

    def killed_at_step_5(updater, step, views):
        if step.number == 4:
            raise Killed
        return update(updater, step, views)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Updater, "update", killed_at_step_5)
        longtail.train("ce", *SMALL, out=tmp_path / "run", seed=1, **settings)
    run = longtail.train("ce", *SMALL, out=tmp_path / "run", seed=1, **settings)
    assert_same_weights(run.folder, tmp_path / "seeds" / "ce-seed1")


def test_it_trains_off_the_main_thread_and_leaves_the_callers_state_alone(tiny_set, tmp_path, capsys):
    module = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    before = module[0].weight.clone(), torch.get_rng_state()

    def train(name):
        with torch.no_grad():
            return longtail.train("ce", *SMALL, data=tiny_set, out=tmp_path / name, model=module, epochs=1)

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(train, "ab")
    assert_same_weights(first.folder, second.folder)
    assert first.results["total_epochs"] == 1
    torch.testing.assert_close((module[0].weight, torch.get_rng_state()), before, rtol=0, atol=0)
    assert capsys.readouterr().out == ""
    with pytest.raises(longtail.UserError, match="Put it in a file"):
        longtail.train("ce", *SMALL, data=tiny_set, out=tmp_path / "c", model=module, processes=2)


def test_backbones_of_one_name_stay_apart(tiny_set, tmp_path):
    def build(width, activation):
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Conv2d(3, width, 3), activation())

    modules = [build(4, torch.nn.ReLU), build(4, torch.nn.Tanh)]
    functions = [partial(build, width, torch.nn.ReLU) for width in (2, 3)]
    table = longtail.compare("ce", *SMALL, "epochs=1", data=tiny_set, out=tmp_path, vary={"model": modules + functions})
    built = [longtail.Predictor(next(iter(row.runs))).network.backbone.net.module for row in table.rows]
    assert list(map(repr, built)) == [*map(repr, modules), *(repr(function()) for function in functions)]
    with pytest.raises(longtail.UserError, match="holds a different run"):
        longtail.train("ce", *SMALL, "epochs=1", data=tiny_set, out=next(iter(table.rows[0].runs)), model=modules[1])


class Caching(Counting):
    _criterion: torch.nn.Module = PrivateAttr(default_factory=torch.nn.CrossEntropyLoss)


class Misspelt(longtail.Loss):
    def per_sample(self, logits, labels, batch):
        return F.cross_entropi(logits, labels)


def test_a_faulty_loss_leaves_the_folder_free_for_one_with_a_cache_and_state(tiny_set, tmp_path, capsys):
    with pytest.raises(AttributeError):
        longtail.train("drs", *SMALL, "epochs=2", data=tiny_set, out=tmp_path, stages={"*": {"loss": Misspelt}})
    assert longtail.train(
        "drs", *SMALL, "epochs=2", data=tiny_set, out=tmp_path, stages={"*": {"loss": Caching}}
    ).finished
    assert "cannot hold Caching._criterion" in capsys.readouterr().err


def test_ctrl_c_saves_and_is_no_success(cli, tiny_set, tmp_path, monkeypatch):
    update = Updater.update
    monkeypatch.setattr(Updater, "update", lambda *given: os.kill(os.getpid(), signal.SIGINT) or update(*given))
    for command, out in (("train", "run"), ("compare", "table")):
        answer = cli(command, "ce", "--data", tiny_set, "--out", tmp_path / out, *SMALL, fails="Saved train at step 1")
        assert answer.status == 130


@pytest.mark.parametrize("command", ["train", "compare", "submit"])
@pytest.mark.parametrize("option", ["--out", "--cache"])
def test_a_url_is_not_written_as_a_folder(cli, tiny_set, tmp_path, monkeypatch, command, option):
    monkeypatch.chdir(tmp_path)
    more = ("--nodes=1", "--gpus-per-node=0", "--dry-run") if command == "submit" else ()
    words = (command, "ce", *SMALL, "epochs=1", "--data", tiny_set, "--out", "run", *more)
    cli(*words, option, "s3://bucket/run", fails="s3://bucket/run is a URL")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("function", [longtail.train, longtail.compare])
@pytest.mark.parametrize("name", ["data", "out", "recipe", "preset", "cache"])
def test_a_table_or_a_list_in_place_of_a_path_is_named(tiny_set, tmp_path, function, name):
    for value in (pandas.DataFrame({"path": ["a.jpg"], "label": ["ant"]}), [("a.jpg", "ant")]):
        given = {"recipe": "ce", "data": tiny_set, "out": tmp_path} | {name: value}
        with pytest.raises(longtail.UserError, match=f"{name} must be .* not a {type(value).__name__}"):
            function(given.pop("recipe"), **given)


def test_keywords_keep_their_values_and_may_be_long(tiny_set, tmp_path):
    values = {
        "epochs": np.int64(1),
        "lr": 1e-05,
        "description": "null: \x85" + "long " * 99,
        "stages": {0: {"loss": Counting}},
    }
    run = longtail.train("ce", *SMALL, data=tiny_set, out=tmp_path / "run", **values)
    config = yaml.safe_load((run.folder / "config.yaml").read_text())
    assert [config[key] for key in ("epochs", "lr", "description")] == [1, 1e-05, values["description"]]
    assert longtail.compare("ce", *SMALL, data=tiny_set, out=tmp_path / "all", **values).rows[0].runs


def test_what_several_processes_cannot_do_is_refused_before_launching(cli, tiny_set, tmp_path):
    words = ("train", "ce", "--data", tiny_set, "--out", tmp_path / "run", *SMALL)
    cli(*words, "--processes", "3", fails="cannot be shared")
    cli(*words, "--zero", "1", "optimizer.kind=muon", fails="ZeRO hands the optimiser")


def test_idle_gpus_are_pointed_out_and_all_takes_them(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    assert [process_count(asked) for asked in ("all", 1, 4)] == [8, 1, 4]
    assert capsys.readouterr().err == ""
    assert process_count(None) == 1
    assert "1 of 8 GPUs" in capsys.readouterr().err
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert process_count("all") == 1


@pytest.mark.processes
def test_the_examples_of_the_python_page(tmp_path, monkeypatch):
    """As they are written, but with a small untrained backbone and one epoch."""
    monkeypatch.chdir(tmp_path)
    fill(tmp_path / "photos", COUNTS, suffix="jpg", size=photo_size)
    fill(tmp_path / "new-photos", {"ant": 2, "bee": 2}, first=500, suffix="jpg", size=photo_size)
    small = {"model": "cifar_resnet8", "pretrained": False, "image_size": 16, "batch_size": 16}
    for name in ("train", "compare"):
        real = getattr(longtail, name)
        patched = lambda *words, real=real, **options: real(*words, **small | options | {"epochs": 1})  # noqa: E731
        monkeypatch.setitem(vars(longtail), name, patched)
    scope = {}
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.DOTALL):
        exec(example, scope)
    assert scope["best"].label in COUNTS
    assert metrics(scope["own"].folder)
