import csv
import statistics

import pytest

from longtail.trainer.engine.step import Updater
from longtail.trainer.workflow import write_results as finishing
from tests.helpers import SMALL, assert_same_weights, metrics, results, train

pytestmark = pytest.mark.slow

FOUR = ["drw", "ce", "crt", "drs"]


class Interrupted(BaseException):
    pass


@pytest.fixture
def steps(monkeypatch):
    """Counts optimiser steps, and breaks off at the one that `steps.last` names."""

    class Steps(list):
        last = None

    taken, original = Steps(), Updater.update

    def counted(*arguments):
        taken.append(1)
        if len(taken) == taken.last:
            raise Interrupted
        return original(*arguments)

    monkeypatch.setattr(Updater, "update", counted)
    monkeypatch.setattr(finishing, "write_report", lambda *arguments: None)
    return taken


def table(folder):
    with (folder / "table.csv").open() as file:
        return {row["recipe"]: row for row in csv.DictReader(file)}


def test_common_epochs_are_trained_once_with_the_results_of_separate_runs(cli, tiny_set, tmp_path, steps):
    command = ("compare", *FOUR, "--data", tiny_set, "--out", tmp_path / "all", *SMALL, "epochs=5")
    steps.last = 41  # the first step of ce's own last epoch
    with pytest.raises(Interrupted):
        cli(*command)
    cli(*command)
    assert len(steps) - 1 == 8 * (5 + 1 + 1 + 1)
    for recipe in FOUR:
        alone, shared = train(recipe, tiny_set, tmp_path / recipe, "epochs=5"), tmp_path / "all" / f"{recipe}-seed0"
        assert_same_weights(alone, shared)
        assert [epoch["loss"] for epoch in metrics(alone)] == [epoch["loss"] for epoch in metrics(shared)]
        assert float(table(tmp_path / "all")[recipe]["top1"]) == results(alone)["top1"]


def test_variants_and_seeds_share_a_teacher_only_within_a_seed(cli, tiny_set, tmp_path, steps):
    vary = "stages.student.distill.temperature=1,4"
    cli(
        "compare",
        "kd",
        "--vary",
        vary,
        "--seeds",
        "2",
        "--data",
        tiny_set,
        "--out",
        tmp_path,
        *SMALL,
        "epochs=1",
        "seed=5",
    )
    assert len(steps) == 8 * 2 * (1 + 2)
    scores = [results(tmp_path / f"kd-temperature=4-seed{seed}")["top1"] for seed in (5, 6)]
    row = table(tmp_path)["kd temperature=4"]
    assert (float(row["top1"]), float(row["top1_sd"])) == (statistics.mean(scores), statistics.stdev(scores))
    first = table(tmp_path)["kd temperature=1"]
    assert float(row["top1_difference"]) == pytest.approx(float(row["top1"]) - float(first["top1"]))
    assert float(row["top1_difference_low"]) < float(row["top1_difference"]) < float(row["top1_difference_high"])
    assert row["forward_passes"] == str(64 * (1 + 2))
    assert all("kd temperature=1" in (tmp_path / name).read_text() for name in ("table.md", "table.tex", "report.html"))


def test_a_failing_recipe_does_not_lose_the_others(cli, tiny_set, tmp_path, steps):
    (tmp_path / "wild.yaml").write_text("extends: ce\nstages.train.lr: 1.0e+30")
    words = ("compare", tmp_path / "wild.yaml", "under-sampling", "ce", "--data", tiny_set, "--out", tmp_path / "all")
    printed = cli(*words, *SMALL, "epochs=1", "batch_size=16", fails="2 of the 3 runs failed").out
    assert "wild failed: The loss" in printed
    assert "under-sampling failed" in printed
    assert [row["seeds"] for row in table(tmp_path / "all").values()] == ["0", "0", "1"]
    cli("compare", "ce", "drv", "--data", tiny_set, "--out", tmp_path / "new", fails="Did you mean 'drw'")
    cli("compare", "ce", "--data", tiny_set, "--out", tmp_path, *SMALL, fails="not a comparison")
