"""One optimiser step on one global batch."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from longtail.trainer.distributed.group import ProcessGroup
from longtail.trainer.distributed.replica import Replica
from longtail.trainer.engine.graphs import Graphed
from longtail.trainer.model.network import Network
from longtail.trainer.objective.objective import Objective, Targets
from longtail.trainer.plan.plan import Step
from longtail.trainer.plan.seeds import Purpose, seed_torch
from longtail.trainer.recipe.stages import Stage
from longtail.trainer.settings.schema import Config


class Updater:
    def __init__(
        self, stage: Stage, network: Network, objective: Objective, config: Config, group: ProcessGroup
    ) -> None:
        self.objective, self.group = objective, group
        self.local = group.slice_of(config.batch_size)
        self.micro_batch = group.micro_batch(config)
        network.freeze(stage.freeze)
        if config.compile:
            network.backbone.compile()
        self.optimizer = _optimizer(stage, network, len(objective.counts), config.fused_optimizer)
        self.replica = Replica(group, network, self.optimizer, config)
        self._gradients: Callable[[Tensor, Targets], Tensor] = (
            Graphed(self._backward) if config.cuda_graphs else self._backward
        )

    def update(self, step: Step, inputs: Tensor) -> Tensor:
        """Returns this process's share of the loss, still on the device."""
        for members in self.optimizer.param_groups:
            members["lr"] = step.lr * members["rate"]
        seed_torch(step.random(Purpose.DROPOUT), self.group.device, self.group.rank)
        loss = self._gradients(inputs, self.objective.targets(step.labels, step.random(Purpose.TARGETS)))
        self.replica.step()
        return loss

    def _backward(self, inputs: Tensor, targets: Targets) -> Tensor:
        self.optimizer.zero_grad()
        denominators = self.objective.denominators(targets)
        losses = []
        for start in range(0, len(inputs), self.micro_batch):
            rows = slice(start, start + self.micro_batch)
            own = {name: column[self.local][rows] for name, column in targets.items()}
            with self.replica.accumulating(is_last=rows.stop == len(inputs)):
                loss = (self.objective.forward(self.replica.model, inputs[rows], own) / denominators).sum()
                self.replica.backward(loss)
            losses.append(loss.detach())
        return torch.stack(losses).sum()


def _optimizer(stage: Stage, network: Network, outputs: int, fused: bool) -> torch.optim.Optimizer:
    settings = stage.optimizer
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in network.named_parameters():
        if parameter.requires_grad:
            holds_prior = name == "head.bias" and stage.loss.initial_bias(outputs) is not None
            rate = settings.backbone_rate if name.startswith("backbone.") else 1.0
            groups.setdefault((rate, 0.0 if holds_prior else settings.weight_decay), []).append(parameter)
    listed = [{"params": members, "rate": rate, "weight_decay": decay} for (rate, decay), members in groups.items()]
    if settings.kind == "adamw":
        return torch.optim.AdamW(listed, stage.lr, betas=(settings.momentum, 0.999), fused=fused or None)
    nesterov = settings.nesterov and settings.momentum > 0
    return torch.optim.SGD(listed, stage.lr, settings.momentum, nesterov=nesterov, fused=fused or None)
