"""Wrapping a network and its optimiser for DDP or DeepSpeed's ZeRO."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from longtail.trainer.config.settings.schema import Config
from longtail.trainer.distributed import zero
from longtail.trainer.distributed.batch_norm import StatisticsAverage, sync_batch_norm
from longtail.trainer.distributed.group import ProcessGroup
from longtail.trainer.model.files import Tensors
from longtail.trainer.optim.state import by_name, load_state_tensors, state_tensors


class Replica:
    """This rank's copy of the network that is being trained, with its optimiser."""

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
        # Each loss is already divided by the global batch's weight, so undo the averaging over ranks and micro-batches.
        self._loss_factor = group.size * config.accumulate
        self._optimizer, self._parameters, self._clip_norm = optimizer, parameters, clip_norm
        self.scaler = torch.amp.GradScaler(group.device.type, enabled=group.precision(config) == "fp16")
        if self.scaler.is_enabled() and optimizer.defaults.get("fused") and optimizer.defaults.get("momentum"):
            # fused SGD leaves its momentum uninitialised if the first step overflows
            for parameter in parameters.values():
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        accelerator.free_memory()
        accelerator.gradient_accumulation_steps = config.accumulate
        if group.syncs_bn(config):
            sync_batch_norm(module)
        if self._is_sharded:
            zero.configure(accelerator, group.micro_batch(config), config.accumulate, clip_norm)
            self.model, _ = accelerator.prepare(module, optimizer)
        else:
            self.model = accelerator.prepare(module)
        self._watchdog = group.watchdog
        self._statistics = StatisticsAverage(module) if group.size > 1 else None

    def accumulating(self, is_last: bool) -> AbstractContextManager[Any]:
        """Return the context for one micro-batch. Gradients are all-reduced only after the last one."""
        self._accelerator.sync_gradients = is_last
        return nullcontext() if is_last or self._is_sharded else self._accelerator.no_sync(self.model)

    def backward(self, loss: Tensor) -> None:
        self._watchdog.note_collective()
        self._accelerator.backward(self.scaler.scale(loss * self._loss_factor))

    def step(self) -> None:
        if not self._is_sharded:  # DeepSpeed has already stepped during the last backward pass
            if self._clip_norm:
                self.scaler.unscale_(self._optimizer)
                nn.utils.clip_grad_norm_(self._parameters.values(), self._clip_norm)
            self.scaler.step(self._optimizer)
            self.scaler.update()
        self._watchdog.note_collective()
        if self._statistics:
            self._statistics.update()

    def optimizer_state(self) -> Tensors:
        """Return the optimiser's state as unsharded tensors. Collective: call on all ranks."""
        if self._is_sharded:
            return zero.whole_state(self._optimizer, self.model, self._parameters)
        return state_tensors(self._optimizer, self._parameters)

    def load_optimizer_state(self, tensors: Tensors) -> None:
        if self._is_sharded:
            by_parameter = {self._parameters[name]: kinds for name, kinds in by_name(tensors).items()}
            zero.load_state(self._optimizer, self.model, by_parameter)
        else:
            load_state_tensors(self._optimizer, self._parameters, tensors)
