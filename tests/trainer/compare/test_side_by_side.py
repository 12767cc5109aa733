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
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.launch.side_by_side import side_by_side
from longtail.trainer.compare.folder import holding, planned_runs
from longtail.trainer.compare.scheduler import families
from longtail.trainer.compare.study import plan_study, set_names
from longtail.trainer.distributed.stopping import StopRequests
from longtail.trainer.report.comparison import Comparison
from longtail.trainer.report.overview import Overview
from longtail.trainer.report.rows import ComparisonRow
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
    wait_for(lambda: is_free(two))  # the other worker has noticed, saved and left
    assert "on-r_30/ce-seed0: Batch 8" in (tmp_path / "said").read_text()
    cli(*words)
    assert len(models(two)) == 6
    assert models(two) == models(one)
    assert epochs_trained(two) - epochs_trained(one) in (0, 1)  # the kill may come between an epoch and its checkpoint


def is_free(folder):
    try:
        with holding(folder):
            return True
    except UserError:
        return False


def test_a_comparison_on_one_set_is_kept_by_moving_it(cli, sets, tmp_path):
    words, out = ("compare", "ce", *SMALL, "epochs=1"), tmp_path / "all"
    cli(*words, sets[1], "--out", tmp_path / "first")
    assert r"ce & \textbf{" in (tmp_path / "first" / "paper.tex").read_text()
    cli(*words, *sets, "--out", tmp_path / "first", fails="on-set, on-r_30")
    out.mkdir()
    (tmp_path / "first").rename(out / "on-r_30")
    cli(*words, *sets, "--out", out)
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


def test_each_worker_gets_its_own_gpu(tmp_path, monkeypatch):
    noting = "import os, sys\nopen(f'{sys.argv[1]}/{os.environ[\"CUDA_VISIBLE_DEVICES\"]}.gpu', 'w')"
    (tmp_path / "noting.py").write_text(noting)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,2,7")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    cores = os.sched_getaffinity(0)
    with side_by_side(3, "noting", [str(tmp_path)]) as others:
        assert others.wait(StopRequests()) == [0, 0]
    assert sorted(file.stem for file in tmp_path.glob("*.gpu")) == ["2", "7"]
    assert os.sched_getaffinity(0) == cores


@given(st.lists(st.lists(st.sampled_from(["a", "b", "c d"]), min_size=3, max_size=3).map("/".join), unique=True))
def test_sets_get_distinct_names_whatever_their_order(paths):
    names = set_names([f"/{path}" for path in paths])
    assert len(set(names)) == len(paths)
    assert set_names([f"/{path}" for path in reversed(paths)]) == names[::-1]


def test_a_sets_name_holds_no_secret():
    assert set_names(["https://me:word@host/r10?sig=hush", "s3://bucket/r50/"]) == ["r10", "r50"]


def test_the_table_is_as_papers_print_it():
    def row(title, *scores):
        cost = {"split": "test", "model": "resnet10", "forward_passes": 1000, "seconds": 90}
        return ComparisonRow(
            title, {seed: cost | {"top1": top1} for seed, top1 in enumerate(scores)}, [] if scores else ["NaN"]
        )

    first = Comparison([row("ce", 40, 42), row("a_&_b", 43, 47), row("c", 44, 46.02)])
    second = Comparison([row("ce", 60, 61), row("a_&_b", 50, 50), row("c")])
    assert Overview({"r100": first, "r_10": second}).latex().splitlines()[2:7] == [
        r"recipe & r100 & r\_10 & network & passes & minutes \\",
        r"\hline",
        r"ce & 41.0 $\pm$ 1.4 & \textbf{60.5 $\pm$ 0.7} & resnet10 & 2,000 & 3.0 \\",
        r"a\_\&\_b & \textbf{45.0 $\pm$ 2.8} & 50.0 $\pm$ 0.0 & resnet10 & 2,000 & 3.0 \\",
        r"c & \textbf{45.0 $\pm$ 1.4} & failed & resnet10 &  &  \\",
    ]
