"""Everything that needs a GPU, into one JSON file. It needs the core dependencies only, and no network.

make gpu-check DATA=CIFAR_10_LT_SET [OPTIONS="--photos FOLDERS"]
"""

import argparse
import itertools
import json
import platform
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch

from longtail.common.machine import usable_cores
from longtail.data_prep.shard_set import ShardSet
from longtail.data_prep.sharding.job import ShardOptions, build_set
from longtail.data_prep.sources.detect import read_source
from longtail.trainer.engine import job as jobs
from longtail.trainer.engine.bench import bench_recipe
from longtail.trainer.recipe.resolve import load_recipe
from longtail.trainer.run.results import read_results
from tests import cuda_checks
from tests.benchmarks import peers
from tests.benchmarks.photos import repeated_photos

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
WORKERS = min(16, usable_cores() - 1)
SECONDS_FOR_EACH_PART = {"checks": 200, "cifar": 240, "resnet50": 150}  # under ten minutes in all


def plain_rate(loop, batches, steps):
    """Images per second, once as many steps have warmed it up."""
    for _ in range(2):
        started, images = time.perf_counter(), 0
        for batch in itertools.islice(batches, steps):
            loop.step(*batch)
            images += len(batch[0])
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
    return images / (time.perf_counter() - started)


def passed(found, check):
    return found.get("checks", {}).get(check, "not run") is None


def cifar(options, found, top):
    """Full-length runs, with the fast options if their checks passed, and a plain loop timed over some epochs."""
    settings = ["model=cifar_resnet8", "epochs=1", "batch_size=8"] if options.small else []
    settings += ["cuda_graphs=true", "fused_optimizer=true"] if passed(found, "gpu_check_cuda_graphs") else []
    runs = {"settings": settings}
    for recipe in ("ce", "ldam-drw"):
        started = time.perf_counter()
        jobs.train(jobs.Job(recipe, options.data, "cifar", overrides=tuple(settings)), top / recipe)
        runs[recipe] = {"seconds": time.perf_counter() - started, "top1": read_results(top / recipe)["top1"]}
    shard_set = ShardSet(options.data)
    config, split = load_recipe("ce", shard_set.manifest, "cifar", settings).config, shard_set.split("train")
    loader = peers.data_loader(peers.CifarInMemory(split), config.batch_size, min(4, WORKERS))
    rate = plain_rate(
        peers.PlainLoop(config.model, 32, len(shard_set.classes), DEVICE), peers.endless(loader), 2 * len(loader)
    )
    plain_seconds = config.epochs * len(loader) * config.batch_size / rate
    return runs | {
        "plain_loop_seconds_extrapolated": plain_seconds,
        "against_plain_loop": plain_seconds / runs["ce"]["seconds"],
    }


def resnet50(options, found, top):
    model, size, batch, seconds = ("resnet10", 32, 8, 0) if options.small else ("resnet50", 224, 512, 4)
    photos = repeated_photos(options.photos, top, (2 if options.small else 16) * batch)
    build_set(read_source(str(photos), None, top / "set"), top / "set", ShardOptions(holdout=0, short_side=0))
    shard_set = ShardSet(top / "set")
    base = [f"model={model}", f"image_size={size}", f"batch_size={batch}"]
    variants = {"default": []}
    if passed(found, "check_overlapped_copies") and passed(found, "check_fused_optimizer"):
        variants["overlapped"] = ["overlap_copies=true", "fused_optimizer=true"]
    if passed(found, "check_decoding_on_the_device"):
        variants["gpu_decode"] = ["gpu_decode=true"]
    rates = {
        name: bench_recipe(load_recipe("ce", shard_set.manifest, "inat2018", base + more), shard_set, None, seconds)
        for name, more in variants.items()
    }
    loop = peers.PlainLoop(model, size, len(shard_set.classes), DEVICE, mixed_precision=DEVICE.type == "cuda")
    plain = plain_rate(loop, peers.image_folder(photos, batch, WORKERS, size), 2 if options.small else 32)
    ours = rates["default"]["end_to_end_images_per_s"]
    return rates | {
        "photos": "real" if options.photos else "generated",
        "image_folder_images_per_s": plain,
        "against_ready_tensors": ours / rates["default"]["model_images_per_s"],
        "against_image_folder": ours / plain,
    }


PARTS = {"checks": lambda options, found, top: cuda_checks.run_checks(), "cifar": cifar, "resnet50": resnet50}


def run_part(options):
    found = json.loads(options.out.read_text())
    with tempfile.TemporaryDirectory() as top:
        try:
            found[options.part] = PARTS[options.part](options, found, Path(top))
        except Exception:
            found[options.part] = {"error": traceback.format_exc()}
    options.out.write_text(json.dumps(found, indent=1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="CIFAR-10-LT as a shard set")
    parser.add_argument("--photos", type=Path, help="a folder of real JPEGs")
    parser.add_argument("--small", action="store_true", help="a short rehearsal, which also runs on a CPU")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--part", choices=PARTS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.part:
        return run_part(options)
    if DEVICE.type != "cuda" and not options.small:
        sys.exit("There is no GPU here. OPTIONS=--small rehearses on the CPU.")
    ShardSet(options.data)
    device = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "cpu"
    about = {"device": device, "cores": usable_cores(), "torch": torch.__version__, "python": platform.python_version()}
    found = about | {part: {"error": "crashed or ran out of time"} for part in PARTS}
    options.out.write_text(json.dumps(found, indent=1))
    for part, seconds in SECONDS_FOR_EACH_PART.items():  # each in a process of its own, since a CUDA error spoils one
        child = subprocess.Popen([sys.executable, "-m", __spec__.name, *sys.argv[1:], "--part", part])
        try:
            child.wait(seconds)
        except subprocess.TimeoutExpired:
            child.kill()
    found = json.loads(options.out.read_text())
    print(f"Wrote {options.out}")
    sys.exit(any(found["checks"].values()) or any("error" in found[part] for part in PARTS))


if __name__ == "__main__":
    main()
