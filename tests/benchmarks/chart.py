"""Draws the README's chart from the table of CIFAR-LT in docs/results.md.

python -m tests.benchmarks.chart
"""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[2] / "docs"
OURS, PAPERS = "#c2410c", "#475569"
LABELLED_BELOW = {("bag-of-tricks", "ResNet-32"), ("sprint", "ResNet-32")}


def rows():
    """Recipe, network, top-1 and cost on CIFAR-10-LT."""
    section = (DOCS / "results.md").read_text().partition("## From scratch on CIFAR-LT")[2]
    table = re.search(r"(?:^\|.*\n)+", section, re.MULTILINE)[0]
    for line in table.splitlines()[2:]:
        recipe, network, _, top1, cost, *_ = (cell.strip(" `") for cell in line.strip("|").split("|"))
        if top1 and "=" not in recipe:  # The labels of variants would crowd the others.
            yield recipe.partition("`")[0], network, *(float(re.search(r"[\d.]+", cell)[0]) for cell in (top1, cost))


def main():
    figure = Figure((7.5, 3.8), layout="constrained")
    axes = figure.subplots()
    for recipe, network, top1, cost in rows():
        colour, is_below = OURS if recipe.startswith("sprint") else PAPERS, (recipe, network) in LABELLED_BELOW
        axes.plot(cost, top1, "o", color=colour)
        place = {"xytext": (0, -7 if is_below else 7), "ha": "center", "va": "top" if is_below else "bottom"}
        label = f"{recipe}, {top1:.1f}%\n{network.partition(',')[0]}"
        axes.annotate(label, (cost, top1), textcoords="offset points", color=colour, fontsize=9, **place)
    axes.set(xscale="log", xlim=(0.045, 5.5), ylim=(68, 90), ylabel="Top-1 on CIFAR-10-LT, %")
    axes.set_xticks([0.1, 0.3, 1, 3], ["0.1×", "0.3×", "1×", "3×"])
    axes.set_xlabel("CPU time, as a multiple of 200 epochs of ce with ResNet-32")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "time-to-accuracy.png", dpi=110)


if __name__ == "__main__":
    main()
