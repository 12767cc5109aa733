"""The one training loop."""

import time
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from longtail.common.errors import UserError
from longtail.common.terminal import progress
from longtail.trainer.checkpoint.manager import Checkpoint, Draws, Progress, with_prefix, without_prefix
from longtail.trainer.config.recipe.stages import Stage, TrainingStage
from longtail.trainer.config.settings.base import Settings
from longtail.trainer.data.transfer import to_device
from longtail.trainer.distributed.group import StepVotes
from longtail.trainer.distributed.stopping import Stopped
from longtail.trainer.engine.hooks import CallbackCalls
from longtail.trainer.engine.session import Session
from longtail.trainer.engine.setup import build_objective, starting_network, teacher_network
from longtail.trainer.engine.step import LOSS, Updater
from longtail.trainer.engine.throughput import Pace
from longtail.trainer.model.network import Network
from longtail.trainer.objective import terms
from longtail.trainer.plan.plan import Step

STEPS_BETWEEN_LOSS_CHECKS = 50  # reading a loss makes the host wait for the device
CALLBACK = "callback"


class SharedEpochs(Protocol):
    """Other runs that have epochs in common with this one."""

    def offer(self, stage: Stage, records: list[Settings], draws: np.ndarray, save: Callable[[], Checkpoint]) -> None:
        """Keep what they need of the epoch that has just ended, which made these `draws`. Every process calls this."""

    def furthest(self, stage: Stage, steps_per_epoch: int) -> Checkpoint | None:
        """The stage as far as any of them has trained it."""


class Trainer:
    def __init__(
        self,
        session: Session,
        stage: TrainingStage,
        resumed: Checkpoint | None,
        shared: SharedEpochs | None = None,
        validate: Callable[[Network], Settings] | None = None,
    ) -> None:
        """`validate` gives a network's scores on `val`, for the epochs' records."""
        self.session, self.stage, self.shared, self._validate = session, stage, shared, validate
        self.config, self.group = config, group = session.config, session.group
        self.plan = stage.plan(session.data.pool(stage.generated), config)
        self.network = (
            group.place(resumed.network(averaged=False), config) if resumed else starting_network(session, stage)
        )
        objective = build_objective(session, stage, self.network, teacher_network(session, stage))
        self.updater = Updater(stage, self.network, objective, config, group)
        self._callback = None
        if stage.callback:
            self._callback = CallbackCalls(stage.callback, session, self.network, self.updater.optimizer)
            self.updater.hooks = {CALLBACK: self._callback} | self.updater.hooks  # first, so the average sees its work
        if resumed:
            self._load(resumed)
        elif stage.continues and isinstance(stage.parent, TrainingStage):
            ours, theirs = (
                {key: part.model_dump() for key, part in one.parts.items()} for one in (stage, stage.parent)
            )
            changed = [key for key in (LOSS, CALLBACK) if ours.get(key) != theirs.get(key)]
            self._load(session.checkpoints.read_end(stage.parent.name), changed)
        self.progress = resumed.progress if resumed else Progress()
        self.draws = resumed.draws if resumed else Draws.none(len(session.data.counts))
        self._losses: list[Tensor] = []
        self._own_labels: list[np.ndarray] = []
        self._pace, self._lr = Pace(group, config.batch_size), 0.0
        self._summed_at = self._saved_at = time.monotonic()
        self._cpu_summed_at = time.process_time()

    def run(self) -> None:
        state, plan, batch_size = self.progress, self.plan, self.config.batch_size
        self.session.log.set_epochs(self.stage.name, state.epochs)
        if state.step == (len(state.epochs) + 1) * plan.steps_per_epoch:  # it was stopped while validating
            self._end_epoch()
        images = plan.total_steps * batch_size, state.step * batch_size
        bar = progress(self.stage.name, *images, self.group.is_main, self._pace.in_words)
        reads_freely = self.group.size == 1 and self.group.device.type == "cpu"  # where 50 steps can take minutes
        votes = StepVotes(self.group)
        with closing(self.batches()) as batches, bar as advance:
            self.network.start_training(self.stage.update_bn)
            for step, views in self._pace.timed(batches):
                self._losses.append(self.updater.update(step, views))
                self._own_labels.append(self.updater.objective.trained_classes(step)[self.updater.local])
                state.step, self._lr = state.step + 1, step.lr
                advance(batch_size)
                self.session.forecast.step_ended(self.stage.name, state.step / plan.total_steps)
                if state.step % plan.steps_per_epoch == 0:
                    self._end_epoch()
                    self._pace.leave_out_pause()
                    self.network.start_training(self.stage.update_bn)
                elif len(self._losses) == STEPS_BETWEEN_LOSS_CHECKS or (reads_freely and self._pace.is_due()):
                    self._sum_losses()
                self._stop_or_save(votes)

    def batches(self) -> Generator[tuple[Step, list[Tensor]]]:
        steps, local = self.plan.steps(self.progress.step), self.updater.local_rows
        if not self.stage.cache_features:
            loader = self.session.data.loader("train", self.stage.generated, self.stage.image_size)
            return loader.views(steps, local, self.stage.views)
        features = self.session.training_features(self.network).joined(everywhere=True)
        return ((step, [to_device(features[step.rows[local]], self.group.device)]) for step in steps)

    def averaged(self) -> AbstractContextManager[None]:
        """Within this block the network has its averaged weights, if the stage keeps an average."""
        return self.updater.average.applied() if self.updater.average else nullcontext()

    def checkpoint(self) -> Checkpoint:
        self._sum_losses()
        self.group.broadcast_buffers(self.network)
        weights = self.network.state_dict()
        if not torch.stack([value.isfinite().all() for value in weights.values()]).all():
            raise self._diverged(self.progress.step)
        replica = self.updater.replica
        self.progress.scaler = replica.scaler.state_dict()
        hooks = {
            key: value
            for name, hook in self.updater.hooks.items()
            for key, value in with_prefix(name, hook.state()).items()
        }
        optimizer = replica.optimizer_state()
        return Checkpoint(self.network.architecture, weights, optimizer, self.draws, self.progress, hooks)

    def save(self) -> None:
        checkpoint = self.checkpoint()
        parent = self.stage.parent.name if self.stage.parent else None
        backbone = self.network.backbone.named_parameters("backbone")
        frozen = [name for name, parameter in backbone if not parameter.requires_grad]
        self.group.on_main(lambda: self.session.checkpoints.save(self.stage.name, checkpoint, parent, frozen))
        self._saved_at = time.monotonic()

    def _load(self, checkpoint: Checkpoint, changed: Sequence[str] = ()) -> None:
        """The hooks of parts that have `changed` since begin anew."""
        replica, with_loss = self.updater.replica, LOSS not in changed
        optimizer = checkpoint.optimizer.items()
        replica.load_optimizer_state({key: value for key, value in optimizer if with_loss or f"/{LOSS}." not in key})
        if checkpoint.progress.scaler:
            replica.scaler.load_state_dict(checkpoint.progress.scaler)
        for name, hook in self.updater.hooks.items():
            if name not in changed:
                hook.load_state(without_prefix(checkpoint.hooks, name))

    def _stop_or_save(self, votes: StepVotes) -> None:
        """The processes vote, since each has its own signals and its own clock."""
        is_overdue = time.monotonic() - self._saved_at > 60 * self.config.checkpoint_minutes
        stops, saves = votes.exchange(self.session.stop.pending(self.group.is_main), is_overdue)
        if stops:
            raise Stopped
        if saves or (self.config.checkpoint_steps and self.progress.step % self.config.checkpoint_steps == 0):
            self.save()

    def _sum_losses(self) -> None:
        """Add up, over the processes, the losses and classes of the steps since the last time."""
        state = self.progress
        if self._losses:
            losses = self.group.sum(torch.stack(self._losses).double().cpu().numpy())
            if not np.isfinite(losses).all():
                raise self._diverged(state.step - len(losses) + int(np.isfinite(losses).argmin()) + 1)
            state.loss_sum = sum(losses.tolist(), state.loss_sum)
            if reading := self._pace.reading(losses.tolist(), self._lr):
                self.session.log.steps_ended(self.stage.name, state.step, reading)
            state.terms = terms.added(state.terms, *self.group.gather(self.updater.objective.logged.take()))
            drawn = np.bincount(np.concatenate(self._own_labels), minlength=len(self.session.data.counts))
            self.draws = self.draws.plus(self.group.sum(drawn))
            self._losses, self._own_labels = [], []
        state.seconds += time.monotonic() - self._summed_at
        if state.cpu_seconds is not None:
            state.cpu_seconds += time.process_time() - self._cpu_summed_at
        self._summed_at, self._cpu_summed_at = time.monotonic(), time.process_time()

    def _end_epoch(self) -> None:
        self._sum_losses()
        session, stage, state, steps = self.session, self.stage, self.progress, self.plan.steps_per_epoch
        epoch = len(state.epochs) + 1
        record: Settings = {"loss": state.loss_sum / steps, "lr": self.plan.lr(epoch - 1, steps // 2)}
        record |= terms.means(state.terms)
        record["images_per_s"] = steps * self.config.batch_size / state.seconds
        validates = epoch == stage.epochs or (stage.epochs_before + epoch) % self.config.val_every == 0
        if validates and self._validate:
            with self.averaged():
                scores = self._validate(self.network)
            record |= {f"val_{name}": value for name, value in scores.items()}
        if self._callback:
            added = self._callback.after_epoch(next(self.plan.epoch(epoch - 1, steps - 1)), record)
            record |= self.group.on_main(lambda: added)
        self._sum_losses()
        state.epochs.append(record | {"seconds": state.seconds, "cpu_seconds": state.cpu_seconds})
        state.loss_sum = state.seconds = state.cpu_seconds = 0.0
        state.terms = {}
        session.log.epoch_ended(stage.name, state.epochs, stage.epochs)
        drawn, self.draws = self.draws.in_epoch, self.draws.for_next_epoch()
        if self.shared:
            self.shared.offer(stage, state.epochs, drawn, self.checkpoint)

    def _diverged(self, step: int) -> UserError:
        return UserError(
            f"The loss or the weights stopped being finite in stage '{self.stage.name}' at step {step}. "
            "Try a lower lr, in a new --out."
        )
