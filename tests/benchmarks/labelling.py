"""What `suggest`, calibration and a taxonomy are worth on real photos. PHOTOS has class folders in train/ and test/.

python -m tests.benchmarks.labelling rounds PHOTOS OUT
python -m tests.benchmarks.labelling answers PHOTOS OUT TAXONOMY
"""

import json
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np

import longtail
from longtail.data_prep.dataset.class_groups import TAIL_UP_TO
from longtail.trainer.inference.inputs import named_inputs
from tests.samples import write_csv

SEEDS = (0, 1, 2)
ROUNDS = 3
FIRST_SHARE, SHARE_PER_ROUND = 0.2, 0.05
CONFIDENCE = 0.8


def labels(files, out, *split):
    rows = [(file, file.parent.name, *(file.parts[-3] for _ in split)) for file in files]
    return write_csv(out, [("path", "label", *split), *rows])


def first_set(photos, files, out, holdout=0.1):
    out.mkdir(parents=True, exist_ok=True)
    table = labels([*files, *sorted(photos.glob("test/*/*"))], out / "labels.csv", "split")
    return longtail.shard(table, out=out / "set", holdout=holdout, workers=1)


def trained(shard_set, out, seed, **settings):
    with mock.patch("longtail.trainer.workflow.write_results.write_report"):
        return longtail.train("linear-probe", data=shard_set, out=out, image_size=98, seed=seed, **settings)


def drawn(files, count, seed):
    return [files[at] for at in sorted(np.random.default_rng(seed).permutation(len(files))[:count])]


def at_random(run, pool, count, seed):
    return drawn(pool, count, [seed, len(pool)])


def least_confident(run, pool, count, seed):
    answers = longtail.Predictor(run, precision="half").answers(named_inputs(pool), 1, bulk=True)
    return [pool[at] for at in np.argsort([rows[0].probability for rows in answers])[:count]]


def suggested(run, pool, count, seed):
    return [Path(row.path) for row in longtail.suggest(run, pool, count=count, seed=seed)]


def balanced_accuracy(run, shard_set):
    """Unlike a run's own score, it counts the images of a class that the model lacks as wrong."""
    images = shard_set.manifest.splits["test"].counts
    return np.mean([100 * row["correct"] / n for row, n in zip(run.results["per_class"], images, strict=True) if n])


def rounds(photos, out):
    """From a fifth of the training images. The folders' names stand in for the person who labels."""
    files = sorted(photos.glob("train/*/*"))
    sizes, count = Counter(file.parent for file in files), round(SHARE_PER_ROUND * len(files))
    for seed in SEEDS:
        first_files, folder = drawn(files, round(FIRST_SHARE * len(files)), seed), out / f"seed-{seed}"
        start = first_set(photos, first_files, folder)
        first_run = trained(start, folder / "run", seed)
        for choose in (at_random, least_confident, suggested):
            shard_set, run, pool = start, first_run, sorted(set(files) - set(first_files))
            rare = []
            for number in range(ROUNDS):
                chosen, name = choose(run, pool, count, seed), folder / f"{choose.__name__}-{number}"
                table = labels(chosen, name.with_suffix(".csv"))
                shard_set = longtail.shard(shard_set, table, out=f"{name}-set", tied_to_test="skip", workers=1)
                pool = sorted(set(pool) - set(chosen))
                rare.append(sum(sizes[file.parent] <= TAIL_UP_TO for file in chosen))
                if choose is not at_random or number == ROUNDS - 1:
                    run = trained(shard_set, f"{name}-run", seed)
            accuracy = [balanced_accuracy(first_run, start), balanced_accuracy(run, shard_set)]
            yield {"seed": seed, "by": choose.__name__, "each round": count, "rare": rare, "accuracy": accuracy}


def answers(photos, out, taxonomy):
    """No seed moves the holdout, so each draws nine tenths of the training images. The first row has them all."""
    files = sorted(photos.glob("train/*/*"))
    for seed in (None, *SEEDS):
        folder = out / f"answers-{seed}"
        shard_set = first_set(photos, files if seed is None else drawn(files, round(0.9 * len(files)), seed), folder)
        scores = trained(shard_set, folder / "run", seed or 0, taxonomy=str(taxonomy)).results
        any_rank, calibration = (
            next(row for row in scores["answers"] if row["confidence"] == CONFIDENCE),
            scores["calibration"],
        )
        by_class = next(iter(any_rank["ranks"].values()))
        yield {"seed": seed, "top1": scores["top1"], "temperature": calibration["temperature"]} | {
            "calibration error": calibration["error"],
            "by class": [by_class["images"], by_class["accuracy"]],
            "at any rank": [any_rank["images"], any_rank["accuracy"]],
        }


if __name__ == "__main__":
    for figures in {"rounds": rounds, "answers": answers}[sys.argv[1]](*(Path(p).absolute() for p in sys.argv[2:])):
        print(json.dumps(figures), flush=True)
