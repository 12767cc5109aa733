"""Printing a result's scores, and the caveats (remarks) that are shown with them."""

from collections.abc import Mapping
from typing import Any

from longtail.common.terminal import show, show_table
from longtail.common.text import counted
from longtail.trainer.report.formatting import (
    FURTHER_TITLES,
    SCORE_TITLES,
    interval_text,
    percent,
    score_text,
    support_of,
)

FEW_IMAGES = 30  # With fewer images than this, the interval around an accuracy of 50% is over 30 points wide.
NAMES_SHOWN = 5
USUAL_CONFIDENCE = 0.8


def remarks(results: Mapping[str, Any]) -> list[str]:
    """Return every remark on the results of a run or of `eval`."""
    return [*about_images(results), *about_figures(results), *_val_against_test(results), *_about_holdout(results)]


def about_images(results: Mapping[str, Any]) -> list[str]:
    """Return remarks on which images were scored, and which were left out."""
    split, left_out, lines = results["split"], results["left_out"], []
    if not results["images"]:
        lines.append("There is no score: no image is left that did not train the model and has one of its classes.")
        if split == "train" and "stages" in results:
            lines[-1] = "The model is trained, but has no score: the set has no val or test images."
        lines[-1] += " Score it on other images with `longtail eval`."
    elif split == "train" and "stages" in results:
        lines.append("These are scores on the training images, and say nothing about new ones.")
    if count := left_out["trained_on"]:
        lines.append(f"Left out: {counted(count, 'image')} that trained the model, or a model that it learnt from.")
    if count := left_out["unknown_class"]:
        names = results.get("unknown_classes", [])
        listing = ", ".join(map(repr, names[:NAMES_SHOWN])) + (", ..." if len(names) > NAMES_SHOWN else "")
        lines.append(
            f"Left out: {counted(count, 'image')} of classes that the model lacks{f': {listing}' if names else ''}."
        )
    if pooled := results.get("by_group"):
        lines.append(_about_groups(pooled, results.get("by_image")))
    if count := results.get("unreadable"):
        lines.append(f"Left out: {counted(count, 'image')} that could not be used.")
    if count := results["trained_on_kept"]:
        lines.append(
            f"The published {split} split is scored whole, with {counted(count, 'image')} that also trained the model."
        )
    if not results["knows_training_images"] and results["images"]:
        lines.append(
            "Cannot tell whether all of these images are new to the model: it, or a model that it learnt from, lacks "
            "the full record of its training images. An export recognises only unchanged files, so score the run's "
            "folder instead."
        )
    if others := results.get("other_splits"):
        listing = ", ".join(f"{name} ({images:,})" for name, images in others.items())
        lines.append(f"Not scored: {listing}. Choose with --split NAME, or --split all.")
    if (refit := results.get("refit")) and not refit["scored"]:
        lines.append(
            f"These figures are the holdout's, of the model before refitting. The shipped model was then trained on "
            f"all {refit['images']:,} images of train and val, and has no score of its own."
        )
    elif refit:
        lines.append(f"The model was refitted on all {refit['images']:,} images of train and val.")
    return lines + [
        f"The set differs from the published {results['dataset']}: {text}" for text in results["differences"]
    ]


def _about_groups(pooled: Mapping[str, Any], by_image: Mapping[str, Any] | None) -> str:
    answers = f"one answer for each {pooled['kind']} ({counted(pooled['groups'], 'group')})"
    if by_image:
        line = f"These figures are for {answers}. Image by image, {score_text(by_image)} on {by_image['images']:,}."
    else:
        line = f"With {answers}, as --pool gives it, {score_text(pooled)}."
    if pooled["images"] > pooled["groups"]:
        line += " A group that holds several classes is scored once for each."
    return line


def about_figures(results: Mapping[str, Any]) -> list[str]:
    """Return warnings about figures that rest on few images, or on only some of the classes."""
    if not results["images"]:
        return []
    support = {"balanced" if name == "all" else name: found for name, found in results["support"].items()}
    lines = []
    if partial := [
        f"{name} {found['classes_scored']:,} of {found['classes']:,}"
        for name, found in support.items()
        if found["classes_scored"] < found["classes"]
    ]:
        lines.append(f"Only some classes have images to score: {', '.join(partial)}.")
    if results["images"] < FEW_IMAGES:
        lines.append(f"Few images: every figure rests on at most {results['images']}, so go by the intervals.")
    elif few := [f"{name} on {found['images']}" for name, found in support.items() if 0 < found["images"] < FEW_IMAGES]:
        lines.append(f"Few images: {', '.join(few)}, so go by the interval.")
    return lines


def _val_against_test(results: Mapping[str, Any]) -> list[str]:
    """Return a warning if the val score and the final (test) score have confidence intervals that do not overlap.

    The scores compared are balanced accuracies, since top-1 differs whenever two splits have different class
    proportions.
    """
    val, own = results.get("val"), results["intervals"].get("balanced_top1")
    if not val or not own or (val["interval"][0] <= own[1] and own[0] <= val["interval"][1]):
        return []
    cause = (
        "Val may be too like the training images, as when photos come in bursts"
        if val["balanced_top1"] > results["balanced_top1"]
        else "The two splits hold different kinds of image"
    )
    return [
        f"Val and {results['split']} disagree: balanced accuracy is {val['balanced_top1']:.1f} "
        f"({val['interval'][0]:.1f} to {val['interval'][1]:.1f}) on {counted(val['images'], 'val image')}, and "
        f"{results['balanced_top1']:.1f} ({own[0]:.1f} to {own[1]:.1f}) here. {cause}."
    ]


def _about_holdout(results: Mapping[str, Any]) -> list[str]:
    lines = []
    if results["automatic_holdout"] and results["split"] == "val" and results["images"]:
        if backbone := results.get("holdout_redrawn_with"):
            lines.append(
                f"Val was drawn again from train and val, keeping together the photos that {backbone} finds alike. "
                "Photos from another place or camera may still score lower."
            )
        else:
            lines.append("Val was cut from the same photos as train, so expect photos from elsewhere to score lower.")
    if results["automatic_holdout"] and "stages" in results and not results.get("refit"):
        lines.append("To train the shipped model on the held-out images too, run the same command with refit=true.")
    return lines


def show_scores(results: Mapping[str, Any]) -> None:
    """Print the scores and remarks of a run or of `eval`."""
    rows = [
        _row(title, results, key, support_of(results, key))
        for key, title in (SCORE_TITLES | FURTHER_TITLES).items()
        if results[key] is not None
    ]
    for rank, scores in results["taxonomy"].items():
        keys = [key for key in ("top1", "balanced_top1") if scores[key] is not None]
        rows += [_row(f"{rank}: {SCORE_TITLES[key]}", scores, key, scores) for key in keys]
    unit = "groups" if results.get("by_image") else "images"
    if rows:
        before_refitting = results.get("refit") and not results["refit"]["scored"]
        split = f"{results['split']}, before refitting" if before_refitting else results["split"]
        show_table([split, "%", "95% interval", unit, "classes"], rows)
    if results["answers"]:
        _show_answers(min(results["answers"], key=lambda row: abs(row["confidence"] - USUAL_CONFIDENCE)), unit)
    for remark in remarks(results):
        show(remark)


def _show_answers(answers: Mapping[str, Any], unit: str) -> None:
    by_rank = [*answers["ranks"].items(), *([("any rank", answers)] if len(answers["ranks"]) > 1 else [])]
    rows = [
        [rank, f"{row['images']:,}", percent(row["answered"]), percent(row["accuracy"]), interval_text(row["interval"])]
        for rank, row in by_rank
    ]
    show("")
    show_table([f"answered at {answers['confidence']:g}", unit, "% of all", "% right", "95% interval"], rows)


def _row(title: str, scores: Mapping[str, Any], key: str, support: dict[str, int]) -> list[str]:
    classes = f"{support['classes_scored']:,} of {support['classes']:,}"
    return [title, percent(scores[key]), interval_text(scores["intervals"][key]), f"{support['images']:,}", classes]
