import warnings

import pytest
import safetensors.torch
import timm.optim
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from longtail.common.errors import UserError
from longtail.trainer.config.recipe.checks import check_zero
from longtail.trainer.config.settings.schema import OptimizerSettings
from longtail.trainer.optim.muon import orthogonalise
from longtail.trainer.optim.optimizers import OptimizerContext, optimizer_component
from longtail.trainer.optim.state import load_state_tensors, state_tensors
from tests.helpers import assert_same_weights, train
from tests.trainer.config.test_config import load

MATRICES = {"backbone.filters": (6, 4, 3, 3), "backbone.tall": (7, 5), "backbone.wide": (5, 7), "backbone.twin": (7, 5)}
SHAPES = MATRICES | {"backbone.bias": (6,), "head.weight": (4, 6)}
LR, DECAY = 0.02, 0.1
OWN = """
import torch

from longtail.trainer.optim.optimizers import Optimizer


class Halved(torch.optim.SGD):
    def __init__(self, params, lr, momentum, share):
        super().__init__(params, lr, momentum, nesterov=True)
        self.share = share

    def step(self):
        for group in self.param_groups:
            group["lr"] *= self.share
        super().step()


class AsPart(Optimizer):
    share: float

    def build(self, groups, context):
        return Halved(groups, context.lr, context.momentum, self.share)
"""


def weights():
    torch.manual_seed(0)
    drawn = {name: torch.randn(shape) for name, shape in SHAPES.items()}
    drawn["backbone.filters"] = drawn["backbone.filters"].contiguous(memory_format=torch.channels_last)
    return {name: nn.Parameter(value) for name, value in drawn.items()}


def built(kind, parameters, autocast=None, nesterov=True):
    group = {"params": list(parameters.values()), "param_names": list(parameters), "weight_decay": DECAY}
    context = OptimizerContext(LR, 0.9, nesterov=nesterov, autocast=autocast)
    return optimizer_component(OptimizerSettings(kind=kind)).build([group | {"lr_factor": 1.0}], context)


def take_steps(optimizer, parameters, steps):
    for step in steps:
        torch.manual_seed(step)
        for group in optimizer.param_groups:
            group["lr"] = LR * group.get("lr_factor", 1)
        for parameter in parameters.values():
            parameter.grad = torch.empty_like(parameter).copy_(torch.randn(parameter.shape))
        optimizer.step()


@given(st.integers(2, 12), st.integers(2, 12), st.integers(0, 99))
def test_orthogonalising_keeps_the_singular_vectors_and_evens_out_the_values(rows, columns, seed):
    torch.manual_seed(seed)
    left, _, right = torch.linalg.svd(torch.randn(rows, columns), full_matrices=False)
    values = torch.linspace(0.2, 5, len(right))
    matrix = left * values @ right
    stacks = [torch.stack([100 * torch.randn_like(matrix), matrix]), matrix.T[None].clone()]
    orthogonalise(stacks, 4, torch.float32)
    torch.testing.assert_close(stacks[0][1], stacks[1][0].T, atol=1e-3, rtol=0)
    found = left.T @ stacks[0][1] @ right.T
    torch.testing.assert_close(found, found.diag().diag(), atol=1e-3, rtol=0)
    assert 0.6 < found.diag().min() <= found.diag().max() < 1.25


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
@pytest.mark.parametrize("nesterov", [True, False])
def test_muon_steps_as_timms_does_and_leaves_the_rest_to_adamw(autocast, nesterov):
    ours, theirs, start = weights(), weights(), weights()
    take_steps(built("muon", ours, autocast, nesterov), ours, range(5))
    *matrices, bias, head = theirs.values()
    settings = {
        "momentum": 0.9,
        "nesterov": nesterov,
        "ns_steps": 4,
        "ns_coefficients": "original",
        "adjust_lr_fn": None,
    }
    take_steps(timm.optim.Muon(matrices, LR, DECAY, **settings), theirs, range(5))
    take_steps(torch.optim.AdamW([{"params": [bias, head], "lr_factor": 1 / 6}], weight_decay=DECAY), theirs, range(5))
    for name in SHAPES:  # timm's rounds to bfloat16
        assert (ours[name] - theirs[name]).norm() < 0.05 * (start[name] - theirs[name]).norm(), name


@pytest.mark.parametrize("kind", ["muon", *sorted(set(timm.optim.list_optimizers()) - {"muon"})])
@torch.compiler.set_stance("force_eager")  # kron would spend a minute compiling
def test_every_optimiser_resumes_exactly_or_is_refused(kind):
    warnings.simplefilter("ignore")
    unbroken, stopped = weights(), weights()
    if kind.startswith(("fused", "bnb", "adahessian")):  # for GPUs alone, or of second order
        with pytest.raises(UserError, match="cannot be used"):
            built(kind, unbroken)
        return
    take_steps(built(kind, unbroken), unbroken, range(8))
    take_steps(first := built(kind, stopped), stopped, range(3))
    stored = safetensors.torch.save({k: v.contiguous().clone() for k, v in state_tensors(first, stopped).items()})
    load_state_tensors(second := built(kind, stopped), stopped, safetensors.torch.load(stored))
    take_steps(second, stopped, range(3, 8))
    torch.testing.assert_close(stopped, unbroken, rtol=0, atol=0)
    assert not torch.equal(unbroken["backbone.filters"], weights()["backbone.filters"])


@pytest.mark.parametrize("name", ["Halved", "AsPart"])
def test_an_optimiser_of_ones_own_trains_with_its_options(tiny_set, tmp_path, no_reports, name):
    (tmp_path / "own.py").write_text(OWN)
    own = f"optimizer.kind={tmp_path}/own.py:{name}", "optimizer.options.share=0.5", "lr=0.04"
    train("ce", tiny_set, tmp_path / "own", "epochs=1", *own)
    assert_same_weights(tmp_path / "own", train("ce", tiny_set, tmp_path / "sgd", "epochs=1", "lr=0.02"))
    (tmp_path / "own.py").write_text(OWN + "# changed")
    with pytest.raises(UserError, match=r"optimizer\.kind"):
        train("ce", tiny_set, tmp_path / "own", "epochs=1", *own)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["optimizer.kind=lamp"], "Did you mean 'lamb'"),
        (["optimizer.kind=muon", "optimizer.options.step=3"], "Did you mean 'steps'"),
        (["optimizer.kind=lamb", "optimizer.options.beta=3"], "lamb cannot be used.*beta"),
        (["optimizer.kind=muon", "fused_optimizer=true"], "is for sgd and adamw"),
    ],
)
def test_a_wrong_optimiser_is_refused_before_any_work(overrides, message):
    with pytest.raises(UserError, match=message):
        load("ce", *overrides)


def test_zero_takes_only_optimisers_that_step_each_weight_by_itself():
    check_zero(load("drw", "optimizer.kind=adamw").stages)
    for kind in ("muon", "lamb"):
        with pytest.raises(UserError, match=f"flat slices of the weights, which {kind}"):
            check_zero(load("drw", f"optimizer.kind={kind}").stages)


def test_another_kind_does_not_inherit_the_options(tmp_path):
    (tmp_path / "own.yaml").write_text("extends: crt\noptimizer: {kind: muon, options: {steps: 3}}")
    assert load(tmp_path / "own.yaml", "optimizer.kind=sgd").config.optimizer.options == {}
    first, second = load(tmp_path / "own.yaml", "stages.1.optimizer.kind=sgd").stages
    assert (first.optimizer.options, second.optimizer.options) == ({"steps": 3}, {})
