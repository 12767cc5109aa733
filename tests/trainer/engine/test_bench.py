import json

import pytest

from longtail.trainer.data.loader import Loader
from longtail.trainer.distributed.group import ProcessGroup


def test_bench_names_the_limit(cli, photo_set):
    words = ("bench", "dive", "--data", photo_set, "--json", "--seconds", "0", "image_size=32", "batch_size=8")
    found = json.loads(cli(*words).out)
    assert found["limit"] == min(("loader", "model"), key=lambda part: found[f"{part}_images_per_s"])
    assert found["advice"]
    assert found["estimated_seconds"] > 90 * 64 / found["end_to_end_images_per_s"]
    assert json.loads(cli(*words, "--only", "loader").out)["model_images_per_s"] is None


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
