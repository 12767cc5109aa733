"""`longtail audit`: finding the labels in a data set that are probably wrong, judging by a model's features."""

from collections import Counter
from functools import partial, reduce
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from longtail.common.errors import UserError
from longtail.common.terminal import explain, say
from longtail.common.text import some
from longtail.data_prep.dataset.decisions import kept_among
from longtail.data_prep.dataset.shard_set import ImageStore, ShardSet
from longtail.data_prep.images.identity import ImageKeys
from longtail.trainer.checkpoint.results_file import results_if_whole
from longtail.trainer.curation.label_noise import HIGHEST_ERROR_RATE, Doubts, doubt_labels
from longtail.trainer.distributed.group import ProcessGroup
from longtail.trainer.evaluation.feature_table import FeatureTable
from longtail.trainer.evaluation.features import FeatureCache
from longtail.trainer.evaluation.selection import TrainedImages
from longtail.trainer.inference.loading import BATCH_SIZE, loader_for, placed
from longtail.trainer.model.files import StoredModel, read_model
from longtail.trainer.report.review import (
    EXAMPLES_PER_CLASS,
    MOST_IMAGES,
    Proposal,
    check_page_path,
    review_page,
    write_page,
)

PAGE = "audit.html"
LIKELY_WRONG = 0.5  # By default, a label is listed if its probability of being wrong exceeds this.


class DoubtfulLabel(NamedTuple):
    """An image whose features fit another class better than the one that it is labelled with.

    Attributes:
        source: Where the image came from, as its set records it.
        label: Its current label.
        suggested: The likeliest other class.
        doubt: The estimated probability that `label` is wrong.
    """

    source: str
    label: str
    suggested: str
    doubt: float


class _AuditedImages:
    """The images that an audit checks, collected from all splits into one `ImageStore`.

    These are the images that the model was trained on, plus those that a future run could train on. That means all of
    `train`, and also `val` if it was split off automatically, since a run may choose that split again.

    Attributes:
        store: The images.
        keys: Their hashes.
        sources: Their names in the set.
        splits: The split that each is stored in.
        unchecked: For each split, the number of its images that the audit does not check.
        trained_elsewhere: The number of the model's training images that are not in this data set.
    """

    def __init__(self, run: Path, model: StoredModel, shard_set: ShardSet) -> None:
        manifest, trained = shard_set.manifest, TrainedImages.of_model(run, model.extras)
        levels = manifest.coarse_labels(*manifest.splits).levels
        parts: list[ImageStore] = []
        keys: list[ImageKeys] = []
        self.sources: list[str] = []
        self.splits: list[str] = []
        self.unchecked: dict[str, int] = {}
        for name in dict.fromkeys(["train", *manifest.splits]):
            split = shard_set.split(name)
            may_train = name == "train" or (name == "val" and manifest.automatic_holdout)
            if may_train or split.record.fingerprint in model.metadata.trained_splits:
                is_checked = np.ones(len(split), bool)
            else:
                is_checked = trained.among(shard_set, name)
            self.unchecked[name] = len(split) - int(is_checked.sum())
            is_checked &= levels[split.labels] == 0  # A genus would be taken for a rival of its species.
            parts.append(ImageStore(split.shards, split.index[is_checked], split.absent))
            keys.append(ImageKeys(*(hashes[is_checked] for hashes in split.keys())))  # noqa: SIM118
            self.sources += compress(split.each_source(), is_checked)
            self.splits += [name] * len(parts[-1])
        self.store = reduce(ImageStore.joined, parts)
        self.keys = reduce(ImageKeys.followed_by, keys)
        trained_keys = ImageKeys(np.zeros_like(trained.contents), trained.contents, trained.signatures)
        self.trained_elsewhere = np.count_nonzero(~TrainedImages.of(self.keys).contains(trained_keys))


def audit_labels(run: Path, shard_set: ShardSet, top: int | None, page: Path | None) -> list[DoubtfulLabel]:
    """Return the `top` most doubtful labels, and write an HTML page for reviewing them.

    Without `top`, return every label that is more likely wrong than right.

    A label that a person confirmed or corrected in an earlier review is not listed again.
    """
    if page:
        check_page_path(page, "audit")
    model = read_model(run)
    images = _AuditedImages(run, model, shard_set)
    class_ids, labels = np.unique(images.store.labels, return_inverse=True)
    if len(class_ids) < 2:
        raise UserError(f"{shard_set.folder} has training images of one class only, so no label can be wrong.")
    names = [shard_set.classes[class_id] for class_id in class_ids]
    doubts = doubt_labels(_features(run, model, images.store), labels)
    is_confirmed = kept_among(shard_set.manifest.decisions, images.keys)
    unconfirmed = doubts.order[~is_confirmed[doubts.order]]
    rows = unconfirmed[: top or np.count_nonzero(doubts.doubt[unconfirmed] > LIKELY_WRONG)].tolist()
    found = [
        DoubtfulLabel(images.sources[row], names[labels[row]], names[doubts.suggested[row]], float(doubts.doubt[row]))
        for row in rows
    ]
    say(summary := f"{_findings(doubts, is_confirmed)} {_coverage(doubts, images)}")

    shown = dict(zip(rows[:MOST_IMAGES], found, strict=False))
    if len(found) > len(shown):
        summary += f" The first {len(shown):,} of the {len(found):,} listed are shown."
    proposals = [
        Proposal(
            source=item.source,
            image_id=int(images.keys.ids[row]),
            content=int(images.keys.contents[row]),
            pixels=partial(images.store.pixels, row),
            labels=[item.suggested],
            note=f"Doubt {item.doubt:.2f}",
            current=item.label,
            split=images.splits[row],
        )
        for row, item in shown.items()
    ]
    least_doubted_first = np.concatenate([doubts.order[::-1], np.setdiff1d(np.arange(len(labels)), doubts.order)])

    def examples_of(name: str) -> list[np.ndarray]:
        """Load a class's most trusted images. Skip those under review, except for the most trusted of all."""
        members = least_doubted_first[labels[least_doubted_first] == names.index(name)][:EXAMPLES_PER_CLASS].tolist()
        return [images.store.pixels(row) for row in members if row not in shown or row == members[0]]

    counts = dict(zip(shard_set.classes, shard_set.manifest.splits["train"].counts, strict=True))
    html = review_page("audit", shard_set.manifest.lineage, summary, proposals, counts, examples_of)
    _save_page(run, page, html)
    return found


def _findings(doubts: Doubts, is_confirmed: np.ndarray) -> str:
    """Return a summary of how many labels are probably wrong."""
    is_doubted, judged = doubts.doubt > LIKELY_WRONG, len(doubts.order)
    likely = int(np.count_nonzero(is_doubted & ~is_confirmed))
    estimate = np.count_nonzero(~is_confirmed[doubts.order[: round(doubts.error_rate * judged)]])
    text = f"{likely:,} of {judged:,} labels are more likely wrong than right."
    if doubts.error_rate >= HIGHEST_ERROR_RATE:
        text += " That is no all-clear: this model's features hardly tell these classes apart. Try `linear-probe`."
    elif estimate > max(1, likely):
        text += f" Up to about {estimate:,} are wrong in all; --top {estimate} lists that many."
    if confirmed := np.count_nonzero(is_doubted & is_confirmed):
        text += f" Not listed, since they were confirmed in an earlier round: {confirmed:,}."
    return text


def _coverage(doubts: Doubts, images: _AuditedImages) -> str:
    """Return a summary of which images were checked, and which were not."""
    checked = some(f"{count:,} of {name}" for name, count in Counter(images.splits).items())
    text = f"Images checked: {checked}."
    if unchecked := [f"{count:,} of {name}" for name, count in images.unchecked.items() if count]:
        text += f" Not checked, since they are only scored: {some(unchecked)}."
    if images.trained_elsewhere:
        text += f" Not checked, since they trained the model but are not in this set: {images.trained_elsewhere:,}."
    if alone := len(doubts.doubt) - len(doubts.order):
        text += f" Not judged, for being alone in their class: {alone:,}."
    return text


def _features(run: Path, model: StoredModel, images: ImageStore) -> FeatureTable:
    """Compute the images' features. Use the run's precision, so that the features that it cached can be reused."""
    group = ProcessGroup()
    network = placed(model, group.device)
    if (results := results_if_whole(run)) and results.get("device") == group.device.type:
        network.autocast = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(results["precision"])
    features = FeatureCache(group, BATCH_SIZE).of(network, loader_for(network, images, group.device))
    if not all(values.sum().isfinite() for _, values in features.chunks()):
        raise UserError(f"The features that {run} gives are not finite, so it cannot judge labels.")
    return features


def _save_page(run: Path, page: Path | None, html: str) -> None:
    """Write the HTML to `page`, or by default into the run's folder. If that folder is read-only, just say so."""
    if page:
        write_page(page, "audit", html)
    else:
        try:
            write_page(page := run / PAGE, "audit", html, may_replace_any=True)
        except OSError as error:
            reason = explain(error) if run.is_dir() else "the model has no folder"
            say(f"The review page was not written ({reason}). Give --out FILE.html for it.")
            return
    say(f"Review them in {page}")
