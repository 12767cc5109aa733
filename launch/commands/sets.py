"""The `shard` and `inspect` commands."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from longtail.common.errors import UserError
from longtail.common.terminal import say, show_json
from longtail.launch.commands.options import AsJson


def shard(
    source: Annotated[
        str,
        Argument(
            help="Class folders, a CSV, TSV, list or JSON file, WebDataset tars, a shard set, "
            "or inat2018, imagenet-lt, cifar10 or cifar100."
        ),
    ],
    out: Annotated[Path, Option(help="The shard set to make or add to.")],
    split: Annotated[str | None, Option(help="Put all the images in this split.")] = None,
    root: Annotated[Path | None, Option(help="Where a label file's images, or a named set's files, lie.")] = None,
    storage: Annotated[Literal["wds", "ffcv"] | None, Option("--format", help="Default: wds.")] = None,
    short_side: Annotated[
        int | None, Option(min=0, help="Shrink larger images to this; 0 for never. Default: 512, or 0 for named sets.")
    ] = None,
    imbalance: Annotated[float | None, Option(min=1, help="Cut the training images to a long tail.")] = None,
    holdout: Annotated[
        float | None, Option(min=0, max=0.9, help="The share that becomes val if no split is named. Default: 0.1.")
    ] = None,
    skip_bad: Annotated[bool, Option("--skip-bad", help="Finish without the images that cannot be read.")] = False,
    keep_case: Annotated[bool, Option("--keep-case", help="Let 'Rose' and 'rose' be two classes.")] = False,
    workers: Annotated[int | None, Option(min=1, help="Default: one for each core.")] = None,
) -> None:
    """Turn labelled images into a shard set. The same command continues an unfinished one."""
    from longtail.data_prep.sharding.job import ShardOptions, build_set
    from longtail.data_prep.sources.detect import read_source
    from longtail.data_prep.summary import show_summary

    options = ShardOptions(
        split=split,
        storage=storage,
        short_side=short_side,
        imbalance=imbalance,
        holdout=holdout,
        skip_bad=skip_bad,
        keep_case=keep_case,
        workers=workers,
    )
    show_summary(build_set(read_source(source, root, out), out, options))


def inspect(
    shard_set: Annotated[str, Argument(metavar="SET")],
    verify: Annotated[bool, Option("--verify", help="Read every file and compare its checksum.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show a shard set's classes, imbalance and rejected images."""
    from longtail.data_prep.staging import fetch_manifest, open_set
    from longtail.data_prep.summary import show_summary, summarise

    if verify:
        if files := open_set(shard_set).damaged_files():
            raise UserError("Damaged or missing:\n" + "\n".join(f"  {file}" for file in files))
        say("Every file matches its checksum.")
    manifest = fetch_manifest(shard_set)
    if as_json:
        show_json(summarise(manifest))
    else:
        show_summary(manifest)


COMMANDS = {"shard": shard, "inspect": inspect}
