"""Formatting scores for logs, terminals and pages."""

from collections.abc import Mapping
from typing import Any

from longtail.common.text import counted

SCORE_TITLES = {"top1": "top-1", "balanced_top1": "balanced", "head": "head", "medium": "medium", "tail": "tail"}
FURTHER_TITLES = {"top5": "top-5", "macro_precision": "precision", "macro_f1": "macro-F1"}


def percent(value: float | None) -> str:
    return "–" if value is None else f"{value:.1f}"


def interval_text(interval: list[float] | None) -> str:
    return " to ".join(map(percent, interval or ()))


def support_of(results: Mapping[str, Any], score: str) -> dict[str, int]:
    """Return the numbers of images and classes that a score was computed on."""
    return results["support"].get(score, results["support"]["all"])


def score_text(scores: Mapping[str, Any]) -> str:
    """Format top-1 and the balanced accuracy with their intervals."""
    keys = ("top1", "balanced_top1")
    return ", ".join(
        f"{SCORE_TITLES[key]} {scores[key]:.1f} ({interval_text(scores['intervals'][key])})" for key in keys
    )


def score_line(scores: Mapping[str, Any], prefix: str = "") -> str:
    """Format an epoch's or a stage's scores as one line. For an epoch's record, give the `prefix` "val_"."""
    own = {key.removeprefix(prefix): value for key, value in scores.items() if key.startswith(prefix)}
    left_out = sum(filter(None, own["left_out"].values()))
    line = f"{score_text(own)} on {counted(own['images'], 'image')}"
    return f"{line}, {left_out:,} left out" if left_out else line
