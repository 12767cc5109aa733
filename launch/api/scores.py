"""Scoring a model from Python."""

from collections.abc import Iterable, Mapping
from typing import Any

from longtail.common.files import AnyPath, local_path
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.data_prep.sources.catalog import ReadOptions
from longtail.data_prep.storage.staging import set_location
from longtail.trainer.config.settings.user_code import Code


def evaluate(
    run: AnyPath,
    data: AnyPath | ShardSet,
    *,
    split: str | None = None,
    prior: AnyPath | Mapping[str, float] | None = None,
    taxonomy: AnyPath | None = None,
    confidence: float | None = None,
    root: AnyPath | None = None,
    path_column: str | int | None = None,
    label_column: str | int | None = None,
    split_column: str | int | None = None,
    query: str | None = None,
    class_depth: int | None = None,
    skip_bad: bool = False,
    cache: AnyPath | None = None,
    cache_gb: float | None = None,
    code: Iterable[Code] = (),
) -> dict[str, Any]:
    """Score a model on labelled images, without those that trained it or whose class it lacks.

    Args:
        run: A finished run's folder, or a model in safetensors or ONNX.
        data: A shard set or its URL, class folders, a label file, or tars. Classes are matched by name.
        split: The split to score, or "all". By default test, or else val, or else all the images.
        prior: The class distribution to predict with: "balanced", "train", a table of class names and counts, or
            counts by class name. By default the model's own.
        taxonomy: A table with a row for each class and a column for each coarser rank, each of which is scored too.
        confidence: The probability that an answer must reach. `answers` then has the images answered at each rank.
        root, path_column, label_column, split_column, query, class_depth: How to read the images, as for `shard`.
        skip_bad: Leave out and count the images that cannot be read, in place of refusing them.
        cache: A local folder to copy a shard set's split to first.
        cache_gb: The most that the copy may take; by default what fits. Other images are read where they lie.
        code: Files, classes or functions of yours that define the model's backbone or head. Files are run.

    Returns:
        What `longtail eval --json` prints: `top1`, `balanced_top1`, `head`, `medium`, `tail` and others in percent,
        their `intervals`, the number of `images` and `classes_scored`, and how many were `left_out`. The scores are
        None if no image is left. docs/scores.md lists every key.

    Raises:
        UserError: The model, the images or a table cannot be read, or the model's logits are not finite,
            or `prior` is given for a model whose own is unknown.
    """
    from longtail.trainer.inference.evaluate import Images, evaluate_run
    from longtail.trainer.model.user_backbone import allow_code

    allow_code(code)
    given: dict[str, Any] = {
        "root": root,
        "path_column": path_column,
        "label_column": label_column,
        "split_column": split_column,
    }
    reading = ReadOptions(**given, query=query, class_depth=class_depth, keep_case=True)
    images = Images(set_location(data), reading, split, cache, cache_gb, skip_bad)
    return evaluate_run(local_path(run, "The run"), images, prior, taxonomy, confidence)
