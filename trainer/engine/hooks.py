"""Work before and after each optimiser step, with state that checkpoints keep."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import torch

from longtail.common.terminal import say
from longtail.trainer.model.files import Tensors
from longtail.trainer.model.network import Network
from longtail.trainer.objective.objective import Objective
from longtail.trainer.plan.plan import Step
from longtail.trainer.run.checkpoints import named, under


class Hook:
    def before_step(self, step: Step) -> None:
        pass

    def after_step(self) -> None:
        pass

    def state(self) -> Tensors:
        raise NotImplementedError

    def load_state(self, tensors: Tensors) -> None:
        raise NotImplementedError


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
        """The network has the averaged weights within this block."""
        trained = {name: value.detach().clone() for name, value in self._live.items()}
        _copy(self._live, self._average)
        try:
            yield
        finally:
            _copy(self._live, trained)


class LossState(Hook):
    """The module that a loss built, and any private attributes of the loss itself."""

    def __init__(self, objective: Objective) -> None:
        self._objective, self._loss, self._module = objective, objective.loss, objective.state
        self._warned_of: set[str] = set()

    def before_step(self, step: Step) -> None:
        self._loss.before_step(self._module, step.position)

    @torch.no_grad()
    def after_step(self) -> None:
        self._loss.after_step(self._module, self._objective.sum_over_processes)

    def state(self) -> Tensors:
        tensors = {} if self._module is None else named("module", self._module.state_dict())
        for name, value in (self._loss.__pydantic_private__ or {}).items():
            if isinstance(value, torch.Tensor | np.ndarray):
                tensors[f"{'array' if isinstance(value, np.ndarray) else 'tensor'}/{name}"] = torch.as_tensor(value)
            elif text := _as_json(value):
                tensors[f"json/{name}"] = torch.tensor(list(text.encode()), dtype=torch.uint8)
            elif name not in self._warned_of:  # most such are caches, which do no harm
                self._warned_of.add(name)
                say(
                    f"warning: Checkpoints cannot hold {type(self._loss).__name__}.{name}, a {type(value).__name__}. "
                    "If it changes as the run goes on, keep it in the module that the loss's build() returns."
                )
        return tensors

    def load_state(self, tensors: Tensors) -> None:
        if self._module is not None:
            self._module.load_state_dict(under(tensors, "module"))
        private = {name: value.to(self._objective.counts.device) for name, value in under(tensors, "tensor").items()}
        arrays = {name: value.numpy() for name, value in under(tensors, "array").items()}
        plain = {name: json.loads(value.numpy().tobytes()) for name, value in under(tensors, "json").items()}
        for name, value in (private | arrays | plain).items():
            setattr(self._loss, name, value)


def _as_json(value: object) -> str | None:
    """None unless it would come back the same."""
    with suppress(TypeError, ValueError):
        if json.loads(text := json.dumps(value)) == value:
            return text
    return None


@torch.no_grad()
def _copy(targets: Tensors, sources: Tensors) -> None:
    for name, target in targets.items():
        target.copy_(sources[name])
