"""`longtail eval`: scoring a model on a shard set, or on labelled images that it shards temporarily."""

import signal
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path

import numpy as np
import torch

from longtail.common.errors import UserError, suggest
from longtail.common.files import AnyPath
from longtail.common.terminal import say
from longtail.common.text import counted, some
from longtail.common.urls import is_url
from longtail.data_prep.dataset.manifest import Manifest
from longtail.data_prep.dataset.shard_set import ImageStore, ShardSet
from longtail.data_prep.sharding.job import ShardOptions, build_set
from longtail.data_prep.sources.catalog import ReadOptions, split_name
from longtail.data_prep.sources.reading import is_shard_set, read_sources
from longtail.data_prep.sources.tables.per_class import matching_classes
from longtail.data_prep.storage.staging import DataSource
from longtail.trainer.checkpoint.results_file import results_if_whole
from longtail.trainer.checkpoint.run_dir import CONFIG
from longtail.trainer.checkpoint.stored_holdout import redrawn_with, split_as_in
from longtail.trainer.config.recipe.documents import read_document
from longtail.trainer.config.settings.base import Settings, validated
from longtail.trainer.config.settings.schema import ClassGroups
from longtail.trainer.distributed.group import ProcessGroup
from longtail.trainer.evaluation.checklist import Checklist
from longtail.trainer.evaluation.evaluator import Evaluator
from longtail.trainer.evaluation.priors import ClassMix, PriorChoice, choose_prior
from longtail.trainer.evaluation.readout import answering
from longtail.trainer.evaluation.scores import evaluation
from longtail.trainer.evaluation.selection import UNKNOWN, TrainedImages, select
from longtail.trainer.inference.loading import BATCH_SIZE, loader_for, open_model, placed
from longtail.trainer.inference.onnx_network import OnnxNetwork, is_onnx
from longtail.trainer.model.checkpoint_layout import run_folder
from longtail.trainer.model.class_mapping import current_class_names, merge_values, rename_classes
from longtail.trainer.model.files import model_file
from longtail.trainer.model.metadata import ModelMetadata
from longtail.trainer.model.network import Network

ALL = "all"


@dataclass(frozen=True)
class EvalData:
    """The images to score. `longtail.evaluate` describes the options."""

    source: DataSource
    reading: ReadOptions
    split: str | None = None
    skip_bad: bool = False


def evaluate_run(
    run: Path,
    data: EvalData,
    prior: PriorChoice = None,
    taxonomy: AnyPath | None = None,
    confidence: float | None = None,
    only: Checklist | None = None,
    onnx_file: Path | None = None,
    also_trained: TrainedImages | None = None,
) -> Settings:
    """Score a model, and return what `eval --json` prints.

    Args:
        onnx_file: An export of `run` to score in its place, on the images that `run` would be scored on.
        also_trained: Further images to leave out, such as those that calibrated `onnx_file`.
    """
    group = ProcessGroup()
    network, metadata, trained = _load(run, onnx_file, group.device)
    chosen_prior = choose_prior(prior, metadata)
    metadata = answering(metadata, taxonomy, confidence, only, needs_confidence=False)

    location = data.source.location
    is_stored = is_url(location) or is_shard_set(Path(location))
    with _stored_set(run, data, trained) if is_stored else _temporary_set(data, metadata) as (shard_set, splits, about):
        metadata.check_white_level(shard_set.manifest.white_level, run)
        if shard_set.manifest.decoding.colour_profiles != metadata.decoding.colour_profiles:
            say(
                "Only one of this set and the model's own applied colour profiles. If these photos have any, "
                "give eval the original files, which it reads as the model's were."
            )
        names = current_class_names(metadata, shard_set.manifest)
        _say_class_changes(metadata.classes, names)
        metadata = rename_classes(network, metadata, names)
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
        if metadata.checklist and (unlisted := np.count_nonzero(~np.array(metadata.checklist)[selection.labels])):
            say(f"The checklist lacks the class of {counted(unlisted, 'scored image')}. Each counts as a mistake.")
        stores: list[ImageStore] = [shard_set.split(name) for name in splits]
        loader = loader_for(network, reduce(ImageStore.joined, stores), group.device)
        predictions = Evaluator(group, BATCH_SIZE).predictions(network, metadata, loader, selection, prior=chosen_prior)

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
        network = OnnxNetwork(run)
        return network.to(device), network.metadata, TrainedImages.of_model(run, network.extras)
    stored = open_model(run)
    trained = TrainedImages.of_model(run, stored.extras)
    if onnx_file:
        network = OnnxNetwork(onnx_file)
        return network.to(device), network.metadata, trained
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
    """A run that redraws its holdout or refits also trains on val, whose fingerprint changes with any correction."""
    if manifest.automatic_holdout and len(metadata.trained_splits) > 1:
        raise UserError(
            f"More than one split trained {run}, and it does not record its images, so they may be in this set's val. "
            "Score the run's folder, export the run again, or give a test split."
        )


def _class_ids(names: list[str], metadata: ModelMetadata) -> np.ndarray:
    ids, matches = np.flatnonzero(metadata.train_counts), matching_classes(names, metadata.trained_classes)
    return np.array([ids[found[0]] if len(found) == 1 else UNKNOWN for found in matches])


def _class_groups(run: Path, metadata: ModelMetadata) -> ClassGroups:
    """Return the limits of head and tail that the model's run reports with, or else the default ones."""
    if metadata.checkpoint and (config := run_folder(run) / CONFIG).is_file():
        return validated(ClassGroups, read_document(config).get("groups", {}), f"{config}: groups")
    results = results_if_whole(run)
    return ClassGroups(**results["groups"]) if results else ClassGroups()


@contextmanager
def _stored_set(run: Path, data: EvalData, trained: TrainedImages) -> Iterator[tuple[ShardSet, list[str], Settings]]:
    unused = data.reading.unused()
    if data.skip_bad:
        unused.append("--skip-bad")
    if unused:
        raise UserError(f"{unused[0]} would have no effect on a shard set. Leave it out.")
    shard_set = data.source.open(splits=())
    manifest, wanted = shard_set.manifest, data.split
    if wanted is None and manifest.automatic_holdout and manifest.splits.keys() == {"train", "val"}:
        # If this set did not train the model, its automatic holdout is no better than the rest of it.
        is_new_set = trained.complete and trained.among(shard_set, "train").mean() < 0.5
        # An export does not list the holdout that its run drew, but those are the images that did not train it.
        has_other_holdout = not len(trained.signatures) and trained.among(shard_set, "val").any()
        if is_new_set or has_other_holdout:
            wanted = ALL
    splits, about = _choose_splits({name: split.images for name, split in manifest.splits.items()}, wanted)
    if splits in (["train"], ["val"]):
        shard_set = split_as_in(run, shard_set, trained)
        splits, about = _choose_splits(
            {name: split.images for name, split in shard_set.manifest.splits.items()}, wanted
        )
    yield shard_set, splits, about


@contextmanager
def _temporary_set(data: EvalData, metadata: ModelMetadata) -> Iterator[tuple[ShardSet, list[str], Settings]]:
    """Shard the images as the model's training images were, so that it sees the same pixels as in `predict`."""
    if data.source.cache:
        raise UserError(f"--cache copies a shard set, and {data.source.location} is none. Leave it out.")
    with _temporary_folder() as temporary:
        out = temporary / "set"
        data.reading.known_classes.update(metadata.classes)
        catalog = read_sources([data.source.location], out, data.reading, say)
        sizes = Counter(entry.split or ALL for entry in catalog.entries)
        splits, about = _choose_splits(dict(sizes) or {ALL: 0}, data.split)
        # All images go into one split. Calling it "test" keeps a published test set whole when it is scored.
        name = "test" if about["split"] in ("val", "test") else "scored"
        entries = [entry._replace(split=None, ids=()) for entry in catalog.entries if (entry.split or ALL) in splits]
        options = ShardOptions(
            split=name,
            short_side=metadata.short_side,
            white_level=metadata.white_level,
            decoding=metadata.decoding,
            skip_bad=data.skip_bad,
            keep_case=True,
        )
        manifest = build_set(replace(catalog, entries=entries), out, options)
        shard_set = ShardSet(out)
        shard_set.manifest.differences = []  # These would report the splits that were not asked for as missing.
        yield shard_set, [name], about | {"unreadable": len(manifest.rejected)}


@contextmanager
def _temporary_folder() -> Iterator[Path]:
    """Create a temporary folder that is also removed on SIGTERM and SIGHUP, which normally skip Python's clean-up."""

    def leave(number: int, frame: object) -> None:
        handle_with(signal.SIG_IGN)  # A second signal must not interrupt the removal.
        sys.exit(128 + number)

    def handle_with(handler: Callable[[int, object], None] | signal.Handlers) -> None:
        for number in fatal:
            signal.signal(number, handler)

    may_handle = threading.current_thread() is threading.main_thread()
    fatal = [
        each for each in (signal.SIGTERM, signal.SIGHUP) if may_handle and signal.getsignal(each) == signal.SIG_DFL
    ]
    with ExitStack() as stack:
        stack.callback(handle_with, signal.SIG_DFL)
        handle_with(leave)
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="longtail-eval-"))
        stack.callback(handle_with, signal.SIG_IGN)
        yield Path(folder)


def _choose_splits(sizes: dict[str, int], wanted: str | None) -> tuple[list[str], Settings]:
    """Choose among the splits in `sizes`. Return their names, and the result's `split` and `other_splits`."""
    wanted = split_name(str(wanted)) if wanted else next((name for name in ("test", "val") if name in sizes), ALL)
    if wanted != ALL and wanted not in sizes:
        raise UserError(f"--data has no '{wanted}' split. {suggest(wanted, sizes)}")
    splits = list(sizes) if wanted == ALL else [wanted]
    others = {name: images for name, images in sizes.items() if name not in splits}
    return splits, {"split": splits[0] if len(splits) == 1 else ALL, "other_splits": others}
