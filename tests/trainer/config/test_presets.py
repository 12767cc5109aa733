"""Which preset a run gets, and how the presets of the large benchmarks group their classes."""

import numpy as np
import pytest

from longtail.data_prep.dataset.class_groups import class_groups
from longtail.data_prep.dataset.manifest import Manifest, SplitRecord
from longtail.trainer.config.recipe.resolve import load_recipe
from longtail.trainer.model.files import read_metadata
from tests import samples
from tests.helpers import assert_same_weights, stopping_after


def config_for(dataset, counts, recipe="ce", preset=None, side=500, run_dir=None):
    train = SplitRecord.model_construct(counts=list(counts), longest_side=side, fingerprint="f")
    classes = list(map(str, range(len(counts))))
    manifest = Manifest.model_construct(classes=classes, splits={"train": train}, dataset=dataset)
    return load_recipe(recipe, manifest, preset, run_dir=run_dir).config


def group_sizes(counts, config):
    return [members.sum() for members in class_groups(np.array(counts), **config.groups.model_dump()).values()]


@pytest.mark.parametrize("recipe", ["ce", "sprint", "bag-of-tricks"])
@pytest.mark.parametrize(("side", "size"), [(28, 32), (32, 32), (33, 64), (64, 64), (65, 224)])
def test_a_new_run_does_not_shrink_small_images(recipe, side, size):
    config = config_for(None, [500, 200, 5], recipe, side=side)
    assert config.image_size == size
    assert (config.preprocessing.mean == (0.485, 0.456, 0.406)) == (side > 32)


@pytest.mark.parametrize(("side", "classes", "members"), [(32, 10, 2), (32, 50, 3), (64, 10, 3)])
def test_the_block_for_thumbnails_overrides_the_block_for_a_number_of_classes(side, classes, members):
    assert config_for(None, [200] * classes, "sprint-long", side=side).model_options["members"] == members


@pytest.mark.parametrize("classes", [10, 50, 100])
def test_on_thumbnails_each_member_has_the_images_and_the_optimiser_of_sprint(classes):
    long, short = (config_for(None, [200] * classes, recipe, side=64) for recipe in ("sprint-long", "sprint"))
    assert (long.augment, long.optimizer) == (short.augment, short.optimizer)


@pytest.mark.parametrize("content", ["preset: [cifar]", "- not a run", "preset: {", "model: cifar_resnet8"])
def test_a_folder_that_holds_no_run_does_not_choose_the_preset(content, tmp_path):
    (tmp_path / "config.yaml").write_text(content)
    assert config_for(None, [500, 5], side=64, run_dir=tmp_path).preset == "thumbnails"


def test_a_run_keeps_its_preset_unless_another_is_named(tmp_path):
    (tmp_path / "config.yaml").write_text("preset: cifar")
    assert config_for(None, [500, 5], side=64, run_dir=tmp_path).image_size == 32
    assert config_for(None, [500, 5], preset="photos", side=64, run_dir=tmp_path).image_size == 224


@pytest.mark.parametrize("preset", ["imagenet-lt", "imagenet-lt-paper", "inat2018", "inat2018-paper", "places-lt"])
def test_classes_of_exactly_20_or_100_images_are_medium(preset):
    counts = [1000, 101, 100, 50, 20, 19]
    assert group_sizes(counts, config_for(None, counts, preset=preset)) == [2, 3, 1]


def test_the_real_counts_give_the_published_groups(real_data):
    lists = real_data("split_lists.tar.xz")
    imagenet, inat = (
        np.loadtxt(lists / name / "train_counts.csv", int, delimiter=",", skiprows=1, usecols=2)
        for name in ("imagenet_lt", "inat2018")
    )
    places = np.bincount(np.loadtxt(lists / "places_lt" / "Places_LT_train.txt", int, usecols=1))
    for dataset, counts, published in (
        ("imagenet-lt", imagenet, [385, 479, 136]),
        ("inat2018", inat, [842, 4076, 3224]),
        ("places-lt", places, [131, 163, 71]),
    ):
        assert group_sizes(counts, config_for(dataset, counts)) == published


def test_places_starts_from_imagenet_and_a_pretrained_recipe_keeps_its_own_rates():
    config = config_for("places-lt", [500, 5])
    assert (config.preset, config.model, config.pretrained) == ("places-lt", "timm/resnet152.tv_in1k", True)
    assert config_for("places-lt", [500, 5], "finetune").optimizer == config_for(None, [500, 5], "finetune").optimizer


def test_a_run_that_began_on_64_px_images_at_32_px_goes_on_so(cli, tmp_path, no_reports):
    source = samples.class_folders(tmp_path / "source", size=lambda number: (64, 64))
    cli("shard", source, "--out", tmp_path / "set", "--workers", 1)
    words = ["train", "ce", "--data", tmp_path / "set", "model=wide8", "epochs=1", "batch_size=32", "--out"]
    cli(*words, tmp_path / "stored", "--preset", "cifar")
    with stopping_after(1):
        cli(*words, tmp_path / "stopped", "--preset", "cifar")
    assert not (tmp_path / "stopped" / "results.json").exists()
    for run in ("stored", "stopped", "new"):
        cli(*words, tmp_path / run)
    sizes = [read_metadata(tmp_path / run).architecture.image_size for run in ("stored", "stopped", "new")]
    assert sizes == [32, 32, 64]
    assert_same_weights(tmp_path / "stored", tmp_path / "stopped")
