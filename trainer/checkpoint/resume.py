"""What a run's folder holds, and so what is left to do."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Literal

from longtail.common.files import file_sha256
from longtail.data_prep.dataset.manifest import Manifest
from longtail.trainer.checkpoint.results_file import PREDICTIONS, RESULTS, results_if_whole
from longtail.trainer.config.settings.schema import Reporting
from longtail.trainer.model.files import MODEL, is_whole, read_metadata

BEFORE_REFIT = "before-refit.safetensors"  # other runs may have that model as their teacher or start
Kind = Literal["first", "refitted"]  # a model of train alone, or of train and val


class Phase(Enum):
    TRAIN = auto()  # every stage, from wherever its checkpoints have it
    SCORE_STAGES = auto()  # again, from their checkpoints
    SAVE_MODEL = auto()  # the first model, from the last stage's checkpoint
    REFIT = auto()
    SCORE = auto()  # and write the results


@dataclass(frozen=True)
class RunState:
    model: Kind | None  # None if it is missing or damaged
    results: Kind | Literal["damaged"] | None  # which model they describe
    is_current: bool  # whether they are complete, and for today's images, groups and taxonomy
    has_before_refit: bool
    stage_ends: tuple[bool, ...]  # whether each stage's last checkpoint exists


def next_steps(state: RunState, refit: bool) -> list[Phase]:
    """A finished model is never trained again, since its checkpoints may be gone."""
    is_shipped = state.model == state.results == ("refitted" if refit else "first")
    if is_shipped and state.is_current:
        return []
    has_first_model = state.model == "first" or (refit and state.has_before_refit)
    if state.results is None or not (has_first_model or state.stage_ends[-1]):
        return (
            [Phase.TRAIN, Phase.SAVE_MODEL, Phase.REFIT, Phase.SCORE]
            if refit
            else [Phase.TRAIN, Phase.SAVE_MODEL, Phase.SCORE]
        )
    is_needed = {
        Phase.SCORE_STAGES: all(state.stage_ends),
        Phase.SAVE_MODEL: not has_first_model,
        Phase.REFIT: refit and not is_shipped,
        Phase.SCORE: True,
    }
    return [step for step in is_needed if is_needed[step]]


def read_state(folder: Path, manifest: Manifest, split: str, config: Reporting, stage_ends: Sequence[Path]) -> RunState:
    """`split` and `config` are what the run is to be scored by."""
    results, is_current = results_if_whole(folder), False
    described: Kind | Literal["damaged"] | None = "damaged" if (folder / RESULTS).exists() else None
    if results:
        described = "refitted" if results["refit"] else "first"
        stored = results["fingerprint"], results["dataset"], results["split"], results["groups"]
        wanted = manifest.fingerprint, manifest.dataset, split, config.groups.model_dump()
        has_taxonomy = results["taxonomy_checksum"] == taxonomy_checksum(config)
        is_current = stored == wanted and has_taxonomy and (folder / PREDICTIONS).exists()
    ends = tuple(file.exists() for file in stage_ends)
    return RunState(_kind(folder / MODEL, manifest), described, is_current, is_whole(folder / BEFORE_REFIT), ends)


def taxonomy_checksum(config: Reporting) -> str | None:
    return file_sha256(Path(config.taxonomy)) if config.taxonomy else None


def _kind(model: Path, manifest: Manifest) -> Kind | None:
    """Told by the model itself: after a kill, the results may still be those of the one before it."""
    if not is_whole(model):
        return None
    splits, trained_on = manifest.splits, sum(read_metadata(model).train_counts)
    return "refitted" if "val" in splits and trained_on == splits["train"].images + splits["val"].images else "first"
