"""The commands that put a trained model to work."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from longtail.common.errors import UserError
from longtail.common.terminal import say, show_json, show_table
from longtail.launch.commands.options import AsJson, Cache, CacheGb, Code, Confidence, Data, PartOf, Run, Taxonomy

Paths = Annotated[list[Path] | None, Argument(help="Images, and folders of them.")]
Listing = Annotated[
    Path | None, Option("--list", metavar="FILE", help="A file with a path on each line; - for standard input.")
]
Prior = Annotated[
    str | None,
    Option(
        metavar="balanced|train|FILE",
        help="Assume all classes equally common, as common as in training, or as a table of class names and counts "
        "says. Default: as the model was trained.",
    ),
]


def predict(
    run: Run,
    paths: Annotated[
        list[str] | None, Argument(help="Images and folders of them, or one shard set. Each may be a URL.")
    ] = None,
    listing: Listing = None,
    split: Annotated[str | None, Option(help="A shard set's split, or all. Default: test, or else val.")] = None,
    out: Annotated[
        Path | None, Option(metavar="FILE.csv|.parquet", help="Write the rows here. The same command continues it.")
    ] = None,
    top_k: Annotated[int, Option(min=1, help="Classes to give for each image.")] = 1,
    prior: Prior = None,
    taxonomy: Taxonomy = None,
    confidence: Confidence = None,
    precision: Annotated[
        Literal["auto", "fp32", "half"], Option(help="auto is half from 1,000 images on, where that is faster.")
    ] = "auto",
    processes: Annotated[
        str | None, Option(metavar="N|all", help="Share the images among so many GPUs, or else CPU processes.")
    ] = None,
    part: PartOf = None,
    as_json: AsJson = False,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV only.")] = False,
    code: Code = None,
) -> None:
    """Name the class of each image, and say whether it is unlike the training images."""
    if as_json and as_csv:
        raise UserError("Give --json or --csv, not both.")
    if out and as_json:
        raise UserError("--out writes CSV or Parquet. For JSON, use --json > FILE.")
    if not out and (processes or part):
        raise UserError("--processes and --part need --out FILE, beside which the shares are written.")
    from longtail.launch.predict_job import PredictJob

    job = PredictJob(
        run, paths or (), listing, split, top_k, prior, taxonomy, confidence, precision, code or (), out, part
    )
    if out:
        job.write(processes)
    else:
        job.print_rows("json" if as_json else "csv" if as_csv else "table")


def export(
    run: Run,
    file_format: Annotated[Literal["onnx", "safetensors", "pt2"], Option("--format")],
    out: Annotated[Path, Option(help="The file to write.")],
    prior: Prior = None,
    taxonomy: Taxonomy = None,
    confidence: Confidence = None,
    int8: Annotated[bool, Option("--int8", help="Quantise an ONNX file, calibrated on --data.")] = False,
    data: Annotated[str | None, Option(help="For --int8: a shard set, or its URL.")] = None,
    code: Code = None,
) -> None:
    """Write the model as one plain classifier, with its class names and preprocessing."""
    from longtail import models

    built_in = models.export(
        run,
        format=file_format,
        out=out,
        prior=prior,
        taxonomy=taxonomy,
        confidence=confidence,
        int8=int8,
        data=data,
        code=code or (),
    )
    say(f"Wrote {out}. Prior: {built_in}")


def audit(
    run: Run,
    data: Data,
    top: Annotated[int | None, Option(min=1, help="List this many. Default: those likelier wrong than right.")] = None,
    out: Annotated[Path | None, Option(help="A new HTML file for the review page. Default: RUN/audit.html.")] = None,
    cache: Cache = None,
    cache_gb: CacheGb = None,
    as_json: AsJson = False,
    code: Code = None,
) -> None:
    """List the training labels that are probably wrong, each with a suggested class."""
    from longtail import models

    found = models.audit(run, data, top=top, out=out, cache=cache, cache_gb=cache_gb, code=code or ())
    if as_json:
        show_json([item._asdict() for item in found])
    elif found:
        show_table(["source", "label", "suggested", "doubt"], [(*item[:3], f"{item.doubt:.2f}") for item in found], 3)


def suggest(
    run: Run,
    count: Annotated[int, Option(min=1, help="How many images to choose.")],
    paths: Paths = None,
    listing: Listing = None,
    out: Annotated[Path | None, Option(metavar="FILE.html", help="A new file for the review page.")] = None,
    data: Annotated[str | None, Option(help="The labelled set. Default: the one that trained the run.")] = None,
    seed: Annotated[int, Option(min=0, help="For the share that is drawn at random.")] = 0,
    cache: Cache = None,
    cache_gb: CacheGb = None,
    as_json: AsJson = False,
    code: Code = None,
) -> None:
    """Choose the unlabelled images that are most worth labelling, and write a page to label them on."""
    if not paths and not listing:
        raise UserError("Give images or folders of them, or --list FILE.")
    from longtail import models

    found = models.suggest(
        run,
        paths or (),
        count=count,
        listing=listing,
        out=out,
        data=data,
        seed=seed,
        cache=cache,
        cache_gb=cache_gb,
        code=code or (),
    )
    if as_json:
        show_json([item._asdict() for item in found])
    elif not out:
        show_table(["path", "label", "reason"], found, 3)


COMMANDS = {"predict": predict, "suggest": suggest, "audit": audit, "export": export}
