"""The optimisers that `optimizer.kind` can name: SGD, AdamW, Muon, any of timm's, or a user's own."""

import inspect
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from pydantic import PositiveFloat, PositiveInt

from longtail.common.errors import UserError, suggest
from longtail.trainer.config.settings import user_code
from longtail.trainer.config.settings.base import Settings, validated
from longtail.trainer.config.settings.components import Component, register, registered
from longtail.trainer.config.settings.schema import OptimizerSettings
from longtail.trainer.optim.muon import Muon

Group = dict[str, Any]


@dataclass(frozen=True)
class OptimizerContext:
    """The settings that `Optimizer.build` gets along with the parameters.

    Attributes:
        lr: The stage's base learning rate. Before each step, each parameter group's `lr` is set to the scheduled rate
            times the group's `lr_factor`.
        momentum: The recipe's `optimizer.momentum`.
        nesterov: The recipe's `optimizer.nesterov`.
        fused: Whether to use a fused kernel. Always False unless the optimiser's class sets `can_fuse`.
        autocast: The 16-bit type that the network computes in, if any.
    """

    lr: float
    momentum: float
    nesterov: bool
    fused: bool = False
    autocast: torch.dtype | None = None


class Optimizer(Component):
    """The base class of optimisers. Subclass it, declare its `optimizer.options` as fields, and implement `build`.

    A recipe can also name a subclass of `torch.optim.Optimizer` directly. Checkpoints store the torch optimiser's
    `state_dict`.

    Class attributes:
        is_elementwise: Whether each weight's step depends on that weight's gradients alone. ZeRO needs that, since it
            hands the optimiser flat slices of the parameters.
        can_fuse: Whether `build` honours `context.fused`.
    """

    is_elementwise: ClassVar[bool] = False
    can_fuse: ClassVar[bool] = False

    def build(self, groups: list[Group], context: OptimizerContext) -> torch.optim.Optimizer:
        """Return a new torch optimiser.

        Args:
            groups: Torch's parameter groups, each with `params`, `param_names`, `weight_decay` and `lr_factor`. They
                may be split further, but each must keep an `lr_factor`.
            context: The learning rate, the momentum and the precision.
        """
        raise NotImplementedError


@register("sgd")
class Sgd(Optimizer):
    """SGD with momentum."""

    is_elementwise = can_fuse = True

    def build(self, groups: list[Group], context: OptimizerContext) -> torch.optim.Optimizer:
        nesterov = context.nesterov and context.momentum > 0
        return torch.optim.SGD(groups, context.lr, context.momentum, nesterov=nesterov, fused=context.fused or None)


@register("adamw")
class AdamW(Optimizer):
    """AdamW (Loshchilov and Hutter 2019), with `momentum` as its first beta."""

    is_elementwise = can_fuse = True

    def build(self, groups: list[Group], context: OptimizerContext) -> torch.optim.Optimizer:
        return torch.optim.AdamW(groups, context.lr, betas=(context.momentum, 0.999), fused=context.fused or None)


@register("muon")
class MuonAndAdamW(Optimizer):
    """Muon (Jordan et al. 2024) for the backbone's filters and matrices, and AdamW for the head, norms and biases."""

    adamw_rate: PositiveFloat = 1 / 6  # AdamW's learning rate, as a multiple of Muon's
    steps: PositiveInt = 4  # the number of Newton-Schulz iterations

    def build(self, groups: list[Group], context: OptimizerContext) -> torch.optim.Optimizer:
        split: dict[tuple[int, bool], Group] = {}
        for at, group in enumerate(groups):
            for name, parameter in zip(group["param_names"], group["params"], strict=True):
                # Class tokens and position embeddings have a first dimension of 1, and go to AdamW.
                orthogonal = name.startswith("backbone.") and parameter.ndim > 1 and len(parameter) > 1
                factor = group["lr_factor"] * (1 if orthogonal else self.adamw_rate)
                empty: Group = group | {"params": [], "param_names": [], "orthogonal": orthogonal, "lr_factor": factor}
                own = split.setdefault((at, orthogonal), empty)
                own["params"].append(parameter)
                own["param_names"].append(name)
        dtype = torch.bfloat16 if context.autocast == torch.bfloat16 else None
        return Muon(list(split.values()), context.lr, context.momentum, context.nesterov, self.steps, dtype)


class _ExternalOptimizer(Optimizer):
    """Wraps an optimiser of timm's, or a user's `torch.optim.Optimizer`. `options` become its keyword arguments."""

    options: Settings

    def build(self, groups: list[Group], context: OptimizerContext) -> torch.optim.Optimizer:
        if user_code.is_user_code(self.name):
            kind = user_code.find(self.name, any_version=True)
        else:
            from timm.optim import get_optimizer_class

            kind = get_optimizer_class(self.name)
        momentum = {"momentum": context.momentum} if "momentum" in inspect.signature(kind).parameters else {}
        return kind(groups, **({"lr": context.lr} | momentum | self.options))

    def try_a_step(self) -> None:
        """Take one step on a tiny matrix, to reject wrong options and optimisers that need more than gradients."""
        weight = torch.nn.Parameter(torch.eye(2))
        weight.grad = torch.eye(2)
        try:
            group = {"params": [weight], "param_names": ["weight"], "weight_decay": 0.0, "lr_factor": 1.0}
            self.build([group], OptimizerContext(0.1, 0.9, nesterov=True)).step()
        except Exception as error:  # every optimiser raises its own kind of error
            raise UserError(f"optimizer.kind={user_code.short_name(self.name)} cannot be used: {error}") from None


def optimizer_component(settings: OptimizerSettings) -> Optimizer:
    """Return the optimiser component that `settings.kind` names, with its options validated."""
    name, kind = settings.kind, registered(Optimizer).get(settings.kind)
    if user_code.is_user_code(name):
        kind = user_code.find(name, any_version=True)
        if not (isinstance(kind, type) and issubclass(kind, Optimizer | torch.optim.Optimizer)):
            raise UserError(f"optimizer.kind: {user_code.short_name(name)} is not a subclass of Optimizer.")
    elif kind is None:
        from timm.optim import list_optimizers

        if name not in list_optimizers():
            known = {*registered(Optimizer), *map(str, list_optimizers())}
            raise UserError(f"optimizer.kind: there is no optimiser '{name}'. {suggest(name, known)}")
    if kind and issubclass(kind, Optimizer):
        return validated(kind, settings.options | {"name": name}, "optimizer.options")
    external = _ExternalOptimizer(name=name, options=settings.options)
    external.try_a_step()
    return external
