"""What counts towards a run's identity, and towards the key under which `compare` shares an epoch."""

import json
import shutil
from dataclasses import replace
from typing import Literal, get_args, get_origin

import pytest
from pydantic import BaseModel

from longtail import Augmentation, Callback
from longtail.trainer.checkpoint.identity import Identity, differences
from longtail.trainer.compare.shared_prefix import epoch_keys
from longtail.trainer.config.recipe.linking import link_stages
from longtail.trainer.config.settings import schema
from longtail.trainer.config.settings.schema import Config, Execution, Reporting, StageConfig
from longtail.trainer.config.settings.user_code import add_object
from tests.helpers import ROOT, SELF_CONTAINED_RECIPES, SMALL, assert_same_weights, contents, train
from tests.trainer.config.test_config import load

pytestmark = pytest.mark.usefixtures("no_reports")
NOT_COUNTED = {*Execution.model_fields, *Reporting.model_fields}
# A value to try, where the type alone does not suggest one.
OTHER_VALUES = {
    "model": "cifar_resnet20",
    "model_options": {"depth": 2},
    "epoch_images": 500,
    "optimizer.kind": "muon",
    "optimizer.options": {"steps": 5},
    "augment.zoom": [1, 2],
    "network": {"name": "lora"},
    "optimizer.groups": [{"match": "head.*", "rate": 2}],
    "schedule.milestones": [1],
    "preprocessing.mean": [0.1, 0.2, 0.3],
    "preprocessing.std": [0.1, 0.2, 0.3],
    "pretrained": "/elsewhere",
    "start": "/elsewhere",
}
STAGE_CHANGES = {
    "action": ("cam", "cam.action.threshold=0.5"),
    "start": ("train", "train.start=first"),
    "epochs": ("train", "train.epochs=1"),
    "continues": ("train", "train.continues=true"),
    "head": ("train", "train.head=linear"),
    "freeze": ("train", "train.freeze=nothing"),
    "update_bn": ("train", "train.update_bn=true"),
    "cache_features": ("train", "train.cache_features=true"),
    "drop_patches": ("train", "train.drop_patches=0.5"),
    "task": ("pretext", "pretext.task=rotation"),
    "sampler": ("train", "train.sampler=square-root"),
    "generated": ("train", "train.generated=cam"),
    "mixing": ("train", "train.mixing=mixup"),
    "loss": ("train", "train.loss=focal"),
    "distill": ("train", "train.distill={name: kd, teacher: first}"),
    "augmentation": ("train", f"train.augmentation={add_object(Augmentation)}"),
    "callback": ("train", f"train.callback={add_object(Callback)}"),
    "image_size": ("second", "second.image_size=16"),
    "lr": ("train", "train.lr=0.5"),
    "schedule": ("train", "train.schedule.warmup=0"),
    "optimizer": ("train", "train.optimizer.momentum=0.5"),
    "augment": ("train", "train.augment.mirror=false"),
    "views": ("train", "train.views=[{mirror: false}]"),
}
LINEAR = ("schedule.decay=linear", "schedule.milestones=[]")
FROZEN = "freeze: backbone, update_bn: false, sampler: class-balanced"
BEFORE = "{name: pretext}, {name: first}, {name: cam, action: cam}"
STAGES = f"stages=[{BEFORE}, {{name: second, {FROZEN}}}, {{name: train, {FROZEN}}}]"


def leaves(model, prefix=""):
    for name, field in model.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from leaves(field.annotation, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", field.annotation


def another(key, annotation, value):
    if key in OTHER_VALUES:
        return OTHER_VALUES[key]
    kind = get_args(annotation)[0] if value is None else annotation
    if get_origin(kind) is Literal:
        return next(choice for choice in get_args(kind) if choice != value)
    if kind is bool:
        return not value
    return value + 1 if isinstance(value, int) else (value or 0.5) / 2


def identity_of(settings, checksums=()):
    return Identity(settings=settings, checksums=dict(checksums), training_images={})


def last_key(recipe, stage="train"):
    return epoch_keys(recipe, "images")[stage][-1]


@pytest.mark.parametrize(
    ("key", "annotation"),
    [leaf for leaf in leaves(Config) if leaf[0].partition(".")[0] not in {*NOT_COUNTED, "stages"}],
)
def test_changing_any_key_of_a_run_changes_its_identity_and_its_shared_epochs(key, annotation):
    recipe = load("ce", "model=cifar_resnet8", *(LINEAR if key == "schedule.hold" else ()))
    settings = recipe.settings()
    *parents, last = key.split(".")
    holder = settings[parents[0]] if parents else settings
    holder[last] = another(key, annotation, holder[last])
    if key in ("epochs", "schedule.length"):  # they act through the lengths of stages
        settings["stages"][0]["epochs"] += 1
    config = Config(**settings)
    assert differences(identity_of(recipe.settings()), identity_of(settings)) or key == "refit"
    assert last_key(replace(recipe, config=config, stages=link_stages(config))) != last_key(recipe)


@pytest.mark.parametrize("key", sorted(StageConfig.model_fields.keys() - {"name"}))
def test_changing_any_key_of_a_stage_does_too(key):
    stage, change = STAGE_CHANGES[key]
    plain, changed = (load("ce", "model=cifar_resnet8", STAGES, *more) for more in ((), [f"stages.{change}"]))
    assert differences(identity_of(plain.settings()), identity_of(changed.settings()))
    assert last_key(plain, stage) != last_key(changed, stage)


def test_execution_and_reporting_do_not_count():
    plain, other = load("ce"), load("ce", "accumulate=2", "groups.head_from=50", "description=x", "compile=true")
    assert not differences(identity_of(plain.settings()), identity_of(other.settings()))
    assert last_key(plain) == last_key(other)


@pytest.mark.parametrize("recipe", SELF_CONTAINED_RECIPES)
def test_a_stored_run_is_not_stranded_by_the_keys_that_it_did_not_know(recipe):
    now = load(recipe, "epochs=7")
    stored = json.loads(json.dumps(now.settings() | now.config.model_dump(mode="json", exclude={"stages"})))
    for group in ("optimizer", "augment", "preprocessing"):
        stored[group] = getattr(now.config, group).model_dump(mode="json", exclude_defaults=True)
    assert not differences(identity_of(stored), identity_of(now.settings()))


def test_a_new_key_counts_once_it_leaves_its_default():
    stored = load("ce").settings()
    del stored["optimizer"]["decay_norms"]
    assert schema.OptimizerSettings().decay_norms
    now = identity_of(load("ce", "optimizer.decay_norms=false").settings())
    assert differences(identity_of(stored), now)[0] == "optimizer.decay_norms: True there, False now"


@pytest.fixture
def project(tiny_set, tmp_path):
    """A recipe with a loss that imports a file beside it, a teacher and starting weights, all in one folder."""
    folder = tmp_path / "project"
    train("ce", tiny_set, folder / "teacher", "epochs=1")
    (folder / "margins.py").write_text("MARGIN = 2\n")
    (folder / "own.py").write_text(
        "from margins import MARGIN\n"
        "from longtail.trainer.objective.softmax_losses import CrossEntropy\n"
        "class Own(CrossEntropy):\n"
        "    def per_sample(self, logits, labels, batch):\n"
        "        return MARGIN * super().per_sample(logits, labels, batch)\n"
    )
    (folder / "own.yaml").write_text(
        "pretrained: teacher\nstages: [{loss: 'own.py:Own', distill: {name: kd, teacher: ./teacher}}]"
    )
    train(folder / "own.yaml", tiny_set, folder / "run")
    return folder


def test_a_project_may_move_but_its_files_may_not_change(cli, project, tiny_set, tmp_path):
    unbroken = shutil.copytree(project / "run", tmp_path / "unbroken")
    moved = project.rename(tmp_path / "moved")
    for name in ("results.json", "model.safetensors"):
        (moved / "run" / name).unlink()
    command = ("train", moved / "own.yaml", "--data", tiny_set, "--out", moved / "run", *SMALL, "epochs=2")
    cli(*command)
    assert_same_weights(unbroken, moved / "run")
    (moved / "margins.py").write_text("MARGIN = 30\n")
    cli(*command, fails="the module margins")
    shutil.rmtree(moved / "teacher")
    train("ce", tiny_set, moved / "teacher", "epochs=1", "seed=1")
    cli(*command, fails="pretrained: a file with checksum")


@pytest.mark.parametrize("text", ["[]", "3", '{"version": 1}', '{"version": 1, "identity": []}', '{"version": 2}'])
def test_a_run_json_of_the_wrong_shape_is_named(cli, tmp_path, text):
    stored = ROOT / "tests" / "data" / "format-1"
    run = shutil.copytree(stored / "stopped", tmp_path / "run")
    (run / "run.json").write_text(text)
    before = contents(run)
    cli("train", run / "config.yaml", "--data", stored / "set", "--out", run, fails="run.json is damaged")
    assert contents(run) == before
