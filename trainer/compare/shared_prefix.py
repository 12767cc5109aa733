"""When several runs begin with the same epochs, those epochs are trained only once.

Each epoch gets a key: a hash of everything that determines the weights and the optimiser's state at its end. Two runs
share an epoch if it has the same key in both.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from longtail.common.files import digest, read_json, write_json
from longtail.trainer.checkpoint.manager import Checkpoint, Draws, Progress
from longtail.trainer.config.recipe.identity import run_dump, stage_dump
from longtail.trainer.config.recipe.resolve import Recipe
from longtail.trainer.config.recipe.stages import Stage, TrainingStage
from longtail.trainer.config.settings.base import Settings
from longtail.trainer.config.settings.user_code import is_user_code
from longtail.trainer.distributed.group import ProcessGroup
from longtail.trainer.model.files import DamagedFile
from longtail.trainer.plan.lr_schedule import lr_factor

Keys = dict[str, list[str]]  # For each stage name, this lists one key per epoch, or a single key for an action.
# These run-level (INHERITED) and stage-level (TIMING) settings are not hashed directly. Their effect is already in each
# epoch's key, through the stage's resolved settings and the epoch's learning rates.
INHERITED = {"epochs", "lr", "schedule", "optimizer", "augment"}
TIMING = {"name", "epochs", "epochs_before", "lr", "schedule", "clock_start", "clock_length"}
# These settings are hashed only once, before the stage's first epoch.
BEGINNING = {"parent", "continues", "head", "new_head"}


def epoch_keys(recipe: Recipe, fingerprint: str) -> Keys:
    keys: Keys = {}
    run = {key: value for key, value in run_dump(recipe.config, recipe.checksums).items() if key not in INHERITED}
    for stage in recipe.stages:
        dump = stage_dump(stage, recipe.checksums)
        dump |= {field: keys[other.name][-1] for field, other in vars(stage).items() if isinstance(other, Stage)}
        if dump.get("distill"):
            dump["distill"]["teacher"] = dump["teacher"]
        throughout = [
            {field: value for field, value in dump.items() if field not in TIMING | BEGINNING},
            recipe.imports,
        ]
        key = dump["parent"] or digest([fingerprint, run])
        if not dump.get("continues"):
            key = digest([key, dump["head"], stage.new_head])
        if not isinstance(stage, TrainingStage):
            keys[stage.name] = [digest([key, throughout])]
            continue
        follows_progress = any(one.follows_progress or is_user_code(one.name) for one in stage.components.values())
        keys[stage.name] = []
        for clock in range(stage.clock_start, stage.clock_start + stage.epochs):
            lrs = [stage.lr * lr_factor(stage.schedule, clock, part, stage.clock_length) for part in (0.25, 0.75)]
            if stage.schedule.min_warmup_steps:
                lrs += [stage.schedule.min_warmup_steps, stage.schedule.warmup, stage.schedule.warmup_from]
            probabilities = stage.sampler.probabilities(recipe.counts, (clock + 1) / stage.clock_length)
            key = digest([key, throughout, lrs, probabilities.tobytes().hex(), follows_progress and stage.clock_length])
            keys[stage.name].append(key)
    return keys


class SharedFolder:
    """One run's access to the folder in which a comparison's runs exchange the epochs that they share.

    The folder holds the metrics of each shared epoch, and a checkpoint for each epoch after which two runs diverge.
    """

    def __init__(self, folder: Path, own: Keys, others: Sequence[Keys], group: ProcessGroup) -> None:
        self.folder, self.keys, self._group = folder, own, group
        own_keys = {key for keys in own.values() for key in keys}
        self._common: set[str] = set()
        self._branch_points: set[str] = set()
        for other in others:
            for theirs in other.values():
                common = [key for key in theirs if key in own_keys]
                self._common.update(common)
                self._branch_points.update(common[-1:])

    def offer(self, stage: Stage, records: list[Settings], draws: np.ndarray, save: Callable[[], Checkpoint]) -> None:
        key = self.keys[stage.name][len(records) - 1]
        if key not in self._common:
            return
        state = save() if key in self._branch_points else None

        def write() -> None:
            self.folder.mkdir(exist_ok=True)
            write_json(self.folder / f"{key}.json", {"record": records[-1], "draws": draws.tolist()})
            if state:
                state.save(self.folder / f"{key}.safetensors")

        self._group.on_main(write)

    def furthest(self, stage: Stage, steps_per_epoch: int) -> Checkpoint | None:
        keys = self.keys[stage.name]
        for epochs in range(len(keys), 0, -1):
            weights = self.folder / f"{keys[epochs - 1]}.safetensors"
            files = [self.folder / f"{key}.json" for key in keys[:epochs]]
            if weights.exists() and all(file.exists() for file in files):
                try:
                    checkpoint = Checkpoint.load(weights)
                except DamagedFile:
                    continue
                draws, records = Draws.none(len(checkpoint.draws.in_stage)), []
                for epoch in map(read_json, files):
                    draws = draws.plus(np.array(epoch["draws"])).for_next_epoch()
                    records.append(epoch["record"])
                progress = Progress(epochs * steps_per_epoch, records, scaler=checkpoint.progress.scaler)
                progress.speedups = checkpoint.progress.speedups
                return replace(checkpoint, draws=draws, progress=progress)
        return None
