"""What sharding costs, and how well and how fast near-identical images are found.

python -m tests.benchmarks.sharding cost FOLDER OTHER    CPU time beside OTHER, the `longtail` of another release
python -m tests.benchmarks.sharding search               among 437,513 signatures, and ten times as many
python -m tests.benchmarks.sharding recall FOLDER...     copies found, and distinct images taken for copies
"""

import io
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from longtail.data_prep.images.decode import SUFFIXES
from longtail.data_prep.images.perceptual_hash import copies, records_of, seen_among, signature_of
from longtail.data_prep.splits.leakage_groups import leakage_groups
from tests.helpers import LONGTAIL
from tests.samples import encoded

INAT_IMAGES, INAT_CLASSES = 437_513, 8142
ROUNDS = 5


def cost(folder, other):
    def seconds(command):
        with tempfile.TemporaryDirectory() as work:
            before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            words = [*command, "shard", folder, "--out", f"{work}/set", "--workers", "1"]
            subprocess.run(words, check=True, capture_output=True)
            return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before

    ours, theirs = np.median([(seconds(LONGTAIL), seconds([other])) for _ in range(ROUNDS)], axis=0)
    print(f"{folder}: {ours:.2f} s against {theirs:.2f} s, {ours / theirs:.2f} times")


def made_up_signatures(count, spread, generator):
    """Thumbnails `spread` grey levels apart, with unrelated detail. The last hundredth are copies of the first."""
    signatures = generator.integers(0, 256, (count, 64), np.uint8)
    records = records_of(signatures)
    for rows in np.array_split(records, count // 50_000):
        coarse = generator.normal(128, spread, (len(rows), 3, 3)).repeat(2, 1).repeat(2, 2).reshape(-1, 36)
        rows["grey"] = generator.normal(coarse, spread / 3).clip(1, 254)
    records["colour"], records["side"], records["subject_side"], records["strength"] = 128, 400, 400, 200
    planted = records[-(count // 100) :]
    planted[:] = records[: len(planted)]
    planted["grey"] = planted["grey"] + generator.normal(0, 0.5, (len(planted), 36)).round().clip(-1, 1)
    planted["detail"] ^= np.packbits(generator.random((len(planted), 2, 56)) < 0.03, axis=2)
    return signatures, len(planted)


def search():
    generator = np.random.default_rng(0)
    for kind, spread in (("varied", 40), ("all on one background", 1)):
        for count in (INAT_IMAGES, 10 * INAT_IMAGES):
            signatures, planted = made_up_signatures(count, spread, generator)
            labels = generator.integers(0, INAT_CLASSES, count)
            started = time.process_time()
            units = leakage_groups(labels, np.zeros(count, np.uint64), signatures).numbers()
            tied = time.process_time()
            seen = seen_among(signatures[-10 * planted :], signatures[: -10 * planted])
            print(
                f"{count:,}, {kind}: holdout's search {tied - started:.1f} s "
                f"({(units[:planted] == units[-planted:]).mean():.2%} of the copies), "
                f"a tenth among the rest {time.process_time() - tied:.1f} s "
                f"({seen[-planted:].mean():.2%}, and {seen[:-planted].sum()} others)"
            )


def specimen(image, share):
    """The image in an oval, always in the middle of the same plain background."""
    canvas, side = Image.new("RGB", (400, 400), (235, 235, 230)), round(400 * share)
    outline = Image.new("L", (side, side))
    ImageDraw.Draw(outline).ellipse((0, side // 5, side, side - side // 5), 255)
    canvas.paste(image.resize(outline.size), (200 - side // 2,) * 2, outline)
    return canvas


def saved_again(image, scale):
    size = (round(image.width * scale), round(image.height * scale))
    resampling = random.choice([Image.Resampling[name] for name in ("BOX", "BILINEAR", "BICUBIC", "LANCZOS")])
    return Image.open(io.BytesIO(encoded(image.resize(size, resampling), quality=random.randint(60, 90))))


def recall(*folders):
    random.seed(1)
    kinds = {
        "as they are": lambda image: image,
        "a sixteenth as bright": lambda image: image.point(lambda value: value // 16),
        "as specimens, a quarter wide": lambda image: specimen(image, 1 / 4),
        "as specimens, an eighth wide": lambda image: specimen(image, 1 / 8),
    }
    for folder in folders:
        files = sorted(file for file in Path(folder).rglob("*") if file.suffix.lower() in SUFFIXES)
        for kind, change in kinds.items() if folder == folders[0] else list(kinds.items())[:1]:
            rows = []
            for file in files:
                image = change(Image.open(file).convert("RGB"))
                versions = [image, *(saved_again(image, scale) for scale in (1, 1 / 2, 1 / 3))]
                rows.append([signature_of(np.asarray(version)) for version in versions])
            originals, *again = np.array(rows).transpose(1, 0, 2)
            found = ", ".join(f"{seen_among(version, originals).mean():.1%}" for version in again)
            mistaken = [int(seen_among(version[::2], originals[1::2]).sum()) for version in again]
            print(
                f"{folder}, {len(files):,} {kind}: found at full, half and a third of the size {found}; "
                f"{len(np.unique(copies(originals)))} originals match another; "
                f"copies of one half match the other {mistaken}"
            )


if __name__ == "__main__":
    {"cost": cost, "search": search, "recall": recall}[sys.argv[1]](*sys.argv[2:])
