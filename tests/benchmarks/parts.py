"""Sharding in parts.

python -m tests.benchmarks.parts speed [N]    two parts on two cores and their join, against the plain command on one
python -m tests.benchmarks.parts array        bucket to bucket through SLURM, in four parts of which one is killed
python -m tests.benchmarks.parts plan         what a part spends on a long table before its first image
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from longtail.data_prep.dataset.manifest import read_manifest
from tests.helpers import LONGTAIL, wait_for
from tests.launch.slurm_cluster import slurm_cluster
from tests.samples import fill, picture, write_csv

S3_PORT = 5555
DUMMY_S3 = {
    "AWS_ENDPOINT_URL": f"http://127.0.0.1:{S3_PORT}",
    "AWS_ACCESS_KEY_ID": "x",
    "AWS_SECRET_ACCESS_KEY": "x",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}
UPLOAD = (
    "import s3fs, sys; s3 = s3fs.S3FileSystem(); s3.mkdir('lab'); s3.put(sys.argv[1], 'lab/photos', recursive=True)"
)


class Cost(NamedTuple):
    wall: float
    cpu: float  # of the slowest command


def together(*commands):
    """Runs `longtail` commands side by side."""
    started = time.monotonic()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    running = [subprocess.Popen([*LONGTAIL, *map(str, words), "--workers=1"], **quiet) for words in commands]
    _, statuses, usages = zip(*(os.wait4(process.pid, 0) for process in running), strict=True)
    assert not any(statuses), commands
    cpu = max(usage.ru_utime + usage.ru_stime for usage in usages)
    return Cost(time.monotonic() - started, cpu)


def camera_photos(top, count, size, distinct):
    """Class folders of grainy JPEGs. Beyond `distinct` they are links, which cost as much to convert."""
    grain = np.random.default_rng(0).integers(-12, 13, (*size[::-1], 1), np.int16)
    files = [top / str(number % 4) / f"{number}.jpg" for number in range(count)]
    for number, file in enumerate(files):
        file.parent.mkdir(parents=True, exist_ok=True)
        if number < distinct:
            pixels = np.asarray(picture(number % 4, number, size)) + grain
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file, quality=90)
        else:
            file.hardlink_to(files[number % distinct])
    return top


def speed(top, count=768):
    command = ["shard", camera_photos(top / "photos", count, (2048, 1536), distinct=32), "--out"]
    plain = together([*command, top / "plain"])
    parts = together(*([*command, top / "set", f"--part={number}/2"] for number in range(2)))
    join = together([*command, top / "set"])
    assert read_manifest(top / "set") == read_manifest(top / "plain")
    print(f"{count:,} photos of 3 megapixels, on {len(os.sched_getaffinity(0))} core(s)")
    for title, at in (("Wall time", 0), ("CPU time, of the slower part", 1)):
        one, two, last = plain[at], parts[at], join[at]
        print(
            f"{title}: {one:.1f} s plain; {two:.1f} s in parts + {last:.1f} s to join; {one / (two + last):.2f} times"
        )


def array(top):
    photos = camera_photos(top / "photos", 192, (800, 600), distinct=192)
    together(["shard", photos, "--out", top / "plain"])
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ |= DUMMY_S3 | {"XDG_CACHE_HOME": str(top / "cache")}
    asked = top / "requests.log"
    with slurm_cluster() as slurm, asked.open("w") as log:
        serve = [*slurm.enter, sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(S3_PORT)]
        server = subprocess.Popen(serve, stdout=log, stderr=log)
        try:
            wait_for(lambda: "Running on" in asked.read_text())
            slurm.run(sys.executable, "-c", UPLOAD, photos)
            words = ["submit", "shard", "s3://lab/photos", "--out=s3://lab/set", "--workers=1", "--parts=4", "--cpus=1"]
            join, parts = re.findall(r"\d+", slurm.run(*LONGTAIL, *words, cwd=top))[:2]
            wait_for(lambda: "PUT /lab/set/.sharding/chunk-000001.json" in asked.read_text())
            slurm.run("scancel", "--signal=KILL", f"{parts}_1.0")
            state = slurm.wait_until_over(join)["JobState"]
            restarts = [slurm.job(f"{parts}_{number}")["Restarts"] for number in range(4)]
            assert state == "COMPLETED", [file.read_text() for file in (top / "set.slurm").glob("*.log")]
            made = json.loads(slurm.run(*LONGTAIL, "inspect", "s3://lab/set", "--verify", "--json"))
        finally:
            server.kill()
            server.wait()
    reads = len(re.findall(r"GET /lab/photos/\S+\.jpg", asked.read_text()))
    print(f"Restarts of the parts: {', '.join(restarts)}. {reads} reads of 192 photos.")
    print(f"Fingerprint {made['fingerprint']}; of a plain `shard`, {read_manifest(top / 'plain').fingerprint}")
    assert restarts == ["0", "1", "0", "0"] and made["fingerprint"] == read_manifest(top / "plain").fingerprint


def plan(top, classes=1000, images=300):
    names = [file.name for file in (fill(top, {"0": images}) / "0").iterdir()]
    for label in range(1, classes):
        (top / str(label)).symlink_to("0")
    rows = [(f"{label}/{name}", f"class {label}") for label in range(classes) for name in names]
    costs = []
    for count in (2 * images, len(rows)):
        table = write_csv(top / "labels.csv", [("path", "label"), *rows[:count]])
        costs.append(together(["shard", table, "--out", top / f"set-{count}", "--part=999/1000"]))  # it has no chunk
    seconds = (costs[1].cpu - costs[0].cpu) * 1e6 / (len(rows) - 2 * images)
    print(f"For each million rows, from {len(rows):,}: {seconds:.0f} s of CPU")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        {"speed": speed, "array": array, "plan": plan}[sys.argv[1]](Path(folder), *map(int, sys.argv[2:]))
