"""Everything that needs a GPU, into one JSON file. It needs the core dependencies only, and no network.

make gpu-check DATA=CIFAR_10_LT_SET [OPTIONS="--photos FOLDERS"]

Each result is written as soon as it is known, so a crash or a time limit loses only the step that it ends.
"""

import argparse
import faulthandler
import itertools
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

import longtail
from longtail.common.files import read_json, write_json
from longtail.common.machine import usable_cores
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.data_prep.sharding.job import ShardOptions, build_set
from longtail.data_prep.sources.reading import read_source
from longtail.trainer.checkpoint.results_file import read_results
from longtail.trainer.config.recipe.resolve import load_recipe
from longtail.trainer.workflow.bench import bench_recipe
from tests import cuda_checks
from tests.benchmarks import peers
from tests.benchmarks.photos import repeated_photos

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
WORKERS = min(16, usable_cores() - 1)
NOT_RUN, UNFINISHED, PASSED = "not run", "failed: it crashed or ran out of time", "passed"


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
    return found["steps"].get(check) == PASSED


def cifar(options, found, top):
    """Full-length runs, with the fast options if their checks passed, and a plain loop timed over some epochs."""
    settings = ["model=cifar_resnet8", "epochs=1", "batch_size=8"] if options.small else []
    settings += ["cuda_graphs=true", "fused_optimizer=true"] if passed(found, "check_cuda_graphs") else []
    yield "settings", settings
    seconds = {}
    for recipe in ("ce", "ldam-drw"):
        started = time.perf_counter()
        longtail.train(recipe, *settings, data=options.data, out=top / recipe, preset="cifar", processes=1)
        seconds[recipe] = time.perf_counter() - started
        yield recipe, {"seconds": seconds[recipe], "top1": read_results(top / recipe)["top1"]}
    shard_set = ShardSet(options.data)
    config, split = load_recipe("ce", shard_set.manifest, "cifar", settings).config, shard_set.split("train")
    loader = peers.data_loader(peers.CifarInMemory(split), config.batch_size, min(4, WORKERS))
    rate = plain_rate(
        peers.PlainLoop(config.model, 32, len(shard_set.classes), DEVICE), peers.endless(loader), 2 * len(loader)
    )
    plain_seconds = config.epochs * len(loader) * config.batch_size / rate
    yield "plain_loop_seconds_extrapolated", plain_seconds
    yield "against_plain_loop", plain_seconds / seconds["ce"]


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
    yield "photos", "real" if options.photos else "generated"
    rates = {}
    for name, more in variants.items():
        recipe = load_recipe("ce", shard_set.manifest, "inat2018", base + more)
        rates[name] = bench_recipe(recipe, shard_set, None, seconds)
        yield name, rates[name]
    ours = rates["default"]["end_to_end_images_per_s"]
    yield "against_ready_tensors", ours / rates["default"]["model_images_per_s"]
    loop = peers.PlainLoop(model, size, len(shard_set.classes), DEVICE, mixed_precision=DEVICE.type == "cuda")
    plain = plain_rate(loop, peers.image_folder(photos, batch, WORKERS, size), 2 if options.small else 32)
    yield "image_folder_images_per_s", plain
    yield "against_image_folder", ours / plain


def sprint(options, found, top):
    """The whole command, plain and with CUDA graphs if their check passed. The aim is 5 seconds on an H100."""
    small = ["model=wide8", "epochs=1", "batch_size=24"] if options.small else []
    variants = {"plain": []} | ({"cuda_graphs": ["cuda_graphs=true"]} if passed(found, "check_cuda_graphs") else {})
    for name, settings in variants.items():
        started = time.perf_counter()
        run = longtail.train("sprint", *small, *settings, data=options.data, out=top / name, processes=1)
        yield name, {"seconds": time.perf_counter() - started, "top1": run.results["top1"]}


MEASUREMENTS = {"cifar": cifar, "sprint": sprint, "resnet50": resnet50}
STEPS = [*cuda_checks.CHECKS, *MEASUREMENTS]


def work(options):
    """Take the steps that have not been run. A failure ends this process, since a CUDA error spoils it."""
    found = read_json(options.out)
    checks = cache(lambda: cuda_checks.Checks(options.work))

    def record(step, outcome):
        found["steps"][step] = outcome
        write_json(options.out, found, indent=1)

    for step in [step for step, outcome in found["steps"].items() if outcome == NOT_RUN]:
        record(step, UNFINISHED)
        faulthandler.dump_traceback_later(options.seconds, exit=True)  # also if it hangs within CUDA or NCCL
        try:
            if step in MEASUREMENTS:
                (options.work / step).mkdir()
                for key, value in MEASUREMENTS[step](options, found, options.work / step):
                    found.setdefault(step, {})[key] = value
                    record(step, UNFINISHED)
            else:
                getattr(checks(), step)()
        except cuda_checks.Skipped as reason:
            record(step, f"skipped: {reason}")
        except Exception:
            record(step, f"failed: {traceback.format_exc()}")
            return
        else:
            record(step, PASSED)


def run_steps(out, worker_command):
    """Start workers, each where the last one ended, while they get any further. Returns each step's outcome."""
    before = None
    while NOT_RUN in (steps := read_json(out)["steps"]).values() and steps != before:
        before = steps
        with tempfile.TemporaryDirectory() as folder:
            worker = subprocess.Popen([*worker_command, f"--work={folder}"], start_new_session=True)
            try:
                worker.wait()
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(worker.pid, signal.SIGKILL)  # with whatever it launched
    return steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="CIFAR-10-LT as a shard set")
    parser.add_argument("--photos", type=Path, help="a folder of real JPEGs")
    parser.add_argument("--small", action="store_true", help="a short rehearsal, which also runs on a CPU")
    parser.add_argument("--skip", nargs="+", choices=STEPS, default=[], metavar="STEP", help=", ".join(STEPS))
    parser.add_argument("--seconds", type=float, default=300, help="the limit of each step")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--work", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.work:
        return work(options)
    if DEVICE.type != "cuda" and not options.small:
        sys.exit("There is no GPU here. OPTIONS=--small rehearses on the CPU.")
    ShardSet(options.data)
    about = {
        "device": torch.cuda.get_device_name() if DEVICE.type == "cuda" else "cpu",
        "gpus": cuda_checks.GPUS,
        "cores": usable_cores(),
        "torch": torch.__version__,
        "python": platform.python_version(),
        "steps": {step: "skipped: by --skip" if step in options.skip else NOT_RUN for step in STEPS},
    }
    write_json(options.out, about, indent=1)
    steps = run_steps(options.out, [sys.executable, "-m", __spec__.name, *sys.argv[1:]])
    for step, outcome in steps.items():
        print(f"{step}: {outcome}")
    print(f"Wrote {options.out}")
    sys.exit(not all(outcome.startswith((PASSED, "skipped")) for outcome in steps.values()))


if __name__ == "__main__":
    main()
