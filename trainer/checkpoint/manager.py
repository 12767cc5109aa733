"""Saving and loading checkpoints. A run keeps each stage's final checkpoint, and the two latest mid-stage ones."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from longtail.common.files import UNFINISHED_SUFFIX
from longtail.trainer.checkpoint.soundness import LossTrend
from longtail.trainer.config.settings.base import Settings
from longtail.trainer.model.checkpoint_layout import (
    AVERAGE,
    CHECKPOINTS,
    HOOKS,
    OPTIMIZER,
    WEIGHTS,
    checkpoint_files,
    with_prefix,
    without_prefix,
)
from longtail.trainer.model.checksums import tensors_checksum
from longtail.trainer.model.files import (
    EXTRAS,
    DamagedFile,
    Tensors,
    checkpoint_weights,
    read_description,
    read_tensors,
    restore_network,
    with_extras,
    write_tensors,
)
from longtail.trainer.model.metadata import ModelMetadata
from longtail.trainer.model.migrations import CLASS_DRAWS, migrated_draws
from longtail.trainer.model.network import Architecture, Network

MID_STAGE_CHECKPOINTS_KEPT = 2


@dataclass
class Progress:
    """How far a stage has come.

    Attributes:
        step: The number of steps taken.
        epochs: A record of each finished epoch.
        loss_sum: The sum of the current epoch's losses.
        terms: The current epoch's sum and image count for each logged loss term.
        seconds: The current epoch's wall time so far.
        cpu_seconds: Rank 0's CPU time in the current epoch, or None if an older release did not record it.
        scaler: The state of the fp16 loss scaler.
        scores: The network's scores at the end of the stage, or None while the stage is unfinished.
        scored_on: A hash of the images and the head/medium/tail limits that `scores` were measured with.
        trend: The moving average of the loss, which is used to detect divergence.
        speedups: Whether `compile` and the other speed-ups are `on`, and the `reason`, by name.
    """

    step: int = 0
    epochs: list[Settings] = field(default_factory=list)
    loss_sum: float = 0.0
    terms: dict[str, list[float]] = field(default_factory=dict)
    seconds: float = 0.0
    cpu_seconds: float | None = 0.0
    scaler: Settings = field(default_factory=dict)
    scores: Settings | None = None
    scored_on: str = ""
    trend: LossTrend = field(default_factory=LossTrend)
    speedups: Settings = field(default_factory=dict)

    @classmethod
    def from_stored(cls, stored: Settings) -> "Progress":
        return replace(cls(**stored), trend=LossTrend(**stored["trend"]))


def read_progress(checkpoint: Path) -> Progress:
    """Read a checkpoint's progress without its tensors."""
    return Progress.from_stored(read_description(checkpoint)["progress"])


class Draws(NamedTuple):
    """The number of images of each class that were trained on, in the whole stage and in the current epoch."""

    in_stage: np.ndarray
    in_epoch: np.ndarray

    @classmethod
    def none(cls, classes: int) -> "Draws":
        return cls(*np.zeros((2, classes), np.int64))

    def plus(self, drawn: np.ndarray) -> "Draws":
        return Draws(self.in_stage + drawn, self.in_epoch + drawn)

    def for_next_epoch(self) -> "Draws":
        return Draws(self.in_stage, np.zeros_like(self.in_epoch))


@dataclass
class Checkpoint:
    """Everything that a stage needs to resume. It holds no RNG state, because seeds are computed from the step.

    Attributes:
        hooks: The state of each training hook, such as the weight average, prefixed with the hook's name.
        metadata, extras: Class names and other model information, so that the checkpoint can be used as a model.
    """

    architecture: Architecture
    weights: Tensors
    optimizer: Tensors
    draws: Draws
    progress: Progress
    hooks: Tensors = field(default_factory=dict)
    metadata: ModelMetadata | None = None
    extras: Tensors = field(default_factory=dict)

    def network(self, averaged: bool = True) -> Network:
        """Rebuild the network. With `averaged` it gets the moving-average weights, if the stage kept an average."""
        average = without_prefix(self.hooks, AVERAGE) if averaged else {}
        return restore_network(self.architecture, self.weights | average)

    def save(self, path: Path, base: Path | None = None, frozen: Sequence[str] = ()) -> None:
        """Write the file atomically. If `base`, an earlier checkpoint, is given, omit the `frozen` weights it holds."""
        description = {
            "architecture": self.architecture.model_dump(mode="json"),
            "progress": asdict(self.progress),
            "metadata": self.metadata.model_dump(mode="json") if self.metadata else None,
        }
        weights = dict(self.weights)
        if base and frozen:
            checksum = tensors_checksum({name: weights.pop(name) for name in frozen})
            description["frozen"] = {"file": base.name, "names": list(frozen), "checksum": checksum}
        tensors = (
            with_prefix(WEIGHTS, weights) | with_prefix(OPTIMIZER, self.optimizer) | with_prefix(HOOKS, self.hooks)
        )
        tensors[CLASS_DRAWS] = torch.from_numpy(np.stack(self.draws))
        write_tensors(path, with_extras(tensors, self.extras), description)

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        """Read and verify a file. This raises `DamagedFile` if it, or the file with its frozen weights, is damaged."""
        tensors, description = read_tensors(path)
        architecture, progress = (
            Architecture(**description["architecture"]),
            Progress.from_stored(description["progress"]),
        )
        weights = checkpoint_weights(path, tensors, description, averaged=False)
        optimizer, hooks, extras = (without_prefix(tensors, prefix) for prefix in (OPTIMIZER, HOOKS, EXTRAS))
        metadata = ModelMetadata.model_validate(description["metadata"]) if description["metadata"] else None
        draws = Draws(*migrated_draws(tensors, len(progress.epochs)).numpy())
        return cls(architecture, weights, optimizer, draws, progress, hooks, metadata, extras)


class CheckpointManager:
    """Names, saves, finds and deletes the files in a run's `checkpoints` folder. Only rank 0 may change them."""

    def __init__(self, run: Path, stage_names: list[str]) -> None:
        self.folder = run / CHECKPOINTS
        self._prefixes = {name: f"{number:02d}-{name}" for number, name in enumerate(stage_names, start=1)}

    def stage_end_path(self, stage: str) -> Path:
        return self.folder / f"{self._prefixes[stage]}.end.safetensors"

    def stage_end_paths(self) -> list[Path]:
        return list(map(self.stage_end_path, self._prefixes))

    def load_stage_end(self, stage: str) -> Checkpoint:
        """Load the checkpoint from the end of a stage."""
        return Checkpoint.load(self.stage_end_path(stage))

    def save(self, stage: str, checkpoint: Checkpoint, parent: str | None = None, frozen: Sequence[str] = ()) -> None:
        """Save a checkpoint, and only then delete older ones.

        A checkpoint that has scores is the stage's final one, and is never deleted. A mid-stage checkpoint omits the
        `frozen` weights, which the `parent` stage's final checkpoint holds. If the loss is rising, the last checkpoint
        from before the rise is kept too.
        """
        self.folder.mkdir(exist_ok=True)
        if checkpoint.progress.scores is not None:
            checkpoint.save(self.stage_end_path(stage))
            return
        path = self._mid_stage_path(stage, checkpoint.progress.step)
        checkpoint.save(path, self.stage_end_path(parent) if parent else None, frozen)
        up_to_now = [other for other in self._mid_stage_paths() if other <= path]
        sound = self._sound_paths(stage, checkpoint.progress.trend)[-1:]
        for old in up_to_now[:-MID_STAGE_CHECKPOINTS_KEPT]:
            if old not in sound:
                old.unlink()
        self._remove_temporary_files()

    def find_latest(self, stage: str, say: Callable[[str], None]) -> Path | None:
        """Return the path of a stage's latest undamaged checkpoint. Damaged ones are reported and renamed."""
        for path in sorted(self.folder.glob(f"{self._prefixes[stage]}.*.safetensors"), reverse=True):
            try:
                Checkpoint.load(path)
                return path
            except DamagedFile:
                say(f"The checkpoint {path} is damaged, so the run falls back to the one before.")
                path.rename(path.with_suffix(".damaged"))
        return None

    def set_aside_unsound(self, stage: str, trend: LossTrend) -> Path | None:
        """Rename the checkpoints saved after the loss began to diverge, and return the latest remaining checkpoint.

        `trend` belongs to the stage that has just diverged, but the divergence may have begun in an earlier stage.
        """
        sound = self._sound_paths(stage, trend)
        for path in checkpoint_files(self.folder.parent):
            is_earlier_stage = not path.name.startswith(f"{self._prefixes[stage]}.")
            if path in sound or (is_earlier_stage and not read_progress(path).trend.is_in_trouble):
                return path
            path.rename(path.with_suffix(".diverged"))
        return None

    def remove_mid_stage_checkpoints(self) -> None:
        for path in self._mid_stage_paths():
            path.unlink()
        self._remove_temporary_files()

    def _remove_temporary_files(self) -> None:
        """Delete the temporary files that a kill during a save left behind, both ours and those of safetensors."""
        ours, theirs = f".*{UNFINISHED_SUFFIX}", ".tmp??????"
        for path in (*self.folder.glob(ours), *self.folder.glob(theirs), *self.folder.parent.glob(theirs)):
            path.unlink()

    def _sound_paths(self, stage: str, trend: LossTrend) -> list[Path]:
        """Return the mid-stage checkpoints saved before the loss began to diverge, the earliest first."""
        own = sorted(self.folder.glob(f"{self._prefixes[stage]}.[0-9]*.safetensors"))
        if trend.sound_step is None:  # Earlier releases did not track the loss in checkpoints.
            return own
        return [path for path in own if path <= self._mid_stage_path(stage, trend.sound_step)]

    def _mid_stage_path(self, stage: str, step: int) -> Path:
        return self.folder / f"{self._prefixes[stage]}.{step:09d}.safetensors"

    def _mid_stage_paths(self) -> list[Path]:
        return sorted(self.folder.glob("*.[0-9]*.safetensors"))
