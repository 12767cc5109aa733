"""A report's charts, each as an SVG file in base64. Their size does not grow with the number of classes."""

import base64
import io
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from longtail.data_prep.dataset.class_groups import class_groups
from longtail.trainer.report.remarks import FEW_IMAGES

GROUP_COLOURS = {"head": "#0072b2", "medium": "#009e73", "tail": "#d55e00"}
INK = "#333333"
MANY_CLASSES = 200
COUNT_BINS = 12
FEW_EPOCHS = 3
# Leaving text for the browser to render halves the drawing time. A fixed `hashsalt` makes the SVG reproducible.
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "longtail", "text.parse_math": False, "font.size": 9}
WATCHED = {"val_balanced_top1": "balanced", "val_head": "head", "val_medium": "medium", "val_tail": "tail"}


def run_charts(results: Mapping[str, Any], epochs: list[dict[str, Any]]) -> dict[str, str | None]:
    """Return the charts by name. A chart is None if there are too few images or epochs for it to show anything."""
    has_enough = results["images"] >= FEW_IMAGES
    # The val split may have changed while the run was stopped. Plot only the scores that were measured on the latest
    # version of it.
    latest = next((epoch["val_split_fingerprint"] for epoch in epochs[::-1] if "val_split_fingerprint" in epoch), None)
    watched = [epoch for epoch in epochs if epoch.get("val_split_fingerprint", latest) == latest]
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        return {
            "by_count": accuracy_by_count(results) if has_enough else None,
            "draws": draws_by_class(results),
            "loss": curves(epochs, {"loss": "loss"}, "training loss"),
            "val": curves(watched, WATCHED, "val accuracy (%)"),
            "calibration": calibration(results) if has_enough and results["calibration"]["bins"] else None,
            "thresholds": accuracy_by_share(results) if has_enough and results["thresholds"] else None,
        }


def accuracy_by_count(results: Mapping[str, Any]) -> str:
    """Plot each class's accuracy against its number of training images."""
    scored = [row for row in results["per_class"] if row["support"] and row["train_count"]]
    counts = np.array([row["train_count"] for row in scored])
    accuracy = np.array([100 * row["correct"] / row["support"] for row in scored])
    axes = _axes("training images of the class", "accuracy (%)")
    dots: dict[str, Any] = (
        {"s": 6, "alpha": 0.25, "rasterized": True} if len(scored) > MANY_CLASSES else {"s": 30, "alpha": 0.7}
    )
    for name, members in class_groups(counts, **results["groups"]).items():
        if members.any():
            axes.scatter(
                counts[members], accuracy[members], color=GROUP_COLOURS[name], label=name, linewidths=0, **dots
            )
    if len(scored) > 2 * COUNT_BINS:
        bins = np.digitize(counts, np.geomspace(counts.min(), counts.max() + 1, COUNT_BINS + 1))
        means = [(counts[bins == at].mean(), accuracy[bins == at].mean()) for at in np.unique(bins)]
        axes.plot(*zip(*means, strict=True), color=INK, label="mean")
    axes.set(xscale="log", ylim=(-3, 103))
    _plain_log_ticks(axes.xaxis)
    return _svg(axes)


def draws_by_class(results: Mapping[str, Any]) -> str:
    """Plot how many images of each class the set has, and how many each stage drew per epoch."""
    counts = np.array([row["train_count"] for row in results["per_class"]])
    order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    ranks = np.arange(1, len(order) + 1)
    axes = _axes("class, from commonest to rarest", "images per epoch")
    steps = np.flatnonzero(np.diff(counts[order], prepend=0, append=0))
    axes.fill_between(
        steps + 0.5, 0.5, np.append(counts[order], 1)[steps], step="post", color="#dddddd", label="in the set"
    )
    for stage in results["stages"]:
        if stage["epochs"]:
            shown = np.array(stage["class_draws"])[order] / stage["epochs"]
            # Neighbouring classes are averaged, since thousands of noisy points would blur into a band.
            shown = np.concatenate(
                [np.full(len(run), run.mean()) for run in np.array_split(shown, min(len(shown), MANY_CLASSES))]
            )
            axes.plot(
                ranks, shown, marker="o" if len(order) <= 20 else "", linewidth=1, label=f"shown in {stage['name']}"
            )
    axes.set(yscale="log")
    axes.set_ylim(bottom=0.5 * counts[order].min())
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _plain_log_ticks(axes.yaxis)
    return _svg(axes)


def curves(epochs: list[dict[str, Any]], series: dict[str, str], title: str) -> str | None:
    """Plot metrics over the epochs, with the stages marked. `series` maps each metric's key to its label."""
    present = {key: label for key, label in series.items() if any(epoch.get(key) is not None for epoch in epochs)}
    if not present or len(epochs) < FEW_EPOCHS:
        return None
    axes = _axes("epoch", title)
    for number, (stage, group) in enumerate(groupby(epochs, key=lambda epoch: epoch["stage"])):
        own = list(group)
        start = own[0]["epoch"] - 0.5
        axes.axvspan(start, own[-1]["epoch"] + 0.5, color="#f0f0f0" if number % 2 else "white", zorder=0)
        axes.annotate(
            stage if len(own) < len(epochs) else "",
            (start, 0.98),
            xycoords=axes.get_xaxis_transform(),
            xytext=(3, 0),
            textcoords="offset points",
            va="top",
            rotation=90,
            fontsize=8,
            color="#666666",
        )
        for key, label in present.items():
            points = [(epoch["epoch"], epoch[key]) for epoch in own if epoch.get(key) is not None]
            style: dict[str, Any] = {"color": GROUP_COLOURS.get(label, INK), "marker": "." if len(points) < 30 else ""}
            axes.plot([x for x, _ in points], [y for _, y in points], label=None if number else label, **style)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _svg(axes)


def calibration(results: Mapping[str, Any]) -> str:
    """Plot a reliability diagram: the accuracy of each bin of images against their confidence."""
    bins = results["calibration"]["bins"]
    axes = _axes("confidence (%)", "accuracy (%)")
    axes.plot((0, 100), (0, 100), color="#999999", linestyle="--", label="perfectly calibrated")
    confidence, accuracy, images = (
        np.array([row[key] for row in bins]) for key in ("confidence", "accuracy", "images")
    )
    axes.plot(confidence, accuracy, color=INK, linewidth=1)
    axes.scatter(confidence, accuracy, s=8 + 120 * images / images.max(), color=INK, label="area: number of images")
    axes.set(xlim=(-3, 103), ylim=(-3, 103))
    return _svg(axes)


def accuracy_by_share(results: Mapping[str, Any]) -> str:
    """Plot accuracy against coverage (the share of images above the threshold) for each confidence threshold."""
    rows = results["thresholds"]
    axes = _axes("images answered (%)", "accuracy of the answers (%)")
    answered, accuracy = ([row[key] for row in rows] for key in ("answered", "accuracy"))
    low, high = np.array([row["interval"] for row in rows]).T
    axes.fill_between(answered, low, high, color="#dddddd", linewidth=0, label="95% interval")
    axes.plot(answered, accuracy, color=INK, marker=".", linewidth=1, label="confidence threshold")
    labelled = np.inf
    for row in rows:
        if row["answered"] < min(labelled - 8, 100):
            place, labelled = (row["answered"], row["accuracy"]), row["answered"]
            axes.annotate(f"{row['threshold']:g}", place, xytext=(2, 4), textcoords="offset points", fontsize=8)
    axes.set(xlim=(-3, 103))
    return _svg(axes)


def _axes(across: str, up: str) -> Axes:
    figure = Figure(figsize=(5.6, 3.6), dpi=150)
    axes = figure.add_axes((0.12, 0.14, 0.85, 0.73))
    axes.set(xlabel=across, ylabel=up)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _plain_log_ticks(axis: Any) -> None:
    low, high = axis.get_view_interval()
    multiples: Sequence[float] = (1, 2, 5) if high < 1000 * low else (1,)
    axis.set_major_locator(LogLocator(subs=multiples))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
    axis.set_minor_locator(NullLocator())


def _svg(axes: Axes) -> str:
    if axes.get_legend_handles_labels()[1]:
        legend = axes.legend(
            loc="lower left",
            bbox_to_anchor=(0, 1),
            ncols=4 if axes.get_yscale() == "linear" else 3,
            frameon=False,
            fontsize=8,
            borderaxespad=0.2,
        )
        for handle in filter(None, legend.legend_handles):
            handle.set_alpha(1)
    file = io.BytesIO()
    figure: Any = axes.figure
    figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None, "Format": None, "Type": None})
    return base64.b64encode(file.getvalue()).decode()
