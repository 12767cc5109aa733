"""One optimiser step on one global batch."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from longtail.common.errors import UserError
from longtail.trainer.config.recipe.stages import TrainingStage
from longtail.trainer.config.settings.schema import Config
from longtail.trainer.config.settings.user_code import short_name
from longtail.trainer.data.user_augmentation import own_augmented
from longtail.trainer.distributed.gathering import gather_rows
from longtail.trainer.distributed.group import ProcessGroup
from longtail.trainer.distributed.replica import Replica
from longtail.trainer.engine.cuda_graph import Backward, GraphedBackward
from longtail.trainer.engine.gradients import GradientAccumulator, NetworkWithLoss, restoring, snapshot
from longtail.trainer.engine.hooks import Hook, LossState, PatchSchedule, WeightAverage
from longtail.trainer.engine.optimizers import build_optimizer, trained_parameters
from longtail.trainer.model.checkpoint_layout import AVERAGE, with_prefix
from longtail.trainer.model.network import Network
from longtail.trainer.model.patch_drop import PatchDrop
from longtail.trainer.objective.losses import Gather, Loss, alone
from longtail.trainer.objective.objective import Objective, Targets
from longtail.trainer.plan.plan import Position, Step
from longtail.trainer.plan.seeds import Purpose, seed_torch

LOSS = "loss"


class Updater:
    """Owns a stage's optimiser and hooks, and updates the weights once for each call of `update`.

    Attributes:
        local: This rank's slice of the global batch.
        local_rows: The same slice in loaded images, of which there are two per sample if partners are sampled.
        hooks: What runs before and after each step, under the names that checkpoints use.
    """

    def __init__(
        self, stage: TrainingStage, network: Network, objective: Objective, config: Config, group: ProcessGroup
    ) -> None:
        self.group, self._augmentation, self._sam_radius = group, stage.augmentation, stage.optimizer.sam
        self.local = group.slice_of(config.batch_size)
        self.local_rows = objective.rows_of(self.local)
        gather = _gather_function(objective.loss, config, group)
        self.objective = objective = replace(objective, gather=gather, own=self.local, head=network.head)

        self._module = NetworkWithLoss(network, objective)
        parameters = {name.removeprefix("network."): value for name, value in self._module.named_parameters()}
        adapters = network.adapter_parameter_names()
        self._parameters = trained_parameters(stage, parameters, adapters)
        patch_drop = None
        if stage.drop_patches and network.backbone.is_vision_transformer:
            patch_drop = PatchDrop(network.backbone.net, objective.image_size, stage.drop_patches)

        self.optimizer = build_optimizer(
            stage, self._parameters, adapters, len(objective.counts), config.fused_optimizer is True, network.autocast
        )
        clip_norm = stage.optimizer.clip_norm
        self.replica = Replica(group, self._module, self._parameters, self.optimizer, config, clip_norm)
        self._accumulate = GradientAccumulator(self._module, self.replica, objective, group.micro_batch(config))
        self._uses_cuda_graphs = config.cuda_graphs
        self._reset_cuda_graph()

        self.hooks: dict[str, Hook] = {LOSS: LossState(objective)}
        self.average = WeightAverage(network, stage.optimizer.ema) if stage.optimizer.ema else None
        if self.average:
            self.hooks[AVERAGE] = self.average
        if patch_drop:
            self.hooks["patches"] = PatchSchedule(patch_drop, self._reset_cuda_graph)

    def update(self, step: Step, views: Sequence[Tensor]) -> Tensor:
        """Take one step, and return this rank's share of the loss on the device. Collective: call on all ranks."""
        for parameter_group in self.optimizer.param_groups:
            parameter_group["lr"] = step.lr * parameter_group["lr_factor"]
        if self._augmentation:
            views = [
                own_augmented(self._augmentation, view, step, number, self.local_rows, self.objective.host_counts)
                for number, view in enumerate(views)
            ]
        self._seed_dropout(step)
        for hook in self.hooks.values():
            hook.before_step(step)
        targets = self.objective.targets(step, self.local)
        if self._sam_radius:
            loss = self._sharpness_aware_gradients(step, views, targets, self._sam_radius)
        else:
            loss = self._compute_gradients(views, targets, step.position)
        # Seed all ranks alike. If the optimiser draws random numbers, different draws would make their weights diverge.
        seed_torch(step.random(Purpose.OPTIMIZER), self.group.device)
        self.replica.step()
        for hook in self.hooks.values():
            hook.after_step()
        return loss

    def _forward_backward(self, views: Sequence[Tensor], targets: Targets, position: Position) -> Tensor:
        self.optimizer.zero_grad()
        return self._accumulate(views, targets, position)

    def _reset_cuda_graph(self) -> None:
        """Discard any captured graph. This is needed whenever the shapes within the network change."""
        self._compute_gradients: Backward = self._forward_backward
        if self._uses_cuda_graphs:
            self._compute_gradients = GraphedBackward(self._forward_backward)

    def _seed_dropout(self, step: Step) -> None:
        """Seed torch from the step number, so that checkpoints need not store any random state."""
        seed_torch(step.random(Purpose.DROPOUT), self.group.device, self.group.rank)

    def _sharpness_aware_gradients(
        self, step: Step, views: Sequence[Tensor], targets: Targets, radius: float
    ) -> Tensor:
        """Compute the gradient of sharpness-aware minimisation (SAM, Foret et al. 2021).

        The first pass finds the batch's gradient. The weights then move `radius` along it, and a second pass with the
        same dropout finds the gradient there. The loss, logged terms and batch-norm updates come from the first pass.
        """

        def running_state() -> dict[str, Tensor]:
            return dict(self._module.named_buffers()) | with_prefix("logged", self.objective.logged.sums)

        def run_pass() -> Tensor:
            self._seed_dropout(step)
            return self._compute_gradients(views, targets, step.position)

        restore_initial_state = snapshot(running_state)
        loss = run_pass()
        with restoring(lambda: running_state() | self._parameters):
            restore_initial_state()
            _move_along_gradient(list(self._parameters.values()), radius)
            run_pass()
        return loss


@torch.no_grad()
def _move_along_gradient(parameters: list[nn.Parameter], distance: float) -> None:
    """Move the weights uphill. The gradient is normalised first, so fp16 loss scaling has no effect on the move."""
    moved: list[Tensor] = [parameter for parameter in parameters if parameter.grad is not None]
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    norm = nn.utils.get_total_norm(gradients).clamp_min(1e-12)
    torch._foreach_add_(moved, torch._foreach_mul(gradients, distance / norm))


def _gather_function(loss: Loss, config: Config, group: ProcessGroup) -> Gather:
    """Return what a loss calls as `batch.gather`, to collect a tensor's rows from all ranks."""

    def refuse(own: Tensor) -> Tensor:
        raise UserError(
            f"{short_name(loss.name)} calls batch.gather, which with accumulate={config.accumulate} would miss the "
            "other micro-batches. Set needs_whole_batch = True in its class."
        )

    if config.accumulate > 1 and not loss.needs_whole_batch:
        return refuse
    return gather_rows if group.size > 1 else alone
