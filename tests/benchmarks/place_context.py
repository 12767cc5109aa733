"""`longtail context` on generated ranges: its gain against the true ranges', its cost, and what it adds to `predict`.

python -m tests.benchmarks.place_context [SPECIES] [RECORDS] [SEED]
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import count
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", LONGTAIL_FEATURE_CACHE_GB="0")

import numpy as np
import torch

import longtail
from longtail.common.machine import keep_freed_memory
from longtail.data_prep.images.circumstances import Circumstances
from longtail.data_prep.sources.catalog import ReadOptions
from longtail.data_prep.sources.tables.context_columns import ContextTitles, circumstances_in
from longtail.data_prep.sources.tables.to_catalog import table_of
from longtail.trainer.config.settings.images import Preprocessing
from longtail.trainer.evaluation.context import open_context
from longtail.trainer.inference.bulk.predict_files import BulkPrediction
from longtail.trainer.inference.bulk.predict_sources import ImageList
from longtail.trainer.inference.bulk.table_sources import TableSource
from longtail.trainer.model.files import save_model
from longtail.trainer.model.metadata import ModelMetadata
from longtail.trainer.model.network import Architecture, Network
from tests.benchmarks.photos import repeated_photos
from tests.benchmarks.racing import race, report
from tests.benchmarks.ranges import World

PHOTOS_PER_SPECIES, TIMED_IMAGES, ROUNDS = 2, 96, 5


def fit(records, out):
    started = time.monotonic()
    subprocess.run([sys.executable, "-m", "longtail.launch.cli", "context", records, "--out", out], check=True)
    usage, seconds = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic() - started
    print(f"Fitted in {usage.ru_utime + usage.ru_stime:.0f} s of CPU time and {seconds:.0f} s of wall time.")
    print(f"Peak memory {usage.ru_maxrss / 2**20:.2f} GiB; the file has {out.stat().st_size / 1e6:.0f} MB.")


def untrained_model(world, path):
    shape = {"norm": "batch", "image_size": 224, "preprocessing": Preprocessing(), "head": {"name": "linear"}}
    architecture = Architecture(model="timm/resnet18", **shape, outputs=len(world.names))
    counts = world.counts.tolist()
    metadata = ModelMetadata(
        architecture=architecture, classes=world.names, train_counts=counts, prior=None, short_side=512
    )
    save_model(path, Network.untrained(architecture), metadata)
    return path


def score(world, sightings, predictor, table):
    world.write(table, sightings, "row", map(str, range(len(sightings))))
    circumstances = circumstances_in(table_of(str(table), table.read_bytes(), None, ["row"]), ContextTitles())
    is_right = []
    for rows in np.array_split(np.arange(len(sightings)), len(sightings) // 250):
        logits, terms = world.logits(sightings[rows]), predictor.context.terms([circumstances[row] for row in rows])
        with_context = predictor.readout(torch.from_numpy(logits), terms).numpy()
        rivals = logits, with_context, logits + world.true_terms(sightings[rows])
        is_right.append(np.column_stack([own.argmax(1) == sightings[rows, 0] for own in rivals]))
    latitudes, longitudes = world.degrees(sightings[:, 1])
    subsets = {
        "all": np.ones(len(sightings), bool),
        "within 3° of the date line": abs(longitudes) > 177,
        "within 15° of a pole": abs(latitudes) > 75,
        "within a week of the new year": (sightings[:, 2] < 7) | (sightings[:, 2] >= 358),
        "species of 20 records or fewer": world.counts[sightings[:, 0]] <= 20,
    }
    for name, chosen in subsets.items():
        alone, ours, true = 100 * np.concatenate(is_right)[chosen].mean(0)
        figures = f"photo {alone:.1f}, context {ours:.1f}, true ranges {true:.1f}"
        print(f"{name} ({chosen.sum():,} photos): {figures}; {(ours - alone) / (true - alone):.1%} recovered")


def time_predict(world, sightings, model, context, top):
    """Time `predict --out` on a table of photos. Opening the context, which happens once, is timed apart."""
    files = sorted(repeated_photos(None, top, TIMED_IMAGES).glob("*/*"))
    for file in files:  # `predict` would take several links to one photo for one image.
        content = file.read_bytes()
        file.unlink()
        file.write_bytes(content)
    world.write(top / "photos.csv", world.random.choice(sightings, len(files)), "path", files)
    numbers, plain, started = count(), longtail.Predictor(model), time.process_time()
    open_context(context, plain.metadata).terms([Circumstances(cell=0)])
    print(f"Opening the context takes {time.process_time() - started:.2f} s of CPU time.")

    def predict(predictor):
        options = ReadOptions(context=predictor.context.titles if predictor.context else None)
        images = ImageList(TableSource(top / "photos.csv", options))
        BulkPrediction(predictor, images).write_whole(top / f"{next(numbers)}.csv")
        return len(images)

    predictors = {"context": longtail.Predictor(model, context=context), "plain": plain}
    report(race({name: partial(predict, own) for name, own in predictors.items()}, ROUNDS), "context", "plain")


def main(species="10000", records="5000000", seed="0"):
    keep_freed_memory()
    world = World(int(species), int(records), int(seed))
    known, sightings = world.draw(PHOTOS_PER_SPECIES)
    with tempfile.TemporaryDirectory() as name:
        top = Path(name)
        known = world.random.permutation(known)
        world.write(top / "records.csv", known, "species", (world.names[label] for label in known[:, 0]))
        fit(top / "records.csv", context := top / "world.context")
        model = untrained_model(world, top / "model.safetensors")
        score(world, sightings, longtail.Predictor(model, context=context), top / "sightings.csv")
        time_predict(world, sightings, model, context, top)


if __name__ == "__main__":
    main(*sys.argv[1:])
