"""The shape of `results.json`, as far as reports and tables rely on it. docs/scores.md explains every key."""

from typing import Annotated, Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator

from longtail.data_prep.groups import group_support

VERSION = 2
Count = Annotated[int, Field(ge=0, lt=2**53)]
Percent = Annotated[float, Field(ge=0, le=100.001)]
Interval = Annotated[list[Percent], Field(min_length=2, max_length=2)]


class _Checked(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, defer_build=True)


class _Scores(_Checked):
    """A score has an interval, except in the stages and priors of version 1."""

    top1: Percent | None
    intervals: dict[str, Interval] = {}


class _Accuracies(_Scores):
    balanced_top1: Percent | None
    head: Percent | None
    medium: Percent | None
    tail: Percent | None


class _UnderPrior(_Accuracies):
    train_weighted_top1: Percent | None


class _Stage(_Scores):
    name: str
    epochs: Count
    steps: Count
    images: Count = 0
    class_draws: list[Count]


class _Val(_Checked):
    balanced_top1: Percent
    interval: Interval
    images: Count


class _Groups(_Checked):
    model_config = ConfigDict(extra="forbid")
    head_from: Count
    tail_up_to: Count


class _Class(_Checked):
    name: str
    train_count: Count
    support: Count
    correct: Count


class _Support(_Checked):
    images: Count
    classes_scored: Count
    classes: Count


class _LeftOut(_Checked):
    trained_on: Count | None
    unknown_class: Count


class _Bin(_Checked):
    images: Count
    confidence: Percent
    accuracy: Percent


class _Calibration(_Checked):
    error: Percent | None
    bins: list[_Bin]


class _Threshold(_Checked):
    threshold: float
    images: Count
    answered: Percent
    accuracy: Percent
    interval: Interval


class _Refit(_Checked):
    images: Count
    scored: bool


class ResultsV1(_Accuracies):
    recipe: str
    preset: str
    model: str
    seed: Count
    split: str
    fingerprint: str
    dataset: str | None
    differences: list[str]
    total_epochs: Count
    parameters: Count
    seconds: float
    groups: _Groups
    prior: str
    by_prior: dict[str, _UnderPrior]
    calibration: _Calibration
    per_class: list[_Class]
    stages: list[_Stage]

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if not any(row.train_count for row in self.per_class):
            raise ValueError("no class has training images")
        if any(len(stage.class_draws) != len(self.per_class) for stage in self.stages):
            raise ValueError("class_draws and per_class differ in length")
        scores = ("top1", "balanced_top1", "head", "medium", "tail", "top5", "macro_precision", "macro_f1")
        if any(getattr(self, key, None) is not None and key not in self.intervals for key in scores):
            raise ValueError("a score has no interval")
        return self


class Results(ResultsV1):
    top5: Percent | None
    macro_precision: Percent | None
    macro_f1: Percent | None
    images: Count
    classes_scored: Count
    support: dict[str, _Support]
    left_out: _LeftOut
    trained_on_kept: Count
    knows_training_images: bool
    split_fingerprint: str
    automatic_holdout: bool
    forward_passes: Count | None
    thresholds: list[_Threshold]
    predicted_counts: list[Count] | None
    val: _Val | None
    refit: _Refit | None

    @model_validator(mode="after")
    def _new_parts_agree(self) -> Self:
        if self.predicted_counts is not None and len(self.predicted_counts) != len(self.per_class):
            raise ValueError("predicted_counts and per_class differ in length")
        if self.support.keys() != {"all", "head", "medium", "tail"}:
            raise ValueError("support lacks a group")
        return self


def upgraded(stored: dict[str, Any]) -> dict[str, Any]:
    """Results of version 1 with today's keys. It scored every image of the split, and recorded less about them."""
    counts, scored = (np.array([row[key] for row in stored["per_class"]]) for key in ("train_count", "support"))
    support = group_support(counts, scored, **stored["groups"])
    unrecorded = ("top5", "macro_precision", "macro_f1", "forward_passes", "predicted_counts", "val", "refit")
    return stored | {
        **dict.fromkeys(unrecorded),
        "images": support["all"]["images"],
        "classes_scored": support["all"]["classes_scored"],
        "support": support,
        "left_out": {"trained_on": None, "unknown_class": 0},
        "trained_on_kept": 0,
        "knows_training_images": False,
        "split_fingerprint": f"{stored['fingerprint']}/{stored['split']}",
        "automatic_holdout": False,
        "thresholds": [],
    }
