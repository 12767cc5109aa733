"""Making a shard set. `longtail shard` takes its options and their help from this signature and docstring."""

from dataclasses import fields
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from longtail.common.errors import UserError
from longtail.common.files import AnyPath, is_remote, local_path, path_or_url
from longtail.common.terminal import say, show
from longtail.common.urls import is_url
from longtail.common.work_shard import parse_work_shard
from longtail.launch.options import Count, Range, checked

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

    How each source was read is printed on standard error before any work.

    Args:
        sources: Class folders or an archive of them, label files, WebDataset tars, Parquet files or shard sets, by
            path or by a URL such as s3://bucket/photos, or the name of a published set such as "inat2018". In Python,
            data frames too, which a query calls `frame`, `frame2` and so on. Their classes are matched by name.
        out: The set to make, or to add a split to: a folder or a store's URL.
        dry_run: Print how the sources are read, on standard output, and stop.
        root: The folder, archive or URL where a label file's images, or a named set's files, lie.
        path_column: The column of images, by its title or its number from 1. Default: the one that names files.
        label_column: The column of labels.
        split_column: The column of splits, or "none" to ignore the splits that the source names.
        group_column: The column whose equal values stay on one side of the holdout. With "none", groups are taken
            neither from a column nor from file names.
        query: SQL (DuckDB's) that gives `path` and `label`, and perhaps `split` and `group`. Each source is a table
            of text, named after its file without the extension. docs/label-files.md has ready queries.
        class_depth: The level of folders that names the classes: 1 (the default) is the top, -1 the deepest.
            Split folders, and folders that hold all the classes, do not count.
        corrections: A table of changes to the shard set among the sources, with the columns `source`, `label`,
            `remove` and `keep`. A source is an image as the set names it, or a class to rename, merge or remove.
        taxonomy: A table with a row for each class and a column for each coarser rank. The set keeps it, and so do
            its runs and models. Default: that of a set among the sources, or iNaturalist's own categories.
        split: Put all the images in this split, and make no holdout. Of several sources, those that name no split.
        holdout: The share of each class that becomes `val`, up to 0.9. Default: 0.1 of the images that name no split.
        imbalance: Cut the training images to a long tail with this ratio of largest class to smallest.
        format: How images are stored: "wds" (tars, the default) or "ffcv".
        short_side: Shrink larger images to this; 0 for never. Default: 512, or 0 for named sets.
        skip_bad: Finish without the images that cannot be read, or that have no label or several.
        keep_case: Let "Rose" and "rose" be two classes.
        tied_to_test: What to do with new images that would link a test split to training, through a group or a
            likeness. Default: refuse.
        group_ids: Whether the new images' group ids name the set's groups, or new ones. Default: the same, unless
            that is in doubt.
        group_key: The file of the secret with which group ids are hashed. Default: ~/.config/longtail/group.key,
            made on first use.
        first_page: Take the first page of a TIFF that has several.
        workers: Processes to use. Default: one for each core.
        part: Do only share I of N, written "I/N" and counting from 0. The same command without it joins the shares.

    Returns:
        The finished set, which `longtail.train` takes as `data`. None after a dry run or a part.

    Raises:
        UserError: A source cannot be read or can be read in two ways, an image cannot be used, or `out` holds
            something else. The message names the cause and the way out.
    """
    given = dict(locals())

    from longtail.data_prep.sharding.job import ShardOptions, build_part, build_set
    from longtail.data_prep.sources.catalog import NONE, ReadOptions
    from longtail.data_prep.sources.reading import check_sense, line, manifest_so_far, read_sources
    from longtail.data_prep.sources.set_taxonomy import choose_taxonomy
    from longtail.data_prep.storage.buckets import explaining_stores, path_at
    from longtail.data_prep.storage.staging import open_set

    share, tell = parse_work_shard(part), show if dry_run else say
    for name in ("corrections", "taxonomy", "group_key"):
        given[name] = None if given[name] is None else local_path(given[name], f"--{name.replace('_', '-')}")
    with explaining_stores():
        folder, reading = path_at(out, "--out", writing=True), _filled(ReadOptions, given)
        given["name_families"] = group_column != NONE
        if group_column == NONE:
            reading.used.add("group_column")
        opened = _opened(sources, folder)  # A remote set's cached copy is kept for as long as it is open.
        catalog = read_sources(opened, folder, reading, tell)
        earlier = manifest_so_far(folder)
        for remark in check_sense(catalog, earlier, split, keep_case):
            tell(line("note", remark))
        given["lineages"] = lineages = choose_taxonomy(catalog, earlier, given["taxonomy"], keep_case, tell)
        if dry_run:
            return None
        # With several sources, `read_sources` has already applied `split` to those that name none.
        given |= {"storage": format, "split": split if len(sources) == 1 or (query and not catalog.sets) else None}
        if share:
            build_part(catalog, folder, _filled(ShardOptions, given), share)
            return None
        made = build_set(catalog, folder, _filled(ShardOptions, given))
    if taxonomy and lineages and made.taxonomy != lineages.taxonomy(made.classes):
        raise UserError(
            f"{out} was finished without this taxonomy. To make a copy that has it: "
            f"longtail shard {out} --taxonomy {taxonomy} --out NEW-SET"
        )
    return open_set(str(out) if is_remote(folder) else str(folder), splits=())


def _opened(sources: tuple[Any, ...], out: Path) -> list[Any]:
    """Turn each source into a path, a URL, a table or an open shard set."""
    from longtail.data_prep.dataset.shard_set import ShardSet
    from longtail.data_prep.sources.query import table_of_frame
    from longtail.data_prep.sources.reading import is_shard_set
    from longtail.data_prep.storage.buckets import is_web, path_at, share_store
    from longtail.data_prep.storage.staging import open_set

    def opened(source: Any) -> Any:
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
        # Within one object store, tars are copied by the store and need no local cache.
        return open_set(source, cache_gb=0 if share_store(path, out) else None)

    frame_names = (f"frame{number if number > 1 else ''}" for number in count(1))
    return list(map(opened, sources))


def _filled(options: Any, given: dict[str, Any]) -> Any:
    """Build the dataclass `options` from the arguments that have the names of its fields."""
    return options(**{field.name: given[field.name] for field in fields(options) if field.name in given})
