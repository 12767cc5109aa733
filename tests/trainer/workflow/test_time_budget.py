"""`minutes=N`, with made-up rates in place of a clock's."""

import json
from types import SimpleNamespace
from unittest import mock

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.trainer.data.loader import Loader
from longtail.trainer.distributed.group import ProcessGroup
from longtail.trainer.engine import run_time
from longtail.trainer.engine.run_time import Cost, Rates
from longtail.trainer.engine.step import Updater
from longtail.trainer.job import Job
from longtail.trainer.workflow import time_budget, timing
from longtail.trainer.workflow.timing import StageBench
from tests.helpers import assert_same_weights, job, results

VIT = ("finetune", "model=timm/test_vit", "pretrained=false", "batch_size=4", "preset=photos")
pytestmark = pytest.mark.usefixtures("no_reports")


@given(st.floats(0, 100), st.floats(1e-4, 1), st.floats(0, 10), st.floats(1, 3600), st.integers(32, 10**7))
def test_the_chosen_length_fits_and_wastes_little(fixed, per_image, per_epoch, seconds, images):
    length = time_budget._longest_affordable_length(Cost(fixed, per_image, per_epoch), seconds, images, 10, 32)
    if length is None:
        assert fixed + 5 * (min(images, 320) * per_image + per_epoch) > seconds
        return
    epoch = length.get("epoch_images", images) * per_image + per_epoch
    assert fixed + length["epochs"] * epoch <= seconds * (1 + 1e-9)
    assert length["epochs"] == 40 or fixed + (length["epochs"] + 1) * epoch > seconds


@pytest.mark.parametrize(("seconds", "size"), [(5, 32), (39, 32), (40.1, 64), (1000, 96)])
def test_the_size_is_the_largest_that_fits_when_cost_follows_the_area(seconds, size):
    assert (
        time_budget._largest_affordable_size([32, 64, 96], lambda side: 10 * (side / 32) ** 2, lambda: seconds) == size
    )


@pytest.mark.parametrize("images", [20_000, 50_000, 100_000])
def test_a_flat_cost_gets_the_largest_size(images):
    """On a fast GPU every size trains at the same rate, here 2,000 images a second."""
    seconds = Cost(0, 1 / 2000, 0).seconds(10, images)
    assert time_budget._largest_affordable_size(list(range(84, 225, 14)), lambda side: seconds, lambda: 545) == 224


@pytest.mark.parametrize(("pretrained", "size", "epochs"), [(False, 112, 10), (True, 144, 6)])
def test_a_pretrained_backbone_gives_up_epochs_for_pixels(photo_set, monkeypatch, pretrained, size, epochs):
    """The limit has room for ten and a half epochs at 112 px."""
    shard_set = ShardSet(photo_set)
    words = (*VIT[1:], f"pretrained={pretrained}", "minutes=1000")
    recipe = Job("finetune", str(photo_set), None, None, words).load_recipe(shard_set.manifest)
    per_pixel = time_budget.PLANNED_FRACTION * 60_000 / (10.5 * 112**2 * recipe.counts.sum())
    monkeypatch.setattr(time_budget, "_candidate_sizes", lambda *arguments: [96, 112, 144, 176])
    monkeypatch.setattr(time_budget, "measure_rates", lambda *arguments: None)
    monkeypatch.setattr(time_budget, "estimate_cost", lambda at, *_: Cost(0, per_pixel * at.config.image_size**2, 0))
    chosen = time_budget.fit_time_limit(recipe, shard_set, ProcessGroup()).config
    assert (chosen.image_size, chosen.epochs) == (size, epochs)


def test_inference_is_timed_with_its_decoding(photo_set, monkeypatch):
    clock, evaluation = SimpleNamespace(now=0), Loader.evaluation

    def a_second_for_each_batch(loader, rows):
        for batch in evaluation(loader, rows):
            clock.now += 1
            yield batch

    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(Loader, "evaluation", a_second_for_each_batch)
    shard_set = ShardSet(photo_set)
    recipe = job("ce", photo_set, "accumulate=2").load_recipe(shard_set.manifest)
    with timing.trial_session(recipe, shard_set, ProcessGroup()) as session:
        assert StageBench(session, recipe.stages[0], 0).inference(float32=True) == 4


def test_a_refit_ends_within_the_limit_too(cli, tiny_set, tmp_path, monkeypatch):
    """At one image in ten seconds, the limit has room for 720 images."""
    monkeypatch.setattr(time_budget, "measure_rates", lambda *arguments: Rates({"train": 0.1}, 1e9, 1e9))
    with mock.patch.object(Updater, "update", autospec=True, side_effect=Updater.update) as update:
        words = ("ce", "model=cifar_resnet8", "image_size=8", "batch_size=4", "minutes=120", "refit=true")
        cli("train", *words, "--data", tiny_set, "--out", tmp_path)
    assert results(tmp_path)["refit"]
    assert 0.8 * 720 < 4 * update.call_count <= 720


def test_a_run_says_and_keeps_what_it_chose(cli, photo_set, tmp_path, monkeypatch):
    monkeypatch.setattr(time_budget, "TIMED_FRACTION", 0)
    measured = StageBench.end_to_end
    monkeypatch.setattr(StageBench, "end_to_end", lambda bench: min(measured(bench), 0.01))
    run, where = tmp_path / "run", ("--data", photo_set, "--out")
    assert "chose image_size=32 epochs=5 epoch_images=44" in cli("train", *VIT, "minutes=400", *where, run).err
    assert results(run)["stages"][-1]["steps"] == 55
    assert json.loads((run / "run.json").read_text())["minutes"] == 400
    assert "minutes" not in yaml.safe_load((run / "config.yaml").read_text())
    cli("train", *VIT, "minutes=100", *where, tmp_path / "short", fails="minutes=100 is too short here")
    assert not (tmp_path / "short" / "run.json").exists()

    monkeypatch.setattr(StageBench, "end_to_end", None)
    (run / "results.json").unlink()
    cli("train", *VIT, "minutes=400", *where, run)
    cli("train", *VIT, "minutes=500", *where, run, fails="minutes: 400.0 there, 500.0 now")
    cli("train", run / "config.yaml", *where, tmp_path / "again")
    assert_same_weights(run, tmp_path / "again")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("sprint", "minutes=5", "epochs=3"), "not both"),
        (("sprint", "minutes=0"), "above 0"),
        (("sprint", "minutes=soon"), "above 0"),
        (("sprint", "minute=5"), "minutes"),
        (("linear-probe", "minutes=5"), "has no epochs"),
    ],
)
def test_a_limit_that_cannot_be_kept_is_refused(cli, tiny_set, tmp_path, words, message):
    cli("train", *words, "--data", tiny_set, "--out", tmp_path / "run", fails=message)


def test_the_forecast_counts_later_stages_by_their_pixels(monkeypatch, tiny_set):
    recipe = job("sprint", tiny_set, "epochs=25", "image_size=32").load_recipe(ShardSet(tiny_set).manifest)
    said, clock = [], iter([0, 0, 2, 60])
    monkeypatch.setattr(run_time.time, "monotonic", lambda: next(clock, 99))
    made = run_time.Forecast(recipe, said.append)
    for share in (0.1, 0.11, 0.2, 0.3):
        made.step_ended("small", share)
    assert said == [f"At this rate, training takes about {10 * (0.8 + 10 / 15 / 0.75**2):.0f} min more."]
