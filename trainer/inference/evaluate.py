"""`longtail eval`: scoring a model on a shard set, or on labelled images that it shards temporarily."""

from dataclasses import replace
from functools import partial, reduce
from pathlib import Path

import numpy as np
import torch

from longtail.common.errors import UserError
from longtail.common.files import AnyPath
from longtail.common.terminal import say
from longtail.common.text import counted, some
from longtail.data_prep.dataset.manifest import Manifest
from longtail.data_prep.dataset.shard_set import ImageStore
from longtail.data_prep.sources.tables.per_class import matching_classes
from longtail.trainer.checkpoint.results_file import results_if_whole
from longtail.trainer.checkpoint.run_dir import CONFIG
from longtail.trainer.checkpoint.stored_holdout import redrawn_with
from longtail.trainer.config.recipe.documents import read_document
from longtail.trainer.config.settings.base import Settings, validated
from longtail.trainer.config.settings.schema import ClassGroups
from longtail.trainer.distributed.group import ProcessGroup
from longtail.trainer.evaluation.checklist import Checklist
from longtail.trainer.evaluation.context import open_context
from longtail.trainer.evaluation.evaluator import Evaluator
from longtail.trainer.evaluation.pooling import Grouping, grouping_to_report, named_kind
from longtail.trainer.evaluation.priors import ClassMix, PriorChoice, choose_prior
from longtail.trainer.evaluation.readout import answering
from longtail.trainer.evaluation.scores import brief_scores, evaluation
from longtail.trainer.evaluation.selection import UNKNOWN, TrainedImages, select
from longtail.trainer.inference.eval_data import EvalData, open_images
from longtail.trainer.inference.exported_network import ExportedNetwork, is_onnx
from longtail.trainer.inference.loading import BATCH_SIZE, loader_for, open_model, placed
from longtail.trainer.model.checkpoint_layout import run_folder
from longtail.trainer.model.class_mapping import current_class_names, merge_values, rename_classes
from longtail.trainer.model.files import model_file
from longtail.trainer.model.metadata import ModelMetadata
from longtail.trainer.model.network import Network


def evaluate_run(
    run: Path,
    data: EvalData,
    prior: PriorChoice = None,
    taxonomy: AnyPath | None = None,
    confidence: float | None = None,
    only: Checklist | None = None,
    context_file: AnyPath | None = None,
    onnx_file: Path | None = None,
    also_trained: TrainedImages | None = None,
) -> Settings:
    """Score a model, and return what `eval --json` prints.

    Args:
        onnx_file: An ONNX export of `run` to score instead of it, on the same images.
        also_trained: Further images to leave out, such as those that calibrated `onnx_file`.
    """
    group = ProcessGroup()
    network, metadata, trained = _load(run, onnx_file, group.device)
    chosen_prior = choose_prior(prior, metadata)
    metadata = answering(metadata, taxonomy, confidence, only, needs_confidence=False)

    context = None if context_file is None else open_context(context_file, metadata)
    pool, data.reading.context = data.reading.group_column, context.titles if context else None
    with open_images(run, data, metadata, trained) as (shard_set, splits, about, groups, circumstances):
        metadata.check_white_level(shard_set.manifest.white_level, run)
        if shard_set.manifest.decoding.colour_profiles != metadata.decoding.colour_profiles:
            say(
                "Only one of this set and the model's own applied colour profiles. If these photos have any, "
                "give eval the original files, which it reads as the model's were."
            )
        names = current_class_names(metadata, shard_set.manifest)
        _say_class_changes(metadata.classes, names)
        old_ids, metadata = metadata.output_ids, rename_classes(network, metadata, names)
        if context and len(set(names)) < len(names):
            outputs = {name: at for at, name in enumerate(metadata.output_classes)}
            context.merge([outputs.get(names[label]) for label in old_ids], len(outputs))
        if isinstance(chosen_prior, ClassMix):
            chosen_prior = replace(chosen_prior, shares=tuple(merge_values(chosen_prior.shares, names)))
        class_ids = _class_ids(shard_set.classes, metadata)
        left_out = trained.with_signatures_from(shard_set)
        selection = select(shard_set, splits, class_ids, left_out | also_trained if also_trained else left_out)
        has_only_hashes = not len(trained.signatures)
        if trained.is_empty or (has_only_hashes and not len(selection.rows)):
            _refuse_trained_splits(run, metadata, shard_set.manifest, splits)
        if trained.is_empty and "val" in splits:
            _refuse_automatic_val(run, metadata, shard_set.manifest)
        if metadata.checklist and (unlisted := int((~np.array(metadata.checklist)[selection.labels]).sum())):
            say(f"The checklist lacks the class of {counted(unlisted, 'scored image')}. Each counts as a mistake.")
        stores: list[ImageStore] = [shard_set.split(name) for name in splits]
        loader = loader_for(network, reduce(ImageStore.joined, stores), group.device)
        if pool:
            kind = named_kind(groups, pool)
            grouping: Grouping | None = Grouping.of(kind, groups[kind][selection.rows])
        else:
            grouping = grouping_to_report(groups, selection.rows, selection.labels)
        evaluator = Evaluator(group, BATCH_SIZE)
        predictions = evaluator.predictions(
            network,
            metadata,
            loader,
            selection,
            prior=chosen_prior,
            grouping=grouping,
            context_of=partial(context.terms_of_groups, circumstances) if context else None,
        )
        if context:
            say(context.describe_use())

    if pool and (pooled := predictions.by_group):
        about["by_image"], predictions = brief_scores(predictions), replace(pooled.predictions, by_group=pooled)
    manifest = shard_set.manifest
    is_present = np.any([manifest.splits[name].counts for name in splits], axis=0)
    return {
        **about,
        "fingerprint": manifest.fingerprint,
        **manifest.model_dump(include={"dataset", "differences", "automatic_holdout"}),
        "holdout_redrawn_with": redrawn_with(shard_set),
        "checkpoint": metadata.checkpoint.model_dump() if metadata.checkpoint else None,
        **evaluation(predictions, _class_groups(run, metadata)),
        "unknown_classes": [manifest.classes[at] for at in np.flatnonzero(is_present & (class_ids == UNKNOWN))],
    }


def _load(run: Path, onnx_file: Path | None, device: torch.device) -> tuple[Network, ModelMetadata, TrainedImages]:
    if is_onnx(model_file(run)):
        network = ExportedNetwork(run, device)
        return network, network.metadata, TrainedImages.of_model(run, network.extras)
    stored = open_model(run)
    trained = TrainedImages.of_model(run, stored.extras)
    if onnx_file:
        network = ExportedNetwork(onnx_file, device)
        return network, network.metadata, trained
    return placed(stored, device), stored.metadata, trained


def _say_class_changes(old_names: list[str], new_names: list[str]) -> None:
    if changes := [f"{old} is now {new}" for old, new in zip(old_names, new_names, strict=True) if old != new]:
        say(f"The set's classes have changed since the model was trained: {some(changes)}.")


def _refuse_trained_splits(run: Path, metadata: ModelMetadata, manifest: Manifest, splits: list[str]) -> None:
    for name in splits:
        if manifest.splits[name].fingerprint in metadata.trained_splits:
            raise UserError(
                f"Images of the '{name}' split trained {run}. "
                "Score the run's folder, which leaves them out, or give another --split."
            )


def _refuse_automatic_val(run: Path, metadata: ModelMetadata, manifest: Manifest) -> None:
    """Refuse to score an automatic `val` split that the model may have been trained on.

    A run that chose its own val split, or was refitted, trained on some of these images. Comparing fingerprints cannot
    rule that out, because any label correction changes a split's fingerprint.
    """
    if manifest.automatic_holdout and len(metadata.trained_splits) > 1:
        raise UserError(
            f"More than one split trained {run}, and it does not record its images, so they may be in this set's val. "
            "Score the run's folder, export the run again, or give a test split."
        )


def _class_ids(names: list[str], metadata: ModelMetadata) -> np.ndarray:
    ids, matches = np.flatnonzero(metadata.train_counts), matching_classes(names, metadata.trained_classes)
    return np.array([ids[found[0]] if len(found) == 1 else UNKNOWN for found in matches])


def _class_groups(run: Path, metadata: ModelMetadata) -> ClassGroups:
    """Return the class sizes that define head, medium and tail in the model's run, or else the defaults."""
    if metadata.checkpoint and (config := run_folder(run) / CONFIG).is_file():
        return validated(ClassGroups, read_document(config).get("groups", {}), f"{config}: groups")
    results = results_if_whole(run)
    return ClassGroups(**results["groups"]) if results else ClassGroups()
