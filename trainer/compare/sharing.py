"""Epochs that several runs have in common, trained once.

Each epoch has a key: a digest of everything that the weights and the optimiser after it depend on.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from longtail.common.files import digest, read_json, write_json
from longtail.trainer.distributed.group import ProcessGroup
from longtail.trainer.model.files import DamagedFile
from longtail.trainer.plan.schedules import lr_factor
from longtail.trainer.recipe.resolve import Recipe
from longtail.trainer.recipe.stages import Stage
from longtail.trainer.run.checkpoints import Checkpoint, Progress
from longtail.trainer.settings.base import Settings
from longtail.trainer.settings.parts import plugin_file
from longtail.trainer.settings.schema import Execution

Keys = dict[str, list[str]]  # by stage: one for each epoch, or one for an action
# Names, and what reaches an epoch's key through its stage. Every other setting keeps runs apart.
NOT_RUN_KEYS = {
    "recipe",
    "preset",
    "stages",
    "epochs",
    "lr",
    "schedule",
    "optimizer",
    "augment",
    *Execution.model_fields,
}


def epoch_keys(recipe: Recipe, fingerprint: str) -> Keys:
    keys: Keys = {}

    def end_of(other: Stage | Path | None) -> str:
        return keys[other.name][-1] if isinstance(other, Stage) else str(other)

    run = [fingerprint, recipe.config.model_dump(mode="json", exclude=NOT_RUN_KEYS), recipe.outside_files([])]
    for stage in recipe.stages:
        key = end_of(stage.parent) if stage.parent else digest([run, stage.stream])
        if stage.new_head:
            key = digest([key, repr(stage.head), stage.loss.initial_bias(len(recipe.counts))])
        files = recipe.outside_files([stage])
        if stage.action:
            keys[stage.name] = [digest([key, repr(stage.action), files])]
            continue
        if not stage.continues:
            key = digest([key, "fresh optimiser"])
        distill = stage.distill and stage.distill.model_copy(update={"teacher": end_of(stage.teacher)})
        parts = (stage.task, stage.sampler, stage.mixing, stage.loss, distill, stage.optimizer, stage.augment)
        same_throughout = [
            *map(repr, parts),
            stage.freeze,
            stage.update_bn,
            stage.cache_features,
            end_of(stage.generated),
        ]
        if plugin_file(stage.sampler.name):  # its order may follow the progress even where its probabilities do not
            same_throughout.append(stage.clock_length)
        keys[stage.name] = []
        for clock in range(stage.clock_start, stage.clock_start + stage.epochs):
            rates = [stage.lr * lr_factor(stage.schedule, clock, part, stage.clock_length) for part in (0.25, 0.75)]
            probabilities = stage.sampler.probabilities(recipe.counts, (clock + 1) / stage.clock_length)
            key = digest([key, same_throughout, files, rates, probabilities.tobytes().hex()])
            keys[stage.name].append(key)
    return keys


class SharedEpochs:
    """One run's view of a folder that holds each common epoch's record, and a checkpoint wherever runs part."""

    def __init__(self, folder: Path, own: Keys, others: Sequence[Keys]) -> None:
        self.folder, self.keys = folder, own
        own_keys = {key for keys in own.values() for key in keys}
        self._common: set[str] = set()
        self._partings: set[str] = set()
        for other in others:
            for theirs in other.values():
                common = [key for key in theirs if key in own_keys]
                self._common.update(common)
                self._partings.update(common[-1:])

    def offer(
        self,
        stage: Stage,
        records: list[Settings],
        draws: np.ndarray,
        checkpoint: Callable[[], Checkpoint],
        group: ProcessGroup,
    ) -> None:
        """Keep what other runs need of the epoch that has just ended."""
        epoch = len(records) - 1
        key = self.keys[stage.name][epoch]
        if key not in self._common:
            return
        state = checkpoint() if key in self._partings else None

        def write() -> None:
            self.folder.mkdir(exist_ok=True)
            write_json(self.folder / f"{key}.json", {"record": records[-1], "draws": draws[epoch].tolist()})
            if state:
                state.write(self.folder / f"{key}.safetensors")

        group.on_main(write)

    def furthest(self, stage: Stage, steps_per_epoch: int) -> Checkpoint | None:
        """The stage as far as any other run has trained it."""
        keys = self.keys[stage.name]
        for epochs in range(len(keys), 0, -1):
            weights = self.folder / f"{keys[epochs - 1]}.safetensors"
            files = [self.folder / f"{key}.json" for key in keys[:epochs]]
            if weights.exists() and all(file.exists() for file in files):
                try:
                    checkpoint = Checkpoint.read(weights)
                except DamagedFile:
                    continue
                stored = [read_json(file) for file in files]
                draws = np.zeros((stage.epochs, checkpoint.draws.shape[1]), np.int32)
                draws[:epochs] = [epoch["draws"] for epoch in stored]
                records = [epoch["record"] for epoch in stored]
                progress = Progress(epochs * steps_per_epoch, records, scaler=checkpoint.progress.scaler)
                return replace(checkpoint, draws=draws, progress=progress)
        return None
