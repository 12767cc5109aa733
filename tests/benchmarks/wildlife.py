"""Coarse labels, dates, pooling and boxes on real photos. Every figure is on the test images.

python -m tests.benchmarks.wildlife coarse|dates PLANTS WORK [KEY=VALUE...]
python -m tests.benchmarks.wildlife pooling FISH WORK [KEY=VALUE...]
python -m tests.benchmarks.wildlife boxes FISH WORK CLUTTER_PHOTOS [KEY=VALUE...]

PLANTS and FISH have index.csv and taxonomy.csv. WORK keeps the sets and runs, so the same command continues.
"""

import csv
import os
import sys
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")

import numpy as np
from PIL import Image, ImageOps

import longtail
from tests.samples import write_csv, write_megadetector

SEEDS, COARSE_SHARE = (0, 1, 2), 0.7
FRAME_SIZE, JITTER = (640, 480), 0.05  # A detector's box has each edge off by about this share of its side.


def rows_of(file):
    with file.open() as lines:
        return list(csv.DictReader(lines))


def write_table(path, rows, *titles):
    return write_csv(path, [titles, *([row[title] for title in titles] for row in rows)])


def trained(recipe, table, root, settings, **options):
    """Shard the table beside itself, and train on it."""
    data = longtail.shard(table, root=root, out=table.with_suffix(".set"), workers=1, **options)
    return longtail.train(recipe, *settings, data=data, out=table.with_suffix(f".{recipe}"))


def show(name, scores):
    print(
        f"= {name}: top-1 {scores['top1']:.1f}, balanced {scores['balanced_top1']:.1f} on {scores['images']}",
        flush=True,
    )


def coarse(plants, work, *settings):
    """Each seed draws anew which labels are cut. A species that loses all its labels counts as always wrong."""
    rows = rows_of(plants / "index.csv")
    families, tests = (
        {row["class"]: row["family"] for row in rows_of(plants / "taxonomy.csv")},
        sum(row["split"] == "test" for row in rows),
    )
    training, gains = [at for at, row in enumerate(rows) if row["split"] == "train"], []
    for seed in SEEDS:
        cut = set(np.random.default_rng(seed).choice(training, round(COARSE_SHARE * len(training)), replace=False))
        tables = {
            "dropped": [row for at, row in enumerate(rows) if at not in cut],
            "coarse": [row | {"label": families[row["label"]]} if at in cut else row for at, row in enumerate(rows)],
        }
        top1 = {}
        for name, own in tables.items():
            table = write_table(work / f"{name}-{seed}.csv", own, "path", "label", "split")
            results = trained(
                "finetune", table, plants, (*settings, f"seed={seed}"), taxonomy=plants / "taxonomy.csv"
            ).results
            top1[name] = results["top1"] * results["images"] / tests
            print(
                f"= seed {seed}, {name}: top-1 {top1[name]:.1f} on {tests}, {results['forward_passes']:,} passes",
                flush=True,
            )
        gains.append(top1["coarse"] - top1["dropped"])
    print(f"= gain {np.mean(gains):.1f}, from {min(gains):.1f} to {max(gains):.1f}")


def dates(plants, work, *settings):
    """The context learns from the training photos' dates alone."""
    rows = rows_of(plants / "index.csv")
    table = write_table(work / "plants.csv", rows, "path", "label", "split", "observed_on")
    records = write_table(
        work / "records.csv", [row for row in rows if row["split"] == "train"], "label", "observed_on"
    )
    (context := work / "dates.context").unlink(missing_ok=True)
    longtail.context(records, out=context)
    for recipe, own in (("linear-probe", [key for key in settings if "epochs" not in key]), ("finetune", settings)):
        run = trained(recipe, table, plants, own)
        show(recipe, run.results)
        show(f"{recipe} with dates", longtail.evaluate(run, table, root=plants, context=context))


def pooling(fish, work, *settings):
    table = write_table(work / "fish.csv", rows_of(fish / "index.csv"), "path", "label", "split", "track")
    results = trained("linear-probe", table, fish, settings).results
    show("by image", results)
    show("by track", results["by_group"])


def boxes(fish, work, clutter, *settings):
    """Paste each fish into a photo of something else, and compare training and scoring on boxes with the crops."""
    rows, random = rows_of(fish / "index.csv"), np.random.default_rng(0)
    backgrounds = [
        ImageOps.fit(Image.open(file).convert("RGB"), FRAME_SIZE) for file in sorted(Path(clutter).rglob("*.JPEG"))
    ]
    exact, rough = {}, {}
    for row in rows:
        animal, frame = Image.open(fish / row["path"]), backgrounds[random.integers(len(backgrounds))].copy()
        corner = random.integers(np.subtract(FRAME_SIZE, animal.size))
        box = np.divide([*corner, *animal.size], FRAME_SIZE * 2)
        errors = random.normal(0, JITTER, (2, 2)) * box[2:]
        exact[row["path"]] = [("1", 0.9, box.tolist())]
        rough[row["path"]] = [("1", 0.9, [*(box[:2] + errors[0]), *(box[2:] + errors[1] - errors[0])])]
        if not (file := work / "frames" / row["path"]).exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            frame.paste(animal, corner.tolist())
            frame.save(file, quality=95)
    exact, rough = write_megadetector(work / "exact.json", exact), write_megadetector(work / "rough.json", rough)
    tables = {
        name: write_table(work / f"{name}.csv", rows, "path", "label", "split", "track")
        for name in ("fish", "boxes", "whole")
    }
    on_crops = trained("linear-probe", tables["fish"], fish, settings)
    on_boxes = trained("linear-probe", tables["boxes"], work / "frames", settings, boxes=exact)
    show("the crops themselves", on_crops.results)
    show("--boxes", on_boxes.results)
    show(
        "--boxes, scored on rough boxes",
        longtail.evaluate(on_boxes, tables["boxes"], root=work / "frames", boxes=rough),
    )
    show(
        "trained on the crops, scored with --boxes",
        longtail.evaluate(on_crops, tables["boxes"], root=work / "frames", boxes=exact),
    )
    show("whole frames", trained("linear-probe", tables["whole"], work / "frames", settings, short_side=160).results)


def main(name, data, work, *others):
    Path(work).mkdir(parents=True, exist_ok=True)
    {"coarse": coarse, "dates": dates, "pooling": pooling, "boxes": boxes}[name](Path(data), Path(work), *others)


if __name__ == "__main__":
    main(*sys.argv[1:])
