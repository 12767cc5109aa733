"""The model that a run leaves for use."""

import math
from pathlib import Path

import numpy as np
import torch

from longtail.common.text import counted
from longtail.trainer.config.recipe.stages import Stage
from longtail.trainer.config.settings.user_code import is_user_code
from longtail.trainer.engine.session import Session
from longtail.trainer.evaluation.ood import IMAGES_FOR_PIXELS, fit_familiarity, pixel_statistics, sampled_rows
from longtail.trainer.evaluation.priors import IMAGES_FOR_FIT, calibrate
from longtail.trainer.model.files import TRAINED_HEAD_PREFIX, Tensors, save_model
from longtail.trainer.model.metadata import ModelMetadata, ValFit
from longtail.trainer.model.network import Architecture, Network
from longtail.trainer.model.surgery import folded
from longtail.trainer.workflow.trained_images import held_out, trained_images, trained_splits


def model_metadata(
    session: Session, stage: Stage, architecture: Architecture, fit: ValFit | None = None
) -> ModelMetadata:
    data, manifest = session.data, session.data.shard_set.manifest
    temperature, prior_fit = fit or (1.0, None)
    prior = prior_fit.prior(np.array(data.train.record.counts)) if prior_fit else None
    if (exact := stage.prior(data.counts)) is not None:
        prior, prior_fit = np.bincount(data.class_ids, exact, len(manifest.classes)), None
    return ModelMetadata(
        architecture=architecture,
        classes=manifest.classes,
        train_counts=data.train.record.counts,
        prior=None if prior is None else prior.tolist(),
        prior_fit=prior_fit,
        temperature=temperature,
        trained_splits=trained_splits(session, stage),
        short_side=data.train.record.short_side,
        white_level=manifest.white_level,
        decoding=manifest.decoding,
    )


def save_final_model(session: Session, network: Network, path: Path, fit: ValFit | None = None) -> None:
    """Write the last stage's network as the run's model. Every process calls this.

    A refit has no `val` to calibrate on, and passes the `fit` of the first model.
    """
    stage, loader, labels = session.recipe.stages[-1], session.data.loader("train"), session.data.pool().labels
    if "val" in session.data.shard_set:
        fit = _fit_on_val(session, stage, network)
    sample = sampled_rows(labels, contents := loader.store.index["content"])
    features = session.evaluator.features.of(network, loader, sample)

    def statistics() -> np.ndarray:
        seen = sampled_rows(labels, contents, IMAGES_FOR_PIXELS)
        batches = loader.centres(np.array_split(seen, math.ceil(len(seen) / session.evaluator.batch_size)))
        return torch.cat(list(map(pixel_statistics, batches))).cpu().numpy()

    familiarity = fit_familiarity(features, labels[sample], torch.from_numpy(session.on_main_until_stopped(statistics)))

    def write() -> None:
        extras = trained_images(session, stage).write_beside(path) | (familiarity.state_dict() if familiarity else {})
        _write_model(path, network, model_metadata(session, stage, network.architecture, fit), extras)

    session.on_main_until_stopped(write)


def _fit_on_val(session: Session, stage: Stage, network: Network) -> ValFit | None:
    data, loader, val = session.data, session.data.loader("val"), held_out(session, stage, "val")
    sample = sampled_rows(val.labels, loader.store.index["content"][val.rows], IMAGES_FOR_FIT)
    outputs, labels = np.unique(np.searchsorted(data.class_ids, val.labels[sample]), return_inverse=True)
    if len(outputs) < 2:
        return None
    columns = torch.from_numpy(outputs).to(session.group.device)  # the other classes have no say in the fit
    logits = session.evaluator.reduced_logits(
        network, loader, val.rows[sample], lambda logits: logits[:, columns], True, stage.uses_cached_features
    )
    assert logits is not None
    exact = stage.prior(data.counts)
    fitted = "a temperature and, since this method has no exact one, a prior" if exact is None else "a temperature"
    session.log.say(f"Fitting {fitted} on {counted(len(sample), 'val image')}.")
    known = None if exact is None else exact[outputs]
    return session.group.on_main(lambda: calibrate(logits, labels, data.counts[outputs], known))


def _write_model(path: Path, network: Network, metadata: ModelMetadata, extras: Tensors) -> None:
    head = network.architecture.head
    if is_user_code(head["name"]) and (plain := folded(network)):  # so that using the model needs no code
        extras = extras | {TRAINED_HEAD_PREFIX + name: value for name, value in network.head.state_dict().items()}
        metadata = metadata.model_copy(update={"architecture": plain.architecture, "trained_head": head})
        network = plain
    save_model(path, network, metadata, extras)
