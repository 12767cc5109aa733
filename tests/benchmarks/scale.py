"""Sets of tiny images with the real class counts of iNaturalist 2018 and ImageNet-LT, in the official archives.

python -m tests.benchmarks.scale LISTS WORK

LISTS holds inat2018/train_counts.csv and imagenet_lt/train_counts.csv, each with a `train_count` column.
"""

import csv
import io
import json
import os
import subprocess
import sys
import tarfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
import simplejpeg

from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.data_prep.sharding.split_files import stored_file
from longtail.trainer.plan.samplers import ClassBalanced, Pool
from tests.helpers import LONGTAIL, wait_for
from tests.samples import write_tar

RANDOM = np.random.default_rng(0)


def add(archive, name, data=None):
    data = data or simplejpeg.encode_jpeg(RANDOM.integers(0, 256, (8, 8, 3), np.uint8))
    info = tarfile.TarInfo(name)
    info.size = len(data)
    archive.addfile(info, io.BytesIO(data))
    archive.members.clear()


def train_counts(file):
    with file.open() as lines:
        return [int(row["train_count"]) for row in csv.DictReader(lines)]


def make_inat(root, counts, photos=None):
    """`photos` yields a JPEG for each training image, and then for those of `val`. By default they are tiny."""
    with tarfile.open(root / "train_val2018.tar.gz", "w:gz", compresslevel=1) as archive:
        for split, sizes in (("train", counts), ("val", [3] * len(counts))):
            labels = np.repeat(np.arange(len(sizes)), sizes).tolist()
            paths = [f"train_val2018/Plantae/{label}/{RANDOM.bytes(16).hex()}.jpg" for label in labels]
            for path in paths:
                add(archive, path, photos and next(photos))
            about = {"width": 8, "height": 8, "license": 3, "rights_holder": "generated"}
            document = {
                "images": [{"id": at, "file_name": path, **about} for at, path in enumerate(paths)],
                "annotations": [{"id": at, "image_id": at, "category_id": label} for at, label in enumerate(labels)],
                "categories": [{"id": label, "name": f"Species {label}"} for label in range(len(sizes))],
            }
            write_tar(root / f"{split}2018.json.tar.gz", {f"{split}2018.json": json.dumps(document).encode()})


def make_imagenet(root, counts):
    lines = {"train": [], "val": [], "test": []}
    with (
        tarfile.open(root / "ILSVRC2012_img_train.tar", "w") as train,
        tarfile.open(root / "ILSVRC2012_img_val.tar", "w") as val,
    ):
        for label, count in enumerate(counts):
            wnid, packed = f"n{label:08d}", io.BytesIO()
            with tarfile.open(fileobj=packed, mode="w") as inner:
                for number in range(count + 20):
                    add(inner, f"{wnid}_{number}.JPEG")
                    lines["train" if number < count else "val"].append(f"train/{wnid}/{wnid}_{number}.JPEG {label}")
            add(train, f"{wnid}.tar", packed.getvalue())
            for number in range(50 * label, 50 * label + 50):
                add(val, f"ILSVRC2012_val_{number:08d}.JPEG")
                lines["test"].append(f"val/{wnid}/ILSVRC2012_val_{number:08d}.JPEG {label}")
    for split, rows in lines.items():
        (root / f"ImageNet_LT_{split}.txt").write_text("\n".join(rows))


def shard(name, root, out):
    # From a small parent: a child's peak memory starts at that of the process it was forked from.
    measure = "import resource as r, subprocess, sys; subprocess.run(sys.argv[1:], check=True)\n"
    measure += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    started = time.perf_counter()
    printed = subprocess.check_output(
        [sys.executable, "-c", measure, *LONGTAIL, "shard", name, "--root", root, "--out", out], text=True
    )
    assert not ShardSet(out).manifest.differences
    print(f"{name}: sharded in {time.perf_counter() - started:.0f} s, peak {int(printed.split()[-1]) / 2**20:.2f} GiB")


def train_some_steps(data, run):
    small = ["model=cifar_resnet8", "image_size=8", "checkpoint_steps=20"]
    process = subprocess.Popen(
        [*LONGTAIL, "train", "class-balanced", "--data", data, "--out", run, "--processes", "2", *small]
    )
    try:
        wait_for(lambda: any(run.glob("checkpoints/*.safetensors")))
    finally:
        (run / "STOP").touch()
    assert process.wait() == 0


def open_and_plan(data, work, times):
    """On a copy whose index is `times` as long, and which points at the same images."""
    original, copy = ShardSet(data), work / f"index-times-{times}"
    copy.mkdir()
    record = original.manifest.splits["train"]
    for file in (file for file in record.files if file is not record.index):
        os.link(data / file.name, copy / file.name)
    np.save(copy / record.index.name, np.repeat(original.split("train").index, times))
    record.index, record.counts = stored_file(copy / record.index.name), [times * count for count in record.counts]
    (copy / "manifest.json").write_text(original.manifest.model_dump_json())

    started = time.perf_counter()
    split = ShardSet(copy).split("train")
    opened = time.perf_counter()
    tracemalloc.start()
    ClassBalanced().draw(Pool(split.labels, np.array(record.counts)), 1, RANDOM)
    planned, peak = time.perf_counter(), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(
        f"{len(split):,} images: opened in {opened - started:.3f} s, index {split.index.nbytes / 1e6:.0f} MB, "
        f"planned in {planned - opened:.3f} s with {peak / 1e6:.0f} MB"
    )


def main(lists, work):
    for name, folder, make in (("inat2018", "inat2018", make_inat), ("imagenet-lt", "imagenet_lt", make_imagenet)):
        root = work / f"{name}-archives"
        root.mkdir(parents=True)
        make(root, train_counts(lists / folder / "train_counts.csv"))
        shard(name, root, work / name)
        train_some_steps(work / name, work / f"{name}-run")
    for times in (1, 3, 10):
        open_and_plan(work / "inat2018", work, times)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
