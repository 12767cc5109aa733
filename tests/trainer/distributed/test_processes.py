"""The result does not depend on how a batch is shared out."""

import json

import pytest
import torch

from longtail.trainer.model.files import read_model
from tests.group import FLOAT64, Fault, finish, run_group
from tests.helpers import NO_BATCH_NORM, assert_same_weights, contents, job, metrics, need_extra, results

pytestmark = pytest.mark.processes

RECIPES = ["cs-ce", "drs", "remix", "seql", "bbn-sampling", "graded-distillation", "bag-of-tricks", "drw", "crt"]
EXACT = 1e-10  # in float64
ROUNDING = 2e-4  # in float32, which is all that DeepSpeed takes
ZERO = {
    stage: {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_ZERO_STAGE": str(stage)} for stage in (1, 2, 3)
}


def runs_of(data, folder, recipes, *overrides):
    return [(job(recipe, data, *NO_BATCH_NORM, "epochs=1", *overrides), folder / recipe) for recipe in recipes]


@pytest.fixture(scope="module")
def alone(tiny_set, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    finish(runs_of(tiny_set, folder, RECIPES), 1, FLOAT64)
    return folder


@pytest.mark.parametrize(("size", "accumulate"), [(2, 1), (1, 2), (2, 2)])
def test_processes_and_accumulation_give_the_same_weights(alone, tiny_set, tmp_path, size, accumulate):
    # With two images in a micro-batch, most hold no tail image.
    recipes = RECIPES if accumulate == 1 else ["cs-ce", "drs", "remix", "graded-distillation"]
    finish(runs_of(tiny_set, tmp_path, recipes, f"accumulate={accumulate}"), size, FLOAT64)
    for recipe in recipes:
        assert results(tmp_path / recipe)["world_size"] == size
        assert_same_weights(alone / recipe, tmp_path / recipe, EXACT)
        for ours, theirs in zip(metrics(tmp_path / recipe), metrics(alone / recipe), strict=True):
            assert (ours["lr"], ours["loss"]) == (theirs["lr"], pytest.approx(theirs["loss"], rel=EXACT))


def test_with_sync_bn_batch_norm_too_gives_the_same_weights(tiny_set, tmp_path):
    for size in (1, 2):
        finish(runs_of(tiny_set, tmp_path / str(size), ["drw", "crt"], "norm=batch", "sync_bn=true"), size, FLOAT64)
    for recipe in ("drw", "crt"):
        assert_same_weights(tmp_path / "1" / recipe, tmp_path / "2" / recipe, EXACT)


def test_an_optimiser_that_draws_random_numbers_draws_the_same_on_every_rank(tiny_set, tmp_path):
    eager = {"TORCHDYNAMO_DISABLE": "1"}  # kron would spend a minute compiling
    # Without the opt_einsum package, its preconditioners for a filter's four dimensions take gigabytes.
    kron = ("optimizer.kind=kron", "optimizer.options={flatten: true, flatten_start_dim: 1, max_size_triangular: 64}")
    (tmp_path / "dump.py").write_text(
        "import longtail, torch\n"
        "class Dump(longtail.Callback):\n"
        "    def after_epoch(self, context, record):\n"
        "        torch.save(context.network.state_dict(), context.folder / f'{context.is_main}.pt')\n"
    )
    finish(runs_of(tiny_set, tmp_path, ["ce"], *kron, f"stages.0.callback={tmp_path}/dump.py:Dump"), 2, eager)
    by_rank = [torch.load(tmp_path / "ce" / f"{is_main}.pt") for is_main in (True, False)]
    torch.testing.assert_close(*by_rank, rtol=0, atol=0)


def test_local_batch_norm_keeps_the_running_mean_of_all_ranks(tiny_set, tmp_path):
    """With weights that stand still, the first layer's mean over two half batches is its mean over the whole."""
    means = []
    for size in (1, 2):
        finish(runs_of(tiny_set, tmp_path / str(size), ["ce"], "norm=batch", "lr=1e-30"), size, FLOAT64)
        means.append(read_model(tmp_path / str(size) / "ce").weights["backbone.net.bn1.running_mean"])
    torch.testing.assert_close(*means, rtol=0, atol=EXACT)


def test_the_tolerance_would_notice_another_objective(alone):
    with pytest.raises(AssertionError, match="not close"):
        assert_same_weights(alone / "cs-ce", alone / "seql", 5 * ROUNDING)


def test_evaluation_counts_each_image_once_on_three_processes(cli, tmp_path):
    from tests.samples import fill

    for split, counts in {"train": {"a": 9, "b": 4}, "val": {"a": 1, "b": 1}, "test": {"a": 6, "b": 5}}.items():
        fill(tmp_path / "source" / split, counts, first=10 * len(counts) + counts["a"])
    cli("shard", tmp_path / "source", "--out", tmp_path / "set")
    finish([(job("ce", tmp_path / "set", "batch_size=6", "workers=2", "augment.crop=resized"), tmp_path / "run")], 3)
    for split, key, found in (
        ("test", "per_class", results(tmp_path / "run")["per_class"]),
        ("val", "top1", metrics(tmp_path / "run")[-1]["val_top1"]),
    ):
        assert (
            json.loads(cli("eval", tmp_path / "run", "--data", tmp_path / "set", "--split", split, "--json").out)[key]
            == found
        )


def test_stopped_on_two_processes_and_finished_on_one(alone, tiny_set, tmp_path):
    assert run_group(
        runs_of(tiny_set, tmp_path, ["drw"]), 2, Fault("stop-file", "plain", count=2), FLOAT64
    ).statuses == [0, 0]
    assert "Resuming plain at step 3" in finish(runs_of(tiny_set, tmp_path, ["drw"], "accumulate=2"), 1, FLOAT64)
    assert_same_weights(alone / "drw", tmp_path / "drw", EXACT)


@pytest.mark.parametrize(("stage", "accumulate"), [(2, 1), (1, 2)])
def test_zero_matches_ddp_with_batch_norm_and_resumes(tiny_set, tmp_path, stage, accumulate):
    need_extra("deepspeed")
    recipes = ["drw", "crt", "graded-distillation"] if stage == 2 else ["drw", "lws", "linear-probe"]
    settings = ("norm=batch", "pretrained=false", f"accumulate={accumulate}")
    finish(runs_of(tiny_set, tmp_path / "ddp", recipes, *settings), 2)
    runs = runs_of(tiny_set, tmp_path / "zero", recipes, *settings)
    for stop_in in ["plain", "classifier", "student"] if stage == 2 else ["reweight"]:
        stopped = run_group(runs, 2, Fault("term", stop_in, count=2), ZERO[stage])
        assert f"Saved {stop_in} at step 3" in stopped.log, stopped.log
    finish(runs, 2, ZERO[stage])
    for recipe in recipes:
        assert results(tmp_path / "zero" / recipe)["backend"] == f"deepspeed-zero{stage}"
        assert results(tmp_path / "ddp" / recipe)["backend"] == "ddp"
        assert_same_weights(tmp_path / "ddp" / recipe, tmp_path / "zero" / recipe, ROUNDING)


def test_a_zero_checkpoint_continues_without_deepspeed(tiny_set, tmp_path):
    need_extra("deepspeed")
    runs = runs_of(tiny_set, tmp_path, ["drw"])
    assert run_group(runs, 2, Fault("term", "plain", count=5), ZERO[2]).statuses == [0, 0]
    finish(runs + runs_of(tiny_set, tmp_path / "alone", ["drw"]))
    assert_same_weights(tmp_path / "alone" / "drw", tmp_path / "drw", ROUNDING)


def test_what_deepspeed_cannot_do_is_refused_before_training(tiny_set, tmp_path):
    need_extra("deepspeed")
    assert "ZeRO stage 3" in run_group(runs_of(tiny_set, tmp_path, ["ce"]), 1, environment=ZERO[3]).log
    assert not contents(tmp_path)
