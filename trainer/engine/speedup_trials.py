"""Trying each speed-up against the plain path, on this machine and on copies of a stage's network."""

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import cycle, islice

import numpy as np
import torch
from torch import Tensor, nn

from longtail.trainer.config.recipe.stages import TrainingStage
from longtail.trainer.data.transfer import copied
from longtail.trainer.engine.optimizers import build_optimizer
from longtail.trainer.engine.session import Session
from longtail.trainer.engine.setup import build_objective
from longtail.trainer.engine.step import Updater
from longtail.trainer.model.files import restore_network
from longtail.trainer.model.network import Network
from longtail.trainer.plan.plan import Step

COMPARED_STEPS = 3
VALUES_PER_TENSOR = 4096
TIMED_STEPS, TIMED_ROUNDS = 8, 2
# Compiled results may differ from eager ones by this many times the effect of rounding the weights.
ROUNDING_ALLOWANCE = 3
# A deep, untrained network with batch norm is chaotic: in bf16, rounding alone changes its gradient by over 100%, which
# would hide any fault. Shifting the copy's batch norms by this many deviations makes its ReLUs nearly linear.
BATCH_NORM_SHIFT = 2
OPTIMIZER_TOLERANCE = 0.01  # This is a share of the change in the weights.
FP16_LOSS_SCALE = 128.0  # The usual first scale overflows on purpose, which would leave nothing to compare.


class Rejected(Exception):
    """A speed-up gave a wrong result. The message is the reason."""


class EndedByAnotherRank(Exception):
    """Another rank cannot try a speed-up, and will give the reason."""


class Trials:
    """Each public method tries one speed-up, and returns the seconds of a step without it and with it.

    A method raises `Rejected` only after its last collective, so the ranks stay in step. Nothing here changes the
    weights of `network`. All methods are collective: call them on all ranks.

    Attributes:
        eager_seconds: The time of a step on this rank, without any speed-up.
    """

    def __init__(self, session: Session, stage: TrainingStage, network: Network, teacher: Network | None) -> None:
        self._session, self._stage, self._network, self._teacher = session, stage, network, teacher
        self._start()
        loader = session.data.training_loader(None, stage.image_size, overlap_copies=False)
        # At a learning rate of 0, all trials see the same weights.
        steps = (replace(step, lr=0.0) for step in stage.plan(session.data.pool(), session.config).steps())
        with closing(loader.views(islice(steps, COMPARED_STEPS), self._updater.local_rows, stage.views)) as batches:
            self._batches = list(batches)
        self._eager = self._outcome()
        self.eager_seconds = self._step_seconds(cycle(self._batches))

    def compile(self) -> tuple[float, float]:
        """Compare the compiled losses, gradients and batch-norm statistics with the eager ones."""
        self._check_compiler_on_all_ranks()
        # The effect of rounding depends on the network and the precision. So the tolerance is measured, by disturbing
        # the weights about as much as rounding does. Float32 on a GPU is TF32, which rounds like fp16.
        rounding = torch.finfo(self._network.autocast or torch.float16).eps
        self._start(weight_noise=rounding / 2)
        disturbed = self._outcome()
        self._start(compiled=True)
        compiled = self._outcome()
        seconds = self._step_seconds(cycle(self._batches))
        for name, expected in self._eager.items():
            allowed = ROUNDING_ALLOWANCE * _distance(disturbed[name], expected) + rounding
            if not (error := _distance(compiled[name], expected)) <= allowed:
                raise Rejected(f"its {name} differ by {error:.1%}, and rounding explains {allowed:.1%}")
        return self.eager_seconds, seconds

    def fused_optimizer(self) -> tuple[float, float]:
        """Give both optimisers the same gradients, and compare how the weights change."""
        self._start()
        trained = {name: value for name, value in self._copy.named_parameters() if value.requires_grad}
        adapters, outputs = self._copy.adapter_parameter_names(), len(self._updater.objective.counts)
        changes, seconds = [], []
        for fused in (False, True):
            torch.manual_seed(0)
            parameters = {name: nn.Parameter(value.detach().clone()) for name, value in trained.items()}
            for parameter in parameters.values():
                parameter.grad = torch.randn_like(parameter)
            optimizer = build_optimizer(self._stage, parameters, adapters, outputs, fused, self._copy.autocast)
            seconds.append(self._seconds(optimizer.step))
            changes.append(_sample([parameters[name] - value for name, value in trained.items()]))
        if not (error := _distance(changes[1], changes[0])) <= OPTIMIZER_TOLERANCE:
            raise Rejected(f"its updates differ by {error:.1%}")
        return self.eager_seconds, self.eager_seconds - seconds[0] + seconds[1]

    def overlap_copies(self) -> tuple[float, float]:
        """Copy batches from the host while steps run, and check that each one has arrived when its step reads it."""
        self._start()
        device, on_host = self._session.group.device, [views[0].cpu() for _, views in self._batches]
        mismatches = torch.zeros((), dtype=torch.int64, device=device)

        def batches(overlap: bool) -> Iterator[tuple[Step, list[Tensor]]]:
            arrivals = copied(cycle(on_host), device, overlap)
            for (step, views), arrived in zip(cycle(self._batches), arrivals, strict=False):
                mismatches.add_((arrived != views[0]).any())
                yield step, [arrived, *views[1:]]

        plain, overlapped = (self._step_seconds(batches(overlap)) for overlap in (False, True))
        if mismatches:
            raise Rejected("a step read a batch that had not arrived")
        return plain, overlapped

    def close(self) -> None:
        """Free the copy of the network. It is part of a reference cycle, which only the garbage collector frees."""
        vars(self).pop("_updater", None)
        vars(self).pop("_copy", None)
        gc.collect()

    def _start(self, compiled: bool = False, weight_noise: float = 0.0) -> None:
        """Make a new copy of the network, and an updater for it."""
        self.close()
        session, stage, teacher = self._session, self._stage, self._teacher
        config, group = session.config.model_copy(update={"fused_optimizer": False}), session.group
        network = restore_network(self._network.architecture, self._network.state_dict())
        with torch.no_grad():
            for layer in network.backbone.modules() if stage.update_bn else ():
                if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.affine:
                    layer.bias.add_(BATCH_NORM_SHIFT * layer.weight.abs())
            random = torch.Generator().manual_seed(0)
            for weights in network.backbone.parameters() if weight_noise else ():
                weights.mul_(1 + weight_noise * torch.randn(weights.shape, generator=random))
        self._copy = network = group.place(network, config)
        set_compiled(network, teacher, compiled)
        objective = build_objective(
            stage, network, teacher, session.data.counts, config, group, session.data.label_sets()
        )
        self._updater = Updater(stage, network, objective, config, group)
        if (scaler := self._updater.replica.scaler).is_enabled():
            scaler.load_state_dict(scaler.state_dict() | {"scale": FP16_LOSS_SCALE})
        network.start_training(stage.update_bn)

    def _outcome(self) -> dict[str, Tensor]:
        """Take a step on each batch, and return what a wrong kernel would change."""
        network, losses, gradients, norms = self._copy, [], [], []
        statistics = [value for value in network.backbone.buffers() if value.is_floating_point()]
        before = _sample(statistics)
        for step, views in self._batches:
            losses.append(self._updater.update(step, views))
            # The head is not compiled, and its large gradient would hide an error in the backbone's.
            own = [value.grad for value in network.backbone.parameters() if value.grad is not None]
            gradients.append(_sample(own))
            norms += [gradient.norm() for gradient in own]
        return {
            "losses": _sample(losses),
            "gradients": torch.cat(gradients),
            # Rounding changes the norms far less than the directions, so they reveal a gradient that is wrongly scaled.
            "gradient norms": _sample(norms),
            "batch-norm statistics": _sample(statistics) - before,
        }

    def _check_compiler_on_all_ranks(self) -> None:
        """Compile a trivial function. A rank that failed only within a step would leave the others in an all-reduce."""
        group, problem = self._session.group, None
        if group.size == 1:
            return
        try:
            torch.compile(_doubled)(torch.ones(2, device=group.device))
        except Exception as error:  # A missing compiler, header or driver each raises its own type.
            problem = error
        if any(group.gather(problem is not None)):
            raise problem or EndedByAnotherRank

    def _step_seconds(self, batches: Iterator[tuple[Step, list[Tensor]]]) -> float:
        return self._seconds(lambda: self._updater.update(*next(batches)))

    def _seconds(self, call: Callable[[], object]) -> float:
        """Return the time of one call, from the fastest of a few rounds."""
        call()
        marks = [self._clock()]
        for _ in range(TIMED_ROUNDS):
            for _ in range(TIMED_STEPS):
                call()
            marks.append(self._clock())
        return float(np.diff(marks).min()) / TIMED_STEPS

    def _clock(self) -> float:
        if self._session.group.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()


def set_compiled(network: Network, teacher: Network | None, compiled: bool) -> None:
    """Choose whether a training step runs the compiled backbones. Validating `network` stays eager."""
    network.compiled_mode = "train" if compiled else None
    if teacher:
        teacher.compiled_mode = "eval" if compiled else None


def _doubled(values: Tensor) -> Tensor:
    return 2 * values


def _sample(tensors: list[Tensor]) -> Tensor:
    """Return evenly spaced values from each tensor, as one vector on the CPU."""
    samples = (tensor.detach().flatten()[:: 1 + tensor.numel() // VALUES_PER_TENSOR].cpu() for tensor in tensors)
    return torch.cat([torch.zeros(0), *samples])


def _distance(found: Tensor, expected: Tensor) -> float:
    """Return the size of the difference, as a share of the size of `expected`."""
    return float((found - expected).norm() / expected.norm().clamp(min=1e-12))
