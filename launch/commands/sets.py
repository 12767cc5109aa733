"""The `shard` and `inspect` commands."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from longtail.common.errors import UserError
from longtail.common.terminal import say, show_json
from longtail.launch.commands.options import AsJson


def shard(
    sources: Annotated[
        list[str],
        Argument(
            metavar="SOURCE...",
            help="Class folders or an archive of them; a CSV, TSV, .xlsx, list, JSON or Parquet file; WebDataset tars; "
            "a shard set; or inat2018, imagenet-lt, places-lt, cifar10 or cifar100.",
        ),
    ],
    out: Annotated[Path, Option(help="The shard set to make or add to.")],
    dry_run: Annotated[bool, Option("--dry-run", help="Print how the sources are read, and stop.")] = False,
    root: Annotated[Path | None, Option(help="Where a label file's images, or a named set's files, lie.")] = None,
    path_column: Annotated[str | None, Option(help="The column of images, by title or number.")] = None,
    label_column: Annotated[str | None, Option(help="The column of labels.")] = None,
    split_column: Annotated[str | None, Option(help="The column of splits, or none.")] = None,
    group_column: Annotated[
        str | None, Option(help="The column whose equal values stay on one side of the holdout, or none.")
    ] = None,
    class_depth: Annotated[
        int | None,
        Option(help="The level of folders that names the classes: 1 is the top, -1 the deepest. Default: 1."),
    ] = None,
    split: Annotated[str | None, Option(help="Put all the images in this split.")] = None,
    holdout: Annotated[
        float | None,
        Option(
            min=0,
            max=0.9,
            help="The share of each class that becomes val. Default: 0.1 of the images that name no split.",
        ),
    ] = None,
    imbalance: Annotated[float | None, Option(min=1, help="Cut the training images to a long tail.")] = None,
    storage: Annotated[Literal["wds", "ffcv"] | None, Option("--format", help="Default: wds.")] = None,
    short_side: Annotated[
        int | None, Option(min=0, help="Shrink larger images to this; 0 for never. Default: 512, or 0 for named sets.")
    ] = None,
    skip_bad: Annotated[
        bool, Option("--skip-bad", help="Finish without the images that cannot be read, or have no one label.")
    ] = False,
    keep_case: Annotated[bool, Option("--keep-case", help="Let 'Rose' and 'rose' be two classes.")] = False,
    workers: Annotated[int | None, Option(min=1, help="Default: one for each core.")] = None,
) -> None:
    """Turn labelled images into a shard set. The same command continues an unfinished one."""
    from longtail import sets
    from longtail.data_prep.summary import show_summary

    made = sets.shard(
        *sources,
        out=out,
        root=root,
        path_column=path_column,
        label_column=label_column,
        split_column=split_column,
        group_column=group_column,
        class_depth=class_depth,
        split=split,
        holdout=holdout,
        imbalance=imbalance,
        format=storage,
        short_side=short_side,
        skip_bad=skip_bad,
        keep_case=keep_case,
        workers=workers,
        dry_run=dry_run,
    )
    if made is not None:
        show_summary(made.manifest)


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
