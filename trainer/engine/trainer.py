"""The training loop. Every method trains through it, one stage at a time."""

import time
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from longtail.common.terminal import progress as progress_bar
from longtail.trainer.checkpoint.manager import Checkpoint, Draws, Progress
from longtail.trainer.checkpoint.soundness import Diverged
from longtail.trainer.config.recipe.stages import Stage, TrainingStage
from longtail.trainer.config.settings.base import Settings
from longtail.trainer.data.transfer import to_device
from longtail.trainer.distributed.group import StepVotes
from longtail.trainer.distributed.stopping import Stopped
from longtail.trainer.engine.hooks import CallbackHook
from longtail.trainer.engine.session import Session
from longtail.trainer.engine.setup import build_objective
from longtail.trainer.engine.speedups import SpeedupChooser, with_speedups
from longtail.trainer.engine.step import LOSS, Updater
from longtail.trainer.engine.throughput import ThroughputMeter
from longtail.trainer.model.checkpoint_layout import with_prefix, without_prefix
from longtail.trainer.model.network import Network
from longtail.trainer.objective import terms
from longtail.trainer.plan.plan import Step

STEPS_BETWEEN_LOSS_CHECKS = 50  # Reading a loss makes the host wait for the GPU, so it is done rarely.
CALLBACK = "callback"


class SharedEpochs(Protocol):
    """Lets the runs of a comparison train their identical early epochs once, and share the checkpoints."""

    def offer(self, stage: Stage, records: list[Settings], draws: np.ndarray, save: Callable[[], Checkpoint]) -> None:
        """Store what other runs need from the epoch that has just ended. Collective: call on all ranks."""

    def furthest(self, stage: Stage, steps_per_epoch: int) -> Checkpoint | None:
        """Return the most advanced checkpoint of `stage` that this run can take from another run."""


class Trainer:
    """Trains one stage. All methods that train or save are collective: call them on all ranks.

    Args:
        resumed: The checkpoint to resume from, or None to start the stage.
        shared: In a comparison, the store through which runs share their identical early epochs.
        validate: Returns a network's scores on `val`, which go into the epoch's record.
        describe: Adds the metadata that lets a checkpoint be used as a model. Only rank 0 calls it.
    """

    def __init__(
        self,
        session: Session,
        stage: TrainingStage,
        resumed: Checkpoint | None,
        shared: SharedEpochs | None = None,
        validate: Callable[[Network], Settings] | None = None,
        describe: Callable[[Checkpoint], Checkpoint] = lambda checkpoint: checkpoint,
    ) -> None:
        config, group, counts = session.config, session.group, session.data.counts
        self.session, self.stage, self.config, self.group = session, stage, config, group
        self._shared, self._validate, self._describe = shared, validate, describe
        self.plan = stage.plan(session.data.pool(stage.generated), config)

        if resumed:
            self.network = group.place(resumed.network(averaged=False), config)
        else:
            self.network = session.networks.starting_network(stage)
        self.progress = resumed.progress if resumed else Progress()
        teacher, recorded = session.networks.teacher(stage), resumed.progress.speedups if resumed else None
        self.progress.speedups = SpeedupChooser(session, stage, self.network, teacher).choose(recorded)
        objective = build_objective(stage, self.network, teacher, counts, config, group, session.data.label_sets())
        self.updater = Updater(stage, self.network, objective, with_speedups(config, self.progress.speedups), group)
        self._callback = None
        if stage.callback:
            optimizer = self.updater.optimizer
            self._callback = CallbackHook(stage.callback, self.network, optimizer, counts, session.folder, group)
            # The callback runs first, so that the weight average includes its changes to the weights.
            self.updater.hooks = {CALLBACK: self._callback} | self.updater.hooks

        if resumed:
            self._load_state(resumed)
        elif stage.continues and isinstance(stage.parent, TrainingStage):
            parent_end = session.checkpoints.load_stage_end(stage.parent.name)
            self._load_state(parent_end, skip=_changed_components(stage, stage.parent))
            self.progress.trend = parent_end.progress.trend.continued()
        self.draws = resumed.draws if resumed else Draws.none(len(counts))

        # These hold this rank's losses and labels until `_reduce_metrics` sums them over the ranks.
        self._pending_losses: list[Tensor] = []
        self._pending_labels: list[np.ndarray] = []
        self._meter, self._lr = ThroughputMeter(group, config.batch_size), 0.0
        self._reduced_at = self._saved_at = time.monotonic()
        self._cpu_reduced_at = time.process_time()

    def run(self) -> None:
        """Train to the end of the stage, or raise `Stopped` if any rank is asked to stop."""
        progress, plan, batch_size = self.progress, self.plan, self.config.batch_size
        self.session.log.set_epochs(self.stage.name, progress.epochs)
        self._report_position()
        if progress.step == (len(progress.epochs) + 1) * plan.steps_per_epoch:
            self._end_epoch()  # The run was stopped during this epoch's validation.

        total_images, images_done = plan.total_steps * batch_size, progress.step * batch_size
        bar = progress_bar(self.stage.name, total_images, images_done, self.group.is_main, self._meter.summary)
        votes = StepVotes(self.group)
        with closing(self.batches()) as batches, bar as advance:
            self.network.start_training(self.stage.update_bn)
            for step, views in self._meter.timed(batches):
                self._train_step(step, views)
                advance(batch_size)
                if progress.step % plan.steps_per_epoch == 0:
                    self._end_epoch()
                    self._meter.exclude_pause()
                    self.network.start_training(self.stage.update_bn)
                elif self._are_metrics_due():
                    self._reduce_metrics()
                self._stop_or_save(votes)

    def batches(self) -> Generator[tuple[Step, list[Tensor]]]:
        """Yield each remaining step with this rank's inputs: augmented views of the images, or cached features."""
        steps, local_rows = self.plan.steps(self.progress.step), self.updater.local_rows
        if not self.stage.cache_features:
            overlap_copies = self.progress.speedups["overlap_copies"]["on"]
            loader = self.session.data.training_loader(self.stage.generated, self.stage.image_size, overlap_copies)
            return loader.views(steps, local_rows, self.stage.views)
        features = self.session.training_features(self.network).joined(everywhere=True)
        return ((step, [to_device(features[step.rows[local_rows]], self.group.device)]) for step in steps)

    def averaged_weights(self) -> AbstractContextManager[None]:
        """Within this block the network has its moving-average weights, if the stage keeps an average."""
        return self.updater.average.applied() if self.updater.average else nullcontext()

    def checkpoint(self) -> Checkpoint:
        """Collect everything that is needed to resume from the current step."""
        self._reduce_metrics()
        self.group.broadcast_buffers(self.network)
        weights = self.network.state_dict()
        if not torch.stack([value.isfinite().all() for value in weights.values()]).all():
            raise self._divergence_error(self.progress.step)
        replica = self.updater.replica
        self.progress.scaler = replica.scaler.state_dict()
        hook_state: dict[str, Tensor] = {}
        for name, hook in self.updater.hooks.items():
            hook_state |= with_prefix(name, hook.state())
        optimizer_state = replica.optimizer_state()
        return Checkpoint(self.network.architecture, weights, optimizer_state, self.draws, self.progress, hook_state)

    def save(self) -> None:
        """Write a checkpoint of the current step."""
        checkpoint = self.checkpoint()
        parent = self.stage.parent.name if self.stage.parent else None
        backbone = self.network.backbone.named_parameters("backbone")
        frozen = [name for name, parameter in backbone if not parameter.requires_grad]
        checkpoints = self.session.checkpoints
        self.group.on_main(lambda: checkpoints.save(self.stage.name, self._describe(checkpoint), parent, frozen))
        self._saved_at = time.monotonic()
        self._report_position()

    def _train_step(self, step: Step, views: list[Tensor]) -> None:
        self._pending_losses.append(self.updater.update(step, views))
        self._pending_labels.append(self.updater.objective.trained_classes(step)[self.updater.local])
        self.progress.step += 1
        self._lr = step.lr
        if self.session.forecast.step_ended(self.stage.name, self.progress.step / self.plan.total_steps):
            self._report_position()

    def _report_position(self) -> None:
        self.session.report_position(self.stage.name, self.progress.step, self.plan.total_steps)

    def _stop_or_save(self, votes: StepVotes) -> None:
        """Stop or save if any rank wants to. They must vote, because each has its own signals and its own clock."""
        is_overdue = time.monotonic() - self._saved_at > 60 * self.config.checkpoint_minutes
        should_stop, should_save = votes.exchange(self.session.stop.pending(self.group.is_main), is_overdue)
        if should_stop:
            raise Stopped
        if should_save or (self.config.checkpoint_steps and self.progress.step % self.config.checkpoint_steps == 0):
            self.save()

    def _end_epoch(self) -> None:
        """Validate if that is due, record the epoch, and reset the running sums."""
        self._reduce_metrics()
        stage, progress, steps = self.stage, self.progress, self.plan.steps_per_epoch
        epoch = len(progress.epochs) + 1
        record: Settings = {"loss": progress.loss_sum / steps, "lr": self.plan.lr(epoch - 1, steps // 2)}
        record |= terms.means(progress.terms)
        record["images_per_s"] = steps * self.config.batch_size / progress.seconds
        should_validate = epoch == stage.epochs or (stage.epochs_before + epoch) % self.config.val_every == 0
        if should_validate and self._validate:
            with self.averaged_weights():
                scores = self._validate(self.network)
            record |= {f"val_{name}": value for name, value in scores.items()}
        if self._callback:
            last_step = next(self.plan.epoch(epoch - 1, steps - 1))
            added = self._callback.after_epoch(last_step, record)
            record |= self.group.on_main(lambda: added)  # All ranks record rank 0's values.

        self._reduce_metrics()  # Called again, to add the validation time to the epoch's time.
        progress.epochs.append(record | {"seconds": progress.seconds, "cpu_seconds": progress.cpu_seconds})
        progress.loss_sum = progress.seconds = progress.cpu_seconds = 0.0
        progress.terms = {}
        self.session.log.epoch_ended(stage.name, progress.epochs, stage.epochs)
        drawn, self.draws = self.draws.in_epoch, self.draws.for_next_epoch()
        if self._shared:
            self._shared.offer(stage, progress.epochs, drawn, self.checkpoint)

    def _are_metrics_due(self) -> bool:
        if len(self._pending_losses) == STEPS_BETWEEN_LOSS_CHECKS:
            return True
        # On one CPU process, reading a loss needs no GPU sync, and 50 steps may take minutes, so go by the clock.
        return self.group.size == 1 and self.group.device.type == "cpu" and self._meter.is_due()

    def _reduce_metrics(self) -> None:
        """Sum the pending losses and class counts over the ranks, and add them and the elapsed time to the progress."""
        progress = self.progress
        if self._pending_losses:
            losses = self.group.sum(torch.stack(self._pending_losses).double().cpu().numpy())
            progress.trend.add(losses.tolist(), progress.step - len(losses))
            if not np.isfinite(losses).all():
                first_pending_step = progress.step - len(losses) + 1
                raise self._divergence_error(first_pending_step + int(np.isfinite(losses).argmin()))
            progress.loss_sum = sum(losses.tolist(), progress.loss_sum)
            if reading := self._meter.reading(losses.tolist(), self._lr):
                self.session.log.steps_ended(self.stage.name, progress.step, reading)
            progress.terms = terms.added(progress.terms, *self.group.gather(self.updater.objective.logged.take()))
            drawn = np.bincount(np.concatenate(self._pending_labels), minlength=len(self.session.data.counts))
            self.draws = self.draws.plus(self.group.sum(drawn))
            self._pending_losses, self._pending_labels = [], []
        progress.seconds += time.monotonic() - self._reduced_at
        if progress.cpu_seconds is not None:
            progress.cpu_seconds += time.process_time() - self._cpu_reduced_at
        self._reduced_at, self._cpu_reduced_at = time.monotonic(), time.process_time()

    def _load_state(self, checkpoint: Checkpoint, skip: Sequence[str] = ()) -> None:
        """Restore the optimiser, the loss scaler and the hooks. The components named in `skip` start afresh."""
        replica, optimizer_state = self.updater.replica, checkpoint.optimizer
        if LOSS in skip:
            optimizer_state = {key: value for key, value in optimizer_state.items() if f"/{LOSS}." not in key}
        replica.load_optimizer_state(optimizer_state)
        if checkpoint.progress.scaler:
            replica.scaler.load_state_dict(checkpoint.progress.scaler)
        for name, hook in self.updater.hooks.items():
            if name not in skip:
                hook.load_state(without_prefix(checkpoint.hooks, name))

    def _divergence_error(self, step: int) -> Diverged:
        """Rename the checkpoints saved after the divergence began, and return the error to raise."""
        name, checkpoints = self.stage.name, self.session.checkpoints
        sound = self.group.on_main(lambda: checkpoints.set_aside_unsound(name, self.progress.trend))
        kept = f"The last checkpoint from before the loss rose is {sound}." if sound else "No checkpoint is sound."
        what = f"The loss or the weights stopped being finite in stage '{name}' at step {step}."
        return Diverged(f"{what} {kept} A lower lr usually helps.", sound)


def _changed_components(stage: Stage, parent: Stage) -> list[str]:
    """Return the names of the components (loss, callback) whose settings differ between `stage` and `parent`."""

    def settings(of: Stage, key: str) -> Settings | None:
        return of.components[key].model_dump() if key in of.components else None

    return [key for key in (LOSS, CALLBACK) if settings(stage, key) != settings(parent, key)]
