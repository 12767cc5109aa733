import json
from types import SimpleNamespace

import pytest

from longtail.trainer.data.loader import Loader
from longtail.trainer.distributed.group import ProcessGroup
from longtail.trainer.engine.step import Updater
from longtail.trainer.workflow import timing
from tests.helpers import SMALL


@pytest.mark.parametrize(
    ("slow", "advice"), [("loader", "copy it with --cache DIR"), ("model", "Use a smaller model or image_size")]
)
def test_bench_names_whichever_is_made_slow(cli, photo_set, monkeypatch, slow, advice):
    """The clock moves only when a batch is loaded or trained on, and a hundred times as far for the slow one."""
    clock, views, update = SimpleNamespace(now=0), Loader.views, Updater.update

    def taking(part, value):
        clock.now += 100 if part == slow else 1
        return value

    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(Loader, "views", lambda *given: (taking("loader", batch) for batch in views(*given)))
    monkeypatch.setattr(Updater, "update", lambda *given: taking("model", update(*given)))
    monkeypatch.setattr(timing.StageBench, "inference", lambda bench, float32: 1e9)
    words = ("bench", "ce", "--data", photo_set, "--json", "--seconds", "0", *SMALL, "epochs=10")
    found = json.loads(cli(*words).out)
    assert found["limit"] == slow
    assert any(advice in line for line in found["advice"])
    assert (found[f"{slow}_images_per_s"], found["end_to_end_images_per_s"]) == (8 / 100, 8 / 101)
    assert found["estimated_seconds"] == pytest.approx(10 * 65 / 8 * 101, rel=0.02)


def test_bench_can_time_the_loader_alone(cli, photo_set):
    words = ("bench", "dive", "--data", photo_set, "--json", "--seconds", "0", *SMALL)
    assert json.loads(cli(*words, "--only", "loader").out)["model_images_per_s"] is None
    assert json.loads(cli(*words).out)["estimated_seconds"] > 0


@pytest.mark.parametrize(("options", "workers", "batch"), [((), 3, 8), (("--processes", 4), 1, 2)])
def test_bench_takes_one_ranks_share_of_the_cores_and_the_batch(cli, photo_set, monkeypatch, options, workers, batch):
    seen, views = set(), Loader.views

    def watched(loader, steps, *more):
        return views(loader, (seen.add((loader.workers, len(step.rows))) or step for step in steps), *more)

    monkeypatch.setattr(Loader, "views", watched)
    monkeypatch.setattr("longtail.trainer.workflow.bench.usable_cores", lambda: 8)
    monkeypatch.setattr(ProcessGroup, "workers", lambda group, config: config.workers or 3)  # as on a GPU
    words = ("bench", "ce", "--data", photo_set, "--json", "--seconds", "0", "image_size=32", "batch_size=8")
    assert json.loads(cli(*words, "--only", "loader", *options).out)["workers"] == workers
    assert seen == {(workers, batch)}
