"""Predicting in bulk, into a file."""

from collections.abc import Iterable
from pathlib import Path

from longtail.common.files import AnyPath, local_path, path_or_url
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.launch.predict_job import PredictJob
from longtail.trainer.config.settings.user_code import Code
from longtail.trainer.evaluation.priors import PriorChoice
from longtail.trainer.inference.bulk.predict_files import Precision


def predict(
    run: AnyPath,
    *paths: AnyPath | ShardSet,
    out: AnyPath,
    listing: AnyPath | None = None,
    split: str | None = None,
    top_k: int = 1,
    prior: PriorChoice = None,
    taxonomy: AnyPath | None = None,
    confidence: float | None = None,
    precision: Precision = "auto",
    processes: int | str | None = None,
    part: str | None = None,
    code: Iterable[Code] = (),
) -> Path:
    """Write the rows of any number of images, as `longtail predict --out` does. The same call continues the file.

    For rows in memory, use `Predictor`.

    Args:
        run: A finished run or its folder, or a model in safetensors.
        paths: Images and folders of them, by path or URL. Or one shard set, or its folder or URL.
        out: A file whose name ends in .csv or .parquet.
        listing: A file with a further path or URL on each line, as `--list`.
        split: A shard set's split, or "all". By default test, or else val, or else train.
        top_k: How many classes to give for each image.
        prior, taxonomy, confidence, code: As for `Predictor`.
        precision: "fp32", "half" for 16 bits where that is faster, or "auto" for half from 1,000 images on.
        processes: How many to launch, or "all" for one on each GPU. By default this process predicts.
        part: Such as "0/4", to do only the first of four shares. The call without it joins them.

    Returns:
        `out`.

    Raises:
        UserError: The model cannot be read, or `out` holds something else. Or some images got no row; the file then
            has those of all the others.
    """
    given = [path.location if isinstance(path, ShardSet) else path_or_url(path, "An image") for path in paths]
    job = PredictJob(run, given, listing, split, top_k, prior, taxonomy, confidence, precision, list(code), out, part)
    job.write(processes)
    return local_path(out)
