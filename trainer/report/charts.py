"""The reports' charts, as PNG in base64, whose size does not grow with the number of classes."""

import base64
import io
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from longtail.data_prep.groups import class_groups

GROUP_COLOURS = {"head": "#0072b2", "medium": "#009e73", "tail": "#d55e00"}
INK = "#333333"
MANY_CLASSES = 200
COUNT_BINS = 12


def accuracy_by_count(results: dict[str, Any]) -> str:
    scored = [row for row in results["per_class"] if row["support"] and row["train_count"]]
    counts = np.array([row["train_count"] for row in scored])
    accuracy = np.array([100 * row["correct"] / row["support"] for row in scored])
    axes = _axes("training images of the class", "accuracy (%)")
    dots: dict[str, Any] = {"s": 6, "alpha": 0.25} if len(scored) > MANY_CLASSES else {"s": 30}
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
    return _png(axes)


def draws_by_class(results: dict[str, Any]) -> str:
    counts = np.array([row["train_count"] for row in results["per_class"]])
    order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    ranks = np.arange(1, len(order) + 1)
    axes = _axes("class, from commonest to rarest", "images per epoch")
    axes.fill_between(
        np.arange(len(order) + 1) + 0.5, 0.5, [*counts[order], 1], step="post", color="#dddddd", label="in the set"
    )
    for stage in results["stages"]:
        if stage["epochs"]:
            shown = np.array(stage["class_draws"])[order] / stage["epochs"]
            # In runs of neighbours, since thousands of noisy points would draw a band.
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
    return _png(axes)


def curves(epochs: list[dict[str, Any]], series: dict[str, str], title: str) -> str | None:
    """Each of `series` (key to label) over the epochs, with the stages marked."""
    present = {key: label for key, label in series.items() if any(epoch.get(key) is not None for epoch in epochs)}
    if not present:
        return None
    axes = _axes("epoch", title)
    for number, (stage, group) in enumerate(groupby(epochs, key=lambda epoch: epoch["stage"])):
        own = list(group)
        start = own[0]["epoch"] - 0.5
        axes.axvspan(start, own[-1]["epoch"] + 0.5, color="#f0f0f0" if number % 2 else "white", zorder=0)
        axes.annotate(
            stage,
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
    return _png(axes)


def calibration(results: dict[str, Any]) -> str:
    bins = results["calibration"]["bins"]
    axes = _axes("confidence (%)", "accuracy (%)")
    axes.plot((0, 100), (0, 100), color="#999999", linestyle="--", label="perfectly calibrated")
    confidence, accuracy, images = (
        np.array([row[key] for row in bins]) for key in ("confidence", "accuracy", "images")
    )
    axes.plot(confidence, accuracy, color=INK, linewidth=1)
    axes.scatter(confidence, accuracy, s=8 + 120 * images / images.max(), color=INK, label="area: number of images")
    axes.set(xlim=(-3, 103), ylim=(-3, 103))
    return _png(axes)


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
    axis.set_minor_formatter(NullFormatter())


def _png(axes: Axes) -> str:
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
    figure.savefig(file, format="png")
    return base64.b64encode(file.getvalue()).decode()
