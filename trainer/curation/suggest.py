"""`longtail suggest`: choosing the unlabelled images most worth labelling, and writing an HTML page to label them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from longtail.common.errors import UserError
from longtail.common.files import digest
from longtail.common.terminal import progress, say
from longtail.common.text import counted, some
from longtail.data_prep.dataset.decisions import removed_among
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.data_prep.images.decode import BadImage, read_image_file, regular_pixels
from longtail.data_prep.images.identity import image_id
from longtail.data_prep.images.perceptual_hash import SIGNATURE_BYTES
from longtail.trainer.curation.active_learning import Candidates, most_worth_labelling
from longtail.trainer.curation.leakage import LeakageCheck, scored_only_splits
from longtail.trainer.evaluation.ood import MEANS
from longtail.trainer.evaluation.readout import Readout
from longtail.trainer.evaluation.selection import TrainedImages
from longtail.trainer.inference.inputs import Input
from longtail.trainer.inference.predictor import NOT_FINITE, Predictor
from longtail.trainer.inference.streaming import Outputs
from longtail.trainer.inference.training_set import training_set_of
from longtail.trainer.model.files import read_model
from longtail.trainer.model.metadata import ModelMetadata
from longtail.trainer.report.review import (
    EXAMPLES_PER_CLASS,
    MOST_IMAGES,
    Proposal,
    check_page_path,
    photo_side,
    review_page,
    write_page,
)

IMAGES_PER_CHUNK = 1 << 15
CLASSES_KEPT = 4  # The page offers this many of an image's likeliest classes.
PROJECTED_WIDTH = 128
UNUSABLE_NAMED = 20


class Suggestion(NamedTuple):
    """An image that is worth labelling.

    Attributes:
        path: Its file.
        label: Its likeliest class, if all classes were equally common.
        reason: "probably of a rare class", "far from all that is labelled" or "drawn at random".
    """

    path: str
    label: str
    reason: str


def suggest_images(
    run: Path,
    predictor: Predictor,
    inputs: Iterator[Input],
    count: int,
    shard_set: ShardSet | None,
    page: Path | None,
    seed: int,
) -> list[Suggestion]:
    """Choose `count` of the `inputs`, and write their review page if `page` is given.

    `shard_set` holds the images that are already labelled. It defaults to the data set that the run was trained on, if
    that is still at the same path.
    """
    if count > MOST_IMAGES:
        raise UserError(f"--count is at most {MOST_IMAGES:,}. Label those, train again, and ask for more.")
    if page:
        check_page_path(page, "suggest")
    metadata = predictor.metadata
    shard_set = shard_set or _labelled_set(run, metadata)
    finder = _CandidateFinder(run, predictor, shard_set)
    chosen, reasons = most_worth_labelling(finder.chunks(inputs), count, finder.train_counts, seed)
    if finder.left_out:
        say(f"Left out: {some(f'{images:,} {why}' for why, images in finder.left_out.items())}.")
    if not chosen:
        raise UserError("No image is left to suggest.")
    summary = f"{len(chosen):,} of {counted(finder.candidates, 'image')}: "
    summary += some(f"{images:,} {reason}" for reason, images in Counter(reasons).most_common()) + "."
    say(summary + (" The others are copies of these." if len(chosen) < count < finder.candidates else ""))

    names: Sequence[str | None] = predictor.classes
    if shard_set:
        names = shard_set.manifest.class_map(predictor.classes, metadata.class_decisions)
    rarest_first = np.lexsort((chosen.classes[:, 0], finder.train_counts[chosen.classes[:, 0]]))
    proposals, suggestions = [], []
    for row in rarest_first:
        path, outputs, file_id = chosen.paths[row], chosen.classes[row], int(chosen.ids[row])
        # Since the model was trained, the set may have merged some of its classes and removed others.
        labels = list(dict.fromkeys(filter(None, (names[output] for output in outputs))))
        labels = labels or [predictor.classes[outputs[0]]]
        pixels = partial(_load_photo, path, file_id, photo_side(len(chosen)), metadata)
        source, content = str(Path(path).absolute()), int(chosen.contents[row])
        proposals.append(Proposal(source, file_id, content, pixels, labels, reasons[row].capitalize()))
        suggestions.append(Suggestion(path, labels[0], reasons[row]))
    if page:
        write_page(page, "suggest", _page_for(proposals, summary, shard_set, metadata))
        say(f"Review them in {page}")
    return suggestions


def _page_for(proposals: list[Proposal], summary: str, shard_set: ShardSet | None, metadata: ModelMetadata) -> str:
    if shard_set:
        project = shard_set.manifest.lineage
        counts = dict(zip(shard_set.classes, shard_set.manifest.splits["train"].counts, strict=True))
    else:
        project = digest([metadata.trained_splits, metadata.classes])
        counts = dict(zip(metadata.classes, metadata.train_counts, strict=True))
    return review_page("suggest", project, summary, proposals, counts, partial(_load_examples, shard_set))


class _CandidateFinder:
    """Runs the model on image files, and returns those that are eligible for labelling as `Candidates`.

    Attributes:
        candidates: The number of eligible files so far.
        left_out: The number of ineligible files, for each reason.
        train_counts: The number of training images for each of the model's outputs.
    """

    def __init__(self, run: Path, predictor: Predictor, shard_set: ShardSet | None) -> None:
        self.predictor, self.candidates, self.left_out = predictor, 0, Counter[str]()
        metadata, device, extras = predictor.metadata, predictor.device, read_model(run).extras
        self.train_counts = np.array(metadata.train_counts)[metadata.output_ids].clip(1)
        self._decisions = shard_set.manifest.decisions if shard_set else []
        self._leakage = LeakageCheck(shard_set) if shard_set and scored_only_splits(shard_set) else None
        splits = [shard_set.split(name) for name in shard_set.manifest.splits] if shard_set else []
        in_set = [TrainedImages.of(split.keys()) for split in splits]
        self._labelled = TrainedImages.union([TrainedImages.of_model(run, extras), *in_set])
        if self._labelled.is_empty:
            say("This model does not record its training images, so some may be suggested. Give its set as --data.")
        self._balanced = Readout(metadata, "balanced" if metadata.prior else None).to(device)
        self._as_in_training = Readout(metadata, "train" if metadata.prior else None).to(device)
        # Subtract the average of the class means from all features. Otherwise this common component would make every
        # cosine high.
        means = extras[MEANS].to(device) if MEANS in extras else None
        self._centre = means.mean(0) if means is not None and len(means) > 1 else 0
        self._means = None if means is None else F.normalize(means - self._centre)
        # A random projection shortens the features but nearly keeps their cosines (Johnson and Lindenstrauss, 1984).
        shape = predictor.network.backbone.width, PROJECTED_WIDTH
        self._projection = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)

    def chunks(self, inputs: Iterator[Input]) -> Iterator[Candidates]:
        """Yield the candidates among `inputs`, from about IMAGES_PER_CHUNK files at a time."""
        batches: list[Candidates] = []
        waiting = 0
        with progress("Looking", None) as advance:
            for outputs in self.predictor.outputs(inputs, bulk=True):
                batches.append(self._describe(outputs)[self._usable_mask(outputs)])
                advance(len(outputs.images) + len(outputs.rejects))
                waiting += len(outputs.images)
                if waiting >= IMAGES_PER_CHUNK:
                    yield self._without_known(Candidates.joined(batches))
                    batches, waiting = [], 0
        if batches:
            yield self._without_known(Candidates.joined(batches))

    def _without_known(self, chunk: Candidates) -> Candidates:
        """Drop the images that were already labelled or rejected, and near-duplicates of test images."""
        chunk = self._drop(chunk, removed_among(self._decisions, chunk.keys), "removed or left out earlier")
        chunk = self._drop(chunk, self._labelled.contains(chunk.keys), "labelled already")
        if self._leakage:
            would_leak = self._leakage.would_leak(chunk.paths.tolist(), chunk.signatures)
            chunk = self._drop(chunk, would_leak, "too like a test image")
        self.candidates += len(chunk)
        return chunk

    def _drop(self, chunk: Candidates, is_dropped: np.ndarray, reason: str) -> Candidates:
        if is_dropped.any():
            self.left_out[reason] += int(is_dropped.sum())
        return chunk[~is_dropped]

    def _usable_mask(self, outputs: Outputs) -> np.ndarray:
        """Return a mask of the batch's usable images, and print why each of the others is unusable."""
        for reject in outputs.rejects.values():
            self._report_unusable(reject.source, reject.reason)
        is_usable = (outputs.logits.isfinite().all(1) & outputs.features.isfinite().all(1)).cpu().numpy()
        for at, name in enumerate(outputs.names):
            if not is_usable[at]:
                self._report_unusable(name, NOT_FINITE)
            elif name.encode(errors="replace").decode() != name:
                self._report_unusable(name, "its path is not UTF-8, so a label file cannot name it")
                is_usable[at] = False
        return is_usable

    def _report_unusable(self, name: str, reason: str) -> None:
        self.left_out["unusable"] += 1
        if self.left_out["unusable"] <= UNUSABLE_NAMED:
            say(f"{name}: {reason}")

    def _describe(self, outputs: Outputs) -> Candidates:
        features = F.normalize(F.normalize(outputs.features.float()) - self._centre)
        balanced = self._balanced(outputs.logits)
        classes = balanced.topk(min(CLASSES_KEPT, self._balanced.possible_classes)).indices
        probabilities = self._as_in_training(outputs.logits).softmax(1).gather(1, classes)
        nearness = features.new_zeros(len(features)) if self._means is None else (features @ self._means.T).amax(1)
        signatures = np.frombuffer(b"".join(image.signature for image in outputs.images), np.uint8)
        return Candidates(
            paths=np.array(outputs.names, object),
            ids=np.array([image.image_id for image in outputs.images], np.uint64),
            contents=np.array([image.content for image in outputs.images], np.uint64),
            signatures=signatures.reshape(-1, SIGNATURE_BYTES),
            classes=classes.cpu().numpy(),
            probabilities=probabilities.cpu().numpy(),
            doubt=(1 - balanced.softmax(1).amax(1)).cpu().numpy(),
            nearness=nearness.cpu().numpy(),
            directions=F.normalize(features @ self._projection).cpu().numpy(),
        )


def _labelled_set(run: Path, metadata: ModelMetadata) -> ShardSet | None:
    if shard_set := training_set_of(run, metadata):
        say(f"The labelled images are those of {shard_set.folder}. --data names another set.")
        return shard_set
    say("Give the labelled set as --data, to see examples of each class and to leave out its val and test images.")
    return None


def _load_examples(shard_set: ShardSet | None, name: str) -> list[np.ndarray]:
    if not shard_set or name not in shard_set.classes:
        return []
    split = shard_set.split("train")
    rows = np.flatnonzero(split.index["label"] == shard_set.classes.index(name))
    # Sorting by hash shuffles the images. Neighbouring rows are often frames of one burst.
    shuffled = rows[np.argsort(split.index["content"][rows])]
    return [split.pixels(row) for row in shuffled[:EXAMPLES_PER_CLASS]]


def _load_photo(path: str, expected_id: int, short_side: int, metadata: ModelMetadata) -> np.ndarray:
    """Read a chosen image again for the review page, which shows it at a higher resolution than the model's input."""
    try:
        data = read_image_file(Path(path))
        if image_id(data) != expected_id:
            raise BadImage("it is no longer the same file")
        return regular_pixels(data, short_side, metadata.white_level, metadata.decoding)[1]
    except BadImage as reason:
        raise UserError(f"{path} changed while `suggest` ran: {reason}") from None
