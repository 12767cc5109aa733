"""What unlabelled images add to a student. PHOTOS has class folders in train/ and test/.

python -m tests.benchmarks.unlabelled PHOTOS OUT [SEED]
"""

import math
import shutil
import sys
from pathlib import Path

import longtail
from tests.benchmarks.labelling import drawn, first_set

LABELLED_SHARE = 1 / 3
EPOCHS = 48  # about as many steps as `student` makes on all the training images


def main(photos, out, seed="0"):
    photos, out, seed = Path(photos).resolve(), Path(out).resolve(), int(seed)
    classes = [sorted(folder.iterdir()) for folder in sorted(photos.glob("train/*"))]
    labelled = [file for files in classes for file in drawn(files, math.ceil(LABELLED_SHARE * len(files)), seed)]
    (out / "unlabelled").mkdir(parents=True, exist_ok=True)
    for number, file in enumerate(sorted(set().union(*classes) - set(labelled))):
        shutil.copyfile(file, out / "unlabelled" / f"{number}{file.suffix}")
    shared = {"data": first_set(photos, labelled, out, holdout=0), "seed": seed}

    runs = {"teacher": longtail.train("finetune", out=out / "teacher", image_size=98, epochs=15, **shared)}
    for name, further in {"alone": {}, "with-unlabelled": {"unlabelled": out / "unlabelled"}}.items():
        runs[name] = longtail.train(
            "student", out=out / name, teacher=out / "teacher", epochs=EPOCHS, **further, **shared
        )
    print(f"{len(labelled)} of {sum(map(len, classes))} training images are labelled.")
    for name, run in runs.items():
        print(f"{name}: top-1 {run.results['top1']:.1f}, {run.results['cpu_seconds']:.0f} CPU seconds")


if __name__ == "__main__":
    main(*sys.argv[1:])
