"""The types of a split's scores and of `results.json`. docs/scores.md explains every key."""

from typing import Annotated, NotRequired

from pydantic import ConfigDict, Field, with_config
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

Count = Annotated[int, Field(ge=0, lt=2**53)]
Percent = Annotated[float, Field(ge=0, le=100.001)]
Interval = Annotated[list[Percent], Field(min_length=2, max_length=2)]


class Accuracies(TypedDict):
    top1: Percent | None
    balanced_top1: Percent | None
    head: Percent | None
    medium: Percent | None
    tail: Percent | None
    intervals: dict[str, Interval]


class UnderPrior(Accuracies):
    train_weighted_top1: Percent | None


@with_config(ConfigDict(strict=True, extra="forbid"))
class GroupLimits(TypedDict):
    head_from: Count
    tail_up_to: Count


class ClassScore(TypedDict):
    name: str
    train_count: Count
    support: Count
    correct: Count


class Support(TypedDict):
    images: Count
    classes_scored: Count
    classes: Count


class LeftOut(TypedDict):
    trained_on: Count | None
    unknown_class: Count


class CalibrationBin(TypedDict):
    images: Count
    confidence: Percent
    accuracy: Percent


class Calibration(TypedDict):
    error: Percent | None
    temperature: float
    bins: list[CalibrationBin]


class Answered(TypedDict):
    images: Count
    answered: Percent
    accuracy: Percent | None
    interval: Interval | None


class Threshold(Answered):
    threshold: float


class Answers(Answered):
    confidence: float
    ranks: dict[str, Answered]


class RankScores(Support):
    top1: Percent | None
    balanced_top1: Percent | None
    intervals: dict[str, Interval]


class GroupScores(RankScores):
    """The accuracy with one prediction per group of images. `images` counts a group once for each class in it."""

    kind: str
    groups: Count


class MixScore(TypedDict):
    top1: Percent
    interval: Interval


class Evaluation(Accuracies):
    """A model's scores on one split."""

    top5: Percent | None
    macro_precision: Percent | None
    macro_f1: Percent | None
    images: Count
    classes_scored: Count
    left_out: LeftOut
    trained_on_kept: Count
    knows_training_images: bool
    split_fingerprint: str | None  # None for older runs, which did not record it.
    support: dict[str, Support]
    groups: GroupLimits
    prior: str | None
    by_prior: dict[str, UnderPrior]
    calibration: Calibration
    thresholds: list[Threshold]
    taxonomy: dict[str, RankScores]
    by_group: NotRequired[GroupScores]
    answers: list[Answers]
    test_mixes: dict[str, MixScore]
    confusions: list[dict[str, Count]]
    per_class: list[ClassScore]
    predicted_counts: list[Count] | None


class StageSummary(TypedDict):
    """One stage's entry in the results. If the stage was scored, it also has the keys of `Accuracies`."""

    name: str
    epochs: Count
    steps: Count
    top1: Percent | None
    intervals: NotRequired[dict[str, Interval]]
    images: NotRequired[Count]
    class_draws: list[Count]


class ValScore(TypedDict):
    balanced_top1: Percent
    images: Count
    interval: Interval


class History(TypedDict):
    seconds: float
    cpu_seconds: float | None  # The CPU time of rank 0 only. None for older runs, which did not record it.
    val: ValScore | None  # This is the last epoch's score.
    stages: list[StageSummary]


class Refit(TypedDict):
    images: Count
    scored: bool
    holdout: NotRequired[dict[str, object]]  # The accuracies from before the model was retrained on train + val.


class Hardware(TypedDict):
    world_size: Count
    backend: str
    device: str
    precision: str
    batch_norm_batch: Count | None


@with_config(ConfigDict(strict=True, allow_inf_nan=False, extra="allow"))
class Results(Hardware, Evaluation, History):
    """The results of a finished run, as the plain dictionary in `results.json` and `Run.results`."""

    version: int
    recipe: str
    preset: str
    seed: Count
    model: str
    batch_size: Count
    split: str
    fingerprint: str
    dataset: str | None
    differences: list[str]
    automatic_holdout: bool
    # The backbone whose features were used to choose `val` again, or None if the run kept the data set's `val`.
    holdout_redrawn_with: str | None
    total_epochs: Count
    forward_passes: Count | None
    parameters: Count
    refit: Refit | None
    taxonomy_checksum: str | None
    # For each class, how many images the `start=` model classified correctly. None for a class that it did not have.
    correct_at_start: list[Count | None] | None
