"""`longtail demo`: scikit-learn's handwritten digits, cut to a long tail and trained four ways on two processes."""

import shlex
from pathlib import Path

import numpy as np

from longtail.common.errors import require_extra
from longtail.common.files import digest
from longtail.common.terminal import say, show, show_table
from longtail.data_prep.images.decode import encode_png
from longtail.data_prep.sharding.job import ShardOptions, build_set
from longtail.data_prep.sources.catalog import Catalog, CatalogEntry, Held
from longtail.launch.commands.output import show_comparison
from longtail.runs import compare
from longtail.trainer.checkpoint.results_file import read_results
from longtail.trainer.checkpoint.run_dir import check_unused
from longtail.trainer.distributed.stopping import StopRequests
from longtail.trainer.report.formatting import percent

RECIPES = {"ce": "plain", "drs": "two-stage", "dive": "distilled", "sprint": "fast"}
TEST_IMAGES_PER_CLASS = 50
IMBALANCE = 50


def digits_catalog() -> Catalog:
    require_extra("sklearn", "demo")
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = (digits.images * 255 / 16).round().astype(np.uint8)[..., None].repeat(3, axis=3)
    origin = Held(lambda source: encode_png(pixels[int(source)]), digest(digits.target.tolist()))
    entries = [
        CatalogEntry(f"{row:04d}", int(label), "test" if rank < TEST_IMAGES_PER_CLASS else "train", origin)
        for label in np.unique(digits.target)
        for rank, row in enumerate(np.flatnonzero(digits.target == label))
    ]
    return Catalog(entries)


def run_demo(out: Path, stop: StopRequests) -> None:
    import torch

    digits, runs = out / "digits", out / "runs"
    if not digits.is_dir():
        check_unused(out, "the demo")
    manifest = build_set(digits_catalog(), digits, ShardOptions(imbalance=IMBALANCE))
    say(f"Sharded the digits, with these numbers of training images: {manifest.splits['train'].counts}")
    processes = 1 if torch.cuda.device_count() == 1 else 2
    table = compare(*RECIPES, data=digits, out=runs, preset="digits", processes=processes, stop=stop)
    if table is None:
        return
    show_comparison(table, runs)

    results = {recipe: read_results(runs / f"{recipe}-seed0") for recipe in RECIPES}
    show("")
    rows = [
        (recipe, kind, percent(results[recipe]["top1"]), percent(results[recipe]["tail"]))
        for recipe, kind in RECIPES.items()
    ]
    show_table(["recipe", "kind", "overall %", "rare classes %"], rows, text_columns=2)
    show(
        "\nThe same on your own photos, with a folder for each class:\n"
        "  longtail shard my-photos --out my-set\n"
        f"  longtail compare {' '.join(RECIPES)} --data my-set --out my-runs --processes {processes}\n"
        "Or, for the best model from few photos:\n"
        "  longtail train finetune --data my-set --out my-run\n"
        f"\nOpen a report: {shlex.quote(str(runs / 'sprint-seed0' / 'report.html'))}"
    )
