"""A network in training under DDP or ZeRO, with its optimiser."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from longtail.trainer.distributed import zero
from longtail.trainer.distributed.group import ProcessGroup
from longtail.trainer.model.files import Tensors
from longtail.trainer.settings.schema import Config


class Replica:
    """This process's copy of a network in training, with its optimiser."""

    def __init__(
        self,
        group: ProcessGroup,
        module: nn.Module,
        parameters: dict[str, nn.Parameter],
        optimizer: torch.optim.Optimizer,
        config: Config,
        clip_norm: float | None,
    ) -> None:
        self._accelerator = accelerator = group.accelerator
        self._is_sharded = group.zero_stage is not None
        self._loss_factor = group.size * config.accumulate  # gradients are averaged over both; ours must add up
        self._optimizer, self._parameters, self._clip_norm = optimizer, parameters, clip_norm
        self.scaler = torch.amp.GradScaler(group.device.type, enabled=group.precision(config) == "fp16")
        if self.scaler.is_enabled() and optimizer.defaults["fused"] and optimizer.defaults.get("momentum"):
            for parameter in parameters.values():  # fused SGD leaves it uninitialised if the first step overflows
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        accelerator.free_memory()
        accelerator.gradient_accumulation_steps = config.accumulate
        if group.syncs_bn(config):
            from timm.layers import convert_sync_batchnorm  # torch's drops the activation that timm's norms hold

            convert_sync_batchnorm(module)
        if self._is_sharded:
            zero.configure(accelerator, group.micro_batch(config), config.accumulate, clip_norm)
            self.model, _ = accelerator.prepare(module, optimizer)
        else:
            self.model = accelerator.prepare(module)

    def accumulating(self, is_last: bool) -> AbstractContextManager[Any]:
        """Around each micro-batch. Gradients are exchanged after the last only."""
        self._accelerator.sync_gradients = is_last
        return nullcontext() if is_last or self._is_sharded else self._accelerator.no_sync(self.model)

    def backward(self, loss: Tensor) -> None:
        self._accelerator.backward(self.scaler.scale(loss * self._loss_factor))

    def step(self) -> None:
        if not self._is_sharded:  # DeepSpeed has stepped within the last backward
            if self._clip_norm:
                self.scaler.unscale_(self._optimizer)
                nn.utils.clip_grad_norm_(self._parameters.values(), self._clip_norm)
            self.scaler.step(self._optimizer)
            self.scaler.update()

    def optimizer_state(self) -> Tensors:
        """Whole tensors named `kind/parameter`, whatever the backend and the number of processes."""
        if self._is_sharded:
            return zero.whole_state(self._optimizer, self.model, self._parameters)
        state = self._optimizer.state
        return {
            f"{kind}/{name}": value for name, p in self._parameters.items() for kind, value in state.get(p, {}).items()
        }

    def load_optimizer_state(self, tensors: Tensors) -> None:
        by_parameter: dict[nn.Parameter, Tensors] = {}
        for key, value in tensors.items():
            kind, _, name = key.partition("/")
            by_parameter.setdefault(self._parameters[name], {})[kind] = value
        if self._is_sharded:
            zero.load_state(self._optimizer, self.model, by_parameter)
            return
        for parameter, state in by_parameter.items():
            count_device = parameter.device if self._optimizer.defaults["fused"] else "cpu"
            self._optimizer.state[parameter] = {
                kind: value.to(count_device, copy=True) if kind == "step" else torch.empty_like(parameter).copy_(value)
                for kind, value in state.items()
            }
