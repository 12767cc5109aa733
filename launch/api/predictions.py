"""Predicting and embedding in bulk, into a file."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Literal

from longtail.common.files import AnyPath, local_path
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.launch.options import Count, Probability, checked
from longtail.trainer.config.settings.user_code import Code


@checked
def predict(
    run: AnyPath,
    *paths: AnyPath | ShardSet,
    out: AnyPath,
    listing: AnyPath | None = None,
    split: str | None = None,
    root: AnyPath | None = None,
    path_column: str | int | None = None,
    boxes: AnyPath | None = None,
    box_threshold: Probability | None = None,
    pool: str | int | None = None,
    top_k: Count = 1,
    prior: AnyPath | Mapping[str, float] | None = None,
    taxonomy: AnyPath | None = None,
    confidence: float | None = None,
    only: AnyPath | Collection[str] | None = None,
    context: AnyPath | None = None,
    precision: Literal["fp32", "half"] = "fp32",
    processes: int | str | None = None,
    part: str | None = None,
    code: Iterable[Code] = (),
) -> Path:
    """Predict any number of images into a CSV or Parquet file. To get rows in memory, use `Predictor`.

    Args:
        run: A finished run's folder, or a model in safetensors, ONNX or pt2. Opening a pt2 file can run code in it.
        paths: Images and folders of them, or one shard set, by path or URL. Alternatively, one local table that lists
            images.
        out: The output file, whose name ends in .csv or .parquet. Running the command again resumes or updates it.
        listing: A text file that lists further images, one path or URL per line, or - for standard input.
        split: The shard set's split to predict, or "all". Default: test, or else val, or else train.
        root: The folder or URL that holds a table's images. Default: the table's own folder.
        path_column: As for `shard`.
        boxes: A MegaDetector or COCO JSON file of bounding boxes. Each box is cropped and predicted separately. If the
            model was trained on crops and the images are already cropped, give "none".
        box_threshold: As for `shard`.
        pool: A column of the table, or a group column stored in the shard set. Images with the same value in it, such
            as the photos of one observation, get one combined prediction.
        top_k: How many classes to give for each image.
        prior: The class distribution to assume: "balanced", "train", or a table of class names and counts. In Python,
            it may also be a dictionary. Default: the model's own.
        taxonomy: A table with a row for each class and a column for each higher rank, such as genus or family. Default:
            the taxonomy stored in the model.
        confidence: Predict the most specific taxonomic rank whose probability reaches this, or nothing if none does.
        only: A checklist: a file with a species or a higher taxon on each line. No other class is predicted. In
            Python, it may also be a list of names.
        context: A file from `longtail context`. It is applied with each image's place, date and site, which come from
            a table's columns or else from the photo's EXIF data.
        precision: "half" runs the backbone in 16 bits where that is faster. This can change nearly tied predictions.
        processes: Divide the images among this many processes, each with one GPU if there are any. "all" starts one
            for each GPU.
        part: Predict only part I of N of the images, written "I/N" and counting from 0. Afterwards, run the command
            without this option to merge the parts.
        code: A Python file that defines the model's backbone or head, if you wrote them. The file is executed. In
            Python, give a list of files, classes or functions.

    Returns:
        `out`.

    Raises:
        UserError: The model cannot be read, or `out` is an unrelated file. It is also raised if some images could not
            be predicted; the file then holds the predictions for all the others.
    """
    options = dict(locals())

    from longtail.launch.predict_job import write_predictions

    write_predictions("predict", **options)
    return local_path(out)


@checked
def embed(
    run: AnyPath,
    *paths: AnyPath | ShardSet,
    out: AnyPath,
    listing: AnyPath | None = None,
    split: str | None = None,
    root: AnyPath | None = None,
    path_column: str | int | None = None,
    precision: Literal["fp32", "half"] = "fp32",
    processes: int | str | None = None,
    part: str | None = None,
    code: Iterable[Code] = (),
) -> Path:
    """Write the backbone's features of any number of images to a Parquet file, for search or clustering.

    Args:
        run: A finished run's folder, or a model in safetensors.
        paths, listing, split, root, path_column, precision, processes, part, code: As for `predict`.
        out: The output file, whose name ends in .parquet. Its columns are `path` and `embedding`, a list of float32.
            Running the command again resumes or updates it.

    Returns:
        `out`.

    Raises:
        UserError: As for `predict`.
    """
    options = dict(locals())

    from longtail.launch.predict_job import write_predictions

    write_predictions("embed", **options)
    return local_path(out)
