"""A prior is recorded where it is exact, fitted on val elsewhere, and otherwise refused."""

import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from longtail import Predictor, evaluate, export, shard
from longtail.trainer.config.settings.components import build_component
from longtail.trainer.evaluation.priors import calibrate
from longtail.trainer.evaluation.readout import Readout
from longtail.trainer.model.files import read_metadata
from longtail.trainer.model.heads import Output
from longtail.trainer.model.metadata import PriorFit
from longtail.trainer.objective.losses import Batch, Loss
from longtail.trainer.objective.softmax_losses import CrossEntropy
from tests.helpers import ROOT, results, train
from tests.samples import COUNTS, fill
from tests.trainer.config.test_config import load
from tests.trainer.evaluation.synthetic import metadata_of

pytestmark = pytest.mark.usefixtures("no_reports")
SIZES = np.array([900, 300, 90, 30, 9])
INEXACT = """bbn bkd cb-focal cb-sigmoid cdt cmo dive focal graded-distillation influence-balanced kd
label-aware-smoothing label-smoothing ldam ldam-drw lws mdcs mislas remix ride seql ssd tau-norm three-head"""


def with_fit(temperature, fit):
    fitted = {"temperature": temperature, "prior": fit.prior(SIZES).tolist(), "prior_fit": fit}
    return metadata_of(SIZES).model_copy(update=fitted)


@pytest.mark.parametrize("name", INEXACT.split())
def test_a_method_without_an_exact_prior_claims_none(name):
    recipe = load(name)
    assert recipe.stages[-1].prior(recipe.counts) is None


@pytest.mark.parametrize("name", ["ce", "cs-ce", "sqrt-cs-ce", "cb-ce", "logit-adjustment"])
def test_an_exact_prior_is_where_the_loss_is_least(name):
    """For an image that says nothing of its class, the best probabilities are the prior itself."""
    loss, counts = build_component(Loss, {"name": name}, "loss"), torch.from_numpy(SIZES).double()
    logits = torch.from_numpy(np.log(SIZES * loss.exact_prior_shift(SIZES))).requires_grad_()
    for_each = logits.expand(len(SIZES), -1)
    terms = loss.numerators(torch.arange(len(SIZES)), Batch(counts, Output(for_each, for_each, for_each[None])))
    assert torch.autograd.grad((terms * counts).sum(), logits)[0].abs().max() < 1e-9


def test_a_loss_with_its_own_formula_does_not_inherit_a_prior():
    class Squared(CrossEntropy):
        def per_sample(self, logits, labels, batch):
            return super().per_sample(logits, labels, batch) ** 2

    assert Squared(name="squared").exact_prior_shift(SIZES) is None


@pytest.mark.parametrize("held_out", [[400] * 5, [1500, 500, 150, 50, 15]])
@pytest.mark.parametrize(("temperature", "prior"), [(0.4, SIZES), (2.0, SIZES**-0.3), (1.0, SIZES + 8100 / SIZES)])
def test_the_fit_finds_a_known_temperature_and_prior(held_out, temperature, prior):
    """For Gaussian classes, the log likelihoods are linear and known."""
    labels = np.repeat(np.arange(5), held_out)
    likelihoods = 1.5 * (1.5 * np.eye(5)[labels] + np.random.default_rng(0).normal(size=(len(labels), 5)))
    logits = torch.from_numpy(temperature * (likelihoods + np.log(prior))).float()
    assert calibrate(logits, labels, SIZES, prior / prior.sum()) == (pytest.approx(temperature, rel=0.1), None)
    found, fit = calibrate(logits, labels, SIZES)
    assert found == pytest.approx(temperature, rel=0.1)
    fitted = with_fit(found, fit)
    assert np.abs(Readout(fitted, "balanced")(logits).softmax(1).numpy() - softmax(likelihoods, 1)).mean() < 0.02
    assert torch.equal(Readout(fitted)(logits), logits / found)


@pytest.mark.parametrize("images", [5, 10])
def test_a_few_images_hardly_move_the_temperature(images):
    labels, random = np.arange(images) % 5, np.random.default_rng(0)
    calibrated = [2 * (2 * np.eye(5)[labels] + random.normal(size=(images, 5))) for _ in range(20)]
    all_right, one_badly_wrong = 2 * np.eye(5)[labels], 8 * np.eye(5)[[1, *labels[1:]]]
    for logits in (*calibrated, all_right, one_badly_wrong):
        assert 0.75 < calibrate(torch.from_numpy(logits), labels, SIZES, np.ones(5) / 5).temperature < 1.3


@given(st.floats(0.2, 5), st.floats(-1, 2), st.sampled_from(["train", None]))
def test_a_readout_that_is_built_in_shifts_on_as_the_original_does(temperature, power, prior):
    original, logits = with_fit(temperature, PriorFit(slope=power)), torch.linspace(-3, 3, 5)
    first = Readout(original, prior)
    twice = Readout(first.metadata, "balanced")(first(logits))
    torch.testing.assert_close(twice, Readout(original, "balanced")(logits), atol=1e-4, rtol=0)


def test_a_fitted_prior_serves_results_eval_and_a_refit(tiny_set, tmp_path):
    run = train("focal", tiny_set, tmp_path)
    fit = read_metadata(run).prior_fit
    assert read_metadata(run).prior == pytest.approx(fit.prior(np.array(list(COUNTS.values()))))
    assert results(run)["by_prior"]["balanced"]["top1"] == evaluate(run, tiny_set, prior="balanced")["top1"]
    train("focal", tiny_set, run, "refit=true")
    assert read_metadata(run).prior_fit == fit
    assert results(run)["by_prior"] == evaluate(run, tiny_set)["by_prior"] != {}


def test_without_val_a_prior_is_refused_everywhere(cli, tmp_path):
    source = tmp_path / "source"
    fill(source / "train", {"a": 6, "b": 3})
    fill(source / "test", {"a": 1, "b": 1}, first=50)
    shard(source, out=tmp_path / "set", holdout=0, workers=1)
    run, model = train("focal", tmp_path / "set", tmp_path / "run", "epochs=1"), tmp_path / "model.safetensors"
    assert (results(run)["prior"], results(run)["by_prior"]) == ("unknown", {})
    assert export(run, format="safetensors", out=model) == Predictor(model).predict(source)[0].prior == "unknown"
    for words in (
        ("predict", run, source),
        ("predict", model, source),
        ("eval", run, "--data", tmp_path / "set"),
        ("export", run, "--format", "pt2", "--out", tmp_path / "model.pt2"),
    ):
        cli(*words, "--prior", "balanced", fails="has no exact prior")
    cli("report", run)
    assert "Which prior" not in (run / "report.html").read_text()


def test_an_old_runs_prior_holds_only_if_its_method_has_an_exact_one(cli, tiny_set, tmp_path):
    run, images = (
        shutil.copytree(ROOT / "tests/data/format-1/finished", tmp_path / "run"),
        tiny_set.parent / "source/val",
    )
    assert "--prior" not in cli("predict", run, images, "--prior", "train").err
    alone = shutil.copy(run / "model.safetensors", tmp_path)
    assert "does not name its method" in cli("predict", alone, images, "--prior", "train").err
    identity = json.loads((run / "run.json").read_text())
    identity["identity"]["stages.reweight.loss.name"] = "focal"
    (run / "run.json").write_text(json.dumps(identity))
    cli("predict", run, images, "--prior", "train", fails="has no exact prior")
    assert Predictor(run).prior == "unknown"
