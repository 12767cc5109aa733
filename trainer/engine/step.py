"""One optimiser step on one global batch, plain or replayed as a CUDA graph."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from longtail.common.errors import UserError
from longtail.trainer.checkpoint.manager import AVERAGE, with_prefix
from longtail.trainer.config.recipe.stages import TrainingStage
from longtail.trainer.config.settings.schema import Config
from longtail.trainer.config.settings.user_code import short_name
from longtail.trainer.data.user_augmentation import own_augmented
from longtail.trainer.distributed.gathering import gather_rows
from longtail.trainer.distributed.group import ProcessGroup
from longtail.trainer.distributed.replica import Replica
from longtail.trainer.engine.gradients import Gradients, Learner, restoring, snapshot
from longtail.trainer.engine.hooks import Hook, LossState, PatchSchedule, WeightAverage
from longtail.trainer.engine.optimizers import build_optimizer, trained_parameters
from longtail.trainer.model.network import Network
from longtail.trainer.model.patch_drop import PatchDrop
from longtail.trainer.objective.losses import Gather, Loss, alone
from longtail.trainer.objective.objective import Objective, Targets
from longtail.trainer.plan.plan import Position, Step
from longtail.trainer.plan.seeds import Purpose, seed_torch

Backward = Callable[[Sequence[Tensor], Targets, Position], Tensor]
EAGER_STEPS = 3  # cuDNN chooses its algorithms in these, which it cannot do while a graph is captured
LOSS = "loss"


class Graphed:
    """Stands in for a function that leaves gradients in the parameters. A replay writes them to the same memory."""

    def __init__(self, backward: Backward) -> None:
        self._backward = backward
        self._stream = torch.cuda.Stream()
        self._graph = torch.cuda.CUDAGraph()
        self._calls = 0

    def __call__(self, views: Sequence[Tensor], targets: Targets, position: Position) -> Tensor:
        self._calls += 1
        if self._calls <= EAGER_STEPS:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                loss = self._backward(views, targets, position)
            torch.cuda.current_stream().wait_stream(self._stream)
            return loss
        if self._calls == EAGER_STEPS + 1:
            self._views = [view.clone() for view in views]
            self._targets = {name: column.clone() for name, column in targets.items()}
            # Thread-local, since the loader's thread pins memory meanwhile.
            with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
                self._loss = self._backward(self._views, self._targets, position)
        for recorded, view in zip(self._views, views, strict=True):
            recorded.copy_(view)
        for name, column in targets.items():
            self._targets[name].copy_(column)
        self._graph.replay()
        return self._loss.clone()


class Updater:
    def __init__(
        self, stage: TrainingStage, network: Network, objective: Objective, config: Config, group: ProcessGroup
    ) -> None:
        self.group, self._augmentation, self._sam = group, stage.augmentation, stage.optimizer.sam
        self.local = group.slice_of(config.batch_size)
        self.local_rows = objective.rows_of(self.local)
        gather = _gather(objective.loss, config, group)
        self.objective = objective = replace(objective, gather=gather, own=self.local, head=network.head)
        self._learner = learner = Learner(network, objective)
        every = {name.removeprefix("network."): parameter for name, parameter in learner.named_parameters()}
        self._parameters = parameters = trained_parameters(stage, every)
        drops = stage.drop_patches and network.backbone.is_vision_transformer
        drop = PatchDrop(network.backbone.net, objective.image_size, stage.drop_patches) if drops else None
        if config.compile:
            torch.compiler.reset()  # an earlier stage's graph would be reused without this stage's hooks
            network.backbone.compile()
        self.optimizer = build_optimizer(
            stage, parameters, len(objective.counts), config.fused_optimizer, network.autocast
        )
        self.replica = Replica(group, learner, parameters, self.optimizer, config, stage.optimizer.clip_norm)
        self.average = WeightAverage(network, stage.optimizer.ema) if stage.optimizer.ema else None
        self.hooks: dict[str, Hook] = {LOSS: LossState(objective)} | ({AVERAGE: self.average} if self.average else {})
        self._add_gradients = Gradients(learner, self.replica, objective, group.micro_batch(config))
        self._graphs = config.cuda_graphs
        self._forget_graph()
        if drop:
            self.hooks["patches"] = PatchSchedule(drop, self._forget_graph)

    def update(self, step: Step, views: Sequence[Tensor]) -> Tensor:
        """Returns this process's share of the loss, still on the device."""
        for members in self.optimizer.param_groups:
            members["lr"] = step.lr * members["lr_factor"]
        if own := self._augmentation:
            counts = self.objective.host_counts
            views = [own_augmented(own, view, step, at, self.local_rows, counts) for at, view in enumerate(views)]
        self._seed_dropout(step)
        for hook in self.hooks.values():
            hook.before_step(step)
        targets = self.objective.targets(step, self.local)
        if self._sam:
            loss = self._sharpness_aware_gradients(step, views, targets, self._sam)
        else:
            loss = self._gradients(views, targets, step.position)
        self.replica.step()
        for hook in self.hooks.values():
            hook.after_step()
        return loss

    def _forget_graph(self) -> None:
        self._gradients: Backward = Graphed(self._backward) if self._graphs else self._backward

    def _seed_dropout(self, step: Step) -> None:
        seed_torch(step.random(Purpose.DROPOUT), self.group.device, self.group.rank)

    def _backward(self, views: Sequence[Tensor], targets: Targets, position: Position) -> Tensor:
        self.optimizer.zero_grad()
        return self._add_gradients(views, targets, position)

    def _sharpness_aware_gradients(
        self, step: Step, views: Sequence[Tensor], targets: Targets, radius: float
    ) -> Tensor:
        """SAM (Foret et al. 2021): the gradient at `radius` up the whole batch's own, with the same dropout.

        The loss, batch norm's statistics and all else that a pass leaves behind are those of the first.
        """

        def left_behind() -> dict[str, Tensor]:
            return dict(self._learner.named_buffers()) | with_prefix("logged", self.objective.logged.sums)

        def gradients() -> Tensor:
            self._seed_dropout(step)
            return self._gradients(views, targets, step.position)

        rewind = snapshot(left_behind)
        loss = gradients()
        with restoring(lambda: left_behind() | self._parameters):
            rewind()
            _ascend(list(self._parameters.values()), radius)
            gradients()
        return loss


@torch.no_grad()
def _ascend(parameters: list[nn.Parameter], radius: float) -> None:
    """Only the gradient's direction counts, so that of a loss scaled for fp16 serves as it is."""
    moved: list[Tensor] = [parameter for parameter in parameters if parameter.grad is not None]
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    length = nn.utils.get_total_norm(gradients).clamp_min(1e-12)
    torch._foreach_add_(moved, torch._foreach_mul(gradients, radius / length))


def _gather(loss: Loss, config: Config, group: ProcessGroup) -> Gather:
    def refuse(own: Tensor) -> Tensor:
        raise UserError(
            f"{short_name(loss.name)} calls batch.gather, which with accumulate={config.accumulate} would miss the "
            "other micro-batches. Set needs_whole_batch = True in its class."
        )

    if config.accumulate > 1 and not loss.needs_whole_batch:
        return refuse
    return gather_rows if group.size > 1 else alone
