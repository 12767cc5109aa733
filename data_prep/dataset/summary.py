"""The summary of a shard set that `shard` and `inspect` print."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from longtail.common.terminal import show, show_table
from longtail.common.text import counted, some
from longtail.data_prep.dataset.class_groups import HEAD_FROM, TAIL_UP_TO, class_groups
from longtail.data_prep.dataset.decisions import ClassDecision, Decision
from longtail.data_prep.dataset.manifest import Manifest, Reject
from longtail.data_prep.dataset.migrations import UNKEYED
from longtail.data_prep.images.identity import id_text

CLASS_ROWS = 20
BAR_WIDTH = 30
LISTED = 10


def summarise(manifest: Manifest) -> dict[str, Any]:
    """Return what `inspect --json` prints."""
    summary = manifest.model_dump(exclude={"splits", "decisions"}) | {"fingerprint": manifest.fingerprint}
    summary["decisions"] = list(map(_decision_summary, manifest.decisions))
    summary["splits"] = {
        name: split.model_dump(include={"images", "counts", "fingerprint"}) for name, split in manifest.splits.items()
    }
    if "train" in manifest.splits:
        coarse = manifest.coarse_labels("train")
        counts, summary["coarse_labels"] = coarse.counts, list(compress(manifest.classes, coarse.levels))
        summary["imbalance"] = float(counts.max() / counts[counts > 0].min())
        summary["groups"] = {
            name: {"classes": int(members.sum()), "images": int(counts[members].sum())}
            for name, members in class_groups(counts).items()
        }
    return summary


def _decision_summary(decision: Decision) -> dict[str, Any]:
    if isinstance(decision, ClassDecision):
        return decision.model_dump(exclude={"key"})
    return {"action": decision.action, "longtail_id": id_text(decision.image_id), "label": decision.label}


def show_summary(manifest: Manifest) -> None:
    summary = summarise(manifest)
    sizes = ", ".join(f"{name} {split.images:,}" for name, split in manifest.splits.items())
    classes = counted(len(manifest.classes), "class")
    show(f"{classes}; images: {sizes}; {manifest.storage}; fingerprint {manifest.fingerprint}\n")
    _show_distribution(manifest)
    if "groups" in summary:
        show(f"\nImbalance {summary['imbalance']:,.1f} (largest class over smallest)")
        bounds = (f"{HEAD_FROM} or more", f"{TAIL_UP_TO + 1} to {HEAD_FROM - 1}", f"1 to {TAIL_UP_TO}")
        for (name, group), bound in zip(summary["groups"].items(), bounds, strict=True):
            members = f"{counted(group['classes'], 'class')}, {counted(group['images'], 'image')}"
            show(f"  {name} ({bound} images): {members}")
        if names := summary["coarse_labels"]:
            images = counted(manifest.coarse_labels("train").images, "image")
            show(f"  these include {images} with a coarse label, shared among its species: {some(names, 3)}")
        if untrained := manifest.splits["train"].counts.count(0):
            show(f"  no training image, so never predicted: {counted(untrained, 'class')}")
    if manifest.taxonomy:
        show(f"Taxonomy: {', '.join(f'{rank.title} ({len(rank.names):,})' for rank in manifest.taxonomy.ranks)}")
    if manifest.passed_over:
        show(f"Passed over {manifest.passed_over:,} hidden, system or non-image files.")
    for difference in manifest.differences:
        show(f"Differs from the published {manifest.dataset}: {difference}")
    if manifest.automatic_holdout:
        show(
            "val is an automatic holdout. A run with a pretrained backbone draws it again, by that backbone's features."
        )
    if any(UNKEYED in split.group_kinds for split in manifest.splits.values()):
        show("Its group ids can be guessed from their hashes. Hand on a copy instead: longtail shard SET --out COPY")
    if manifest.relabelled:
        show(f"Relabelled since the set before: {len(manifest.relabelled):,}. `longtail inspect --json` lists them.")
    for line in reject_lines(manifest.rejected, "`longtail inspect --json`"):
        show(f"Rejected {line}")
    for duplicate in manifest.duplicates[:LISTED]:
        show(f"{duplicate.copies} identical images {duplicate.reason}: {', '.join(duplicate.sources)}")
    if len(manifest.duplicates) > LISTED:
        show(f"`longtail inspect --json` lists all {len(manifest.duplicates):,} sets of identical images.")


def reject_lines(rejects: Sequence[Reject], full_list: str | None = None) -> list[str]:
    """Return message lines for a few rejected images, chosen to show as many different reasons as possible.

    `full_list` tells the user where to find the complete list.
    """
    seen: Counter[str] = Counter()
    turns = []
    for reject in rejects:
        kind = re.sub(r"\d+|'.*'|:.*", "", reject.reason)
        turns.append(seen[kind])
        seen[kind] += 1
    shown = sorted(np.argsort(turns, kind="stable")[:LISTED])
    lines = [f"{rejects[row].source}: {rejects[row].reason}" for row in shown]
    if len(rejects) > LISTED:
        lines.append(f"{len(rejects) - LISTED:,} more" + (f": {full_list} lists them all" if full_list else ""))
    return lines


def _show_distribution(manifest: Manifest) -> None:
    """Chart the class sizes from largest to smallest. If there are many classes, an evenly spaced sample is shown."""
    counts = np.array((manifest.splits.get("train") or next(iter(manifest.splits.values()))).counts)
    order = np.argsort(-counts, kind="stable")
    ranks = np.unique(np.linspace(0, len(order) - 1, CLASS_ROWS).round().astype(int))
    rows = [
        [
            manifest.classes[label],
            "█" * int(np.ceil(BAR_WIDTH * counts[label] / counts.max())),
            f"{rank + 1:,}",
            *(f"{split.counts[label]:,}" for split in manifest.splits.values()),
        ]
        for rank, label in zip(ranks, order[ranks], strict=True)
    ]
    show_table(["class", "", "rank", *manifest.splits], rows, text_columns=2)
