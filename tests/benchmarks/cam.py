"""CAM generation's time on the host and its bytes, beside another release.

python -m tests.benchmarks.cam PHOTO_FOLDERS INATURALIST_TRAIN_COUNTS.csv OTHER_PYTHONPATH

The set has 800 px photos, and every 400th of iNaturalist's classes in order of size. The host's time is the stage's CPU
time on all threads, less the time of the functions that run on the GPU where there is one.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.benchmarks.photos import long_tailed_photos
from tests.benchmarks.scale import train_counts

# This runs under either release, and they keep cam.py in different folders.
MEASURE = """
import importlib, json, os, sys, time
from pathlib import Path
import longtail, longtail.trainer
folder = next(Path(longtail.trainer.__file__).parent.glob("*/cam.py")).parent.name
cam = importlib.import_module(f"longtail.trainer.{folder}.cam")
photos, top, seconds = Path(sys.argv[1]), Path(sys.argv[2]), {}

def timed(name, function):
    def call(*arguments):
        started = time.process_time()
        result = function(*arguments)
        seconds[name] = seconds.get(name, 0) + time.process_time() - started
        return result
    return call

for name in ("activation_maps", "resized_maps", "foreground", "composite"):
    setattr(cam, name, timed("device", getattr(cam, name)))
cam.CamGeneration._draw_picture = lambda *arguments: None
generate = timed("all", cam.CamGeneration.run)

def run(action, context, network):
    generate(action, context, network)
    size = sum(file.stat().st_size for file in context.generated.folder.iterdir())
    print(json.dumps([len(context.generated.store()), seconds["all"] - seconds["device"], size]), flush=True)
    os._exit(0)

cam.CamGeneration.run = run
longtail.shard(photos, out=top / "set", short_side=0, holdout=0, workers=1)
settings = "model=timm/test_resnet", "pretrained=false", "batch_size=32", "epochs=1", "epoch_images=32"
longtail.train("cam-drs", *settings, data=top / "set", out=top / "run", preset="inat2018")
"""


def measure(photos, python_path):
    with tempfile.TemporaryDirectory() as top:
        environment = os.environ | {"PYTHONPATH": python_path, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        printed = subprocess.check_output([sys.executable, "-c", MEASURE, photos, top], env=environment, cwd=top)
    images, seconds, size = json.loads(printed.splitlines()[-1])
    print(f"{images:,} images: {1000 * seconds / images:.2f} ms and {size / images / 1000:.1f} KB each")
    return np.array([seconds, size])


def main(given, counts_file, other):
    counts = np.sort(train_counts(Path(counts_file)))[200::400]
    with tempfile.TemporaryDirectory() as top:
        for name, data in long_tailed_photos(Path(given), counts):
            Path(top, name).parent.mkdir(exist_ok=True)
            Path(top, name).write_bytes(data)
        time_ratio, size_ratio = measure(top, other) / measure(top, os.environ.get("PYTHONPATH", ""))
    print(f"Ours takes 1/{time_ratio:.1f} of the host's time, and 1/{size_ratio:.1f} of the bytes.")


if __name__ == "__main__":
    main(*sys.argv[1:])
