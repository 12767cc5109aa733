import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from longtail.trainer.config.recipe.documents import built_in
from longtail.trainer.data.loader import Loader
from tests.helpers import ROOT, SMALL, assert_same_weights, metrics, results, train
from tests.samples import class_folders

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_reports")]


def stage_weights(run, stage):
    (file,) = (run / "checkpoints").glob(f"*-{stage}.end.safetensors")
    return {name.removeprefix("model/"): value for name, value in load_file(file).items() if name.startswith("model/")}


def changed_between(run, first, second):
    before, after = stage_weights(run, first), stage_weights(run, second)
    return {name for name in after if name not in before or not torch.equal(before[name], after[name])}


def test_the_command_lists_the_same_recipes(cli):
    assert [recipe["name"] for recipe in json.loads(cli("recipes", "--json").out)] == list(built_in("recipe"))
    assert "continues: true" in cli("recipes", "ldam-drw").out


def test_it_learns_and_resampling_shows_the_tail(tiny_set, tmp_path):
    found = results(train("class-balanced", tiny_set, tmp_path, "epochs=12", "augment.padding=0"))
    assert found["balanced_top1"] >= 75
    assert min(found["stages"][0]["class_draws"]) > 90


def test_a_continuing_stage_carries_on_exactly(tiny_set, tmp_path):
    plain = train("ce", tiny_set, tmp_path / "ce", "epochs=5")
    split = train("drw", tiny_set, tmp_path / "drw", "epochs=5", "stages.reweight.loss=ce")
    assert (plain / "model.safetensors").read_bytes() == (split / "model.safetensors").read_bytes()


def test_a_resolved_config_reruns(cli, tiny_set, tmp_path):
    first = train("mislas", tiny_set, tmp_path / "first", "epochs=1", "seed=3")
    cli("train", first / "config.yaml", "--data", tiny_set, "--out", tmp_path / "second")
    assert_same_weights(first, tmp_path / "second")


@pytest.mark.parametrize("update_bn", [True, False])
@pytest.mark.parametrize(("recipe", "learnt"), [("crt", {"head.weight", "head.bias"}), ("lws", {"head.scales"})])
def test_what_a_frozen_backbone_lets_move(tiny_set, tmp_path, recipe, learnt, update_bn):
    changed = changed_between(
        train(recipe, tiny_set, tmp_path, f"stages.1.update_bn={update_bn}"), "train", "classifier"
    )
    statistics = {name for name in changed if "running" in name or "tracked" in name}
    assert changed - statistics == learnt
    assert bool(statistics) == update_bn


def test_a_teacher_may_be_another_run_with_another_backbone(tiny_set, tmp_path):
    teacher = train("ce", tiny_set, tmp_path / "teacher", "model=timm/test_resnet", "image_size=32")
    students = [
        train(
            "kd",
            tiny_set,
            tmp_path / str(t),
            f"stages.student.distill.teacher={teacher}",
            f"stages.student.distill.temperature={t}",
        )
        for t in (2, 5)
    ]
    assert [stage["name"] for stage in results(students[0])["stages"]] == ["student"]
    assert metrics(students[0])[0]["loss"] != metrics(students[1])[0]["loss"]


@pytest.mark.parametrize("model", ["test_resnet", "test_vit"])
def test_finetuning_starts_from_a_local_file_and_tunes_lightly(cli, photo_set, tmp_path, model):
    import timm

    source = timm.create_model(model)
    start = {f"backbone.net.{name}": value for name, value in source.state_dict().items()}
    save_file(source.state_dict(), tmp_path / "weights.safetensors")
    run = tmp_path / "run"
    cli(
        "train",
        "finetune",
        "--data",
        photo_set,
        "--out",
        run,
        f"model=timm/{model}",
        f"pretrained={tmp_path}/weights.safetensors",
        "epochs=1",
    )
    moved = [value for name, value in stage_weights(run, "tune").items() if not value.equal(start.get(name, value))]
    assert moved
    assert all(value.ndim == 1 for value in moved) == (model != "test_resnet")  # a convolutional one learns whole
    assert f"image_size: {source.pretrained_cfg['input_size'][-1]}" in (run / "config.yaml").read_text()


def test_a_linear_probe_does_not_read_its_images_again_in_each_epoch(photo_set, tmp_path, monkeypatch):
    images, centres = [], Loader.centres

    def counted(loader, batches):
        for batch in centres(loader, batches):
            images.append(len(batch))
            yield batch

    monkeypatch.setenv("LONGTAIL_FEATURE_CACHE_GB", "0")
    monkeypatch.setattr(Loader, "views", None)
    frozen = (
        "stages.means.action.images_per_class=null",
        "stages.tune.freeze=backbone",
        "stages.tune.cache_features=true",
    )
    monkeypatch.setattr(Loader, "centres", counted)
    run = train("finetune", photo_set, tmp_path, "pretrained=false", "epochs=3", *frozen)
    assert sum(images) == 65 + 6 + 12 + 65  # the last are the sample whose pixel statistics `unfamiliar` keeps
    assert changed_between(run, "means", "tune") == {"head.weight"}


def test_a_class_without_training_images_keeps_its_id_and_is_never_drawn_or_predicted(cli, tmp_path):
    source = class_folders(tmp_path / "source", {"a": 9, "b": 0, "c": 4, "d": 3})
    cli("shard", source, "--out", tmp_path / "set")
    found = results(train("cam-drs", tmp_path / "set", tmp_path / "run", "stages.resample.loss=cs-ce"))
    assert found["per_class"][1] == {"name": "b", "train_count": 0, "support": 0, "correct": 0}
    assert found["left_out"]["unknown_class"] == 2
    assert [count > 0 for count in found["stages"][-1]["class_draws"]] == [True, False, True, True]
    assert {
        row["label"] for row in json.loads(cli("predict", tmp_path / "run", source, "--top-k", "9", "--json").out)
    } == set("acd")


def test_the_documented_plug_in(cli, tiny_set, tmp_path):
    manual = (ROOT / "docs" / "python.md").read_text()
    for name in ("own_parts.py", "own_parts.yaml"):
        (tmp_path / name).write_text((ROOT / "examples" / name).read_text())
    assert (tmp_path / "own_parts.yaml").read_text() in manual
    command = ["train", tmp_path / "own_parts.yaml", "--data", tiny_set, *SMALL, "epochs=1", "--out"]
    cli(*command, tmp_path / "run")
    cli(*command, tmp_path / "other", "stages.resample.loss.margin=0")
    assert metrics(tmp_path / "run")[1]["loss"] > metrics(tmp_path / "other")[1]["loss"]
    (tmp_path / "own_parts.py").write_text(
        (ROOT / "examples" / "own_parts.py").read_text().replace("1 - batch", "2 - batch")
    )
    cli(*command, tmp_path / "run", fails="own_parts.py")


def test_tensorboard_gets_every_epoch(tiny_set, tmp_path):
    run = train("drw", tiny_set, tmp_path, "trackers=[tensorboard]")
    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in events] == [
        (e["epoch"], pytest.approx(e["loss"])) for e in metrics(run)
    ]
