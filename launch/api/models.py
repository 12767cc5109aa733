"""Exporting a trained model, checking a set's labels with it, and choosing what to label next."""

from collections.abc import Iterable
from itertools import chain
from os import PathLike

from longtail.common.errors import UserError
from longtail.common.files import AnyPath, local_path
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.data_prep.storage.staging import open_set, set_location
from longtail.trainer.config.settings.user_code import Code
from longtail.trainer.curation.audit import DoubtfulLabel, audit_labels
from longtail.trainer.curation.suggest import Suggestion, run_precision, suggest_images
from longtail.trainer.evaluation.priors import PriorChoice
from longtail.trainer.export.export import Format, export_run
from longtail.trainer.inference.inputs import Input, image_files, listed_files
from longtail.trainer.inference.predictor import Predictor
from longtail.trainer.model.user_backbone import allow_code


def export(
    run: AnyPath,
    *,
    format: Format,
    out: AnyPath,
    prior: PriorChoice = None,
    taxonomy: AnyPath | None = None,
    confidence: float | None = None,
    int8: bool = False,
    data: AnyPath | ShardSet | None = None,
    code: Iterable[Code] = (),
) -> str:
    """Write a model as one file with its class names and preprocessing, as `longtail export` does.

    Args:
        run: A finished run or its folder, or a model in safetensors.
        format: "onnx", "pt2" (which loads with torch alone) or "safetensors" (which `Predictor` loads).
        out: The file to write. It must not exist.
        prior: The class distribution to build in, as for `Predictor`. By default the model's own.
        taxonomy, confidence: Build in a coarser answer for when the model is unsure, as for `Predictor`.
        int8: Quantise an ONNX file's backbone, and print its size, speed and accuracy beside the float model's.
        data: For `int8`, the shard set to calibrate and score on, or its URL.
        code: Your own backbone or head, if the model has one, as for `Predictor`.

    Returns:
        The name of the prior that the file assumes.

    Raises:
        UserError: `out` exists, the model or the prior cannot be read, or the model's own prior is unknown.
    """
    allow_code(code)
    if int8 != (data is not None):
        raise UserError("--int8 calibrates on the set that --data names. Give both, or neither.")
    int8_data = None if data is None else set_location(data)
    return export_run(local_path(run, "The run"), format, local_path(out), prior, taxonomy, confidence, int8_data)


def audit(
    run: AnyPath,
    data: AnyPath | ShardSet,
    *,
    top: int | None = None,
    out: AnyPath | None = None,
    cache: AnyPath | None = None,
    cache_gb: float | None = None,
    code: Iterable[Code] = (),
) -> list[DoubtfulLabel]:
    """Find the training labels that are probably wrong, as `longtail audit` does.

    Args:
        run: A finished run or its folder, or a model in safetensors. Only its backbone is used.
        data: A shard set, or its folder or URL. Its classes need not be the model's.
        top: How many to list. By default, those that are more likely wrong than right.
        out: A new HTML file for the review page. By default `audit.html` in the run's folder.
        cache: A local folder to copy the set to first.
        cache_gb: The most that the copy may take; by default what fits. Other images are read where they lie.
        code: Your own backbone or head, if the model has one, as for `Predictor`.

    Returns:
        Each with its `source`, `label`, `suggested` class and `doubt`, the most doubtful first.

    Raises:
        UserError: The model or the set cannot be read, or `out` exists.
    """
    allow_code(code)
    run, page = local_path(run, "The run"), None if out is None else local_path(out)
    if not isinstance(data, ShardSet):
        data = open_set(set_location(data), cache, ["train"], cache_gb)
    return audit_labels(run, data, top, page)


def suggest(
    run: AnyPath,
    paths: AnyPath | Iterable[AnyPath] = (),
    *,
    count: int,
    listing: AnyPath | None = None,
    out: AnyPath | None = None,
    data: AnyPath | ShardSet | None = None,
    seed: int = 0,
    cache: AnyPath | None = None,
    cache_gb: float | None = None,
    code: Iterable[Code] = (),
) -> list[Suggestion]:
    """Choose the unlabelled images that are most worth labelling, as `longtail suggest` does.

    Args:
        run: A finished run or its folder, or a model in safetensors.
        paths: An image file or a folder of them, or any iterable of those. Unreadable files are passed over.
        count: How many to choose, up to 2,000.
        listing: A file with a further path on each line, as `--list`.
        out: A new HTML file for the review page.
        data: The labelled set, or its folder or URL. Its images are not suggested, and the page shows examples from
            it. By default the one that trained the run, if it is still in its place.
        seed: For the share that is drawn at random.
        cache: A local folder to copy the set to first.
        cache_gb: The most that the copy may take; by default what fits. Other images are read where they lie.
        code: Your own backbone or head, if the model has one, as for `Predictor`.

    Returns:
        Each with its `path`, proposed `label` and `reason`, the rarest class first.

    Raises:
        UserError: The model or the set cannot be read, `out` exists, or every image is labelled or unreadable.
    """
    run, page = local_path(run, "The run"), None if out is None else local_path(out)
    given = [paths] if isinstance(paths, str | PathLike) else paths
    named = (file for path in given for file in image_files(path))
    inputs = (
        Input(str(file), file) for file in chain(named, listed_files(local_path(listing, "--list")) if listing else ())
    )
    predictor = Predictor(run, code=code, precision=run_precision(run))
    if data is not None and not isinstance(data, ShardSet):
        data = open_set(set_location(data), cache, cache_gb=cache_gb)
    return suggest_images(run, predictor, inputs, count, data, page, seed)
