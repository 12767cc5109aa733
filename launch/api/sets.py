"""Making a shard set from Python."""

import os
from pathlib import Path
from typing import Literal, TypedDict, Unpack, overload

from longtail.common.errors import UserError
from longtail.common.terminal import say, show
from longtail.data_prep.shard_set import ShardSet
from longtail.data_prep.sharding.job import ShardOptions, build_set
from longtail.data_prep.sources.checks import check_sense
from longtail.data_prep.sources.options import ReadOptions
from longtail.data_prep.sources.reading import line, read_sources

PathLike = str | os.PathLike[str]


class _Options(TypedDict, total=False):
    root: PathLike | None
    path_column: str | int | None
    label_column: str | int | None
    split_column: str | int | None
    group_column: str | int | None
    class_depth: int | None
    split: str | None
    holdout: float | None
    imbalance: float | None
    format: Literal["wds", "ffcv"] | None
    short_side: int | None
    skip_bad: bool
    keep_case: bool
    workers: int | None


@overload
def shard(
    *sources: PathLike, out: PathLike, dry_run: Literal[False] = False, **options: Unpack[_Options]
) -> ShardSet: ...
@overload
def shard(*sources: PathLike, out: PathLike, dry_run: bool, **options: Unpack[_Options]) -> ShardSet | None: ...


def shard(
    *sources: PathLike,
    out: PathLike,
    dry_run: bool = False,
    root: PathLike | None = None,
    path_column: str | int | None = None,
    label_column: str | int | None = None,
    split_column: str | int | None = None,
    group_column: str | int | None = None,
    class_depth: int | None = None,
    split: str | None = None,
    holdout: float | None = None,
    imbalance: float | None = None,
    format: Literal["wds", "ffcv"] | None = None,
    short_side: int | None = None,
    skip_bad: bool = False,
    keep_case: bool = False,
    workers: int | None = None,
) -> ShardSet | None:
    """Turn labelled images into a shard set, as `longtail shard` does. The same call continues an unfinished one.

    How each source was read is printed on standard error before any work.

    Args:
        sources: Class folders or an archive of them, label files, WebDataset tars, Parquet files, shard sets, or the
            name of a published set such as "inat2018". Their classes are matched by name.
        out: The set to make, or to add a split to.
        dry_run: Print the reading on standard output, write nothing and return None.
        root: The folder or archive where a label file's images, or a named set's files, lie.
        path_column: The column of images, by its title or its number from 1. Default: the one that names files.
        label_column: The column of labels.
        split_column: The column of splits, or "none" to ignore the splits that the source names.
        group_column: The column whose equal values stay on one side of the holdout, or "none".
        class_depth: The level of folders that names the classes: 1 (the default) is the top, -1 the deepest.
            Split folders, and folders that hold all the classes, do not count.
        split: Put all the images in this split, and make no holdout. Of several sources, those that name no split.
        holdout: The share of each class that becomes `val`, up to 0.9. Default: 0.1 of the images that name no split.
        imbalance: Cut the training images to a long tail with this ratio of largest class to smallest.
        format: How images are stored: "wds" (tars, the default) or "ffcv".
        short_side: Shrink larger images to this; 0 for never. Default: 512, or 0 for named sets.
        skip_bad: Finish without the images that cannot be read, or that have no label or several.
        keep_case: Let "Rose" and "rose" be two classes.
        workers: Processes to use. Default: one for each core.

    Returns:
        The finished set, which `longtail.train` takes as `data`.

    Raises:
        UserError: A source cannot be read or can be read in two ways, an image cannot be used, or `out` holds
            something else. The message names the cause and the way out.
    """
    _check_ranges(holdout=(holdout, 0, 0.9), imbalance=(imbalance, 1, None), short_side=(short_side, 0, None))
    _check_ranges(workers=(workers, 1, None))
    if format not in (None, "wds", "ffcv"):
        raise UserError(f"format must be 'wds' or 'ffcv', not {format!r}.")
    out, tell = Path(out), show if dry_run else say
    reading = ReadOptions(
        root=None if root is None else Path(root),
        split=split,
        path_column=_text(path_column),
        label_column=_text(label_column),
        split_column=_text(split_column),
        group_column=_text(group_column),
        class_depth=class_depth,
        keep_case=keep_case,
    )
    catalog = read_sources([os.fspath(source) for source in sources], out, reading, tell)
    for remark in check_sense(catalog, out, split, keep_case):
        tell(line("note", remark))
    if dry_run:
        return None
    options = ShardOptions(
        split=split if len(sources) == 1 else None,
        storage=format,
        short_side=short_side,
        imbalance=imbalance,
        holdout=holdout,
        skip_bad=skip_bad,
        keep_case=keep_case,
        workers=workers,
    )
    build_set(catalog, out, options)
    return ShardSet(out)


def _text(column: str | int | None) -> str | None:
    return None if column is None else str(column)


def _check_ranges(**ranges: tuple[float | None, float, float | None]) -> None:
    for name, (value, lowest, highest) in ranges.items():
        if value is not None and not (lowest <= value and (highest is None or value <= highest)):
            allowed = f"at least {lowest}" if highest is None else f"from {lowest} to {highest}"
            raise UserError(f"{name} must be {allowed}, not {value}.")
