"""Exporting a trained model, checking a set's labels with it, and choosing what to label next."""

from collections.abc import Collection, Iterable, Mapping
from itertools import chain
from os import PathLike
from typing import TYPE_CHECKING, Annotated, Literal

from longtail.common.errors import UserError
from longtail.common.files import AnyPath, local_path
from longtail.common.terminal import say
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.data_prep.storage.staging import DataSource, set_location
from longtail.launch.options import Count, Gigabytes, Range, check_cache_limit, checked
from longtail.trainer.config.settings.user_code import Code

if TYPE_CHECKING:
    from longtail.trainer.curation.audit import DoubtfulLabel
    from longtail.trainer.curation.suggest import Suggestion


@checked
def export(
    run: AnyPath,
    *,
    format: Literal["onnx", "safetensors", "pt2", "timm"],
    out: AnyPath,
    prior: AnyPath | Mapping[str, float] | None = None,
    taxonomy: AnyPath | None = None,
    confidence: float | None = None,
    only: AnyPath | Collection[str] | None = None,
    int8: bool = False,
    data: AnyPath | ShardSet | None = None,
    code: Iterable[Code] = (),
    omit_hashes: bool = False,
) -> str:
    """Write a model for use elsewhere, with its class names and preprocessing.

    The prior, checklist, taxonomy and confidence are built into the file.

    Args:
        run: A finished run's folder, or a model in safetensors.
        format: onnx loads in an ONNX runtime, pt2 with torch alone, and safetensors in longtail. timm is a folder
            that timm loads, with a model card for the Hugging Face Hub.
        out: The file or folder to write. It must not exist.
        prior, taxonomy, confidence, only, code: As for `predict`.
        int8: Quantise an ONNX file's backbone, and print its size, speed and accuracy beside the float model's.
        data: The shard set, or its URL, on which an int8 file is calibrated and scored. For timm, the set that
            trained a model with a cosine head, if it has moved.
        omit_hashes: Store no hashes of the training images. Nobody can then check whether the model was trained on a
            given image, but `eval` cannot exclude training images from its scores either.

    Returns:
        The name of the class prior that the exported probabilities assume.

    Raises:
        UserError: `out` exists, the model or the prior cannot be read, or the model's own prior is unknown.
    """
    from longtail.trainer.export.export import export_run
    from longtail.trainer.model.user_backbone import allow_code

    allow_code(code)
    if format != "timm" and int8 != (data is not None):
        raise UserError("--int8 calibrates on the set that --data names. Give both, or neither.")
    if int8 and format != "onnx":
        raise UserError(f"--int8 is for --format onnx, not {format}.")
    location = None if data is None else set_location(data)
    model = local_path(run, "The run")
    return export_run(model, format, local_path(out), prior, taxonomy, confidence, location, omit_hashes, only)


@checked
def audit(
    run: AnyPath,
    data: AnyPath | ShardSet,
    *,
    top: Count | None = None,
    out: AnyPath | None = None,
    cache: AnyPath | None = None,
    cache_gb: Gigabytes | None = None,
    code: Iterable[Code] = (),
) -> "list[DoubtfulLabel]":
    """List the training labels that are probably wrong, each with a suggested class.

    Args:
        run: A finished run's folder, or a model in safetensors. Only its backbone is used.
        data: A shard set's folder or URL. Its classes may differ from the model's.
        top: How many labels to list. Default: those that are more likely wrong than right.
        out: The HTML file for the review page. Default: audit.html in the run's folder.
        cache, cache_gb: As for `train`.
        code: As for `predict`.

    Returns:
        The doubtful labels, the most doubtful first. Each has its `source`, `label`, `suggested` class and `doubt`.

    Raises:
        UserError: The model or the set cannot be read, or `out` is a file other than an earlier audit's page.
    """
    from longtail.trainer.curation.audit import audit_labels
    from longtail.trainer.model.user_backbone import allow_code

    allow_code(code)
    run, page = local_path(run, "The run"), None if out is None else local_path(out)
    return audit_labels(run, _open_set(data, cache, cache_gb, ["train"]), top, page)


@checked
def suggest(
    run: AnyPath,
    paths: AnyPath | Iterable[AnyPath] = (),
    *,
    count: Count,
    listing: AnyPath | None = None,
    out: AnyPath | None = None,
    data: AnyPath | ShardSet | None = None,
    seed: Annotated[int, Range(0)] = 0,
    precision: Literal["fp32", "half"] = "fp32",
    cache: AnyPath | None = None,
    cache_gb: Gigabytes | None = None,
    code: Iterable[Code] = (),
) -> "list[Suggestion]":
    """Choose the unlabelled images that are most worth labelling, and write a page to label them on.

    Args:
        run, precision, code: As for `predict`.
        paths: Images and folders of them. Files that cannot be read are skipped.
        count: How many images to choose, up to 2,000.
        listing: A text file that lists further images, one path per line, or - for standard input.
        out: The HTML file for the review page. It may be the page of an earlier round, which is then replaced.
        data: The labelled set's folder or URL. Its images are not suggested, and the page shows examples from it.
            Default: the set that trained the run, if it has not moved.
        seed: The seed for the images that are drawn at random.
        cache, cache_gb: As for `train`.

    Returns:
        The chosen images, the rarest class first. Each has its `path`, proposed `label` and `reason`.

    Raises:
        UserError: The model or the set cannot be read, `out` is another kind of file, or no image is left to suggest.
    """
    if not listing and isinstance(paths, list | tuple) and not paths:
        raise UserError("Give images or folders of them, or --list FILE.")
    if data is None and (cache is not None or cache_gb is not None):
        raise UserError("--cache and --cache-gb apply to the set that --data names. Give that too, or leave them out.")
    from longtail.trainer.curation.suggest import suggest_images
    from longtail.trainer.inference.inputs import Input, image_files, listed_files
    from longtail.trainer.inference.predictor import Predictor

    run, page = local_path(run, "The run"), None if out is None else local_path(out)
    given = [paths] if isinstance(paths, str | PathLike) else paths
    named = (file for path in given for file in image_files(path))
    listed = listed_files(local_path(listing, "--list")) if listing else ()
    inputs = (Input(str(file), file) for file in chain(named, listed))
    predictor = Predictor(run, code=code, precision=precision)
    if predictor.expects_crops:
        say("This model was trained on crops, so its suggestions are good only if these images are crops too.")
    labelled = None if data is None else _open_set(data, cache, cache_gb)
    return suggest_images(run, predictor, inputs, count, labelled, page, seed)


def _open_set(
    data: AnyPath | ShardSet, cache: AnyPath | None, cache_gb: float | None, splits: list[str] | None = None
) -> ShardSet:
    if isinstance(data, ShardSet) and cache is None and cache_gb is None:
        return data
    source = DataSource.of(data, cache, cache_gb)
    check_cache_limit(source)
    return source.open(splits)
