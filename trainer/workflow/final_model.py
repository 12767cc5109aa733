"""Turning a run's networks into usable models: adding metadata to checkpoints, and calibrating the final network."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from longtail.common.text import counted
from longtail.trainer.checkpoint.manager import Checkpoint
from longtail.trainer.config.recipe.resolve import Recipe
from longtail.trainer.config.recipe.stages import Stage, TrainingStage
from longtail.trainer.config.settings.user_code import is_user_code
from longtail.trainer.engine.run_data import RunData
from longtail.trainer.evaluation.evaluator import Evaluator
from longtail.trainer.evaluation.ood import IMAGES_FOR_PIXELS, fit_familiarity, pixel_statistics, sampled_rows
from longtail.trainer.evaluation.priors import IMAGES_FOR_FIT, calibrate
from longtail.trainer.model.files import TRAINED_HEAD_PREFIX, Tensors, save_model
from longtail.trainer.model.metadata import ModelMetadata, TrainingPosition, ValFit
from longtail.trainer.model.network import Architecture, Network
from longtail.trainer.model.surgery import folded
from longtail.trainer.workflow.trained_images import held_out, trained_images, trained_splits


def model_metadata(
    recipe: Recipe, data: RunData, stage: Stage, architecture: Architecture, fit: ValFit | None = None
) -> ModelMetadata:
    manifest = data.shard_set.manifest
    temperature, prior_fit = fit or (1.0, None)
    prior = prior_fit.prior(data.coarse.counts) if prior_fit else None
    if (exact := stage.prior(data.counts)) is not None:
        prior, prior_fit = np.bincount(data.class_ids, exact, len(manifest.classes)), None
    return ModelMetadata(
        architecture=architecture,
        classes=manifest.classes,
        train_counts=data.coarse.counts.tolist(),
        prior=None if prior is None else prior.tolist(),
        prior_fit=prior_fit,
        temperature=temperature,
        taxonomy=manifest.taxonomy.of_trained(data.coarse.counts.tolist()) if manifest.taxonomy else None,
        trained_splits=trained_splits(recipe, data, stage),
        class_decisions=manifest.class_decision_keys,
        short_side=data.train.record.short_side,
        white_level=manifest.white_level,
        decoding=manifest.decoding,
    )


@dataclass
class CheckpointDescriber:
    """Adds the metadata that lets a stage's checkpoint be used as a model. Only rank 0 may call it."""

    recipe: Recipe
    data: RunData
    stage: Stage
    folder: Path

    def __call__(self, checkpoint: Checkpoint) -> Checkpoint:
        stage, progress = self.stage, checkpoint.progress
        if not stage.task.predicts_classes:
            return checkpoint
        metadata = model_metadata(self.recipe, self.data, stage, checkpoint.architecture)
        changes: dict[str, object] = {"checkpoint": TrainingPosition(stage=stage.name, step=progress.step)}
        if progress.scores is None and self._has_moving_prior():
            changes["prior"] = None
        return replace(checkpoint, metadata=metadata.model_copy(update=changes), extras=self._record)

    @cached_property
    def _record(self) -> Tensors:
        """Write the hashes of the stage's training images to a file, once. Return the tensors that refer to it."""
        return trained_images(self.recipe, self.data, self.stage).write(self.folder)

    def _has_moving_prior(self) -> bool:
        """Return whether the sampler's weights change during the stage. If so, its prior is valid only at the end."""
        assert isinstance(self.stage, TrainingStage)
        return self.stage.sampler.changes_over_time(self.data.counts)


def save_final_model(
    recipe: Recipe,
    data: RunData,
    evaluator: Evaluator,
    network: Network,
    path: Path,
    say: Callable[[str], None],
    fit: ValFit | None = None,
) -> None:
    """Calibrate the last stage's network, and save it as the run's model. Collective: call on all ranks.

    A refitted model has been trained on `val`, so it cannot be calibrated. Pass the first model's calibration as `fit`.
    """
    stage, loader, labels = recipe.stages[-1], data.loader("train"), data.pool().labels
    if "val" in data.shard_set:
        fit = _calibrate_on_val(recipe, data, evaluator, network, say)
    contents = loader.store.index["content"]
    sample = data.exact_rows[sampled_rows(labels[data.exact_rows], contents[data.exact_rows])]
    features = evaluator.features.of(network, loader, sample)

    def statistics() -> np.ndarray:
        rows = sampled_rows(labels, contents, IMAGES_FOR_PIXELS)
        batches = loader.centres(np.array_split(rows, math.ceil(len(rows) / evaluator.batch_size)))
        return torch.cat(list(map(pixel_statistics, batches))).cpu().numpy()

    familiarity = fit_familiarity(features, labels[sample], torch.from_numpy(evaluator.on_main(statistics)))

    def write() -> None:
        extras = trained_images(recipe, data, stage).write(path.parent)
        if familiarity:
            extras |= familiarity.state_dict()
        _write_model(path, network, model_metadata(recipe, data, stage, network.architecture, fit), extras)

    evaluator.on_main(write)


def _calibrate_on_val(
    recipe: Recipe, data: RunData, evaluator: Evaluator, network: Network, say: Callable[[str], None]
) -> ValFit | None:
    stage, loader = recipe.stages[-1], data.loader("val")
    val = held_out(recipe, data, evaluator, stage, "val")
    sample = sampled_rows(val.labels, loader.store.index["content"][val.rows], IMAGES_FOR_FIT)
    outputs, labels = np.unique(np.searchsorted(data.class_ids, val.labels[sample]), return_inverse=True)
    if len(outputs) < 2:
        return None
    # Classes without val images take no part in the fit.
    columns = torch.from_numpy(outputs).to(evaluator.group.device)
    logits = evaluator.reduced_logits(
        network, loader, val.rows[sample], lambda logits: logits[:, columns], True, stage.uses_cached_features
    )
    assert logits is not None
    exact = stage.prior(data.counts)
    fitted = "a temperature and, since this method has no exact one, a prior" if exact is None else "a temperature"
    say(f"Fitting {fitted} on {counted(len(sample), 'val image')}.")
    known = None if exact is None else exact[outputs]
    return evaluator.group.on_main(lambda: calibrate(logits, labels, data.counts[outputs], known))


def _write_model(path: Path, network: Network, metadata: ModelMetadata, extras: Tensors) -> None:
    head = network.architecture.head
    # Convert a user-defined head to one linear layer if possible, so that the model loads without the user's code.
    if is_user_code(head["name"]) and (plain := folded(network)):
        extras = extras | {TRAINED_HEAD_PREFIX + name: value for name, value in network.head.state_dict().items()}
        metadata = metadata.model_copy(update={"architecture": plain.architecture, "trained_head": head})
        network = plain
    save_model(path, network, metadata, extras)
