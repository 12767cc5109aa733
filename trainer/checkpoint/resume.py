"""Reading what a run's folder holds, and deciding from that what is left to do."""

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

# Refitting keeps the model from before it under this name, because other runs may use that as a teacher or `start`.
BEFORE_REFIT = "before-refit.safetensors"
# The "first" model is trained on train. A "refitted" model is retrained on train + val.
Kind = Literal["first", "refitted"]


class Phase(Enum):
    TRAIN = auto()  # Train each stage from its latest checkpoint.
    SCORE_STAGES = auto()  # Score the finished stages again from their checkpoints.
    SAVE_MODEL = auto()  # Save the model (before any refit) from the last stage's checkpoint.
    REFIT = auto()
    SCORE = auto()  # Score the model and write the results.


@dataclass(frozen=True)
class RunState:
    model: Kind | None  # This is None if the model file is missing or damaged.
    results: Kind | Literal["damaged"] | None  # Which model `results.json` describes, or None if there is no such file.
    # Whether the results are complete, and match the current images, head/medium/tail limits and taxonomy.
    is_current: bool
    has_before_refit: bool
    stage_ends: tuple[bool, ...]  # For each stage, this says whether its final checkpoint exists.


def next_steps(state: RunState, refit: bool) -> list[Phase]:
    """Return the phases that are left. A finished model is never retrained, even if its checkpoints are gone."""
    has_final_model = state.model == state.results == ("refitted" if refit else "first")
    if has_final_model and state.is_current:
        return []
    has_first_model = state.model == "first" or (refit and state.has_before_refit)
    if state.results is None or not (has_first_model or state.stage_ends[-1]):
        if refit:
            return [Phase.TRAIN, Phase.SAVE_MODEL, Phase.REFIT, Phase.SCORE]
        return [Phase.TRAIN, Phase.SAVE_MODEL, Phase.SCORE]
    is_needed = {
        Phase.SCORE_STAGES: all(state.stage_ends),
        Phase.SAVE_MODEL: not has_first_model,
        Phase.REFIT: refit and not has_final_model,
        Phase.SCORE: True,
    }
    return [step for step in is_needed if is_needed[step]]


def read_state(folder: Path, manifest: Manifest, split: str, config: Reporting, stage_ends: Sequence[Path]) -> RunState:
    """Read the state of a run's folder. Its results count as current if they were scored on `split` with `config`."""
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
    """Return whether the model file is the first or the refitted model, or None if it is missing or damaged.

    This is decided from the model's own image counts, because after a kill `results.json` may describe the previous
    model.
    """
    if not is_whole(model):
        return None
    splits, trained_on = manifest.splits, sum(read_metadata(model).train_counts)
    return "refitted" if "val" in splits and trained_on == splits["train"].images + splits["val"].images else "first"
