"""Every case, input and parameter here comes from tests/data/golden_losses.json."""

import hashlib
import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from longtail.data_prep.sharding.selection import cut_long_tail
from longtail.trainer.config.settings.components import registered
from longtail.trainer.config.settings.schema import Schedule
from longtail.trainer.model.heads import CosineClassifier, LinearClassifier, Output, ScaledClassifier
from longtail.trainer.objective.distillation import Distillation
from longtail.trainer.objective.losses import Loss
from longtail.trainer.objective.mixing import Mixing
from longtail.trainer.objective.objective import Objective
from longtail.trainer.objective.tasks import Task
from longtail.trainer.plan.lr_schedule import lr_factor
from longtail.trainer.plan.samplers import Sampler
from longtail.trainer.posthoc.head_actions import TauNorm
from tests.helpers import ROOT

GOLDEN = json.loads((ROOT / "tests" / "data" / "golden_losses.json").read_text())
INPUTS = GOLDEN["inputs"]
COUNTS = np.array(INPUTS["class_counts"])


def array(name):
    return torch.tensor(INPUTS[name], dtype=torch.float64)


def assert_matches(found, expected):
    torch.testing.assert_close(
        torch.as_tensor(found, dtype=torch.float64), torch.tensor(expected, dtype=torch.float64), rtol=1e-9, atol=1e-11
    )


def loss_named(name, **settings):
    return registered(Loss)[name.replace("_", "-")](**settings)


def parts_of(method, settings):
    """The loss, mixing and distillation that a case describes."""
    mixing, distill = registered(Mixing)["none"](), None
    if method in ("mixup", "remix"):
        loss = loss_named(settings.pop("base", "ce"))
        mixing = registered(Mixing)[method](**settings)
    elif method in ("dive", "bkd"):
        loss = loss_named(settings.pop("base", "ce"))
        distill = registered(Distillation)[method](teacher="", **settings)
    elif method == "graded_distillation":
        distill = registered(Distillation)["graded"](
            teacher="", temperature=settings.pop("temperature"), alpha=settings.pop("alpha")
        )
        loss = loss_named("three_head", **settings)
    else:
        loss = loss_named(method, **settings)
    return loss, mixing, distill


def output_of(values, features, scale=1.0):
    heads = scale * (values if values.ndim == 3 else values[None])
    return Output(heads.sum(0), features, heads, scale)


@pytest.mark.parametrize("slices", [1, 3])
@pytest.mark.parametrize("case", GOLDEN["losses"], ids=lambda case: case["id"])
def test_golden_loss_and_gradient(case, slices):
    settings = dict(case["params"])
    scale, lam = settings.pop("scale", 1.0), settings.pop("lam", None)
    loss, mixing, distill = parts_of(case["method"], settings)
    objective = Objective(array("class_counts"), loss, mixing, Task(), distill)
    labels = np.array(case.get("labels", INPUTS["labels"]))
    targets = {"labels": torch.from_numpy(labels), "noise": array("seql_uniform")}
    if lam is not None:
        partners = labels[INPUTS["partner"]]
        targets["partners"] = torch.from_numpy(partners)
        targets["label_shares"] = torch.from_numpy(mixing.label_shares(lam, COUNTS[labels], COUNTS[partners]))
    values, features = array(case["input"]).requires_grad_(), array("features").requires_grad_()
    taught = array("teacher_head_logits" if values.ndim == 3 else "teacher_logits")

    total = 0
    for rows in torch.arange(len(labels)).chunk(slices):
        own = {name: column[rows] for name, column in targets.items()}
        output, teacher = output_of(values[..., rows, :], features[rows], scale), output_of(taught[..., rows, :], None)
        total += (objective.numerators(output, own, teacher) / objective.denominators(targets)).sum()
    total.backward()
    assert_matches(total.item(), case["loss"])
    assert_matches(values.grad, case["grad"])
    if "grad_features" in case:
        assert_matches(features.grad, case["grad_features"])


@pytest.mark.parametrize("case", GOLDEN["heads"], ids=lambda case: case["method"])
def test_golden_head(case):
    weight, bias, features = array("classifier_weight"), array("classifier_bias"), array("features")
    if case["method"] == "cosine":
        head = CosineClassifier(*weight.shape[::-1], scale=1.0, **case["params"])
        head.weight.data = weight
    elif case["method"] == "lws":
        head = ScaledClassifier(weight, bias, **case["params"])
        head.scales.data = array("lws_scales")
    else:
        head = LinearClassifier(*weight.shape[::-1])
        head.weight.data, head.bias.data = weight, bias
        {"tau_norm": TauNorm}[case["method"]](**case["params"]).run(None, SimpleNamespace(head=head))
    assert_matches(head(features, None).logits.detach(), case["output"])


@pytest.mark.parametrize("case", GOLDEN["samplers"], ids=lambda case: case["method"])
def test_golden_sampler(case):
    name = case["method"].replace("_", "-").replace("sqrt", "square-root")
    progress = case["params"].get("epoch", 1) / case["params"].get("epochs", 1)
    assert_matches(registered(Sampler)[name]().probabilities(COUNTS, progress), case["class_probabilities"])


@pytest.mark.parametrize("case", GOLDEN["lr_schedules"], ids=lambda case: case["name"])
def test_golden_schedule(case):
    epochs = case["epochs"]
    schedule = Schedule(
        decay="step", length=epochs, milestones=case["milestones"], factor=case["factor"], warmup=case["warmup_epochs"]
    )
    assert_matches([case["base_lr"] * lr_factor(schedule, done, 0.5, epochs) for done in range(epochs)], case["lr"])


def sha256(numbers):
    return hashlib.sha256(",".join(map(str, numbers)).encode()).hexdigest()


@pytest.mark.parametrize(
    "case", GOLDEN["cifar_lt_subsets"]["cases"], ids=lambda case: f"{case['num_classes']}-{case['imbalance']}"
)
def test_golden_cifar_subset(case):
    largest = case["counts"][0]
    kept = cut_long_tail(np.repeat(np.arange(case["num_classes"]), largest), case["imbalance"])
    assert np.bincount(kept // largest).tolist() == case["counts"]
    assert len(kept) == case["total"]
    assert sha256(kept % largest) == case["sha256_positions"]


@pytest.mark.parametrize("name", GOLDEN["cifar_lt_subsets"]["sha256_train_labels"])
def test_golden_cifar_rows_of_the_official_order(real_data, name):
    labels = np.loadtxt(real_data(f"{name}_train_if100.tar.gz") / "original_train_labels.txt", int)
    assert sha256(labels) == GOLDEN["cifar_lt_subsets"]["sha256_train_labels"][name]
    for case in GOLDEN["cifar_lt_subsets"]["cases"]:
        if case["num_classes"] == labels.max() + 1:
            assert sha256(cut_long_tail(labels, case["imbalance"])) == case["sha256_indices"]
