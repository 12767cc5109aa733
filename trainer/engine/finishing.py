"""What a finished run leaves in its folder. `results.json` comes last, and marks it as finished."""

import numpy as np

from longtail.common.files import write_json
from longtail.trainer.engine.session import Session
from longtail.trainer.evaluation.scores import Predictions, evaluation
from longtail.trainer.model.files import MODEL, save_model
from longtail.trainer.report.examples import write_examples
from longtail.trainer.report.pages import write_report
from longtail.trainer.run.results import RESULTS, VERSION


def write_results(session: Session, predictions: Predictions) -> None:
    config, group, manifest = session.config, session.group, session.shard_set.manifest
    stages, seconds = [], 0.0
    for stage in session.recipe.stages:
        checkpoint = session.end_of(stage)
        progress = checkpoint.progress
        draws = np.zeros(len(manifest.classes), np.int64)
        draws[session.class_ids] = checkpoint.draws.sum(0)
        seconds += progress.seconds + sum(epoch["seconds"] for epoch in progress.epochs)
        summary = {"name": stage.name, "epochs": stage.epochs, "steps": progress.step, "top1": None}
        stages.append(summary | (progress.scores or {}) | {"class_draws": draws.tolist()})
    network = checkpoint.network()
    save_model(session.folder / MODEL, network, predictions.metadata)

    split = session.shard_set.scored_split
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
    write_examples(session.folder, predictions, results, session.shard_set.split(split))
    write_report(session.folder, results)
    write_json(session.folder / RESULTS, results, indent=1)
    session.log.finished(results)
    session.checkpoints.keep_stage_ends_only()
