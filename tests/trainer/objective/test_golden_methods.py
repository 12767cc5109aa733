"""Every case, input and setting here comes from tests/data/golden_methods.json, or else from the shipped recipe."""

import json

import numpy as np
import pytest
import torch
from torch import nn

from longtail.trainer.engine.hooks import LossState
from longtail.trainer.model.heads import LinearClassifier, Output
from longtail.trainer.objective.expert_losses import Ride
from longtail.trainer.objective.mixing import Mixing
from longtail.trainer.objective.objective import Objective
from longtail.trainer.objective.proco import ProCo, log_bessel
from longtail.trainer.objective.tasks import Task
from longtail.trainer.plan.plan import Position, Step
from tests.helpers import ROOT
from tests.trainer.config.test_config import load

GOLDEN = json.loads((ROOT / "tests" / "data" / "golden_methods.json").read_text())
COUNTS = torch.tensor(GOLDEN["inputs"]["class_counts"], dtype=torch.float64)
EXACT, TO_SIX_DECIMALS = {"rtol": 1e-9, "atol": 1e-10}, {"rtol": 0, "atol": 1e-6}


def array(values):
    return torch.tensor(values, dtype=torch.float64)


def assert_matches(found, expected, tolerance=EXACT):
    torch.testing.assert_close(found.detach(), array(expected), **tolerance)


def step_of(labels, position, branches=1):
    return Step(np.arange(len(labels)), np.array(labels), 0.0, (0, 0, 0), position.step, position, branches)


def terms(objective, model, views, step, micro_batches=1):
    """Each term of the loss, by the calls that an update makes. `views` hold whatever `model` takes."""
    targets = objective.targets(step)
    size, total = len(targets["labels"]) // micro_batches, 0
    for start in range(0, len(targets["labels"]), size):
        own = objective.micro_batch(targets, slice(None), slice(start, start + size))
        inputs = [view[step.branches * start : step.branches * (start + size)] for view in views]
        total = total + objective.forward(model, inputs, own, step.position)
    return total / objective.denominators(targets)


def experts(logits, blend):
    """Stands in for a network of experts. Its inputs are their logits, as images × experts × classes."""
    return Output(logits.mean(1), logits, logits.transpose(0, 1), load("ride").stages[0].head.scale)


@pytest.mark.parametrize("micro_batches", [1, 4])
@pytest.mark.parametrize("case", GOLDEN["ride"]["cases"], ids=lambda case: str(case["epoch"]))
def test_ride(case, micro_batches):
    after_switch = {"weights": "cb", "rho": case["rho"]} if case["epoch"] > case["switch"] else {}
    loss = Ride(diversity=case["diversity"], **after_switch)
    preset = {160: "cifar", 80: "imagenet-lt"}[case["switch"]]
    plain, reweight = load("ride", preset=preset).stages
    assert loss.model_copy(update={"name": "ride"}) == (reweight if case["epoch"] > plain.epochs else plain).loss

    logits = array(GOLDEN["ride"]["logits"]).requires_grad_()
    step = step_of(GOLDEN["inputs"]["labels"], Position(case["epoch"]))
    objective = Objective(COUNTS, loss, Mixing(), Task())
    total = terms(objective, experts, [logits.transpose(0, 1)], step, micro_batches).sum()
    assert_matches(total, case["loss"])
    assert_matches(torch.autograd.grad(total, logits)[0], case["grad"])


@pytest.mark.parametrize("case", GOLDEN["mdcs"]["cases"], ids=lambda case: str(case["epoch"]))
def test_mdcs(case):
    (stage,), sums = load("mdcs").stages, []
    logits = array(case["logits"]).requires_grad_()
    objective = Objective(COUNTS, stage.loss, Mixing(), Task(), sum_over_processes=lambda own: sums.append(own) or own)
    step = step_of(case["labels"], Position(case["epoch"], stage.epochs))
    total = terms(objective, experts, logits.permute(1, 2, 0, 3), step).sum()
    assert sums[0][:-1].tolist() == case["confident"]
    assert_matches(total, case["loss"], TO_SIX_DECIMALS)
    assert_matches(torch.autograd.grad(total, logits)[0], case["grad"], TO_SIX_DECIMALS)


@pytest.mark.parametrize("micro_batches", [1, 4])
@pytest.mark.parametrize("case", GOLDEN["bbn"]["cases"], ids=lambda case: f"{case['epoch']}-of-{case['epochs']}")
def test_bbn(case, micro_batches):
    given, (stage,) = GOLDEN["bbn"], load("bbn").stages
    features, head = array(given["features"]).requires_grad_(), LinearClassifier(1, 1)
    head.weight.data, head.bias.data = array(given["weight"]), array(given["bias"])
    labels = np.stack([given["labels"], given["reversed_labels"]], axis=1).ravel()
    step = step_of(labels, Position(case["epoch"], case["epochs"]), branches=2)
    objective, rows = Objective(COUNTS, stage.loss, stage.mixing, Task()), features.transpose(0, 1).flatten(0, 1)
    total = terms(objective, lambda rows, blend: head(blend(rows), None), [rows], step, micro_batches).sum()
    assert_matches(total, case["loss"])
    assert_matches(torch.autograd.grad(total, features)[0], case["grad"])


@pytest.mark.parametrize("name", ["proco", "proco_first_step"])
def test_proco(name, monkeypatch):
    case = GOLDEN[name]
    loss = ProCo(dimensions=case["dim"], temperature=case["temperature"])
    state = loss.build(COUNTS, case["dim"]).double()
    state.projection = nn.Identity()  # the file's views are the projection's outputs
    if "initial_directions" in case:
        state.directions = array(case["initial_directions"])
    objective, seen, contrast = Objective(COUNTS, loss, Mixing(), Task(), state=state), [], state.logits

    def recorded(*arguments):
        seen.append((state.estimate()[1], contrast(*arguments)))
        return seen[-1][1]

    def network(features, blend):
        logits = features.new_zeros(len(features), len(COUNTS))
        return Output(logits, features, logits[None])

    monkeypatch.setattr(state, "logits", recorded)
    epochs = [given["epoch"] for given in case["steps"]]
    for number, (given, after) in enumerate(zip(case["steps"], case["after_step"], strict=True)):
        step = step_of(given["labels"], Position(given["epoch"], epochs[-1], number - epochs.index(given["epoch"])))
        views = array(given["views"]).requires_grad_()
        LossState(objective).before_step(step)
        total = terms(objective, network, [torch.ones_like(views[0]), *views], step)[1:].sum()
        kappas, logits = map(torch.stack, zip(*seen[-2:], strict=True))
        assert_matches(kappas, after["kappa"], TO_SIX_DECIMALS)
        assert state.active[:, -1].tolist() == after["active_count"]
        assert state.fresh[:, -1].tolist() == after["fresh_count"]
    assert_matches(logits, case["logits"], TO_SIX_DECIMALS)
    assert_matches(total, case["loss"], TO_SIX_DECIMALS)
    assert_matches(torch.autograd.grad(total, views)[0], case["grad_views"], TO_SIX_DECIMALS)


@pytest.mark.parametrize("case", GOLDEN["log_bessel"], ids=lambda case: f"{case['dim']}-{case['kappa']}")
def test_log_bessel(case):
    kappa = array(case["kappa"]).requires_grad_()
    value = log_bessel(kappa**2, case["dim"])
    assert_matches(value, case["G"], TO_SIX_DECIMALS)
    assert_matches(torch.autograd.grad(value, kappa)[0], case["dG"], TO_SIX_DECIMALS)


def test_proco_in_float32_keeps_its_logits_where_concentrations_are_at_their_cap():
    case = GOLDEN["proco_first_step"]
    state = ProCo(dimensions=case["dim"]).build(COUNTS, 1)
    state.directions = array(case["initial_directions"]).float()
    (given,) = case["steps"]
    view = nn.functional.normalize(torch.tensor(given["views"][0]).float())
    state.add(view, torch.tensor(given["labels"]), torch.Tensor.detach)
    assert_matches(state.logits(view, case["temperature"]).double(), case["logits"][0], {"rtol": 0, "atol": 1e-5})
