"""Comparisons on several sets, and with several runs at a time."""

import csv
import os
import subprocess

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import longtail
from longtail.common.errors import UserError
from longtail.common.work_shard import WorkShard
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.launch.workers import run_workers
from longtail.trainer.compare.folder import lock_study, planned_runs
from longtail.trainer.compare.scheduler import families
from longtail.trainer.compare.study import plan_study, set_names
from tests.helpers import LONGTAIL, SMALL, contents, results, wait_for

pytestmark = pytest.mark.usefixtures("no_reports")
THREE = ("ce", "drw", "drs", *SMALL, "epochs=5", "image_size=8")


@pytest.fixture(scope="module")
def sets(tiny_set, tmp_path_factory):
    steeper = tmp_path_factory.mktemp("sets") / "r_30"
    longtail.shard(tiny_set.parent / "source", out=steeper, imbalance=30)
    return [f"--data={tiny_set}", f"--data={steeper}"]


def models(folder):
    return {name: content for name, content in contents(folder).items() if name.endswith("/model.safetensors")}


def epochs_trained(folder):
    return sum(log.read_text().count(" images/s ") for log in folder.glob("on-*/*/train.log"))


@pytest.mark.processes
def test_two_at_a_time_give_the_model_files_of_one_even_when_killed(cli, sets, tmp_path):
    one, two = tmp_path / "one", tmp_path / "two"
    assert "r_30" in cli("compare", *THREE, *sets, "--out", one).out
    with (one / "table.csv").open() as file:
        for row in csv.DictReader(file):
            assert float(row["top1"]) == results(one / f"on-{row['set']}" / f"{row['recipe']}-seed0")["top1"]
    assert epochs_trained(one) == 2 * (5 + 1 + 1)

    words = ("compare", *THREE, "checkpoint_steps=1", *sets, "--out", str(two), "--parallel", "2")
    with (tmp_path / "said").open("w") as said, subprocess.Popen([*LONGTAIL, *words], stderr=said) as first:
        wait_for(lambda: len(list(two.glob("on-*/ce-seed0/checkpoints"))) == 2)
        first.kill()
    assert not (two / "table.md").exists()
    wait_for(lambda: is_free(two))  # The workers have noticed, saved and left.
    assert "on-r_30/ce-seed0: Batch 8" in (tmp_path / "said").read_text()
    cli(*words)
    assert len(models(two)) == 6
    assert models(two) == models(one)
    assert epochs_trained(two) == epochs_trained(one)


def is_free(folder):
    try:
        with lock_study(folder):
            return True
    except UserError:
        return False


def test_a_further_set_is_added_to_a_comparison_on_one(cli, sets, photo_set, tmp_path):
    words, out = ("compare", "ce", *SMALL, "epochs=1"), tmp_path / "all"
    cli(*words, sets[1], "--out", out)
    assert r"ce & \textbf{" in (out / "paper.tex").read_text()
    before = contents(out)
    cli(*words, sets[0], f"--data={photo_set}", "--out", out, fails="a set that is not among those given")
    cli(*words, "lr=0.001", *sets, "--out", out, fails="holds a different run")
    assert contents(out) == before
    cli(*words, *sets, "--out", out)
    assert models(out)["on-r_30/ce-seed0/model.safetensors"] == before["ce-seed0/model.safetensors"]
    assert not (out / "ce-seed0").exists()
    assert "r_30" in cli(*words, sets[1], "--out", out).out
    assert epochs_trained(out) == 2
    cli(*words, sets[0], f"{sets[0]}/", "--out", out, fails="is given twice")
    cli(*words, *sets, "--out", out, "--parallel", "2", "--processes", "2", fails="one process")
    cli(*words[:-1], *sets, "--out", tmp_path / "new", "minutes=1", fails="depend on the machine's load")
    cli(*words, *sets, "--out", tmp_path / "new", "batch_size=64", fails="On r_30: ")


def test_runs_are_dealt_out_in_families_that_share_no_epoch(tiny_set, tmp_path):
    study = plan_study(["ce", "focal", "kd", "drw", *SMALL], None, (), 2, None).on_sets(["a", "b"])
    found = families(planned_runs(study, [ShardSet(tiny_set).manifest] * 2, tmp_path, 1))
    assert [[str(run.folder.relative_to(tmp_path)) for run in family] for family in found] == [
        [f"on-{name}/{recipe}-seed{seed}" for recipe in recipes]
        for name in "ab"
        for seed in range(2)
        for recipes in (["ce", "kd", "drw"], ["focal"])
    ]


def test_each_worker_gets_its_own_gpu_and_work_shard(tmp_path, monkeypatch):
    noting = "import os, sys\nopen(os.environ['CUDA_VISIBLE_DEVICES'] + '.gpu', 'w').write(sys.argv[1])"
    (tmp_path / "noting.py").write_text(noting)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,2,7")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    cores = os.sched_getaffinity(0)
    assert run_workers("noting", [], 3, within=WorkShard(1, 2)) == [0, 0, 0]
    noted = {file.stem: file.read_text() for file in tmp_path.glob("*.gpu")}
    assert noted == {"5": "--part=3/6", "2": "--part=4/6", "7": "--part=5/6"}
    assert os.sched_getaffinity(0) == cores


@given(st.lists(st.lists(st.sampled_from(["a", "b", "c d"]), min_size=3, max_size=3).map("/".join), unique=True))
def test_sets_get_distinct_names_whatever_their_order(paths):
    names = set_names([f"/{path}" for path in paths])
    assert len(set(names)) == len(paths)
    assert set_names([f"/{path}" for path in reversed(paths)]) == names[::-1]


def test_a_sets_name_holds_no_secret():
    assert set_names(["https://me:word@host/r10?sig=hush", "s3://bucket/r50/"]) == ["r10", "r50"]
