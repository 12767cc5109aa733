"""What earlier formats wrote must open, whole, in every later release. Never write tests/data/format-* again.

The runs of format 2 were started from the finished run of format 1, which then lay at /runs/earlier.
The set of format 3 has corrections, which tests/data_prep/test_decisions.py describes.
"""

import json
import shutil
from dataclasses import fields

import pytest
from pydantic import BaseModel

from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.scores import evaluate
from longtail.trainer.checkpoint.identity import read_identity
from longtail.trainer.checkpoint.manager import Progress
from longtail.trainer.config.recipe.documents import read_document
from longtail.trainer.config.recipe.migrations import migrated_recipe
from longtail.trainer.config.settings.schema import Execution, Reporting
from longtail.trainer.inference.predictor import Predictor
from longtail.trainer.model.files import read_metadata, read_tensors
from longtail.trainer.model.migrations import VERSION
from longtail.trainer.model.network import Architecture
from tests.helpers import ROOT, assert_same_weights, contents, results
from tests.trainer.inference.views import probabilities_of, view_of

FORMAT_1, FORMAT_2, FORMAT_3 = (ROOT / "tests" / "data" / f"format-{version}" for version in (1, 2, 3))
START = f"start={FORMAT_1 / 'finished'}"
each_format = pytest.mark.parametrize("stored", [FORMAT_1, FORMAT_2, FORMAT_3], ids=["1", "2", "3"])


@each_format
def test_a_stored_set_opens(cli, stored):
    cli("inspect", stored / "set", "--verify")
    shard_set, found = ShardSet(stored / "set"), results(stored / "finished")
    assert shard_set.manifest.fingerprint == found["fingerprint"]
    labels = [label for label, row in enumerate(found["per_class"]) for _ in range(row["train_count"])]
    assert sorted(shard_set.split("train").labels) == labels


@each_format
def test_a_stored_model_gives_its_probabilities(cli, stored):
    split, predictor = ShardSet(stored / "set").split("test"), Predictor(stored / "finished")
    views = [view_of(predictor, split.read(row))[None].copy() for row in range(len(split))]
    confidence = sum(probabilities_of(predictor, view).max().item() for view in views)
    bins = results(stored / "finished")["calibration"]["bins"]
    assert 100 * confidence == pytest.approx(sum(row["confidence"] * row["images"] for row in bins), rel=1e-4)
    scores = json.loads(cli("eval", stored / "finished", "--data", stored / "set", "--json").out)
    assert scores["per_class"] == results(stored / "finished")["per_class"]


@pytest.mark.parametrize(
    ("stored", "card"),
    [(FORMAT_1, "6.1 to 79.2 · 3 images"), (FORMAT_2, "4.6 to 69.9 · 4 images"), (FORMAT_3, "4.6 to 69.9 · 4 images")],
    ids=["1", "2", "3"],
)
def test_stored_results_give_their_report(cli, stored, card, tmp_path):
    run = shutil.copytree(stored / "finished", tmp_path / "run")
    cli("report", run)
    assert card in (run / "report.html").read_text()
    assert "data:image/jpeg" in (run / "report.html").read_text()
    assert results(run) == results(stored / "finished")


@pytest.mark.usefixtures("no_reports")
@pytest.mark.parametrize(
    ("stored", "moved", "trained"),
    [(FORMAT_1, (), 8), (FORMAT_2, (START,), 11), (FORMAT_3, (), 12)],
    ids=["1", "2", "3"],
)
def test_a_stored_checkpoint_continues_to_the_stored_model(cli, stored, moved, trained, tmp_path):
    run = shutil.copytree(stored / "stopped", tmp_path / "run")
    assert "at step 1." in cli("train", run / "config.yaml", *moved, "--data", stored / "set", "--out", run).err
    assert_same_weights(stored / "finished", run, tolerance=1e-5)
    assert evaluate(run, stored / "set", split="train")["left_out"]["trained_on"] == trained


def test_a_finished_run_of_format_2_is_left_as_it_is(cli, tmp_path):
    run = shutil.copytree(FORMAT_2 / "finished", tmp_path / "run")
    cli("train", run / "config.yaml", START, "--data", FORMAT_2 / "set", "--out", run)
    assert contents(run).items() >= contents(FORMAT_2 / "finished").items()


def defaulted(settings, prefix=""):
    """The keys whose values did not come from the file."""
    for key, value in settings:
        if key not in settings.model_fields_set:
            yield prefix + key
        elif isinstance(value, BaseModel):
            yield from defaulted(value, f"{prefix}{key}.")


@pytest.mark.parametrize(
    "run", [FORMAT_1 / "stopped", FORMAT_2 / "stopped", FORMAT_3 / "stopped", FORMAT_1.parent / "finetune-0.1.0"]
)
def test_no_stored_setting_follows_a_default(run):
    """So a default may change. For a new key, add the value that old files meant to a table in migrations.py."""
    identity, harmless = read_identity(run), {*Execution.model_fields, *Reporting.model_fields}
    assert set(defaulted(identity.config())) <= harmless
    for stage, written in zip(identity.stages(), identity.settings["stages"], strict=True):
        for key in stage.components.keys() & written.keys():
            assert written[key].keys() >= type(stage.components[key]).model_fields.keys()
    as_recipe = migrated_recipe(read_document(run / "config.yaml"), run)
    assert all(as_recipe[key] == value for key, value in identity.settings.items())
    for checkpoint in (run / "checkpoints").iterdir():
        description = read_tensors(checkpoint)[1]
        assert not list(defaulted(Architecture(**description["architecture"])))
        assert description["progress"].keys() == {field.name for field in fields(Progress)}


@each_format
def test_no_stored_model_follows_a_default(stored):
    metadata = read_metadata(stored / "finished")
    assert not list(defaulted(metadata))
    preprocessing = metadata.architecture.preprocessing
    assert (preprocessing.fit, preprocessing.resizer, preprocessing.five_crops) == ("crop", "pillow", False)


def test_files_of_a_later_release_are_refused(cli, tmp_path):
    run, later = shutil.copytree(FORMAT_2 / "finished", tmp_path / "run"), VERSION + 1
    command = ("train", run / "config.yaml", START, "--data", FORMAT_2 / "set", "--out", run)
    for name, old, new in [
        ("model.safetensors", r"\"version\": 2", rf"\"version\": {later}"),
        ("results.json", '"version": 2', f'"version": {later}'),
        ("run.json", '"version": 2', f'"version": {later}'),
        ("config.yaml", "recipe:", f"version: {later}\nrecipe:"),
    ]:
        (run / name).write_bytes((run / name).read_bytes().replace(old.encode(), new.encode(), 1))
        assert "Upgrade" in cli(*command, fails=f"{name} has").err
        shutil.copy(FORMAT_2 / "finished" / name, run)
