"""The memory and CPU time that `suggest` adds to `predict`'s stream. Made-up outputs stand in for the files.

python -m tests.benchmarks.suggesting RUN 100000 1000000
"""

import resource
import sys
import time
from functools import partial
from unittest import mock

import numpy as np
import torch

import longtail
from longtail.data_prep.images.perceptual_hash import SIGNATURE_BYTES
from longtail.trainer.inference.streaming import Decoded, Outputs

BATCH = 250


def made_up(files, predictor, inputs, bulk):
    random, network = np.random.default_rng(0), predictor.network
    for start in range(0, files, BATCH):
        contents, signatures = random.integers(2**63, size=BATCH), random.bytes(BATCH * SIGNATURE_BYTES)
        images = [
            Decoded(f"photos/{start + at}.jpg", None, content, signatures[at::BATCH])
            for at, content in enumerate(contents.tolist())
        ]
        features, logits = torch.randn(BATCH, network.backbone.width), torch.randn(BATCH, len(predictor.classes))
        yield Outputs(images, features, logits, None, {})


def main(run, *sizes):
    for files in sorted(map(int, sizes)):
        started = time.process_time()
        with mock.patch.object(longtail.Predictor, "outputs", autospec=True, side_effect=partial(made_up, files)):
            longtail.suggest(run, count=200)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
        print(f"{files:,} files: {time.process_time() - started:.0f} CPU seconds, peak {peak:,.0f} MB")


if __name__ == "__main__":
    main(*sys.argv[1:])
