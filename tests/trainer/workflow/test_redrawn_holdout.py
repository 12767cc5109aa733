"""A pretrained run draws an automatic holdout again, and everything that builds on the run respects that."""

import csv
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from longtail.common.errors import UserError
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.scores import evaluate
from longtail.sets import shard
from longtail.trainer.checkpoint.identity import read_identity
from longtail.trainer.model.backbones import build_backbone
from longtail.trainer.model.files import read_metadata
from tests.group import finish
from tests.helpers import ROOT, SMALL, assert_same_weights, job, metrics, results, stopping_after, train
from tests.samples import fill, write_csv

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_reports")]
CLASSES, SCENES, SHOTS = "abc", 8, 3
IMAGES = len(CLASSES) * SCENES * SHOTS


def photograph(folder, scenes):
    """The shots of a scene share its colour but no pattern, so that only a network finds them alike."""
    for label, name in enumerate(CLASSES):
        (folder / name).mkdir(parents=True, exist_ok=True)
        for scene in scenes:
            colour = np.random.default_rng([label, scene]).integers(20, 236, 3)
            for shot in range(SHOTS):
                noise = np.random.default_rng([label, scene, shot]).integers(-6, 7, (16, 16, 1))
                Image.fromarray((colour + noise).astype(np.uint8)).save(folder / name / f"{scene}-{shot}.png")
    return folder


@pytest.fixture(scope="module")
def top(tmp_path_factory):
    """A set with an automatic holdout, a backbone's weights, and a run of the two."""
    top = tmp_path_factory.mktemp("redrawn")
    # Name families are turned off, since the file names would show `shard` the scenes.
    shard(photograph(top / "photos", range(SCENES)), out=top / "set", holdout=0.25, workers=1, group_column="none")
    torch.manual_seed(0)
    save_file(build_backbone("cifar_resnet8", "batch", 16).net.state_dict(), top / "weights")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("longtail.trainer.workflow.write_results.write_report", lambda *arguments: None)
        tuned(top, top / "run")
    return top


def tuned(top, out, *overrides, data="set"):
    return train("ce", top / data, out, "epochs=1", f"pretrained={top / 'weights'}", *overrides)


def scored(run):
    with (run / "predictions.csv").open() as file:
        return {row["source"] for row in csv.DictReader(file)}


def divided_scenes(held):
    scenes = [source.rpartition("-")[0] for source in held]
    return {scene for scene in scenes if scenes.count(scene) < SHOTS}


def test_the_shots_of_a_scene_stay_on_one_side(top):
    run, stored = top / "run", ShardSet(top / "set")
    assert divided_scenes(stored.split("val").sources())
    assert not divided_scenes(scored(run))
    found = results(run)
    assert (found["holdout_redrawn_with"], found["fingerprint"]) == ("cifar_resnet8", stored.manifest.fingerprint)
    assert (found["left_out"]["trained_on"], found["classes_scored"]) == (0, len(CLASSES))
    assert sum(read_metadata(run).train_counts) + found["images"] == IMAGES
    assert found["seconds"] >= read_identity(run).holdout.seconds + metrics(run)[0]["seconds"]
    assert "drawn again" in (run / "train.log").read_text()


def test_it_is_kept_from_scratch_when_asked_and_where_the_user_chose_it(top, tiny_set, tmp_path):
    own = set(ShardSet(top / "set").split("val").sources())
    assert scored(train("ce", top / "set", tmp_path / "scratch", "epochs=1")) == own
    assert scored(tuned(top, tmp_path / "asked", "redraw_holdout=false")) == own
    assert results(tuned(top, tmp_path / "chosen", data=tiny_set))["holdout_redrawn_with"] is None
    with pytest.raises(UserError, match="redraw_holdout: True there, False now"):
        tuned(top, top / "run", "redraw_holdout=false")


def test_a_stopped_run_continues_on_its_stored_holdout(top, tmp_path, monkeypatch):
    with stopping_after(2):
        tuned(top, tmp_path)
    monkeypatch.setattr("longtail.trainer.workflow.choose_holdout.redraw_holdout", None)
    assert_same_weights(tuned(top, tmp_path), top / "run")


def test_a_run_that_began_on_the_sets_holdout_never_draws_another(top, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, stopping_after(2):
        patch.setattr("longtail.trainer.workflow.choose_holdout.choose_holdout", lambda *arguments: None)
        tuned(top, tmp_path)
    assert scored(tuned(top, tmp_path)) == set(ShardSet(top / "set").split("val").sources())
    assert read_identity(tmp_path).holdout is None


@pytest.mark.processes
def test_it_depends_on_neither_the_processes_nor_the_seed(top, tmp_path):
    work = job("ce", top / "set", "epochs=1", f"pretrained={top / 'weights'}", "seed=5")
    finish([(work, tmp_path / "run")], 2, {"XDG_CACHE_HOME": str(tmp_path / "cache")})
    assert scored(tmp_path / "run") == scored(top / "run")


def test_eval_scores_the_runs_own_holdout(top):
    for split in (None, "val"):
        found = evaluate(top / "run", top / "set", split=split)
        assert all(found[key] == results(top / "run")[key] for key in ("per_class", "left_out", "holdout_redrawn_with"))
    assert evaluate(top / "run", top / "set", split="train")["images"] == 0


def test_a_refit_trains_on_all_and_keeps_the_holdouts_figures(top, tmp_path):
    run = tuned(top, shutil.copytree(top / "run", tmp_path / "run"), "refit=true")
    assert sum(read_metadata(run).train_counts) == results(run)["refit"]["images"] == IMAGES
    assert results(run)["per_class"] == results(top / "run")["per_class"]
    assert evaluate(run, top / "set", split="val")["images"] == 0
    assert evaluate(run / "before-refit.safetensors", top / "set")["images"] == len(scored(run))


@pytest.mark.parametrize("setting", ["start={}", "pretrained={}", "stages.train.distill={{name: kd, teacher: {}}}"])
def test_a_run_that_learns_from_it_holds_out_the_same(top, tmp_path, setting):
    assert scored(train("ce", top / "set", tmp_path, "epochs=1", setting.format(top / "run"))) == scored(top / "run")
    assert results(tmp_path)["left_out"]["trained_on"] == 0


def test_a_run_that_starts_from_its_export_is_scored_on_nothing_that_trained_it(cli, top, tmp_path):
    cli("export", top / "run", "--format", "safetensors", "--out", tmp_path / "export.safetensors")
    run = train("ce", top / "set", tmp_path / "run", "epochs=1", f"start={tmp_path}/export.safetensors")
    assert scored(run) and scored(run) <= scored(top / "run")


def test_a_run_that_starts_from_one_on_the_sets_holdout_keeps_that(top, tmp_path):
    first = train("ce", top / "set", tmp_path / "first", "epochs=1")
    assert scored(train("ce", top / "set", tmp_path / "second", "epochs=1", f"start={first}")) == scored(first)


def test_on_a_grown_set_a_group_stays_on_the_side_that_the_run_gave_it(top, tmp_path):
    photos = photograph(tmp_path / "photos", range(SCENES))
    rows = [[f"{file.parent.name}/{file.name}", file.parent.name] for file in sorted(photos.glob("*/*"))]
    rows = [[path, label, path.rpartition("-")[0]] for path, label in rows]
    table = write_csv(photos / "old.csv", [["path", "label", "patient_id"], *rows])
    shard(table, out=tmp_path / "set", holdout=0.25, workers=1)
    run = tuned(top, tmp_path / "run", data=tmp_path / "set")
    held = {source.rpartition("-")[0] for source in scored(run)}
    assert held != {source.rpartition("-")[0] for source in ShardSet(tmp_path / "set").split("val").sources()}

    patients = sorted({patient for *_, patient in rows})
    fill(photos, {"new": len(patients)})
    for patient, file in zip(patients, sorted((photos / "new").iterdir()), strict=True):
        file.rename(photos / f"{patient}-later.png")
    later = [[f"{patient}-later.png", patient[0], patient] for patient in patients]
    table = write_csv(photos / "new.csv", [["path", "label", "patient_id"], *later])
    grown = shard(tmp_path / "set", table, out=tmp_path / "grown", group_column="patient_id", workers=1)
    second = train("ce", grown.folder, tmp_path / "second", "epochs=1", f"start={run}")
    assert scored(second) == scored(run) | {f"{patient}-later.png" for patient in held}
    assert evaluate(run, grown.folder, split="val")["images"] == len(scored(second))


def test_the_rows_of_a_comparison_share_one(cli, top, tmp_path):
    (tmp_path / "tuned.yaml").write_text(f"extends: ce\npretrained: {top / 'weights'}")
    options = ("--data", top / "set", "--out", tmp_path / "study", *SMALL, "epochs=1")
    assert "not all scored" not in cli("compare", "ce", tmp_path / "tuned.yaml", *options).out
    cli("compare", "focal", "ce", *options)
    for name in ("ce", "tuned", "focal"):
        assert scored(tmp_path / "study" / f"{name}-seed0") == scored(top / "run")


def test_a_run_of_format_2_stays_on_the_sets_holdout_under_its_first_command(cli, tmp_path, monkeypatch):
    stored = ROOT / "tests" / "data"
    run = shutil.copytree(stored / "format-2" / "stopped", tmp_path / "run")
    shutil.rmtree(run / "checkpoints")
    monkeypatch.setattr("longtail.trainer.workflow.choose_holdout.choose_holdout", None)
    settings = (f"start={stored / 'format-1' / 'finished'}", "redraw_holdout=true")
    cli("train", run / "config.yaml", *settings, "--data", stored / "format-2" / "set", "--out", run)
    assert_same_weights(run, stored / "format-2" / "finished", tolerance=1e-5)
    assert "redraw_holdout: false" in (run / "config.yaml").read_text()
