"""`student`, with `teacher=` and `unlabelled=`."""

import json
import shutil

import pytest

from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.trainer.data.generated import GeneratedImages
from longtail.trainer.data.loader import Loader
from tests.helpers import assert_same_weights, results, train
from tests.samples import COUNTS, fill

TINY = ("model=timm/test_resnet", "pretrained=false", "image_size=32", "epochs=2", "batch_size=16")
pytestmark = pytest.mark.usefixtures("no_reports")


@pytest.fixture(scope="module")
def teacher(tiny_set, tmp_path_factory):
    return train("balanced-softmax", tiny_set, tmp_path_factory.mktemp("teacher"), "epochs=8")


def test_unlabelled_images_get_the_teachers_labels_and_are_drawn(cli, teacher, tiny_set, tmp_path, monkeypatch):
    pool, run, drawn, views = tmp_path / "pool", tmp_path / "run", set(), Loader.views
    fill(pool, dict.fromkeys(COUNTS, 2), first=500)
    (pool / "broken.jpg").write_bytes(b"\xff\xd8\xff no picture")
    (pool / "scored.png").write_bytes(ShardSet(tiny_set).split("test").read(0))

    def watched(loader, *arguments):
        for step, images in views(loader, *arguments):
            drawn.update(step.rows.tolist())
            yield step, images

    monkeypatch.setattr(Loader, "views", watched)
    command = ("train", "student", *TINY, f"teacher={teacher}", f"unlabelled={pool}", "--data", tiny_set, "--out", run)
    said = cli(*command).err
    assert "Added 12 unlabelled images. Left out: 1 cannot be read, and 1 are among those that score" in said
    assert [stage["name"] for stage in results(run)["stages"]] == ["means", "unlabelled", "tune"]
    assert max(drawn) >= 65

    folders = sorted(pool / name for name in COUNTS)
    expected = [row["label"] for row in json.loads(cli("predict", teacher, *folders, "--top-k", "1", "--json").out)]
    classes = ShardSet(tiny_set).classes
    assert [classes[label] for label in GeneratedImages(run / "generated" / "unlabelled").store().labels] == expected
    assert len(set(expected)) > 2

    cli("train", run / "config.yaml", "--data", tiny_set, "--out", tmp_path / "again")
    assert_same_weights(run, tmp_path / "again")
    shutil.rmtree(folders[0])
    cli(*command, fails="holds a different run")


def test_teacher_stands_in_for_the_stage_that_would_train_one(teacher, tiny_set, tmp_path):
    short = train("kd", tiny_set, tmp_path / "short", f"teacher={teacher}")
    assert_same_weights(short, train("kd", tiny_set, tmp_path / "long", f"stages.student.distill.teacher={teacher}"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("student", *TINY), "teacher=RUN"),
        (("ce", "teacher={teacher}"), "ce does not"),
        (("kd", "unlabelled=."), "teacher=RUN"),
        (("student", *TINY, "teacher={teacher}", "unlabelled=nowhere"), "not a folder with images"),
    ],
)
def test_what_is_missing_is_named(cli, teacher, tiny_set, tmp_path, words, message):
    words = (word.format(teacher=teacher) for word in words)
    cli("train", *words, "--data", tiny_set, "--out", tmp_path / "run", fails=message)
