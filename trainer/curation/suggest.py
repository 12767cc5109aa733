"""`longtail suggest`: the unlabelled images most worth labelling, and the page to label them on."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from longtail.common.errors import UserError
from longtail.common.files import check_new, write_new
from longtail.common.terminal import progress, say
from longtail.common.text import counted, some
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.data_prep.images.decode import BadImage, read_image_file, regular_pixels
from longtail.data_prep.images.perceptual_hash import SIGNATURE_BYTES, seen_among
from longtail.trainer.checkpoint.results_file import results_if_whole
from longtail.trainer.curation.active_learning import Candidates, most_worth_labelling
from longtail.trainer.evaluation.ood import MEANS
from longtail.trainer.evaluation.readout import Readout
from longtail.trainer.evaluation.selection import TrainedImages
from longtail.trainer.inference.inputs import Input, check_count
from longtail.trainer.inference.predictor import NOT_FINITE, Predictor
from longtail.trainer.inference.streaming import Outputs
from longtail.trainer.model.files import read_model
from longtail.trainer.model.metadata import ModelMetadata
from longtail.trainer.report.examples import read_examples
from longtail.trainer.report.review import EXAMPLES_PER_CLASS, MOST_IMAGES, Proposal, review_page

IMAGES_PER_CHUNK = 1 << 15
CLASSES_KEPT = 4
DIRECTION_WIDTH = 128
UNUSABLE_NAMED = 20


class Suggestion(NamedTuple):
    """An image that is worth labelling.

    Attributes:
        path: Its file.
        label: Its likeliest class, if all were equally common.
        reason: "probably of a rare class", "far from all that is labelled" or "drawn at random".
    """

    path: str
    label: str
    reason: str


def run_precision(run: Path) -> str:
    """The one in which the run computes features, so that the next run finds these in the cache."""
    results = results_if_whole(run)
    return "half" if results and results["precision"] != "fp32" else "fp32"


def suggest_images(
    run: Path,
    predictor: Predictor,
    inputs: Iterator[Input],
    count: int,
    shard_set: ShardSet | None,
    page: Path | None,
    seed: int,
) -> list[Suggestion]:
    """`shard_set` has the labelled images. By default it is the one that trained the run, if that is still there."""
    check_count(count, "count")
    if count > MOST_IMAGES:
        raise UserError(f"--count is at most {MOST_IMAGES:,}. Label those, train again, and ask for more.")
    if page:
        check_new(page)
    metadata = predictor.metadata
    shard_set = shard_set or _set_behind(run, metadata)
    survey = _Survey(run, predictor, shard_set)
    chosen, reasons = most_worth_labelling(survey.chunks(inputs), count, survey.train_counts, seed)
    if survey.left_out:
        say(f"Left out: {some(f'{images:,} {why}' for why, images in survey.left_out.items())}.")
    if not chosen:
        raise UserError("No image is left to suggest.")
    summary = f"{len(chosen):,} of {counted(survey.images, 'image')}: "
    summary += some(f"{images:,} {reason}" for reason, images in Counter(reasons).most_common()) + "."
    say(summary + (" The others are copies of these." if len(chosen) < count < survey.images else ""))

    names = shard_set.manifest.current_names(predictor.classes) if shard_set else predictor.classes
    rarest_first = np.lexsort((chosen.classes[:, 0], survey.train_counts[chosen.classes[:, 0]]))
    rows = [(chosen.paths[at], [names[label] for label in chosen.classes[at]], reasons[at]) for at in rarest_first]
    if page:
        proposals = [
            Proposal(str(Path(path).absolute()), partial(_pixels, path, metadata), labels, reason.capitalize())
            for path, labels, reason in rows
        ]
        counts = dict(zip(names, survey.train_counts.tolist(), strict=True))
        if shard_set:
            counts = dict(zip(shard_set.classes, shard_set.split("train").record.counts, strict=True))
        write_new(page, review_page("suggest", summary, proposals, counts, partial(_examples, shard_set)))
        say(f"Review them in {page}")
    return [Suggestion(path, labels[0], reason) for path, labels, reason in rows]


class _Survey:
    """Turns files into `Candidates`, and counts those that are none."""

    def __init__(self, run: Path, predictor: Predictor, shard_set: ShardSet | None) -> None:
        self.predictor, self.images, self.left_out = predictor, 0, Counter[str]()
        metadata, device, extras = predictor.metadata, predictor.device, read_model(run).extras
        self.train_counts = np.array(metadata.train_counts)[metadata.output_ids].clip(1)
        self._labelled = TrainedImages.of_model(run, extras)
        for split in map(shard_set.split, shard_set.manifest.splits) if shard_set else ():
            self._labelled |= TrainedImages(split.signatures(), split.index["content"])
        if not len(self._labelled.signatures):
            say("An export does not record its training images, so some may be suggested. Give its set as --data.")
        self._balanced = Readout(metadata, "balanced" if metadata.prior else None).to(device)
        self._as_in_training = Readout(metadata, "train" if metadata.prior else None).to(device)
        # Without the classes' common part, which would make all images alike.
        means = extras[MEANS].to(device) if MEANS in extras else None
        self._centre = means.mean(0) if means is not None and len(means) > 1 else 0
        self._means = None if means is None else F.normalize(means - self._centre)
        self._projection: Tensor | None = None

    def chunks(self, inputs: Iterator[Input]) -> Iterator[Candidates]:
        batches: list[Candidates] = []
        waiting = 0
        with progress("Looking", None) as advance:
            for outputs in self.predictor.outputs(inputs, bulk=True):
                for reject in outputs.rejects.values():
                    self._pass_over(reject.source, reject.reason)
                batches.append(self._usable(outputs))
                advance(len(outputs.images) + len(outputs.rejects))
                if (waiting := waiting + len(outputs.images)) >= IMAGES_PER_CHUNK:
                    yield from self._unlabelled(Candidates.joined(batches))
                    batches, waiting = [], 0
        if batches:
            yield from self._unlabelled(Candidates.joined(batches))

    def _unlabelled(self, chunk: Candidates) -> Iterator[Candidates]:
        known = self._labelled
        is_known = seen_among(chunk.signatures, known.signatures, chunk.contents, known.contents)
        self.left_out += Counter({"labelled already": int(is_known.sum())})
        self.images += int((~is_known).sum())
        if not is_known.all():
            yield chunk[~is_known]

    def _usable(self, outputs: Outputs) -> Candidates:
        is_usable = (outputs.logits.isfinite().all(1) & outputs.features.isfinite().all(1)).cpu().numpy()
        for at, name in enumerate(outputs.names):
            if not is_usable[at]:
                self._pass_over(name, NOT_FINITE)
            elif name.encode(errors="replace").decode() != name:
                self._pass_over(name, "its path is not UTF-8, so a label file cannot name it")
                is_usable[at] = False
        return self._described(outputs)[is_usable]

    def _pass_over(self, name: str, reason: str) -> None:
        self.left_out["unusable"] += 1
        if self.left_out["unusable"] <= UNUSABLE_NAMED:
            say(f"{name}: {reason}")

    def _described(self, outputs: Outputs) -> Candidates:
        features = F.normalize(F.normalize(outputs.features.float()) - self._centre)
        if self._projection is None:  # a random one keeps cosines (Johnson and Lindenstrauss, 1984)
            shape, generator = (features.shape[1], DIRECTION_WIDTH), torch.Generator().manual_seed(0)
            self._projection = torch.randn(shape, generator=generator).to(features.device)
        balanced = self._balanced(outputs.logits)
        classes = balanced.topk(min(CLASSES_KEPT, self._balanced.possible_classes)).indices
        doubt = 1 - balanced.softmax(1).amax(1)
        probabilities = self._as_in_training(outputs.logits).softmax(1).gather(1, classes)
        nearness = features.new_zeros(len(features)) if self._means is None else (features @ self._means.T).amax(1)
        directions = F.normalize(features @ self._projection)
        signatures = np.frombuffer(b"".join(image.signature for image in outputs.images), np.uint8)
        return Candidates(
            np.array(outputs.names, object),
            np.array([image.content for image in outputs.images], np.uint64),
            signatures.reshape(-1, SIGNATURE_BYTES),
            *(values.cpu().numpy() for values in (classes, probabilities, doubt, nearness, directions)),
        )


def _set_behind(run: Path, metadata: ModelMetadata) -> ShardSet | None:
    examples = read_examples(run, len(metadata.classes)) if run.is_dir() else None
    with suppress(UserError, OSError):
        if examples and examples.set_folder:
            shard_set = ShardSet(examples.set_folder)
            splits = [shard_set.split(name) for name in shard_set.manifest.splits]
            if any(split.record.fingerprint in metadata.trained_splits for split in splits):
                say(f"The labelled images are those of {shard_set.folder}. --data names another set.")
                return shard_set
    say("Give the labelled set as --data, to see examples of each class and to leave out its val and test images.")
    return None


def _examples(shard_set: ShardSet | None, name: str) -> list[np.ndarray]:
    if not shard_set or name not in shard_set.classes:
        return []
    split = shard_set.split("train")
    rows = np.flatnonzero(split.index["label"] == shard_set.classes.index(name))
    shuffled = rows[np.argsort(split.index["content"][rows])]  # neighbours are often of one burst
    return [split.pixels(row) for row in shuffled[:EXAMPLES_PER_CLASS]]


def _pixels(path: str, metadata: ModelMetadata) -> np.ndarray:
    try:
        data = read_image_file(Path(path))
        return regular_pixels(data, metadata.short_side, metadata.white_level, metadata.decoding)[1]
    except BadImage as reason:
        raise UserError(f"{path} changed while `suggest` ran: {reason}") from None
