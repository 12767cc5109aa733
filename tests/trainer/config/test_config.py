import re
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from longtail.common.errors import UserError
from longtail.data_prep.dataset.manifest import Manifest, SplitRecord
from longtail.data_prep.sharding.selection import long_tail_counts
from longtail.trainer.compare.study import plan_study
from longtail.trainer.config.recipe.checks import check_division, warnings
from longtail.trainer.config.recipe.documents import built_in
from longtail.trainer.config.recipe.resolve import load_recipe
from longtail.trainer.config.settings.components import registered
from longtail.trainer.model import backbones
from longtail.trainer.objective.losses import Loss
from longtail.trainer.plan.lr_schedule import lr_factor
from longtail.trainer.plan.samplers import Sampler
from tests.helpers import SELF_CONTAINED_RECIPES


def manifest(classes=100, imbalance=50, side=32, dataset=None):
    counts = long_tail_counts(50_000 // classes, classes, imbalance)
    train = SplitRecord.model_construct(counts=counts, longest_side=side, fingerprint="f")
    return Manifest.model_construct(classes=list(map(str, range(classes))), splits={"train": train}, dataset=dataset)


def load(name, *overrides, preset=None, **data):
    return load_recipe(str(name), manifest(**data), preset, overrides)


def rates(recipe):
    return [
        stage.lr * lr_factor(stage.schedule, stage.clock_start + epoch, 0.5, stage.clock_length)
        for stage in recipe.stages
        for epoch in range(stage.epochs)
    ]


@pytest.mark.parametrize("preset", built_in("preset"))
def test_every_recipe_resolves_on_every_preset_and_its_config_reruns(preset, tmp_path, monkeypatch):
    monkeypatch.setattr(backbones, "build_backbone", cache(backbones.build_backbone))
    for name in SELF_CONTAINED_RECIPES:
        recipe = load(name, "epochs=7", preset=preset)
        assert not warnings(recipe.stages, recipe.counts)
        (tmp_path / "config.yaml").write_text(recipe.to_yaml())
        again = load(tmp_path / "config.yaml")
        assert again.settings() == recipe.settings()
        assert again.stages == recipe.stages


@pytest.mark.parametrize("table", built_in("table"))
def test_every_row_of_a_shipped_table_resolves(table):
    study = plan_study([], table, [], 1, None)
    assert not study.missing
    assert all(load(row.recipe, *row.overrides).stages for row in study.variants)


@pytest.mark.parametrize(
    ("name", "preset", "lengths", "distinct_rates"),
    [
        ("drw", "cifar", [160, 40], [0.1, 1e-3, 1e-5]),
        ("crt", "cifar", [200, 30], [0.1, 1e-3, 1e-5, 0.1, 0.01, 1e-3]),
        ("cam-drs", "cifar", [160, 0, 40], [0.1, 1e-3, 1e-5]),
        ("bag-of-tricks", "cifar", [320, 0, 80, 20], [0.1, 1e-3, 1e-5, 1e-3, 1e-4, 1e-5]),
        ("bag-of-tricks", "imagenet-lt", [160, 0, 40, 20], [0.2, 0.02, 2e-3, 2e-4, 2e-5]),
        ("influence-balanced", "cifar", [100, 100], [0.1, 1e-3, 1e-5, 1e-7]),
        ("drs", "inat2018", [60, 40], [0.2, 0.02, 2e-3]),
        ("bbn", "inat2018", [180], [0.05, 5e-3, 5e-4]),
        ("ride", "cifar", [160, 40], [0.1, 1e-3, 1e-5]),
        ("ride", "imagenet-lt", [80, 20], [0.1, 0.01, 1e-3]),
        ("proco", "cifar", [200], [0.3, 0.03, 3e-3]),
        ("mdcs", "cifar", [400], [0.1, 0.01, 1e-3, 1e-4]),
        ("mdcs", "inat2018", [400], [0.2, 0.02, 2e-3, 2e-4]),
        ("ce", "imagenet-lt-paper", [90], [0.2, 0.02, 2e-3, 2e-4]),
    ],
)
def test_published_schedules(name, preset, lengths, distinct_rates):
    recipe = load(name, preset=preset)
    assert [stage.epochs for stage in recipe.stages] == lengths
    trace = [float(f"{rate:.3g}") for rate in rates(recipe)]
    steady = [
        rate for before, rate, after in zip([0, *trace], trace, trace[1:], strict=False) if before != rate == after
    ]
    assert steady == distinct_rates


@given(st.integers(3, 400))
def test_drw_switches_at_the_first_decay_whatever_the_length(epochs):
    drw, ce = load("drw", f"epochs={epochs}"), load("ce", f"epochs={epochs}")
    assert rates(drw) == rates(ce)
    assert drw.stages[0].epochs == ce.stages[0].schedule.milestones[0]


def test_epochs_and_lr_scale_every_stage_but_not_what_is_set_beside_them():
    recipe = load("bag-of-tricks", "epochs=20", "lr=1e-2", "stages.finetune.epochs=7")
    assert [(stage.epochs, stage.lr) for stage in recipe.stages if stage.epochs] == [(32, 0.01), (8, 1e-4), (7, 1e-4)]
    assert rates(load("drw", "epochs=1")) == pytest.approx([0.1, 1e-5])


def test_the_preset_follows_the_set_and_published_settings_follow_its_imbalance():
    presets = [load("ce", **data).config.preset for data in ({}, {"side": 500}, {"dataset": "inat2018"})]
    assert presets == ["cifar", "photos", "inat2018"]
    assert load("three-head", classes=100, imbalance=10).stages[0].loss.fusion == 0.28
    assert load("three-head", classes=10, imbalance=100).stages[0].loss.cuts == (2, 4)


def test_any_loss_or_sampler_can_be_the_second_stage():
    for loss in (name for name, part in registered(Loss).items() if not part.needs_views and name != "ride"):
        first, second = load("drw", f"stages.reweight.loss={loss}").stages
        assert second.loss.name == loss
        assert first.head.name == (second.loss.needs_head or "linear")
    assert all(load("drs", f"stages.1.sampler={name}").stages[1].sampler.name == name for name in registered(Sampler))


def test_a_teacher_and_its_student_have_different_streams():
    teacher, rotation, student = load("graded-distillation").stages
    assert teacher.stream != rotation.stream == student.stream
    assert student.epochs_before == rotation.epochs


def test_the_newer_methods_warm_up_from_zero():
    assert rates(load("proco"))[:6] == pytest.approx([0.06, 0.12, 0.18, 0.24, 0.3, 0.3])
    schedule = load("ride", "epochs=20").stages[0].schedule  # whose warm-up has shrunk to one epoch
    assert [lr_factor(schedule, *time, 20) for time in ((0, 0.1), (0, 0.9), (1, 0.1))] == [0.1, 0.9, 1]


@pytest.mark.parametrize(
    ("name", "passes"),
    [("ce", 1), ("cmo", 1), ("ride", 1), ("bbn", 2), ("mdcs", 2), ("proco", 3), ("dive", 3), ("ssd", 4.15)],
)
def test_forward_passes_count_views_branches_and_teachers(name, passes):
    recipe = load(name, "epochs=20", "batch_size=32")
    assert recipe.counts.sum() == 12_608 == 394 * 32
    assert sum(stage.forward_passes(recipe.counts, 32) for stage in recipe.stages) == round(passes * 20 * 12_608)


@pytest.mark.parametrize(
    ("words", "power"),
    [
        *(
            (name, 0)
            for name in ("balanced-softmax", "proco", "drw", "crt", "post-hoc-logit-adjustment", "bag-of-tricks")
        ),
        *((name, 1) for name in ("ce", "mixup", "ce stages.0.mixing=cutmix", "kd stages.student.distill.alpha=0")),
        ("ce stages.0.loss=prior-smoothing stages.0.mixing=mixup", 0),
        ("square-root", 0.5),
    ],
)
def test_an_exact_prior_is_a_power_of_the_class_sizes(words, power):
    recipe = load(*words.split())
    expected = recipe.counts**power
    assert recipe.stages[-1].prior(recipe.counts) == pytest.approx(expected / expected.sum())


@pytest.mark.parametrize("words", ["balanced-softmax stages.0.sampler=class-balanced", "bbn stages.0.loss=cb-ce"])
def test_correcting_twice_is_pointed_out(words):
    recipe = load(*words.split())
    assert "twice" in warnings(recipe.stages, recipe.counts)[0]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("drv", "Did you mean 'drw'"),
        ("ce epohcs=3", "Did you mean 'epochs'"),
        ("ce optimizer.weight_decy=0", "Did you mean 'weight_decay'"),
        ("ce stages.train.schedule.warm_up=1", "Did you mean 'warmup'"),
        ("focal stages.train.loss.gama=1", "Did you mean 'gamma'"),
        ("ce loss=focal", "'stages.train.loss'"),
        ("dive temperature=4", "'stages.student.distill.temperature'"),
        ("drw stages.rewieght.loss=ce", "Did you mean 'reweight'"),
        ("ce stages.0.loss=focl", "Did you mean 'focal'"),
        ("ce stages.0.loss=7", "stages.train.loss"),
        ("ce epochs", "Expected KEY=VALUE"),
        ("ce epochs=0", "'epochs'"),
        ("ce lr=fast", "'lr'"),
        ("ce schedule=cosine", "schedule must hold keys"),
        ("ce model=resnet11", "Did you mean 'resnet10'"),
        ("ce model=timm/resnet19", "timm has no model"),
        ("ce pretrained=true", "no pretrained weights"),
        ("ce preset=cfar", "Did you mean 'cifar'"),
        ("ce batch_size=20000", "fewer than one batch"),
        ("under-sampling batch_size=1024", "fewer than one batch"),
        ("ldam stages.0.head=linear", "needs head=cosine"),
        ("drw stages.1.lr=0.5", "no 'lr' of its own"),
        ("cam-drs stages.resample.sampler=instance", "never draw the generated"),
        ("cam-drs model=timm/test_vit", "convolutional"),
        ("three-head stages.0.loss.cuts=[5,5]", "0 < a < b"),
        ("graded-distillation stages.teacher.loss=ce", "a teacher trained with it"),
        ("manifold-mixup stages.0.mixing.at=stage4", "has 3 stages"),
        ("manifold-mixup network=experts stages.0.mixing.at=stage2", "has 1 stages before its experts"),
        ("ride network=plain", "needs network=experts"),
        ("ride model=timm/test_vit", "needs a ResNet"),
        ("ride model=timm/test_resnet pretrained=true", "Set network.width=1"),
        ("bbn network=plain", "needs network=two-branches"),
        ("dive network=two-branches stages.student.mixing=bbn", "Leave distill out"),
        ("ce stages.0.loss=proco", "takes 3 views of each image, not 1"),
        ("proco stages.0.mixing=mixup", "takes no mixing"),
        ("mdcs cuda_graphs=true", "cannot follow the progress"),
        ("ssd stages.student.head=linear", "needs head=hard-and-soft"),
        ("cmo stages.0.mixing.skip_first=0.99", "leave none of it"),
        ("kd stages.student.distill.teacher=nowhere", "does not exist"),
    ],
)
def test_a_mistake_is_refused_with_the_way_out(words, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load(*words.split())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: ce\nlr: 1\nlr: 2", "line 3: the key 'lr' is given twice"),
        ("extends: own.yaml", "extends itself"),
        ("- ce", "must hold keys"),
        ("lr: 1", "has no 'stages'"),
        ("extends: ce\npresets: {cifr: {}}", "Did you mean 'cifar'"),
        ("a: &a [*a]", "limit"),
    ],
)
def test_a_faulty_recipe_file_is_named(tmp_path, text, message):
    (tmp_path / "own.yaml").write_text(text)
    with pytest.raises(UserError, match=re.escape(message)):
        load(tmp_path / "own.yaml")


def test_a_batch_that_cannot_be_shared_names_sizes_that_can():
    recipe = load("mixup", "batch_size=30")
    check_division(recipe.config, recipe.stages, 3)
    with pytest.raises(UserError, match="batch_size=28 or batch_size=32"):
        check_division(recipe.config, recipe.stages, 2)
