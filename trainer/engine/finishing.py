"""What a finished run leaves in its folder. `results.json` comes last, and marks it as finished."""

import numpy as np

from longtail.common.files import write_json
from longtail.trainer.engine.scoring import scored_split
from longtail.trainer.engine.session import Session
from longtail.trainer.evaluation.scores import Predictions, accuracies, evaluation
from longtail.trainer.model.network import Network
from longtail.trainer.report.examples import write_examples
from longtail.trainer.report.pages import write_report
from longtail.trainer.run.results import RESULTS, VERSION, read_results
from longtail.trainer.settings.base import Settings


def write_results(session: Session, network: Network, predictions: Predictions) -> None:
    config, group, shard_set = session.config, session.group, session.data.shard_set
    manifest, split = shard_set.manifest, scored_split(config, shard_set)
    stages, seconds = _stage_summaries(session, predictions)
    batch_norm_batch = group.micro_batch(config) * (group.size if group.syncs_bn(config) else 1)
    results = {
        "version": VERSION,
        **config.model_dump(include={"recipe", "preset", "model", "seed", "batch_size"}),
        "split": split,
        "world_size": group.size,
        "backend": group.backend,
        "device": group.device.type,
        "precision": group.precision(config),
        "batch_norm_batch": batch_norm_batch if network.backbone.has_batch_norm else None,
        "fingerprint": manifest.fingerprint,
        "dataset": manifest.dataset,
        "differences": manifest.differences,
        "total_epochs": sum(stage.epochs for stage in session.recipe.stages),
        "parameters": sum(parameter.numel() for parameter in network.parameters()),
        "seconds": seconds,
        **evaluation(predictions, config.groups),
        "stages": stages,
    }
    write_examples(session.folder, predictions, results, shard_set.split(split))
    write_report(session.folder, results)
    write_json(session.folder / RESULTS, results, indent=1)
    session.log.finished(results)
    session.checkpoints.keep_stage_ends_only()


def _stage_summaries(session: Session, predictions: Predictions) -> tuple[list[Settings], float]:
    """Each stage's record, and the seconds that all took."""
    stages, seconds = [], 0.0
    if not all(session.checkpoints.end_of(stage.name).exists() for stage in session.recipe.stages):
        earlier = read_results(session.folder)  # without their checkpoints, only the last stage has a score
        stages = [
            {key: stage[key] for key in ("name", "epochs", "steps", "class_draws")} for stage in earlier["stages"]
        ]
        last = stages.pop() | accuracies(predictions, session.config.groups)
        return [*(stage | {"top1": None} for stage in stages), last], earlier["seconds"]
    for stage in session.recipe.stages:
        checkpoint = session.checkpoints.read_end(stage.name)
        progress = checkpoint.progress
        draws = np.zeros(len(session.data.shard_set.classes), np.int64)
        draws[session.data.class_ids] = checkpoint.draws.sum(0)
        seconds += progress.seconds + sum(epoch["seconds"] for epoch in progress.epochs)
        summary = {"name": stage.name, "epochs": stage.epochs, "steps": progress.step, "top1": None}
        stages.append(summary | (progress.scores or {}) | {"class_draws": draws.tolist()})
    return stages, seconds
