"""Training from a store that takes 30 ms a read and drops connections. Wall times need two idle cores.

python -m tests.benchmarks.remote_sets PHOTO_FOLDERS [rate] [run] [growth]
"""

import os
import statistics
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")

import numpy as np
import torch

import longtail
from longtail.data_prep.storage.staging import open_job_set, open_set
from longtail.trainer.config.settings.images import Augment, Preprocessing
from longtail.trainer.data.loader import Loader
from longtail.trainer.plan.plan import Step
from tests.benchmarks.racing import report, sharded
from tests.benchmarks.slow_store import count_of, slow_store
from tests.helpers import assert_same_weights

BATCH, ROUNDS = 64, 5


def bytes_in(folder):
    sizes = {}
    for file in folder.rglob("*"):
        with suppress(FileNotFoundError):
            if file.is_file():
                sizes[file.stat().st_ino] = file.stat().st_size
    return sum(sizes.values())


def one_epoch(split, number):
    """Images a second, by the wall and by the CPU. It includes the wait for the first batch."""
    batches = np.random.default_rng(number).permutation(len(split))[: len(split) // BATCH * BATCH].reshape(-1, BATCH)
    steps = (Step(rows, rows, 0, (0, 0, number), at) for at, rows in enumerate(batches))
    started = np.array([time.perf_counter(), time.process_time()])
    for _ in Loader(split, 224, Preprocessing(), torch.device("cpu")).views(steps, slice(None), [Augment()]):
        pass
    return batches.size / (np.array([time.perf_counter(), time.process_time()]) - started)


def rate(photos, local, url, top):
    limits = {"a third kept": bytes_in(local.folder) / 3e9, "nothing kept": 0}
    sets = {"local": local} | {name: open_set(f"{url}/set", top / name, cache_gb=gb) for name, gb in limits.items()}
    rates = {name: [] for name in sets}
    for number in range(ROUNDS + 1):  # the first fills the cache
        for name in list(sets)[:: 1 if number % 2 else -1]:
            rates[name].append(one_epoch(sets[name].split("train"), number))
    for at, clock in enumerate(("wall", "CPU")):
        print(f"One loader core, by {clock} time:")
        for name in limits:
            report({key: [both[at] for both in measured[1:]] for key, measured in rates.items()}, name, "local")


def run(photos, local, url, top):
    limit, sizes, ended = bytes_in(local.folder) // 3, [], threading.Event()

    def watch():
        while not ended.wait(0.05):
            sizes.append(bytes_in(top / "third"))

    words = "class-balanced", "model=cifar_resnet8", "image_size=24", "epochs=2"
    longtail.train(*words, data=local, out=top / "local-run")
    threading.Thread(target=watch, daemon=True).start()
    longtail.train(*words, data=f"{url}/set", out=top / "remote-run", cache=top / "third", cache_gb=limit / 1e9)
    ended.set()
    assert_same_weights(top / "local-run", top / "remote-run")
    print(f"Bit-equal to a local run. The cache peaked at {max(*sizes, bytes_in(top / 'third')):,} of {limit:,} bytes.")


def growth(photos, local, url, top):
    for number, file in enumerate(sorted(photos.glob("*/*"))):
        link = top / ("old" if number % 101 else "new") / file.parent.name / file.name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(file.resolve())
    longtail.shard(top / "old", out=top / "set-old")
    grown = longtail.shard(top / "set-old", top / "new", out=top / "set-grown")
    open_job_set(f"{url}/set-old", top / "node")
    before = count_of(url, "tar-bytes")
    open_job_set(f"{url}/set-grown", top / "node")
    share = (count_of(url, "tar-bytes") - before) / sum(tar.stat().st_size for tar in grown.folder.glob("*.tar"))
    print(f"After growing by 1%, a node fetched {share:.1%} of the tars' bytes.")


def main(photos, *parts):
    cores = os.sched_getaffinity(0)
    with tempfile.TemporaryDirectory() as name, slow_store(top := Path(name), max(cores)) as url:
        os.environ["XDG_CACHE_HOME"] = name
        os.sched_setaffinity(0, {min(cores)})
        local = sharded(photos, top / "set", short_side=320)
        lengths = local.split("train").index["length"].tolist()
        print(f"{len(lengths):,} photos of {statistics.mean(lengths) / 1000:.0f} KB")
        for part in (rate, run, growth):
            if part.__name__ in parts or not parts:
                part(Path(photos), local, url, top)
        print(f"The store dropped {count_of(url, 'drops')} connections.")


if __name__ == "__main__":
    main(*sys.argv[1:])
