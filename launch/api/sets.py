"""Making a shard set. `longtail shard` takes its options and help text from the `shard` function below."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import fields
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from longtail.common.errors import UserError
from longtail.common.files import AnyPath, is_remote, local_path, path_or_url
from longtail.common.terminal import say, show
from longtail.common.urls import is_url
from longtail.common.work_shard import parse_work_shard
from longtail.launch.options import Count, Probability, Range, checked

if TYPE_CHECKING:
    from longtail.data_prep.dataset.shard_set import ShardSet


@checked
def shard(
    *sources: AnyPath | Any,
    out: AnyPath,
    dry_run: bool = False,
    root: AnyPath | None = None,
    path_column: str | int | None = None,
    label_column: str | int | None = None,
    split_column: str | int | None = None,
    group_column: str | int | None = None,
    query: str | None = None,
    class_depth: int | None = None,
    boxes: AnyPath | None = None,
    box_threshold: Probability | None = None,
    corrections: AnyPath | None = None,
    taxonomy: AnyPath | None = None,
    split: str | None = None,
    holdout: Annotated[float, Range(0, 0.9)] | None = None,
    imbalance: Annotated[float, Range(1)] | None = None,
    format: Literal["wds", "ffcv"] | None = None,
    short_side: Annotated[int, Range(0)] | None = None,
    skip_bad: bool = False,
    keep_case: bool = False,
    tied_to_test: Literal["train", "test", "skip"] | None = None,
    group_ids: Literal["same", "new"] | None = None,
    group_key: AnyPath | None = None,
    first_page: bool = False,
    workers: Count | None = None,
    part: str | None = None,
) -> "ShardSet | None":
    """Turn labelled images into a shard set, as `longtail shard` does. The same call continues an unfinished one.

    Before any work starts, it prints on standard error how it has interpreted each source.

    Args:
        sources: Class folders or an archive of them, label files, WebDataset tars, Parquet files or shard sets, by
            path or by a URL such as s3://bucket/photos, or the name of a published set such as "inat2018". In Python,
            also data frames, which a query calls `frame`, `frame2` and so on, and torch or Hugging Face data sets,
            which it calls `dataset`, `dataset2` and so on. Their classes are matched by name.
        out: The set to make, or to add a split to: a folder or a store's URL.
        dry_run: Print how the sources are read, on standard output, and stop.
        root: The folder, archive or URL that holds a label file's images, or a published data set's files.
        path_column: The column of image paths, by its title or its number from 1. Default: the column with file names.
        label_column: The column of labels.
        split_column: The column of splits, or "none" to ignore any splits that the source defines.
        group_column: A column such as a patient id. Images with the same value all go to train, or all to val. With
            "none", images are not grouped by any column or by file name.
        query: SQL (DuckDB's) that gives `path` and `label`, and perhaps `split` and `group`. Each source is a table
            of text, named after its file without the extension. docs/label-files.md has ready queries.
        class_depth: Which level of folders gives the class names: 1 (the default) is the top, -1 the deepest. Folders
            for splits, such as train, and folders that contain all the classes are not counted.
        boxes: A MegaDetector or COCO JSON file of bounding boxes. Each box is cropped and becomes one image.
        box_threshold: Leave out boxes below this confidence. Default: what the file recommends, or else 0.2.
        corrections: A table of changes to a shard set that is one of the sources, with the columns `source`, `label`,
            `remove` and `keep`. `source` names an image of that set, or a class to rename, merge or remove.
        taxonomy: A table with a row for each class and a column for each higher rank, such as genus. It is stored in
            the set, and passed on to runs and models. Default: a source set's taxonomy, or iNaturalist's categories.
        split: Put all the images in this split, and hold out no val. With several sources, this applies only to those
            that define no splits of their own.
        holdout: The fraction of each class that becomes `val`, up to 0.9. Default: 0.1 of the images without a split.
        imbalance: Subsample the training images into a long tail, with this ratio of largest class to smallest.
        format: How images are stored: "wds" (tars, the default) or "ffcv".
        short_side: Shrink images whose short side exceeds this many pixels; 0 for never. Default: 512, or 0 for
            published data sets.
        skip_bad: Finish without the images that cannot be read, or that have no label or several.
        keep_case: Let "Rose" and "rose" be two classes.
        tied_to_test: What to do with new images that would leak test data into training, because they share a group
            with a test image or look like one. Default: refuse.
        group_ids: Whether the new images' group ids refer to the same groups as the set's ids, or to new groups.
            Default: the same groups, unless that is in doubt.
        group_key: The file of the secret with which group ids are hashed. Default: ~/.config/longtail/group.key,
            made on first use.
        first_page: Take the first page of a TIFF that has several.
        workers: Processes to use. Default: one for each core.
        part: Do only part I of N of the work, written "I/N" and counting from 0. Afterwards, run the same command
            without this option to merge the parts.

    Returns:
        The finished set, which `longtail.train` takes as `data`. None with `dry_run` or `part`.

    Raises:
        UserError: A source cannot be read or is ambiguous, an image cannot be used, or `out` holds something else. The
            message gives the cause and how to fix it.
    """
    given = dict(locals())

    from longtail.data_prep.sharding.job import ShardOptions, build_part, build_set
    from longtail.data_prep.sharding.timm_info import write_timm_info
    from longtail.data_prep.sources.box_files import open_boxes
    from longtail.data_prep.sources.catalog import NONE, ReadOptions
    from longtail.data_prep.sources.reading import check_sense, line, manifest_so_far, read_sources
    from longtail.data_prep.sources.set_taxonomy import choose_taxonomy
    from longtail.data_prep.storage.buckets import explaining_stores, path_at
    from longtail.data_prep.storage.staging import open_set

    share, tell = parse_work_shard(part), show if dry_run else say
    for name in ("corrections", "taxonomy", "group_key"):
        given[name] = None if given[name] is None else local_path(given[name], f"--{name.replace('_', '-')}")
    given["box_file"] = open_boxes(boxes, box_threshold)
    with explaining_stores(), ExitStack() as temporary:
        folder, reading = path_at(out, "--out", writing=True), _filled(ReadOptions, given)
        given["name_families"] = group_column != NONE
        if group_column == NONE:
            reading.used.add("group_column")
        # Keep this reference: a remote set's cached copy is protected from eviction only while the set is open.
        opened = _opened(sources, folder, temporary)
        catalog = read_sources(opened, folder, reading, tell)
        earlier = manifest_so_far(folder)
        for remark in check_sense(catalog, earlier, split, keep_case):
            tell(line("note", remark))
        given["lineages"] = lineages = choose_taxonomy(catalog, earlier, given["taxonomy"], keep_case, tell)
        if dry_run:
            return None
        # With several sources, `read_sources` has already applied `split` to the sources that define no splits.
        given |= {"storage": format, "split": split if len(sources) == 1 or (query and not catalog.sets) else None}
        if share:
            build_part(catalog, folder, _filled(ShardOptions, given), share)
            return None
        made = build_set(catalog, folder, _filled(ShardOptions, given))
        write_timm_info(folder, made)
    if taxonomy and lineages and made.taxonomy != lineages.taxonomy(made.classes):
        raise UserError(
            f"{out} was finished without this taxonomy. To make a copy that has it: "
            f"longtail shard {out} --taxonomy {taxonomy} --out NEW-SET"
        )
    return open_set(str(out) if is_remote(folder) else str(folder), splits=())


def _opened(sources: tuple[Any, ...], out: Path, temporary: ExitStack) -> list[Any]:
    """Turn each source into a path, a URL, a table or an open shard set."""
    from longtail.data_prep.dataset.shard_set import ShardSet
    from longtail.data_prep.sources.python_datasets import is_dataset, write_dataset
    from longtail.data_prep.sources.query import table_of_frame
    from longtail.data_prep.sources.reading import is_shard_set
    from longtail.data_prep.storage.buckets import is_web, path_at, share_store
    from longtail.data_prep.storage.staging import open_set

    def opened(source: Any) -> Any:
        if is_dataset(source):
            folder = temporary.enter_context(tempfile.TemporaryDirectory(prefix="longtail-dataset-"))
            return str(write_dataset(source, Path(folder), next(dataset_names)))
        if hasattr(source, "columns"):
            return table_of_frame(next(frame_names), source)
        source = source.location if isinstance(source, ShardSet) else path_or_url(source, "A source")
        if not is_url(source):
            return source
        if is_web(source):
            try:
                return open_set(source)
            except UserError as error:
                raise UserError(
                    f"{error} Over HTTP only shard sets are read: download any other source first."
                ) from None
        if not is_shard_set(path := path_at(source, "a source")):
            return source
        # If the source and the output are in the same object store, the store copies the tars itself, so no local cache
        # is needed.
        return open_set(source, cache_gb=0 if share_store(path, out) else None)

    def numbered(word: str) -> Iterator[str]:
        return (f"{word}{number if number > 1 else ''}" for number in count(1))

    frame_names, dataset_names = numbered("frame"), numbered("dataset")
    return list(map(opened, sources))


def _filled(options: Any, given: dict[str, Any]) -> Any:
    """Build the dataclass `options` from the entries of `given` that match its field names."""
    return options(**{field.name: given[field.name] for field in fields(options) if field.name in given})
