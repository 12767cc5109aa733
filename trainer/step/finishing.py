"""What a finished run leaves in its folder. `results.json` comes last, and marks it as finished."""

import numpy as np

from longtail.data_prep.files import write_json
from longtail.trainer.model.files import MODEL, save_model
from longtail.trainer.result.examples import write_examples
from longtail.trainer.result.report import write_report
from longtail.trainer.result.results import RESULTS, VERSION
from longtail.trainer.result.scores import Predictions, evaluation
from longtail.trainer.step.session import Session


def write_results(session: Session, predictions: Predictions) -> None:
    config, cluster, manifest = session.config, session.cluster, session.shard_set.manifest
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
    save_model(session.folder / MODEL, network, predictions.card)

    split = session.shard_set.scored_split
    batch_norm_batch = cluster.micro_batch(config) * (cluster.size if cluster.syncs_bn(config) else 1)
    results = {
        "version": VERSION,
        **config.model_dump(include={"recipe", "preset", "model", "seed", "batch_size"}),
        "split": split,
        "world_size": cluster.size,
        "backend": cluster.backend,
        "device": cluster.device.type,
        "precision": cluster.precision(config),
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
    session.checkpoints.keep_stage_ends_only()
