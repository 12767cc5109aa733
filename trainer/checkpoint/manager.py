"""A run's checkpoints: one at the end of each stage, and the newest two from within stages."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from longtail.common.files import UNFINISHED_SUFFIX
from longtail.trainer.config.settings.base import Settings
from longtail.trainer.model.checksums import tensors_checksum
from longtail.trainer.model.files import DamagedFile, Tensors, read_tensors, restore_network, write_tensors
from longtail.trainer.model.migrations import CLASS_DRAWS, migrated_draws
from longtail.trainer.model.network import Architecture, Network

KEPT_WITHIN_STAGES = 2
AVERAGE = "ema"


@dataclass
class Progress:
    """How far a stage has come."""

    step: int = 0
    epochs: list[Settings] = field(default_factory=list)  # a record of each finished epoch
    loss_sum: float = 0.0  # of the epoch under way
    terms: dict[str, list[float]] = field(default_factory=dict)  # likewise: each logged term's sum and images
    seconds: float = 0.0  # likewise
    cpu_seconds: float | None = 0.0  # likewise, of the main process; None if it was not recorded
    scaler: Settings = field(default_factory=dict)
    scores: Settings | None = None  # once the stage has ended
    scored_on: str = ""  # a digest of the images and groups behind `scores`


class Draws(NamedTuple):
    """How many images of each class a stage has trained on."""

    in_stage: np.ndarray
    in_epoch: np.ndarray  # in the one under way

    @classmethod
    def none(cls, classes: int) -> "Draws":
        return cls(*np.zeros((2, classes), np.int64))

    def plus(self, drawn: np.ndarray) -> "Draws":
        return Draws(self.in_stage + drawn, self.in_epoch + drawn)

    def for_next_epoch(self) -> "Draws":
        return Draws(self.in_stage, np.zeros_like(self.in_epoch))


@dataclass
class Checkpoint:
    architecture: Architecture
    weights: Tensors
    optimizer: Tensors
    draws: Draws
    progress: Progress
    hooks: Tensors = field(default_factory=dict)  # each hook's state, under its name

    def network(self, averaged: bool = True) -> Network:
        """With the moving average of the weights if the stage kept one, unless it is to go on training."""
        return restore_network(self.architecture, self._averaged() if averaged else self.weights)

    def _averaged(self) -> Tensors:
        return self.weights | without_prefix(self.hooks, AVERAGE)

    def write(self, path: Path, base: Path | None = None, frozen: Sequence[str] = ()) -> None:
        """The `frozen` weights are not written, since `base`, a checkpoint in the same folder, holds them."""
        description = {"architecture": self.architecture.model_dump(mode="json"), "progress": asdict(self.progress)}
        weights = dict(self.weights)
        if base and frozen:
            checksum = tensors_checksum({name: weights.pop(name) for name in frozen})
            description["frozen"] = {"file": base.name, "names": list(frozen), "checksum": checksum}
        tensors = (
            with_prefix("model", weights) | with_prefix("optimizer", self.optimizer) | with_prefix("hooks", self.hooks)
        )
        write_tensors(path, tensors | {CLASS_DRAWS: torch.from_numpy(np.stack(self.draws))}, description)

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        tensors, description = read_tensors(path)
        architecture, progress = Architecture(**description["architecture"]), Progress(**description["progress"])
        weights, optimizer, hooks = (without_prefix(tensors, prefix) for prefix in ("model", "optimizer", "hooks"))
        if frozen := description.get("frozen"):
            base = cls.read(path.with_name(frozen["file"]))._averaged()
            borrowed = {name: base[name] for name in frozen["names"] if name in base}
            if tensors_checksum(borrowed) != frozen["checksum"]:  # that stage has since been trained again
                raise DamagedFile(f"{path} was not made from the weights that {frozen['file']} now holds.")
            weights |= borrowed
        draws = Draws(*migrated_draws(tensors, len(progress.epochs)).numpy())
        return cls(architecture, weights, optimizer, draws, progress, hooks)


def with_prefix(prefix: str, tensors: Tensors) -> Tensors:
    return {f"{prefix}/{name}": value for name, value in tensors.items()}


def without_prefix(tensors: Tensors, prefix: str) -> Tensors:
    return {name.partition("/")[2]: value for name, value in tensors.items() if name.startswith(f"{prefix}/")}


class CheckpointManager:
    def __init__(self, run: Path, stage_names: list[str]) -> None:
        self.folder = run / "checkpoints"
        self._prefixes = {name: f"{number:02d}-{name}" for number, name in enumerate(stage_names, start=1)}

    def end_of(self, stage: str) -> Path:
        return self.folder / f"{self._prefixes[stage]}.end.safetensors"

    def ends(self) -> list[Path]:
        return list(map(self.end_of, self._prefixes))

    def read_end(self, stage: str) -> Checkpoint:
        return Checkpoint.read(self.end_of(stage))

    def save(self, stage: str, checkpoint: Checkpoint, parent: str | None = None, frozen: Sequence[str] = ()) -> None:
        """Within a stage, `frozen` weights are left to its `parent`'s end. Old files go once the new one is whole."""
        self.folder.mkdir(exist_ok=True)
        if checkpoint.progress.scores is not None:
            checkpoint.write(self.end_of(stage))
            return
        path = self.folder / f"{self._prefixes[stage]}.{checkpoint.progress.step:09d}.safetensors"
        checkpoint.write(path, self.end_of(parent) if parent else None, frozen)
        for old in [earlier for earlier in self._within_stages() if earlier <= path][:-KEPT_WITHIN_STAGES]:
            old.unlink()
        self._remove_unfinished()

    def latest_intact(self, stage: str, say: Callable[[str], None]) -> Path | None:
        """The furthest checkpoint of a stage that is whole."""
        for path in sorted(self.folder.glob(f"{self._prefixes[stage]}.*.safetensors"), reverse=True):
            try:
                Checkpoint.read(path)
                return path
            except DamagedFile:
                say(f"The checkpoint {path} is damaged, so the run falls back to the one before.")
                path.rename(path.with_suffix(".damaged"))
        return None

    def remove_mid_stage_checkpoints(self) -> None:
        for path in self._within_stages():
            path.unlink()
        self._remove_unfinished()

    def _remove_unfinished(self) -> None:
        """What a kill left half written, under our temporary names or those of safetensors."""
        ours, theirs = f".*{UNFINISHED_SUFFIX}", ".tmp??????"
        for path in (*self.folder.glob(ours), *self.folder.glob(theirs), *self.folder.parent.glob(theirs)):
            path.unlink()

    def _within_stages(self) -> list[Path]:
        return sorted(self.folder.glob("*.[0-9]*.safetensors"))
