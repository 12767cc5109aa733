"""Writing a run's results. `results.json` is written last, and marks the run as finished."""

from pathlib import Path
from typing import cast

import numpy as np

from longtail.common.files import write_json
from longtail.data_prep.dataset.shard_set import Split
from longtail.trainer.checkpoint.manager import CheckpointManager
from longtail.trainer.checkpoint.migrations import VERSION
from longtail.trainer.checkpoint.results_file import RESULTS, results_if_whole
from longtail.trainer.checkpoint.resume import taxonomy_checksum
from longtail.trainer.checkpoint.stored_holdout import RedrawnSet, redrawn_with
from longtail.trainer.config.recipe.resolve import Recipe
from longtail.trainer.config.recipe.stages import Stage
from longtail.trainer.config.settings.base import Settings
from longtail.trainer.distributed.group import ProcessGroup
from longtail.trainer.engine.run_data import RunData, scored_split
from longtail.trainer.evaluation.predictions import Predictions
from longtail.trainer.evaluation.results import Evaluation, Hardware, History, Refit, Results, StageSummary, ValScore
from longtail.trainer.evaluation.scores import accuracies, evaluation
from longtail.trainer.evaluation.selection import splits_fingerprint
from longtail.trainer.model.network import Network
from longtail.trainer.report.examples import write_examples
from longtail.trainer.report.pages import write_report
from longtail.trainer.report.predictions_file import write_predictions


def run_results(
    recipe: Recipe,
    data: RunData,
    group: ProcessGroup,
    folder: Path,
    network: Network,
    predictions: Predictions,
    refit: Refit | None,
    correct_at_start: list[int | None] | None,
    was_trained: bool,
) -> Results:
    """Assemble `results.json`. If nothing was trained this time, the hardware fields keep their earlier values."""
    config, stages = recipe.config, recipe.stages
    checkpoints = CheckpointManager(folder, [stage.name for stage in stages])
    manifest, earlier = data.shard_set.manifest, results_if_whole(folder)
    batch_norm_batch = group.micro_batch(config) * (group.size if group.syncs_bn(config) else 1)
    hardware = Hardware(
        world_size=group.size,
        backend=group.backend,
        device=group.device.type,
        precision=group.precision(config),
        batch_norm_batch=batch_norm_batch if network.backbone.has_batch_norm else None,
    )
    if earlier and not was_trained:
        hardware.update({key: value for key, value in earlier.items() if key in hardware})  # type: ignore[typeddict-item]
    if all(map(Path.exists, checkpoints.stage_end_paths())):
        history = _history(stages, checkpoints, data, config.model)
    else:
        history = _earlier_history(earlier, data, accuracies(predictions, config.groups))
    return Results(
        version=VERSION,
        recipe=config.recipe,
        preset=config.preset,
        seed=config.seed,
        model=config.model,
        batch_size=config.batch_size,
        split=scored_split(config, data.shard_set),
        **hardware,
        fingerprint=manifest.fingerprint,
        dataset=manifest.dataset,
        differences=manifest.differences,
        automatic_holdout=manifest.automatic_holdout,
        holdout_redrawn_with=redrawn_with(data.shard_set),
        total_epochs=sum(stage.epochs for stage in stages),
        forward_passes=sum(stage.forward_passes(data.counts, config.batch_size) for stage in stages),
        parameters=sum(parameter.numel() for parameter in network.parameters()),
        **cast(Evaluation, evaluation(predictions, config.groups)),
        **history,
        refit=refit,
        taxonomy_checksum=taxonomy_checksum(config),
        correct_at_start=correct_at_start,
    )


def write_results(folder: Path, results: Results, predictions: Predictions, split: Split) -> None:
    sources = split.sources()
    write_predictions(folder, predictions, sources)
    write_examples(folder, predictions, results["confusions"], split, sources)
    write_report(folder, results)
    write_json(folder / RESULTS, results, indent=1)


def _history(stages: list[Stage], checkpoints: CheckpointManager, data: RunData, model: str) -> History:
    history = History(seconds=0.0, cpu_seconds=None, val=None, stages=[])
    cpu_seconds: list[float | None] = []
    if isinstance(data.shard_set, RedrawnSet) and (holdout := data.shard_set.holdout).drawn_with == model:
        history["seconds"], cpu_seconds = holdout.seconds, [holdout.cpu_seconds]
    for stage in stages:
        checkpoint = checkpoints.load_stage_end(stage.name)
        progress, draws = checkpoint.progress, checkpoint.draws.in_stage
        history["seconds"] += progress.seconds + sum(epoch["seconds"] for epoch in progress.epochs)
        cpu_seconds += [progress.cpu_seconds, *(epoch.get("cpu_seconds") for epoch in progress.epochs)]
        history["val"] = _val_score(progress.epochs[-1], data) if progress.epochs else None
        history["stages"].append(
            _stage_summary(stage.name, stage.epochs, progress.step, progress.scores or {}, draws, data)
        )
    if None not in cpu_seconds:
        history["cpu_seconds"] = sum(filter(None, cpu_seconds), 0.0)
    return history


def _earlier_history(earlier: Results | None, data: RunData, last_scores: Settings) -> History:
    """Rebuild the training history from the `earlier` results, for when the stages' checkpoints are gone.

    Only the last stage gets scores, since the other stages' networks no longer exist.
    """
    seconds, cpu_seconds = (earlier["seconds"], earlier["cpu_seconds"]) if earlier else (0.0, None)
    history = History(seconds=seconds, cpu_seconds=cpu_seconds, val=None, stages=[])
    for stage in (stages := earlier["stages"] if earlier else []):
        scores, draws = last_scores if stage is stages[-1] else {}, np.array(stage["class_draws"])[data.class_ids]
        history["stages"].append(_stage_summary(stage["name"], stage["epochs"], stage["steps"], scores, draws, data))
    return history


def _stage_summary(
    name: str, epochs: int, steps: int, scores: Settings, draws: np.ndarray, data: RunData
) -> StageSummary:
    """Summarise one stage. `draws` counts the sampled images per network output, and is converted to class ids."""
    by_class = np.zeros(len(data.shard_set.classes), np.int64)
    by_class[data.class_ids] = draws
    summary = StageSummary(name=name, epochs=epochs, steps=steps, top1=None, class_draws=by_class.tolist())
    return summary | scores  # type: ignore[return-value]


def _val_score(epoch: Settings, data: RunData) -> ValScore | None:
    """Return the epoch's val score, or None if it was not measured on the data set's current val images."""
    manifest = data.shard_set.manifest
    if "val" not in manifest.splits or epoch.get("val_split_fingerprint") != splits_fingerprint(manifest, ["val"]):
        return None
    interval = epoch["val_intervals"]["balanced_top1"]
    return ValScore(balanced_top1=epoch["val_balanced_top1"], images=epoch["val_images"], interval=interval)
