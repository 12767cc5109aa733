"""The peak memory of a feature pass of iNaturalist's size, through the cache, class means and familiarity.

    python -m tests.benchmarks.features

The backbone is a stub whose features are a view of its tokens, as a ViT's are. It needs 2.7 GB of temporary disk.
"""

import multiprocessing
import os
import resource
import tempfile
import time

import numpy as np
import psutil
import torch

from longtail.trainer.distributed.group import ProcessGroup
from longtail.trainer.evaluation.features import FeatureCache
from longtail.trainer.evaluation.ood import fit_familiarity, sampled_rows
from tests.stub_network import StubLoader, stub_network

IMAGES, WIDTH, CLASSES, TOKENS = 437_513, 768, 8_142, 17
TABLE_BYTES = 4 * IMAGES * WIDTH
MOST = 0.5  # times the table


def measure(title):
    torch.manual_seed(0)
    random = np.random.default_rng(0)
    contents, labels = random.integers(1, 2**63, IMAGES), random.integers(CLASSES, size=IMAGES)
    network, loader, cache = stub_network(WIDTH, TOKENS), StubLoader(contents), FeatureCache(ProcessGroup(), 32)
    before, started = psutil.Process().memory_info().rss, time.process_time()
    features = cache.of(network, loader)
    seconds = time.process_time() - started
    features.class_sums(labels, CLASSES)
    rows = sampled_rows(labels, contents)
    fit_familiarity(features.select(rows), labels[rows], torch.zeros(2, 15))
    ratio = (1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / TABLE_BYTES
    print(
        f"{title}: peak {ratio:.2f} times the table of {TABLE_BYTES / 1e9:.2f} GB; "
        f"{seconds:.0f} CPU-seconds for the pass, {time.process_time() - started - seconds:.0f} for the statistics"
    )
    assert ratio < MOST


def main():
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        for title in ("Computed", "From the cache"):
            with multiprocessing.get_context("spawn").Pool(1) as pool:  # a process of its own has a peak of its own
                pool.apply(measure, (title,))


if __name__ == "__main__":
    main()
