"""The methods with branches, experts, views or state, through whole runs."""

import numpy as np
import pytest
import torch

from longtail.common.errors import UserError
from longtail.trainer.compare.shared_prefix import epoch_keys
from longtail.trainer.export.export import export_run
from longtail.trainer.model.files import load_model, read_metadata
from tests.group import FLOAT64, Fault, finish, run_group
from tests.helpers import NO_BATCH_NORM, assert_same_weights, job, need_extra, results
from tests.trainer.config.test_config import load
from tests.trainer.distributed.test_processes import EXACT, ROUNDING, ZERO

pytestmark = pytest.mark.processes

BY_IMAGE = ["bbn", "ssd", "ride", "cmo"]
BY_MICRO_BATCH = ["proco", "mdcs"]  # whose losses depend on which images share one
RECIPES = BY_IMAGE + BY_MICRO_BATCH
SETTINGS = ("epochs=2", "batch_size=24", "image_size=8", "augment.autoaugment=null")  # its warps take no float64
OWN_SETTINGS = {"mdcs": ["stages.train.views=[{cutout: 0.5}]"]}


def runs_of(data, folder, recipes, *overrides):
    common = (*NO_BATCH_NORM, *SETTINGS, *overrides)
    return [(job(recipe, data, *common, *OWN_SETTINGS.get(recipe, [])), folder / recipe) for recipe in recipes]


@pytest.fixture(scope="module")
def alone(tiny_set, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    finish(runs_of(tiny_set, folder, RECIPES), 1, FLOAT64)
    return folder


def test_two_processes_give_the_weights_of_one_even_when_killed(alone, tiny_set, tmp_path):
    runs = runs_of(tiny_set, tmp_path, BY_MICRO_BATCH, "checkpoint_steps=3")
    runs += runs_of(tiny_set, tmp_path, BY_IMAGE, "accumulate=2")
    # Within ProCo's second epoch, where its two tables differ.
    run_group(runs, 2, Fault("kill", "train", count=4), FLOAT64)
    assert "Resuming train at step 3" in finish(runs, 2, FLOAT64)
    for recipe in RECIPES:
        assert_same_weights(alone / recipe, tmp_path / recipe, EXACT)


def test_accumulation_changes_two_methods_a_little(alone, tiny_set, tmp_path):
    finish(runs_of(tiny_set, tmp_path, BY_MICRO_BATCH, "accumulate=2"), 1, FLOAT64)
    for recipe in BY_MICRO_BATCH:
        assert_same_weights(alone / recipe, tmp_path / recipe, 0.01)
        with pytest.raises(AssertionError, match="not close"):
            assert_same_weights(alone / recipe, tmp_path / recipe, EXACT)


def test_zero_matches_ddp_with_batch_norm(tiny_set, tmp_path):
    need_extra("deepspeed")
    recipes = ["proco", "bbn"]
    finish(runs_of(tiny_set, tmp_path / "ddp", recipes, "norm=batch"), 2)
    finish(runs_of(tiny_set, tmp_path / "zero", recipes, "norm=batch"), 2, ZERO[2])
    for recipe in recipes:
        assert results(tmp_path / "zero" / recipe)["backend"] == "deepspeed-zero2"
        assert_same_weights(tmp_path / "ddp" / recipe, tmp_path / "zero" / recipe, ROUNDING)


@pytest.mark.parametrize("recipe", ["bbn", "ssd", "mdcs"])
def test_the_exported_linear_head_gives_the_same_logits(alone, tmp_path, recipe):
    export_run(alone / recipe, "safetensors", tmp_path / "exported")
    network, exported = (load_model(path)[0] for path in (alone / recipe, tmp_path / "exported"))
    assert exported.architecture.head["name"] == "linear"
    images = torch.from_numpy(np.random.default_rng(0).integers(256, size=(3, 3, 8, 8), dtype=np.uint8))
    torch.testing.assert_close(
        exported(images).logits, network(images).logits / read_metadata(alone / recipe).temperature
    )


def test_a_forked_network_takes_a_plain_run_as_pretrained_but_not_as_start(alone, tiny_set):
    assert load("bbn", f"pretrained={alone / 'cmo'}").config.network["name"] == "two-branches"
    continued, _ = job("ride", tiny_set, *NO_BATCH_NORM, f"start={alone / 'mdcs'}").checked(processes=1)
    assert continued.config.network["width"] == 0.75
    with pytest.raises(UserError, match="as pretrained in place of start"):
        load("bbn", f"start={alone / 'cmo'}")


@pytest.mark.parametrize(("recipe", "shares"), [("proco", True), ("bbn", False), ("mdcs", False), ("cmo", False)])
def test_a_method_that_follows_the_progress_shares_no_epoch_with_a_longer_run(recipe, shares):
    first, second = (epoch_keys(load(recipe, f"schedule.length={length}"), "")["train"] for length in (50, 60))
    assert (first[0] == second[0]) == shares
