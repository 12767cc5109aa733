"""The one training loop."""

import time
from collections.abc import Generator
from contextlib import closing

import numpy as np
import torch
from torch import Tensor

from longtail.common.errors import UserError
from longtail.common.terminal import progress
from longtail.trainer.compare.sharing import SharedEpochs
from longtail.trainer.engine.session import Session
from longtail.trainer.engine.update import Updater
from longtail.trainer.evaluation.scores import accuracies
from longtail.trainer.load.transfer import to_device
from longtail.trainer.plan.plan import Plan, Step
from longtail.trainer.recipe.stages import Stage
from longtail.trainer.run.checkpoints import Checkpoint, Progress

STEPS_BETWEEN_LOSS_CHECKS = 50  # reading a loss makes the host wait for the device


class Training:
    def __init__(
        self, session: Session, stage: Stage, resumed: Checkpoint | None, shared: SharedEpochs | None = None
    ) -> None:
        self.session, self.stage, self.shared = session, stage, shared
        self.config, self.group = config, group = session.config, session.group
        self.plan = Plan(stage, session.pool(stage.generated), config.seed, config.batch_size)
        self.network = group.place(resumed.network(), config) if resumed else session.starting_network(stage)
        objective = session.objective(stage, session.teacher(stage))
        self.updater = Updater(stage, self.network, objective, config, group)

        carried = resumed or (session.end_of(stage.parent) if stage.continues and stage.parent else None)
        if carried:
            self.updater.replica.load_optimizer_state(carried.optimizer)
            if carried.progress.scaler:
                self.updater.replica.scaler.load_state_dict(carried.progress.scaler)
        self.progress = resumed.progress if resumed else Progress()
        self.draws = resumed.draws if resumed else np.zeros((stage.epochs, len(session.counts)), np.int32)
        self._losses: list[Tensor] = []
        self._own_labels: list[np.ndarray] = []
        self._settled_at = self._saved_at = time.monotonic()

    def run(self) -> None:
        state, plan, batch_size = self.progress, self.plan, self.config.batch_size
        self.session.log.set_epochs(self.stage.name, state.epochs)
        if state.step == (len(state.epochs) + 1) * plan.steps_per_epoch:  # it was stopped while validating
            self._end_epoch()
        bar = progress(self.stage.name, plan.total_steps * batch_size, state.step * batch_size, self.group.is_main)
        with closing(self.batches()) as batches, bar as advance:
            self.network.start_training(self.stage.update_bn)
            for step, inputs in batches:
                self._losses.append(self.updater.update(step, inputs))
                self._own_labels.append(step.labels[self.updater.local])
                state.step += 1
                advance(batch_size)
                if state.step % plan.steps_per_epoch == 0:
                    self._end_epoch()
                    self.network.start_training(self.stage.update_bn)
                elif len(self._losses) == STEPS_BETWEEN_LOSS_CHECKS:
                    self._settle()
                if self.session.stop_if_asked(or_tell=self._save_is_due()):
                    self.save()

    def batches(self) -> Generator[tuple[Step, Tensor]]:
        steps, local = self.plan.steps(self.progress.step), self.updater.local
        if not self.stage.cache_features:
            return self.session.loader("train", self.stage.generated).training(steps, local, self.stage.augment)
        features = self.session.features(self.network, "train")
        return ((step, features[to_device(step.rows[local], features.device)]) for step in steps)

    def checkpoint(self) -> Checkpoint:
        self._settle()
        self.group.broadcast_buffers(self.network)
        weights = self.network.state_dict()
        if not torch.stack([value.isfinite().all() for value in weights.values()]).all():
            raise self._diverged(self.progress.step)
        replica = self.updater.replica
        self.progress.scaler = replica.scaler.state_dict()
        return Checkpoint(self.network.architecture, weights, replica.optimizer_state(), self.draws, self.progress)

    def save(self) -> None:
        checkpoint = self.checkpoint()
        self.group.on_main(lambda: self.session.checkpoints.save(self.stage.name, checkpoint))
        self._saved_at = time.monotonic()

    def _save_is_due(self) -> bool:
        every = self.config.checkpoint_steps
        by_steps = every is not None and self.progress.step % every == 0
        return by_steps or time.monotonic() - self._saved_at > 60 * self.config.checkpoint_minutes

    def _settle(self) -> None:
        """Add up, over the processes, the losses and classes of the steps since the last time."""
        state = self.progress
        if self._losses:
            losses = self.group.sum(torch.stack(self._losses).double().cpu().numpy())
            if not np.isfinite(losses).all():
                raise self._diverged(state.step - len(losses) + int(np.isfinite(losses).argmin()) + 1)
            state.loss_sum = sum(losses.tolist(), state.loss_sum)
            drawn = np.bincount(np.concatenate(self._own_labels), minlength=len(self.session.counts))
            self.draws[len(state.epochs)] += self.group.sum(drawn).astype(np.int32)
            self._losses, self._own_labels = [], []
        state.seconds += time.monotonic() - self._settled_at
        self._settled_at = time.monotonic()

    def _end_epoch(self) -> None:
        self._settle()
        session, stage, state, steps = self.session, self.stage, self.progress, self.plan.steps_per_epoch
        epoch = len(state.epochs) + 1
        record = {"loss": state.loss_sum / steps, "lr": self.plan.lr(epoch - 1, steps // 2)}
        record["images_per_s"] = steps * self.config.batch_size / state.seconds
        is_watched = epoch == stage.epochs or (stage.epochs_before + epoch) % self.config.val_every == 0
        if is_watched and "val" in session.shard_set and stage.task.predicts_classes:
            scores = accuracies(session.predictions(stage, self.network, "val"), self.config.groups)
            record |= {f"val_{name}": value for name, value in scores.items()}
        self._settle()
        state.epochs.append(record | {"seconds": state.seconds})
        state.loss_sum = state.seconds = 0.0
        session.log.epoch_ended(stage.name, state.epochs, stage.epochs)
        if self.shared:
            self.shared.offer(stage, state.epochs, self.draws, self.checkpoint, self.group)

    def _diverged(self, step: int) -> UserError:
        return UserError(
            f"The loss or the weights stopped being finite in stage '{self.stage.name}' at step {step}. "
            "Try a lower lr, in a new --out."
        )
