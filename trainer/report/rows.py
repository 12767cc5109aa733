"""One row of a comparison: a recipe's runs, their mean over seeds, and their difference from another row."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

import numpy as np

from longtail.data_prep.dataset.class_groups import class_groups
from longtail.trainer.evaluation.intervals import interval_over_seeds, paired_difference
from longtail.trainer.report.predictions_file import ScoredAnswers, read_answers

# A difference of two accuracies in percentage points, and its 95% interval.
Difference = tuple[float, list[float]]


@dataclass
class ComparisonRow:
    """One recipe's runs. The methods take a `key` of `results.json`, such as "top1" or "tail".

    Attributes:
        title: The recipe's name in the table.
        runs: The results of each finished seed, by the run's folder.
        failures: The error message of each seed that failed.
    """

    title: str
    runs: dict[Path, Mapping[str, Any]]
    failures: list[str] = field(default_factory=list)

    def values(self, key: str) -> list[Any]:
        """Return `results[key]` for each run, skipping the runs where it is None."""
        return [results[key] for results in self.runs.values() if results[key] is not None]

    def mean(self, key: str) -> float | None:
        """Return the mean over seeds, or None if no run has a value."""
        return statistics.mean(values) if (values := self.values(key)) else None

    def spread(self, key: str) -> float | None:
        """Return the standard deviation over seeds, or None with fewer than two seeds."""
        return statistics.stdev(values) if len(values := self.values(key)) > 1 else None

    def interval(self, key: str) -> list[float] | None:
        """Return the 95% interval of a score's mean, which covers the sampling of both images and seeds."""
        intervals = [found[key] for found in self.values("intervals") if key in found]
        return interval_over_seeds(self.values(key), intervals) if intervals else None

    def differences(self, baseline: "ComparisonRow") -> dict[str, Difference]:
        """Return how far each accuracy lies above the baseline's, on the images that both rows scored.

        The result is empty if the rows were scored on different splits, or a run has no saved predictions.
        """
        fingerprints = {*self.values("split_fingerprint"), *baseline.values("split_fingerprint")}
        if len(fingerprints) != 1 or not self.answers or not baseline.answers:
            return {}
        rows = reduce(np.intersect1d, (answers.rows for answers in self.answers + baseline.answers))
        right, theirs = (
            np.stack([answers.is_right[np.searchsorted(answers.rows, rows)] for answers in row.answers])
            for row in (self, baseline)
        )
        labels = self.answers[0].labels[np.searchsorted(self.answers[0].rows, rows)]
        results = next(iter(self.runs.values()))
        groups = class_groups(np.array([row["train_count"] for row in results["per_class"]]), **results["groups"])
        balancing = 1 / np.bincount(labels)[labels]
        weights = {"top1": np.ones(len(rows)), "balanced_top1": balancing}
        weights |= {name: balancing * members[labels] for name, members in groups.items()}
        same_seeds = sorted(self.values("seed")) == sorted(baseline.values("seed"))
        return {
            key: paired_difference(right, theirs, shares / shares.sum(), same_seeds)
            for key, shares in weights.items()
            if shares.any()
        }

    @cached_property
    def answers(self) -> list[ScoredAnswers]:
        """The runs' saved predictions, in order of seed. The list is empty if any run lacks them."""
        runs = sorted(self.runs.items(), key=lambda run: run[1]["seed"])
        found = [answers for run, results in runs if (answers := read_answers(run, results))]
        return found if len(found) == len(runs) else []
