"""Runs `predict` or `embed` in this process, or in several workers. `longtail.predict` documents the options."""

import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from longtail.common.errors import UserError
from longtail.common.files import AnyPath, local_path, path_or_url
from longtail.common.work_shard import WorkShard, parse_work_shard
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.data_prep.sources.box_files import open_boxes
from longtail.data_prep.sources.catalog import ReadOptions
from longtail.data_prep.sources.files.places import LABEL_SUFFIXES
from longtail.launch.local import process_count
from longtail.launch.options import as_arguments
from longtail.launch.workers import run_workers
from longtail.trainer.evaluation.context import NOT_IN_A_SET
from longtail.trainer.inference.bulk.box_source import BoxSource
from longtail.trainer.inference.bulk.embed_files import BulkEmbedding
from longtail.trainer.inference.bulk.predict_files import BulkPrediction
from longtail.trainer.inference.bulk.predict_output import check_out
from longtail.trainer.inference.bulk.predict_sources import ImageList, ImageSource, SetImages, open_source
from longtail.trainer.inference.bulk.printed_rows import Style
from longtail.trainer.inference.bulk.table_sources import GroupSource, TableSource
from longtail.trainer.inference.predictor import Predictor

COMMAND_LINE = "longtail.launch.cli"
MOST_PATHS_AS_ARGUMENTS = 1000


def print_predictions(style: Style, processes: str | None, part: str | None, **options: Any) -> None:
    if processes or part:
        raise UserError("--processes and --part need --out FILE, beside which the workers write their rows.")
    _prepare("predict", **options).print_rows(style)


def write_predictions(
    command: str,
    paths: Iterable[AnyPath | ShardSet],
    out: AnyPath,
    processes: int | str | None,
    part: str | None,
    **options: Any,
) -> None:
    file, work_shard, count = local_path(out), parse_work_shard(part), process_count(processes)
    if command == "embed" and file.suffix.lower() != ".parquet":
        raise UserError("--out must be a file whose name ends in .parquet.")
    check_out(file)
    locations = [path.location if isinstance(path, ShardSet) else path_or_url(path, "An image") for path in paths]
    if not isinstance(options["code"], str | os.PathLike):
        options["code"] = list(options["code"])  # It is used more than once, and may be an iterator.
    if count > 1:
        _check_workers_can_read(options)
    job = _prepare(command, paths=locations, **options)
    launch = partial(_run_workers, command, count, work_shard, locations, out=file, **options) if count > 1 else None
    if work_shard and launch:
        job.output(file)  # Check the output here, so that an error is reported once and not by every worker.
        launch()
    elif work_shard:
        job.write_work_shard(file, work_shard)
    else:
        job.write_whole(file, launch)


def _prepare(
    command: str,
    run: AnyPath,
    paths: Sequence[str],
    listing: AnyPath | None,
    split: str | None,
    root: AnyPath | None,
    path_column: str | int | None,
    top_k: int = 1,
    pool: str | int | None = None,
    boxes: AnyPath | None = None,
    box_threshold: float | None = None,
    **model_options: Any,
) -> BulkPrediction:
    if not paths and not listing:
        raise UserError("Give images, folders of them, a table or a shard set, or --list FILE.")
    predictor = Predictor(run, **model_options)
    predictor.check_top_k(top_k)
    columns: dict[str, Any] = {"root": root, "path_column": path_column, "group_column": pool}
    reading = ReadOptions(
        **columns, group_option="--pool", context=predictor.context.titles if predictor.context else None
    )
    source = _open_images(paths, local_path(listing, "--list") if listing else None, split, reading)
    if isinstance(source, SetImages):
        if predictor.context:
            raise UserError(NOT_IN_A_SET)
        predictor.metadata.check_white_level(source.shard_set.manifest.white_level, Path(run))
    if command == "embed":
        predictor.check_has_features()
        return BulkEmbedding(predictor, ImageList(source))
    if box_file := open_boxes(boxes, box_threshold):
        if source.is_set:
            raise UserError("--boxes crops the original frames, and would have no effect on a shard set. Leave it out.")
        source = BoxSource(source, box_file)
    predictor.metadata.check_crops(are_crops=boxes is not None or source.is_set)
    if reading.group_column:
        source = GroupSource(source, reading.group_column)
    return BulkPrediction(predictor, ImageList(source), top_k)


def _open_images(paths: Sequence[str], listing: Path | None, split: str | None, reading: ReadOptions) -> ImageSource:
    tables = [path for path in paths if path.lower().endswith(LABEL_SUFFIXES) and Path(path).is_file()]
    if tables and (len(paths) > 1 or listing or split):
        raise UserError(f"{tables[0]} is a table, which is predicted whole and alone. Leave out the rest.")
    if tables:
        return TableSource(Path(tables[0]), reading)
    if reading.root or reading.path_column:
        raise UserError("--root and --path-column say where a table's images are, and no table was given.")
    return open_source(paths, listing, split, reading.group_column)


def _check_workers_can_read(options: Mapping[str, Any]) -> None:
    listing, code = options["listing"], options["code"]
    if listing and not Path(listing).is_file():
        raise UserError(f"Each of several processes reads --list, and {listing} is no file. Save it as one.")
    files = [options.get("prior") or "", options.get("only") or "", *(code if isinstance(code, list) else [code])]
    if not all(isinstance(file, str | os.PathLike) for file in files):
        raise UserError("Other processes cannot see objects from Python. Give code, prior and only as files.")


def _run_workers(
    command: str, count: int, within: WorkShard | None, paths: Sequence[str], run: AnyPath, **options: Any
) -> None:
    """Run this same command with `--part` in `count` processes."""
    with tempfile.NamedTemporaryFile(prefix="longtail-", suffix=".txt") as listing:
        # A caller in Python can give more paths than a command line holds.
        if len(paths) > MOST_PATHS_AS_ARGUMENTS and not options["listing"]:
            listing.write(os.fsencode("\n".join(paths)))
            listing.flush()
            paths, options["listing"] = [], listing.name
        # Prefix a path that begins with a dash, or Typer would parse it as an option.
        positional = [f"./{path}" if path.startswith("-") else path for path in (os.fspath(run), *paths)]
        statuses = run_workers(COMMAND_LINE, [command, *positional, *as_arguments(options)], count, within=within)
    if any(statuses):
        raise UserError("Not every process finished. The same command continues.")
