"""Random histories of a set, compared at every step with a model made of a few dictionaries."""

import random
from collections import defaultdict
from itertools import count

import numpy as np
import pytest
from PIL import Image

import longtail
from tests.samples import write_csv

HISTORIES, BLOCKS, STEPS = 200, 10, 5


def thumbnail(image):
    return np.asarray(image.resize((4, 4), Image.Resampling.BOX), float)


class History:
    """A folder of photos, the latest set that was made from it, and what that set should hold."""

    def __init__(self, top, seed):
        self.top, self.random, self.numbers = top, random.Random(seed), count()
        self.has_patients = seed % 2 == 0
        self.thumbnails, self.patients, self.files, self.sets, self.log = [], [], {}, [], []
        # The model: each photo's label and split, the photos that someone decided on, and what became of each class.
        self.labels, self.splits, self.confirmed, self.removed, self.successors = {}, {}, set(), set(), {}
        self.folders, self.short_side, self.has_moved_labels = ["ant", "bee", "cat", "dog"], 24, False
        for folder in self.folders:
            for _ in range(3):
                self.add_photo(folder)
        self.shard(self.source("photos", self.files))
        self.labels = {photo: path.parent.name for photo, path in self.files.items()}
        self.check()

    def new_photo(self, path, patient=None):
        pixels = np.random.default_rng(self.random.getrandbits(32)).integers(0, 256, (4, 4, 3), np.uint8)
        image = Image.fromarray(pixels).resize((24, 24), Image.Resampling.BICUBIC)
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path)
        self.thumbnails.append(thumbnail(image))
        self.patients.append(len(self.patients) if patient is None else patient)
        return len(self.thumbnails) - 1

    def free_path(self, folder):
        """Files are numbered within their folder, so a name can pass from one photo to another."""
        paths = (self.top / "photos" / folder / f"{number}.png" for number in count())
        return next(path for path in paths if not path.exists())

    def add_photo(self, folder):
        is_known = self.has_patients and self.patients and self.random.random() < 0.3
        path = self.free_path(folder)
        self.files[self.new_photo(path, self.random.choice(self.patients) if is_known else None)] = path

    def source(self, name, files):
        if not self.has_patients:
            return self.top / name
        rows = [
            (f"{path.parent.name}/{path.name}", path.parent.name, f"MRN{self.patients[photo]:06d}")
            for photo, path in files.items()
        ]
        return write_csv(self.top / name / "labels.csv", [("path", "label", "patient_id"), *rows])

    def shard(self, *sources, **options):
        out = options.pop("out", self.top / f"set{len(self.sets)}")
        made = longtail.shard(*sources, out=out, workers=1, **options)
        self.sets = [*(earlier for earlier in self.sets if earlier.folder != out), made]

    def today(self, name):
        while name in self.successors:
            name = self.successors[name]
        return name

    def rows(self):
        """The photo, name, split and label of each image in the latest set."""
        shard_set = self.sets[-1]
        for split in map(shard_set.split, shard_set.manifest.splits):
            for row, name in enumerate(split.sources()):
                distances = np.abs(np.array(self.thumbnails) - thumbnail(Image.fromarray(split.pixels(row))))
                yield int(distances.sum((1, 2, 3)).argmin()), name, split.name, shard_set.classes[split.labels[row]]

    def check(self):
        rows, sides = list(self.rows()), defaultdict(set)
        assert sorted((photo, label) for photo, _, _, label in rows) == sorted(self.labels.items()), self.log
        assert self.successors.keys().isdisjoint(self.sets[-1].classes), self.log
        assert len({(name, split) for _, name, split, _ in rows}) == len(rows), self.log
        for photo, name, split, _ in rows:
            assert self.splits.setdefault(photo, split) == split and name.count(":") <= 2, self.log
            sides[self.patients[photo]].add(split)
        assert all(len(splits) == 1 for splits in sides.values()), self.log

    def correct(self, *rows):
        file = write_csv(self.top / "corrections.csv", [("source", "split", "label", "remove", "keep"), *rows])
        self.shard(self.sets[-1].folder, corrections=file)

    def classes(self):
        return sorted({label for photo, label in self.labels.items() if self.splits[photo] == "train"})

    # The steps

    def grow(self):
        for folder in self.random.choices(self.folders, k=self.random.randrange(4)):
            self.add_photo(folder)
        in_test = {self.patients[photo] for photo in self.labels if self.splits[photo] == "test"}
        leaks = False
        for photo, path in self.files.items():
            label = self.today(path.parent.name)
            if label is None or photo in self.removed or photo in self.confirmed:
                continue
            if self.patients[photo] in in_test:
                leaks = True
                continue
            self.has_moved_labels |= self.labels.get(photo, label) != label
            self.labels[photo] = label
        sources = self.sets[-1].folder, self.source("photos", self.files)
        if leaks:
            with pytest.raises(longtail.UserError, match="would leak"):
                self.shard(*sources)
        self.shard(*sources, tied_to_test="skip" if leaks else None)

    def add_test_split(self):
        if "test" in self.sets[-1]:
            return
        paths = [self.top / "later" / name / "0.png" for name in self.classes()]
        files = {self.new_photo(path): path for path in paths}
        options = {"label_column": "label"} if self.has_patients else {}
        self.shard(self.source("later", files), out=self.sets[-1].folder, split="test", **options)
        self.labels |= {photo: path.parent.name for photo, path in files.items()}

    def shrink(self):
        self.short_side = max(16, self.short_side - 4)
        self.shard(self.sets[-1].folder, short_side=self.short_side)

    def move_files(self):
        for photo in self.random.sample(sorted(self.files), 2):
            self.files[photo] = self.files[photo].rename(self.free_path(self.random.choice(self.folders)))

    def rename_folder(self):
        old, new = self.random.choice(self.folders), f"folder{next(self.numbers)}"
        (self.top / "photos" / old).rename(self.top / "photos" / new)
        self.folders[self.folders.index(old)] = new
        for photo, path in self.files.items():
            if path.parent.name == old:
                self.files[photo] = self.top / "photos" / new / path.name

    def correct_images(self):
        relabelled, removed, kept = self.random.sample(list(self.rows()), 3)
        label = self.random.choice(sorted(set(self.sets[-1].classes) - {relabelled[3]}))
        self.correct((*relabelled[1:3], label), (*removed[1:3], "", "true"), (*kept[1:3], "", "", "true"))
        self.labels[relabelled[0]] = label
        self.confirmed |= {relabelled[0], kept[0]}
        self.removed.add(removed[0])
        del self.labels[removed[0]]

    def change_class(self, old, new):
        self.correct((old, "", new or "", "" if new else "true"))
        self.successors[old] = new
        for photo in [photo for photo, label in self.labels.items() if label == old]:
            self.labels[photo] = new
            if new is None:
                self.removed.add(photo)
                del self.labels[photo]

    def rename_class(self):
        self.change_class(self.random.choice(self.classes()), f"name{next(self.numbers)}")

    def merge_classes(self):
        if len(self.classes()) > 2:
            self.change_class(*self.random.sample(self.classes(), 2))

    def remove_class(self):
        if len(self.classes()) > 3:
            self.change_class(self.random.choice(self.classes()), None)

    def join_an_earlier_set(self):
        if len(self.sets) > 1:
            sources = [self.random.choice(self.sets[:-1]).folder, self.sets[-1].folder]
            # A label that was changed by moving a file is no decision, and the set that is given later has its way.
            self.shard(*(sources if self.has_moved_labels else self.random.sample(sources, 2)))


CHANGES = (
    *("grow", "add_test_split", "shrink", "move_files", "rename_folder", "correct_images", "correct_images"),
    *("rename_class", "merge_classes", "remove_class", "join_an_earlier_set"),
)


def play(top, seed):
    history = History(top, seed)
    for step in [*history.random.choices(CHANGES, k=STEPS - 1), "grow"]:
        history.log.append(f"seed {seed}: {step}")
        getattr(history, step)()
        history.check()
    return history


@pytest.mark.parametrize("block", range(BLOCKS))
def test_no_decision_is_lost_no_image_doubles_and_no_group_is_in_two_splits(tmp_path, monkeypatch, block):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    for seed in range(block, HISTORIES, BLOCKS):
        history = play(tmp_path / str(seed), seed)
        first = history.sets[0].classes
        assert history.sets[-1].manifest.class_map(first) == list(map(history.today, first))
