"""Choosing the parameters that a stage trains, and building the optimiser for them."""

from fnmatch import fnmatchcase

import numpy as np
import torch
from torch import nn

from longtail.common.errors import UserError
from longtail.trainer.config.recipe.stages import TrainingStage
from longtail.trainer.optim.optimizers import OptimizerContext, optimizer_component
from longtail.trainer.optim.state import Parameters

FIRST_LAYERS_FRACTION = 0.025  # `freeze=first-layers` freezes this fraction of the backbone's weights.


def trained_parameters(stage: TrainingStage, parameters: Parameters, adapters: set[str]) -> Parameters:
    """Set `requires_grad` from the stage's `freeze` and `optimizer.groups`, and return the trainable parameters."""
    backbone = {name: parameter for name, parameter in parameters.items() if name.startswith("backbone.")}
    frozen = _frozen_names(stage.freeze, backbone, adapters)
    for name, parameter in backbone.items():
        parameter.requires_grad_(name not in frozen)
    for group in stage.optimizer.groups:
        matches = [parameter for name, parameter in parameters.items() if fnmatchcase(name, group.match)]
        if not matches:
            examples = ", ".join(list(parameters)[:: max(1, len(parameters) // 3)])
            raise UserError(f"optimizer.groups: '{group.match}' matches no parameter. Their names are like {examples}.")
        if group.trained is not None:
            for parameter in matches:
                parameter.requires_grad_(group.trained)
    trained = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
    if not trained:
        raise UserError(f"Stage '{stage.name}' leaves no parameter to train.")
    return trained


def build_optimizer(
    stage: TrainingStage,
    parameters: Parameters,
    adapters: set[str],
    outputs: int,
    fused: bool,
    autocast: torch.dtype | None,
) -> torch.optim.Optimizer:
    """Build the optimiser. Each parameter group has an `lr_factor`, which multiplies the step's learning rate."""
    settings = stage.optimizer
    groups: dict[tuple[float, float], Parameters] = {}
    for name, parameter in parameters.items():
        holds_prior = name == "head.bias" and stage.loss.initial_bias(outputs) is not None
        skips_decay = holds_prior or (not settings.decay_norms and _is_norm_or_bias(parameter))
        factor = settings.backbone_rate if name.startswith("backbone.") else 1.0
        if name in adapters and settings.adapter_rate:
            factor = settings.adapter_rate
        decay = 0.0 if skips_decay else settings.weight_decay
        for group in settings.groups:
            if fnmatchcase(name, group.match):
                factor = group.rate or factor
                decay = decay if group.weight_decay is None else group.weight_decay
        groups.setdefault((factor, decay), {})[name] = parameter
    listed = [
        {"params": list(own.values()), "param_names": list(own), "lr_factor": factor, "weight_decay": decay}
        for (factor, decay), own in groups.items()
    ]
    component = optimizer_component(settings)
    # In fp16, only a fused optimiser can skip an overflowed step without making the host wait for the GPU.
    fused = component.can_fuse and (fused or autocast == torch.float16)
    return component.build(listed, OptimizerContext(stage.lr, settings.momentum, settings.nesterov, fused, autocast))


def _frozen_names(freeze: str, backbone: Parameters, adapters: set[str]) -> set[str]:
    base = [name for name in backbone if name not in adapters]
    if freeze == "first-layers":
        sizes = np.array([backbone[name].numel() for name in base])
        return set(base[: np.searchsorted(sizes.cumsum(), FIRST_LAYERS_FRACTION * sizes.sum())])
    if freeze == "all-but-norms":
        return {name for name in base if not _is_norm_or_bias(backbone[name])}
    return set({"nothing": (), "all-but-adapters": base, "backbone": backbone}[freeze])


def _is_norm_or_bias(parameter: nn.Parameter) -> bool:
    return parameter.ndim <= 1
