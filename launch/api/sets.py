"""Making a shard set from Python."""

import os
from pathlib import Path
from typing import Literal

from longtail.common.errors import UserError
from longtail.data_prep.shard_set import ShardSet
from longtail.data_prep.sharding.job import ShardOptions, build_set
from longtail.data_prep.sources.detect import read_source

PathLike = str | os.PathLike[str]


def shard(
    *sources: PathLike,
    out: PathLike,
    split: str | None = None,
    root: PathLike | None = None,
    format: Literal["wds", "ffcv"] | None = None,
    short_side: int | None = None,
    imbalance: float | None = None,
    holdout: float | None = None,
    skip_bad: bool = False,
    keep_case: bool = False,
    workers: int | None = None,
) -> ShardSet:
    """Turn labelled images into a shard set, as `longtail shard` does. The same call continues an unfinished one.

    Args:
        sources: Class folders, a label file, WebDataset tars, a shard set, or the name of a published set.
        out: The set to make, or to add a split to.
        split: Put all the images in this split, and make no holdout.
        root: Where a label file's images, or a named set's files, lie.
        format: How images are stored: "wds" (tars, the default) or "ffcv".
        short_side: Shrink larger images to this; 0 for never. Default: 512, or 0 for named sets.
        imbalance: Cut the training images to a long tail with this ratio of largest class to smallest.
        holdout: The share of each class that becomes `val` if no split is named. Default: 0.1.
        skip_bad: Finish without the images that cannot be used.
        keep_case: Let "Rose" and "rose" be two classes.
        workers: Processes to use. Default: one for each core.

    Returns:
        The finished set.

    Raises:
        UserError: A source cannot be read, or `out` holds something else.
    """
    if len(sources) != 1:
        raise UserError("Give one source.")
    options = ShardOptions(
        split=split,
        storage=format,
        short_side=short_side,
        imbalance=imbalance,
        holdout=holdout,
        skip_bad=skip_bad,
        keep_case=keep_case,
        workers=workers,
    )
    build_set(read_source(os.fspath(sources[0]), Path(root) if root else None, Path(out)), Path(out), options)
    return ShardSet(Path(out))
