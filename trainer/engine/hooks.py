"""Hooks run before and after each optimiser step. Their state is saved in checkpoints."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import torch

from longtail.common.errors import UserError
from longtail.common.terminal import say
from longtail.trainer.config.settings.base import Settings
from longtail.trainer.config.settings.components import Component
from longtail.trainer.config.settings.user_code import short_name
from longtail.trainer.distributed.group import ProcessGroup
from longtail.trainer.model.checkpoint_layout import with_prefix, without_prefix
from longtail.trainer.model.files import Tensors
from longtail.trainer.model.network import Network
from longtail.trainer.model.patch_drop import DROPS_UNTIL, PatchDrop
from longtail.trainer.objective.objective import Objective
from longtail.trainer.optim.callbacks import Callback, CallbackContext
from longtail.trainer.plan.plan import Step
from longtail.trainer.plan.seeds import Purpose

# The trainer adds these keys to an epoch's metrics after the callback has run, so a callback may not return them.
RECORD_KEYS = ("stage", "epoch", "stage_epoch", "seconds", "cpu_seconds")


class Hook:
    def before_step(self, step: Step) -> None:
        pass

    def after_step(self) -> None:
        pass

    def state(self) -> Tensors:
        return {}

    def load_state(self, tensors: Tensors) -> None:
        pass


class PatchSchedule(Hook):
    """Chooses which ViT patches to drop at each step. The last epochs drop none, to match inference."""

    def __init__(self, drop: PatchDrop, on_switch: Callable[[], None]) -> None:
        self._drop, self._on_switch, self._was_dropping = drop, on_switch, False

    def before_step(self, step: Step) -> None:
        self._drop.is_active = is_dropping = step.position.progress <= DROPS_UNTIL
        if is_dropping:
            self._drop.draw(step.random(Purpose.PATCHES))
        elif self._was_dropping:
            self._on_switch()
        self._was_dropping = is_dropping

    def after_step(self) -> None:
        self._drop.is_active = False


class WeightAverage(Hook):
    """An exponential moving average of the trained weights and of batch norm's statistics."""

    def __init__(self, network: Network, decay: float) -> None:
        frozen = {name for name, parameter in network.named_parameters() if not parameter.requires_grad}
        tensors = network.state_dict(keep_vars=True).items()
        self._live = {name: value for name, value in tensors if value.is_floating_point() and name not in frozen}
        self._average = {name: value.detach().clone() for name, value in self._live.items()}
        self._decay = decay

    @torch.no_grad()
    def after_step(self) -> None:
        torch._foreach_lerp_(list(self._average.values()), list(self._live.values()), 1 - self._decay)

    def state(self) -> Tensors:
        return self._average

    def load_state(self, tensors: Tensors) -> None:
        _copy(self._average, tensors)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Within this block the network has the averaged weights."""
        trained = {name: value.detach().clone() for name, value in self._live.items()}
        _copy(self._live, self._average)
        try:
            yield
        finally:
            _copy(self._live, trained)


class PrivateState(Hook):
    """Saves and restores the private attributes of a user's component."""

    advice = "keep it as a tensor, an array or a JSON value"

    def __init__(self, component: Component, device: torch.device) -> None:
        self._component, self._device = component, device
        self._warned_of: set[str] = set()

    def state(self) -> Tensors:
        tensors = {}
        for name, value in (self._component.__pydantic_private__ or {}).items():
            if isinstance(value, torch.Tensor | np.ndarray):
                tensors[f"{'array' if isinstance(value, np.ndarray) else 'tensor'}/{name}"] = torch.as_tensor(value)
            elif text := _as_json(value):
                tensors[f"json/{name}"] = torch.tensor(list(text.encode()), dtype=torch.uint8)
            # Only warn, because such an attribute is usually a cache that can be rebuilt.
            elif name not in self._warned_of:
                self._warned_of.add(name)
                owner = type(self._component).__name__
                say(
                    f"warning: Checkpoints cannot hold {owner}.{name}, a {type(value).__name__}. "
                    f"If it changes as the run goes on, {self.advice}."
                )
        return tensors

    def load_state(self, tensors: Tensors) -> None:
        private = {name: value.to(self._device) for name, value in without_prefix(tensors, "tensor").items()}
        arrays = {name: value.numpy() for name, value in without_prefix(tensors, "array").items()}
        plain = {name: json.loads(value.numpy().tobytes()) for name, value in without_prefix(tensors, "json").items()}
        for name, value in (private | arrays | plain).items():
            setattr(self._component, name, value)


class LossState(PrivateState):
    """Calls the loss's `before_step` and `after_step`, and checkpoints its `build` module and private attributes."""

    advice = "keep it in the module that the loss's build() returns"

    def __init__(self, objective: Objective) -> None:
        super().__init__(objective.loss, objective.counts.device)
        self._objective, self._loss, self._module = objective, objective.loss, objective.state

    def before_step(self, step: Step) -> None:
        self._loss.before_step(self._module, step.position)

    @torch.no_grad()
    def after_step(self) -> None:
        self._loss.after_step(self._module, self._objective.sum_over_processes)

    def state(self) -> Tensors:
        return ({} if self._module is None else with_prefix("module", self._module.state_dict())) | super().state()

    def load_state(self, tensors: Tensors) -> None:
        if self._module is not None:
            self._module.load_state_dict(without_prefix(tensors, "module"))
        super().load_state(tensors)


class CallbackHook(PrivateState):
    """Calls a stage's callback. Each of the callback's four methods gets its own random generator."""

    def __init__(
        self,
        callback: Callback,
        network: Network,
        optimizer: torch.optim.Optimizer,
        counts: np.ndarray,
        folder: Path,
        group: ProcessGroup,
    ) -> None:
        # The callback is copied so that its state does not carry over into other stages.
        self._callback = callback.model_copy(deep=True)
        super().__init__(self._callback, group.device)
        self._network, self._optimizer, self._watchdog = network, optimizer, group.watchdog
        self._counts, self._folder, self._is_main = counts, folder, group.is_main

    @torch.no_grad()
    def before_step(self, step: Step) -> None:
        self._step = step
        if step.number == 0:
            self._callback.before_epoch(self._context(step, 0))
        self._callback.before_step(self._context(step, 1))

    @torch.no_grad()
    def after_step(self) -> None:
        self._callback.after_step(self._context(self._step, 2))

    @torch.no_grad()
    def after_epoch(self, last_step: Step, record: Settings) -> Settings:
        """Call the callback's `after_epoch`, and return the metrics that it adds to the epoch's record."""
        with self._watchdog.long_work():
            added = self._callback.after_epoch(self._context(last_step, 3), dict(record)) or {}
        where = f"{short_name(self._callback.name)}.after_epoch"
        try:
            numbers = {str(name): float(value) for name, value in added.items()}
        except (AttributeError, TypeError, ValueError):
            raise UserError(f"{where} must return numbers by name, or None, not {str(added)[:100]}.") from None
        if taken := [name for name in numbers if name in {*record, *RECORD_KEYS} or name.startswith("val_")]:
            raise UserError(f"{where} returned '{taken[0]}', a name that the run itself uses. Choose another.")
        return {name: value if math.isfinite(value) else None for name, value in numbers.items()}

    def _context(self, step: Step, call: int) -> CallbackContext:
        random = step.random(Purpose.CALLBACK, call)
        return CallbackContext(
            self._network, self._optimizer, step.position, self._counts, random, self._folder, self._is_main
        )


def _as_json(value: object) -> str | None:
    """Return the value as JSON, or None if it would not survive the round trip."""
    with suppress(TypeError, ValueError):
        if json.loads(text := json.dumps(value)) == value:
            return text
    return None


@torch.no_grad()
def _copy(targets: Tensors, sources: Tensors) -> None:
    for name, target in targets.items():
        target.copy_(sources[name])
