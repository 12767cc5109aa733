"""Scoring a model from Python."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from longtail.common.errors import UserError
from longtail.common.files import AnyPath, local_path
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.launch.options import Gigabytes, Probability, check_cache_limit, checked
from longtail.trainer.config.settings.user_code import Code


@checked
def evaluate(
    run: AnyPath,
    data: AnyPath | ShardSet,
    *,
    split: str | None = None,
    boxes: AnyPath | None = None,
    box_threshold: Probability | None = None,
    pool: str | int | None = None,
    prior: AnyPath | Mapping[str, float] | None = None,
    taxonomy: AnyPath | None = None,
    confidence: float | None = None,
    only: AnyPath | Collection[str] | None = None,
    context: AnyPath | None = None,
    root: AnyPath | None = None,
    path_column: str | int | None = None,
    label_column: str | int | None = None,
    split_column: str | int | None = None,
    query: str | None = None,
    class_depth: int | None = None,
    skip_bad: bool = False,
    cache: AnyPath | None = None,
    cache_gb: Gigabytes | None = None,
    code: Iterable[Code] = (),
) -> dict[str, Any]:
    """Score a model on labelled images, skipping its own training images and classes that it does not know.

    Args:
        run: A finished run's folder, or a model in safetensors or ONNX.
        data: A shard set or its URL, class folders, a label file, or tars. Classes are matched by name.
        split: The split to score, or "all". Default: test, or else val, or else all the images.
        boxes: A MegaDetector or COCO JSON file of bounding boxes, whose crops are scored. If the model was trained on
            crops and the images are already cropped, give "none".
        box_threshold: As for `shard`.
        pool: A column of the label file, or a group column stored in the shard set. Images with the same value in it
            get one combined prediction, which is scored.
        prior, only, context: As for `predict`.
        taxonomy: A table with a row for each class and a column for each higher rank, such as genus or family. Each
            rank is scored too.
        confidence: The minimum probability for a prediction. The scores then show how many images get a prediction at
            each taxonomic rank.
        root, path_column, label_column, split_column, query, class_depth: As for `shard`.
        skip_bad: Leave out and count the images that cannot be read, instead of refusing them.
        cache, cache_gb: As for `train`.
        code: As for `predict`.

    Returns:
        What `longtail eval --json` prints: `top1`, `balanced_top1`, `head`, `medium`, `tail` and others in percent,
        their `intervals`, the number of `images` and `classes_scored`, and how many were `left_out`. The scores are
        None if no image is left. docs/scores.md lists every key.

    Raises:
        UserError: The model, the images or a table cannot be read, the model's logits are not finite, an option
            would have no effect, or `prior` is given for a model whose own prior is unknown.
    """
    from longtail.data_prep.sources.box_files import open_boxes
    from longtail.data_prep.sources.catalog import ReadOptions
    from longtail.data_prep.storage.buckets import path_at
    from longtail.data_prep.storage.staging import DataSource
    from longtail.trainer.inference.eval_data import EvalData
    from longtail.trainer.inference.evaluate import evaluate_run
    from longtail.trainer.inference.exported_network import is_onnx
    from longtail.trainer.model.files import model_file
    from longtail.trainer.model.user_backbone import allow_code

    model, source = local_path(run, "The run"), DataSource.of(data, cache, cache_gb)
    check_cache_limit(source)
    if code and is_onnx(model_file(model)):
        raise UserError("--code would have no effect on an ONNX file, which holds its whole network. Leave it out.")
    allow_code(code)
    columns: dict[str, Any] = {"path_column": path_column, "label_column": label_column, "split_column": split_column}
    columns |= {"group_column": pool, "group_option": "--pool", "box_file": open_boxes(boxes, box_threshold)}
    root_location = None if root is None else path_at(root, "--root")
    reading = ReadOptions(root=root_location, **columns, query=query, class_depth=class_depth, keep_case=True)
    return evaluate_run(
        model,
        EvalData(source, reading, split, skip_bad, are_crops=boxes is not None),
        prior,
        taxonomy,
        confidence,
        only,
        context,
    )
