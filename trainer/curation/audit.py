"""A set's doubtful training labels, judged by a model's features."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from longtail.common.errors import UserError
from longtail.common.files import check_new, write_atomically, write_new
from longtail.common.terminal import explain, say
from longtail.data_prep.dataset.shard_set import ShardSet, Split
from longtail.trainer.checkpoint.results_file import results_if_whole
from longtail.trainer.curation.label_noise import MOST_WRONG, Doubts, doubt_labels
from longtail.trainer.distributed.group import ProcessGroup
from longtail.trainer.evaluation.feature_table import FeatureTable
from longtail.trainer.evaluation.features import FeatureCache
from longtail.trainer.inference.inputs import check_count
from longtail.trainer.inference.loading import BATCH_SIZE, loader_for, placed
from longtail.trainer.model.files import read_model
from longtail.trainer.report.review import EXAMPLES_PER_CLASS, MOST_IMAGES, Proposal, review_page

PAGE = "audit.html"


class DoubtfulLabel(NamedTuple):
    """A training image whose label the other images speak against.

    Attributes:
        source: Where the image came from, as its set records it.
        label: The class that it has.
        suggested: The likeliest other class.
        doubt: The estimated probability that `label` is wrong.
    """

    source: str
    label: str
    suggested: str
    doubt: float


def audit_labels(run: Path, shard_set: ShardSet, top: int | None, page: Path | None) -> list[DoubtfulLabel]:
    """The `top` most doubtful labels, or those that are likelier wrong than right. Writes their page too."""
    if top is not None:
        check_count(top, "top")
    if page:
        check_new(page)
    split = shard_set.split("train")
    class_ids, labels = np.unique(split.labels, return_inverse=True)
    if len(class_ids) < 2:
        raise UserError(f"{shard_set.folder} has training images of one class only, so no label can be wrong.")
    doubts = doubt_labels(_features(run, split), labels)
    order, suggested = doubts.order, doubts.suggested
    rows = order[: top or np.count_nonzero(doubts.doubt > 0.5)].tolist()
    names, sources = [shard_set.classes[class_id] for class_id in class_ids], split.sources()
    found = [
        DoubtfulLabel(sources[row], names[labels[row]], names[suggested[row]], float(doubts.doubt[row])) for row in rows
    ]
    say(summary := _summary(doubts))
    shown = dict(zip(rows[:MOST_IMAGES], found, strict=False))
    proposals = [
        Proposal(item.source, partial(split.pixels, row), [item.suggested], f"Doubt {item.doubt:.2f}", item.label)
        for row, item in shown.items()
    ]
    if len(found) > len(shown):
        summary += f" The first {len(shown):,} of the {len(found):,} listed are shown."
    surest_first = np.concatenate([order[::-1], np.setdiff1d(np.arange(len(labels)), order)])

    def examples_of(name: str) -> list[np.ndarray]:
        members = surest_first[labels[surest_first] == names.index(name)][:EXAMPLES_PER_CLASS].tolist()
        return [split.pixels(row) for row in members if row not in shown or row == members[0]]

    counts = dict(zip(shard_set.classes, split.record.counts, strict=True))
    _write_page(run, page, review_page("audit", summary, proposals, counts, examples_of))
    return found


def _summary(doubts: Doubts) -> str:
    judged, rate, likely = len(doubts.order), doubts.error_rate, int(np.count_nonzero(doubts.doubt > 0.5))
    text = f"{likely:,} of {judged:,} training labels are more likely wrong than right."
    if rate >= MOST_WRONG:
        text += " That is no all-clear: this model's features hardly tell these classes apart. Try `linear-probe`."
    elif (wrong := round(rate * judged)) > max(1, likely):
        text += f" Up to about {wrong:,} are wrong in all; --top {wrong} lists that many."
    if alone := len(doubts.doubt) - judged:
        text += f" Not judged, for being alone in their class: {alone:,}."
    return text


def _features(run: Path, split: Split) -> FeatureTable:
    """In the run's precision, so that those which it left in the cache serve."""
    group = ProcessGroup()
    network = placed(read_model(run), group.device)
    if (results := results_if_whole(run)) and results.get("device") == group.device.type:
        network.autocast = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(results["precision"])
    features = FeatureCache(group, BATCH_SIZE).of(network, loader_for(network, split, group.device))
    if not all(values.sum().isfinite() for _, values in features.chunks()):
        raise UserError(f"The features that {run} gives are not finite, so it cannot judge labels.")
    return features


def _write_page(run: Path, page: Path | None, html: str) -> None:
    if page:
        write_new(page, html)
    else:
        try:
            write_atomically(page := run / PAGE, html)
        except OSError as error:
            reason = explain(error) if run.is_dir() else "the model has no folder"
            say(f"The review page was not written ({reason}). Give --out FILE.html for it.")
            return
    say(f"Review them in {page}")
